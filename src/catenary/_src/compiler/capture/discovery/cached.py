"""Guarding a step's calls of `functools.lru_cache` functions.

Cached results are outside the layout, so a guard repeats the call and compares the whole result.
"""

import dataclasses
import functools
import pathlib
import types
from typing import Any

from catenary._src.base import object_graph
from catenary._src.base.arrays import is_array
from catenary._src.base.modes import using_modes
from catenary._src.compiler.capture.discovery import foreign
from catenary._src.compiler.capture.discovery.discovery import PLAIN_OBJECTS, is_immutable
from catenary._src.compiler.capture.observation import purity
from catenary._src.compiler.ir.call import map_leaves
from catenary._src.compiler.trace.rules.registry import pinned
from catenary._src.compiler.trace.stand_ins import StandIn, current_reads

_CACHE_WRAPPER = type(functools.cache(len))


class CachedFunction(StandIn):
    """A stand-in for an `lru_cache` function that guards each result, as caches can be cleared."""

    _real: Any

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("cache_") and (reads := current_reads()) is not None:
            reads.stay_eager(f"uses {self._real.__name__}.{name}")
        return getattr(self._real, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        reads = current_reads()
        args, kwargs = map_leaves(pinned, (args, kwargs))
        with using_modes(trace=None):  # the cache outlives the trace, and must keep no tracer
            result = self._real(*args, **kwargs)
        if reads is not None:
            name = f"the cached result of {self._real.__name__}"
            parts = [x.kind if type(x) is object_graph.Parent else x for x in _state(result)]
            if not all(isinstance(part, type) or _can_be_compared(part) for part in parts):
                reads.stay_eager(f"uses {name}, whose state no guard can read")
                return result
            for part in parts:
                if isinstance(part, type):
                    reads.read_class(part)
            reads.guard(name, _state_of_call, self._real, args, tuple(kwargs.items()))
            reads.forbid_changes(name, _state, result)
        return result


def stand_in_for(value: object) -> object:
    """Wrap an `lru_cache` function in a `CachedFunction`; return other values unchanged."""
    return CachedFunction(value) if type(value) is _CACHE_WRAPPER else value


def _can_be_compared(value: object) -> bool:
    is_plain = is_immutable(value) or is_array(value) or isinstance(value, pathlib.PurePath)
    return is_plain or (purity.is_code(value) and purity.is_pure(value))


def _state_of_call(function: Any, args: Any, keywords: Any) -> tuple[Any, ...]:
    return _state(function(*args, **dict(keywords)))


def _state(value: Any) -> tuple[Any, ...]:
    return tuple(object_graph.flatten(value, _parts, _is_leaf))


def _is_leaf(value: Any) -> bool:
    """Whether `value` is neither a container nor a record, whose parts can be compared."""
    kind = type(value)
    is_record = dataclasses.is_dataclass(kind) and not foreign.hides_state(kind)
    return not (is_record or kind in PLAIN_OBJECTS or issubclass(kind, dict | tuple | list | slice))


def _parts(value: Any) -> list[Any]:
    attributes = object_graph.attributes(value)
    return [*object_graph.contents(value), *attributes, *attributes.values()]

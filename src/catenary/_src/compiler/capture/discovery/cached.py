"""Guarding a step's calls of `functools.lru_cache` functions.

Cached results are outside the layout, so a guard repeats the call and compares the whole result.
"""

import dataclasses
import functools
import pathlib
import types
from collections.abc import Iterator, Sequence
from typing import Any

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
            name, parts = f"the cached result of {self._real.__name__}", _state(result)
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
    return tuple(_flattened(value))


def _flattened(value: Any, outer: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield a value's leaves, with each container's type and length before its contents."""
    parts = _parts(value)
    # A cycle is yielded as a leaf, which `_can_be_compared` rejects.
    if parts is None or id(value) in outer:
        yield value
        return
    yield from (type(value), len(parts))
    for part in parts:
        yield from _flattened(part, (*outer, id(value)))


def _parts(value: Any) -> Sequence[Any] | None:
    """List the keys, items and attributes of a container or record; None for other values."""
    kind = type(value)
    if issubclass(kind, dict):
        parts = [*value, *value.values()]
    elif issubclass(kind, tuple | list):
        parts = [*value]
    elif kind is slice:
        parts = [value.start, value.stop, value.step]
    elif dataclasses.is_dataclass(kind) and not foreign.hides_state(kind):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(kind)]
    elif kind in PLAIN_OBJECTS:
        parts = []
    else:
        return None
    attributes = vars(value) if kind.__dictoffset__ else {}
    return parts if attributes is value else [*parts, *attributes, *attributes.values()]

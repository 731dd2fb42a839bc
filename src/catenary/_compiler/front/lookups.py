"""Stand-ins for the functions that look up a value by a key which no line of source spells out."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from catenary._backend import tracing
from catenary._backend.arrays import is_array
from catenary._compiler.front import purity
from catenary._compiler.front.discovery import is_immutable
from catenary._compiler.ir.call import leaves, map_leaves
from catenary._compiler.trace.rules import pinned
from catenary._compiler.trace.stand_ins import StandIn, Type, current_reads

_CACHE_WRAPPER = type(functools.cache(len))


def _by_name(lookup: Callable[..., Any]) -> Callable[..., Any]:
    def observed(owner: Any, name: str, /, *default: Any) -> Any:
        if (reads := current_reads()) is not None and isinstance(name, str):
            reads.read_attribute(name)
        return lookup(owner, name, *default)

    return observed


class _Globals(dict[str, Any]):
    """A copy of a module's globals, for a step that only picks entries from it."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(namespace)
        self._namespace = namespace


def _forwarded(method: str) -> Callable[..., Any]:
    def forward(self: _Globals, *args: Any, **kwargs: Any) -> Any:
        if (reads := current_reads()) is not None:
            if method in ("__contains__", "__getitem__", "get"):
                reads.read_global(self._namespace, args[0])
            else:
                reads.stay_eager("uses globals() for more than looking up a name")
        return getattr(self._namespace, method)(*args, **kwargs)

    return forward


for _method in """__contains__ __delitem__ __eq__ __getitem__ __ior__ __iter__ __len__ __or__
    __repr__ __setitem__ clear copy get items keys pop popitem setdefault update values""".split():
    setattr(_Globals, _method, _forwarded(_method))


def _globals() -> dict[str, Any]:
    namespace = sys._getframe(1).f_globals
    return namespace if current_reads() is None else _Globals(namespace)


#: What goes into the user's globals during a trace, in front of the builtins of these names.
BUILTINS = {
    "getattr": _by_name(getattr),
    "globals": _globals,
    "hasattr": _by_name(hasattr),
    "type": Type,
}


class CachedFunction(StandIn):
    """Stands in for an `lru_cache`, which each native call asks again, as it may be cleared."""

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
        with tracing.suspended():  # the cache outlives the trace, and must keep no tracer
            result = self._real(*args, **kwargs)
        if reads is not None:
            name = f"the cached result of {self._real.__name__}"
            if all(map(_can_be_compared, leaves(result))):
                reads.guard(name, _cached_values, self._real, args, tuple(kwargs.items()))
            else:
                reads.stay_eager(f"uses {name}, whose state no guard can read")
        return result


def _can_be_compared(value: object) -> bool:
    is_pure_code = purity.is_code(value) and purity.is_pure(value)
    return is_immutable(value) or is_array(value) or is_pure_code


def _cached_values(function: Any, args: Any, keywords: Any) -> list[Any]:
    return leaves(function(*args, **dict(keywords)))


def stand_in_for(value: object) -> object:
    return CachedFunction(value) if type(value) is _CACHE_WRAPPER else value

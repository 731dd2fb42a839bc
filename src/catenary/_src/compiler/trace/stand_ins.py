"""Stand-ins for the modules and generators that a step's code refers to.

NumPy's override protocols pass most calls to a tracer, but not `numpy.zeros(n)`,
`numpy.asarray(tracer)` or `numpy.random.rand(n)`. So while a step is traced, its global `numpy` is
replaced by a stand-in that intercepts such calls, and so are SciPy's modules, functions and sparse
matrices. In other threads, and outside a trace, a stand-in behaves like the real object.
"""

import math
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy

from catenary._src.base.tracing_hooks import tracing
from catenary._src.base.user_frames import user_line
from catenary._src.compiler import errors
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.call import leaves
from catenary._src.compiler.trace import dispatch
from catenary._src.compiler.trace.host import is_number, on_host
from catenary._src.compiler.trace.tracer import Tracer
from catenary._src.compiler.trace.undo_log import WatchedArray, call_watching

GENERATORS = (numpy.random.Generator, numpy.random.RandomState, random.Random)

_MODULES = (numpy, numpy.random, random, math)
#: SciPy's modules whose public functions depend only on their arguments, and their parents.
SCIPY_MODULES = """scipy scipy.fft scipy.integrate scipy.interpolate scipy.linalg scipy.ndimage
    scipy.signal scipy.sparse scipy.sparse.linalg scipy.spatial scipy.spatial.distance scipy.special
    scipy.stats""".split()
_CONSTRUCTORS = frozenset(
    """arange array asanyarray asarray ascontiguousarray empty empty_like eye full full_like
    identity linspace ones ones_like zeros zeros_like""".split()
)
_NUMPY_IDS = frozenset([id(numpy), *(id(getattr(numpy, name)) for name in _CONSTRUCTORS)])
_modules: dict[ModuleType, "StandIn"] = {}


class StandIn:
    """A proxy that forwards attributes to `real`, replacing each by its stand-in if it has one."""

    def __init__(self, real: object) -> None:
        self._real = real

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._real, name)
        value = stand_in_for(real)
        if value is real and (reads := current_reads()) is not None:
            reads.read_through_stand_in(self._real, name, value)
        vars(self)[name] = value
        return value

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._real

    def __hash__(self) -> int:
        return hash(self._real)

    def __repr__(self) -> str:
        return repr(self._real)


class _Function(StandIn):
    """Calls `traced` in place of the function while this thread is recording."""

    def __init__(self, real: object, traced: Callable[..., Any]) -> None:
        self._real, self._traced = real, traced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recording: Any = tracing.current()
        if recording is None or recording.is_abandoned:
            return self._untraced(*args, **kwargs)
        return self._traced(recording, self._real, *args, **kwargs)

    def _untraced(self, *args: Any, **kwargs: Any) -> Any:
        if self._traced is _construct and args and type(args[0]) is Tracer:
            args = (args[0]._pinned(), *args[1:])
        if any(type(x) is WatchedArray for x in args):
            return call_watching(self._real, *args, **kwargs)  # type: ignore[arg-type]
        return self._real(*args, **kwargs)  # type: ignore[operator]


class _TypeOfType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        stand_ins = tracing.Traced | StandIn | WatchedArray
        is_stand_in = len(args) == 1 and issubclass(type(args[0]), stand_ins)
        found = args[0].__class__ if is_stand_in else type(*args, **kwargs)
        return cls if found is type else found

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, type)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, type)


class Type(type, metaclass=_TypeOfType):
    """Stands in for `type`, so that `type(x) is numpy.ndarray` holds for a tracer."""


def stand_in_for(value: Any) -> Any:
    """The stand-in for a module, function or generator that needs one, and otherwise `value`."""
    if isinstance(value, ModuleType):
        return (
            _module(value)
            if value in _MODULES or vars(value).get("__name__") in SCIPY_MODULES
            else value
        )
    if isinstance(value, GENERATORS):
        return StandIn(value)
    if "scipy" in sys.modules:
        from catenary._src.compiler.trace import scipy_calls  # which builds on this module

        if (stand_in := scipy_calls.stand_in_for(value)) is not value:
            return stand_in
    if not callable(value) or isinstance(value, type):
        return value
    owner, name = getattr(value, "__self__", None), getattr(value, "__name__", None)
    if isinstance(owner, GENERATORS) or value is numpy.random.seed:
        return _Function(value, _draw)
    if owner is math:
        return _Function(value, _compute)
    if name in _CONSTRUCTORS and value is getattr(numpy, name):
        return _Function(value, _construct)
    return value


def real_for(value: Any) -> Any:
    """The object that a `StandIn` replaces, or else `value`."""
    return value._real if issubclass(type(value), StandIn) else value


def is_numpys(value: object) -> bool:
    """Whether `value` is the `numpy` module, or one of its array constructors."""
    return id(value) in _NUMPY_IDS


def current_reads() -> Any:
    """The `Recording.reads` of this thread's trace, or None if no trace is being observed."""
    recording: Any = tracing.current()
    return None if recording is None or recording.is_abandoned else recording.reads


def forget_attributes() -> None:
    """Clear the attributes that module stand-ins cache, so that a new trace observes each read."""
    for stand_in in list(_modules.values()):
        cached = vars(stand_in)
        for name in cached.keys() - {"_real"}:
            del cached[name]


def _module(module: ModuleType) -> StandIn:
    return _modules.get(module) or _modules.setdefault(module, StandIn(module))


def _draw(recording: Any, *_: Any, **__: Any) -> None:
    recording.fail(errors.host_randomness(user_line()))


def _compute(recording: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not all(map(is_number, args)):
        return function(*args, **kwargs)
    return on_host(function, *args)


def _construct(recording: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("like", None)
    if function is numpy.asarray and not kwargs and _is_array_of(recording, *args):
        return args[0]
    arguments = leaves((args, kwargs))
    if any(isinstance(x, tracing.Traced) for x in arguments):
        return dispatch.call_function(function, args, kwargs)
    result = function(*args, **kwargs)
    if type(result) is not numpy.ndarray or not build.is_supported(result.dtype):
        return result
    if result.base is not None or any(result is x for x in arguments):
        return result  # not new memory
    if function is numpy.arange:
        return dispatch.call_function(function, args, kwargs)
    if function in (numpy.empty, numpy.empty_like):
        result[...] = 0  # so that two traces agree
    return recording.tracer(result, None)


def _is_array_of(recording: Any, x: Any = None, dtype: Any = None, *options: Any) -> bool:
    """Whether `asarray` would be a no-op, as it is after most of the library's operations."""
    is_array = type(x) is Tracer and x._recording is recording and type(x._value) is numpy.ndarray
    return is_array and not options and (dtype is None or dtype is x._value.dtype)


NUMPY = _module(numpy)

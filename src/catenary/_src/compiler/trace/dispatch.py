"""Dispatch of a NumPy call on tracers: run it on the concrete values, then record it."""

from __future__ import annotations

import functools
import inspect
import operator
from typing import TYPE_CHECKING, Any

import numpy

from catenary._src.base.modes import modes
from catenary._src.base.tracing_hooks import tracing
from catenary._src.base.tracing_hooks.tracing import Traced
from catenary._src.base.user_frames import user_line
from catenary._src.compiler import errors
from catenary._src.compiler.ir.call import leaves, map_leaves
from catenary._src.compiler.trace import library_calls, python_numbers
from catenary._src.compiler.trace.complex_tracer import ComplexTracer
from catenary._src.compiler.trace.gpu.devices import tracking_devices
from catenary._src.compiler.trace.results import new_arrays, trace_results
from catenary._src.compiler.trace.rules import (  # noqa: F401 (importing a module registers its rules)
    contractions,
    functions,
    indexing,
    reductions,
    windows,
    writing,
)
from catenary._src.compiler.trace.rules.registry import WRITERS, concrete, named, pinned
from catenary._src.compiler.trace.rules.ufuncs import Method
from catenary._src.compiler.trace.tracer import Tracer

if TYPE_CHECKING:
    from catenary._src.compiler.trace.recording import Recording

#: A step with more array operations would take minutes to compile, and so runs eagerly.
MAX_NODES = 250_000
#: Functions whose results depend only on shapes, dtypes and memory addresses, not on values.
_METADATA = named(
    "can_cast common_type iscomplexobj isrealobj may_share_memory ndim result_type shape "
    "shares_memory size"
)
#: Functions whose results have data-dependent shapes.
_DATA_SHAPED = named(
    "argwhere compress extract flatnonzero intersect1d nonzero setdiff1d setxor1d trim_zeros "
    "union1d unique unique_all unique_counts unique_inverse unique_values"
)


def call_ufunc(ufunc: Any, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run and record a ufunc call, as `__array_ufunc__` receives it."""
    if method == "__call__" and not kwargs and (found := _call_plainly(ufunc, inputs)) is not None:
        return found
    return call_function(ufunc if method == "__call__" else Method(ufunc, method), inputs, kwargs)


def _call_plainly(ufunc: Any, inputs: tuple[Any, ...]) -> Any:
    """The fast path for a ufunc with one result on tracers and Python numbers, or else None."""
    recording: Any = modes.trace
    values = []
    for x in inputs:
        if is_plain(x, recording):
            values.append(x._value)
        elif type(x) is float or type(x) is int:
            values.append(x)
        else:
            return None
    _limit_size(recording)
    if ufunc.nout != 1 or recording.is_abandoned:
        return None
    return new_arrays(recording, ufunc, inputs, {}, recording.attempt(ufunc, *values), inputs)[0]


def _limit_size(recording: Any) -> None:
    """Abandon a step's trace that has too many nodes, or that will have at its present rate."""
    size = 0 if recording is None else len(recording.lines)
    is_long = size > MAX_NODES // 16 and recording.is_active and not recording.is_eager
    if is_long and (modes.projected_nodes or float)(size) > MAX_NODES:
        recording.abandon(errors.TOO_LARGE.format(MAX_NODES), is_lasting=True)


def is_plain(x: Any, recording: Recording) -> bool:
    """Whether `x` is a tracer of `recording` that stands for an array on the host."""
    is_ours = type(x) is Tracer and x._recording is recording
    return is_ours and x._storage.gpu is None and not x._storage.is_python_number


@tracking_devices
def call_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a NumPy function on the concrete values, record it, and return traced results."""
    _limit_size(modes.trace)
    arguments = leaves((args, kwargs))
    traced = [x for x in arguments if isinstance(x, Traced)]
    if not all(x._recording.is_active for x in traced):  # type: ignore[attr-defined]
        args, kwargs = map_leaves(library_calls.released, (args, kwargs))
        return function(*args, **kwargs)
    if not traced and function is not numpy.arange:  # NumPy drops the traced `like` argument
        what = f"{function.__name__} on arrays in an unusual container"
        raise errors.unsupported(user_line(), what)
    recording: Any = tracing.current()
    if recording is None or recording.is_abandoned:
        return function(*args, **kwargs)
    if any(map(_is_users_function, arguments)):  # the callable could read any state
        recording.fail(errors.hands_over_function(user_line(), function.__name__))
    if any(type(x) is ComplexTracer for x in traced):
        return library_calls.call_on_complex(recording, function, args, kwargs)
    if any(map(python_numbers.is_traced, traced)) and python_numbers.promotes(function):
        return python_numbers.call(function, args, kwargs)
    if isinstance(function, Method) and function.name == "at" and function not in WRITERS:
        # `at` ignores `writeable`.
        recording.fail(errors.unsupported(user_line(), function.__name__))
    if function in WRITERS:
        _require_tracer(recording, args[0] if args else None)
        return WRITERS[function](*args, **kwargs)

    args, out, kwargs = _without_out(function, args, kwargs)
    if out is not None:
        return _call_into(recording, function, args, kwargs, out)
    if function is operator.getitem:
        args = (args[0], indexing.without_masks(args[1]))
    if function in _DATA_SHAPED or (function is numpy.where and len(args) == 1):
        args, kwargs = map_leaves(lambda x: pinned(x, errors.data_shape), (args, kwargs))
        return function(*args, **kwargs)
    result = _run(recording, function, args, kwargs)
    if function in _METADATA:
        if function is numpy.size:
            map_leaves(pinned, (args[1:], kwargs.get("axis")))
        elif function.__name__.endswith("_memory"):
            _rely_on_being_apart(recording, traced)
        return result
    if not all(isinstance(y, numpy.ndarray | numpy.generic) for y in leaves(result)):
        map_leaves(pinned, (args, kwargs))
        return result
    if any(numpy.iscomplexobj(y) for y in leaves(result)):
        return library_calls.call_on_complex(recording, function, args, kwargs)
    made = iter(trace_results(recording, function, args, kwargs, result))
    return map_leaves(lambda _: next(made), result)


def _rely_on_being_apart(recording: Recording, arrays: list[Any]) -> None:
    """Guard that two input arrays do not overlap, since that may differ from call to call."""
    sources = [x._storage.source for x in arrays if type(x) is Tracer and x._gpu is None]
    registers = {source.register for source in sources if source is not None}
    if len(registers) == 2:
        given = map(recording.number, sorted(registers))
        if recording.compute(numpy.may_share_memory, *given)._pinned():
            recording.abandon("asks where two overlapping arrays share memory", is_lasting=True)


def _is_users_function(x: Any) -> bool:
    if not callable(x) or isinstance(x, type | numpy.ufunc):
        return False
    return str(getattr(x, "__module__", "")).partition(".")[0] != "numpy"


def _require_tracer(recording: Recording, target: Any) -> None:
    if type(target) is not Tracer:
        recording.fail(errors.untracked_write(user_line()))


def _run(recording: Recording, function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_leaves(concrete, (args, kwargs))
    try:
        return recording.attempt(function, *args, **kwargs)
    except ValueError as error:
        if "read-only" not in str(error):
            raise
    return recording.fail(errors.untracked_write(user_line()))


@functools.cache
def _parameters_from_out(function: Any) -> tuple[int, list[str]] | None:
    """The position of the `out` parameter, and the positional names from `out` onward."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # before NumPy 2.4, C functions have no signature
        return (2, ["out"]) if function in (numpy.dot, numpy.concatenate) else None
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return (names.index("out"), names[names.index("out") :]) if "out" in names else None


def _without_out(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Split a call's arguments into the positional ones, `out`, and the other keywords."""
    kwargs = dict(kwargs)
    if len(args) > 2 and (found := _parameters_from_out(function)):
        position, names = found
        kwargs.update(zip(names, args[position:], strict=False))
        args = args[:position]
    return args, kwargs.pop("out", None), kwargs


def _call_into(recording: Recording, function: Any, args: Any, kwargs: Any, out: Any) -> Any:
    """Trace a call with `out` as the same call without `out`, followed by an assignment."""
    targets = out if type(out) is tuple else (out,)
    for target in targets:
        _require_tracer(recording, target)
    is_elementwise = isinstance(function, numpy.ufunc) or function is numpy.clip
    masks = is_elementwise or (isinstance(function, Method) and function.name == "outer")
    where = kwargs.pop("where", True) if masks else True
    with numpy.errstate(**({} if where is True else {"all": "ignore"})):  # type: ignore[arg-type]
        result = function(*args, **kwargs)
    for target, value in zip(targets, result if len(targets) > 1 else (result,), strict=True):
        if not is_elementwise and value.dtype != target.dtype:  # NumPy may compute in `out`'s dtype
            what = f"{function.__name__} with an `out` of another dtype"
            recording.fail(errors.unsupported(user_line(), what))
        if value.ndim > target.ndim or (not is_elementwise and value.shape != target.shape):
            raise ValueError(f"a result of shape {value.shape} does not fit one of {target.shape}")
        numpy.copyto(target, value, kwargs.get("casting", "same_kind"), where)
    return targets if len(targets) > 1 else targets[0]

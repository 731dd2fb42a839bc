"""Recording a call of a library's function as one callback, with nested arguments.

`callbacks.py` serves NumPy's functions of real arrays. This module serves the rest: SciPy, opaque
functions, and every operation on complex numbers, which the graph holds as pairs of reals.
"""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.user_frames import user_line
from catenary._src.compiler import errors
from catenary._src.compiler.ir.call import Operand, leaves, map_leaves
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.trace import callbacks, marshalling
from catenary._src.compiler.trace.complex_tracer import ComplexTracer
from catenary._src.compiler.trace.host import HostScalar
from catenary._src.compiler.trace.marshalling import PYTHON_NUMBERS, ValueSpec
from catenary._src.compiler.trace.rules.registry import as_node, concrete
from catenary._src.compiler.trace.tracer import Tracer

if TYPE_CHECKING:
    from catenary._src.compiler.trace.recording import Recording

#: SciPy's keywords that leave an argument's contents undefined. `overwrite_data` defines them.
_SPOILING = re.compile(r"overwrite_(?!data)\w+")


class Arguments:
    """The traced arguments of a call.

    Attributes:
        outline: The pair `(args, kwargs)`, with a `ValueSpec` for each array and changing number.
        nodes: The node for each form.
        values: The value of each node in this call.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.nodes: list[Node] = []
        self.values: list[Array] = []
        self._traced = args, kwargs
        self.outline = map_leaves(self._take, self._traced)

    def _take(self, x: Any) -> Any:
        if type(x) is ComplexTracer:
            form, x = x._form, x._pairs
        elif type(x) is Tracer:
            kind = type(x._value.item() if x._storage.is_python_number else x._value)
            form = ValueSpec(kind, x.shape, x.dtype, x._gpu)
        elif type(x) is HostScalar:
            if type(form := marshalling.form_of(x._value)) is not ValueSpec:
                return x._pinned()
        else:
            form = marshalling.form_of(x)
            if type(form) is not ValueSpec or form.kind is not numpy.ndarray:
                return x
            (x,) = marshalling.pack(x)[1]
        self.nodes.append(as_node(x))
        self.values.append(concrete(x))
        return form

    def real(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return `(args, kwargs)` as eager code would have them, in new memory."""
        return marshalling.unpack(self.outline, self.values)

    def owner_of(self, result: Any, real: Any) -> Tracer | None:
        """Return the argument whose copy in `real` shares its memory with the array `result`."""
        if marshalling.form_of(result) is result or numpy.isscalar(result):
            return None
        for traced, copy in zip(leaves(self._traced), leaves(real), strict=True):
            is_array = type(traced) in (Tracer, ComplexTracer) and type(copy) is type(result)
            if is_array and numpy.may_share_memory(result, copy):
                return traced._pairs if type(traced) is ComplexTracer else traced
        return None


def record(recording: Recording, function: Any, arguments: Arguments, result: Any) -> Any:
    """Record the call of `function` that has given `result`, and return that result traced."""
    outline, values = marshalling.pack(result)
    nodes: list[Node | None] = [None] * len(values)
    if any(x.varies for x in arguments.nodes):
        keys = marshalling.key_of(arguments.outline), marshalling.key_of(outline)
        callback = _Marshalled(function, keys, arguments.outline, outline)
        operands = tuple(Operand(i, is_scalar=False) for i in range(len(arguments.nodes)))
        nodes = callbacks.add_call(recording, callback, (operands, {}), arguments.nodes, values)
    remaining = zip(values, nodes, strict=True)

    def traced(form: Any) -> Any:
        if type(form) is not ValueSpec:
            return form
        value, node = next(remaining)
        is_array = form.kind is numpy.ndarray or form.is_complex
        tracer = recording.tracer(value if is_array else value[()], node)
        tracer._storage.gpu = form.gpu
        tracer._storage.is_python_number = not is_array and form.kind in PYTHON_NUMBERS
        recording.use_gpu(form.gpu)
        return ComplexTracer(tracer, form) if form.is_complex else tracer

    return map_leaves(traced, outline)


def call_pure(recording: Recording, function: Any, args: Any, kwargs: Any) -> Any:
    """Run and record a function that depends only on its arguments, and leaves them unchanged.

    Returns:
        The traced result, or NotImplemented if the result is not made of arrays and numbers.
    """
    arguments = Arguments(args, kwargs)
    real = arguments.real()
    before = marshalling.pack(real)[1]
    result = recording.attempt(function, *real[0], **real[1])
    may_clobber = any(flag for name, flag in real[1].items() if _SPOILING.fullmatch(name))
    if not (may_clobber or marshalling.have_same_bytes(before, marshalling.pack(real)[1])):
        recording.fail(errors.untracked_write(user_line()))
    if marshalling.unsupported_result(map_leaves(marshalling.form_of, result)):
        return NotImplemented
    traced = record(recording, function, arguments, result)
    for y, value in zip(leaves(traced), leaves(result), strict=True):
        if not may_clobber and (owner := arguments.owner_of(value, real)) is not None:
            storage = (y._pairs if type(y) is ComplexTracer else y)._storage
            storage.tied_to = owner._storage.tied_to or (owner._storage, owner._storage.writes)
    return traced


def released(x: Any) -> Any:
    """Return the plain value of a proxy whose trace is not recording. Return others unchanged."""
    if type(x) not in (Tracer, HostScalar, ComplexTracer) or x._recording.is_active:
        return x
    value = x._release()
    return value.item() if type(x) is Tracer and x._storage.is_python_number else value


@dataclass(frozen=True)
class _Marshalled:
    """A function that takes and returns the flat arrays of two outlines."""

    function: Any
    keys: Hashable
    arguments: Any = field(compare=False)
    result: Any = field(compare=False)

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", "function")

    def __call__(self, *operands: Array) -> list[Array]:
        args, kwargs = marshalling.unpack(self.arguments, operands)
        outline, arrays = marshalling.pack(self.function(*args, **kwargs))
        if outline != self.result:
            raise ValueError(f"the result is {outline}, and was {self.result} in the trace")
        return arrays


def call_on_complex(recording: Recording, function: Any, args: Any, kwargs: Any) -> Any:
    """Run and record a NumPy call that takes or gives complex numbers."""
    if type(out := kwargs.get("out")) is tuple and len(out) == 1 and "where" not in kwargs:
        return _call_in_place(recording, function, args, kwargs)
    result = call_pure(recording, function, args, kwargs)
    if result is NotImplemented:
        recording.fail(errors.unsupported(user_line(), f"{function.__name__} on complex numbers"))
    return result


def _call_in_place(recording: Recording, ufunc: Any, args: Any, kwargs: Any) -> Any:
    """Trace a ufunc with `out`, such as `z *= 2`, as a call and an assignment."""
    kwargs = dict(kwargs)
    (target,) = kwargs.pop("out")
    result = call_on_complex(recording, ufunc, args, kwargs)
    if type(target) not in (Tracer, ComplexTracer):
        recording.fail(errors.untracked_write(user_line()))
    if target.__class__ is not numpy.ndarray:  # a number is immutable
        return result
    if not numpy.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(f"cannot cast the {result.dtype} of {ufunc.__name__} to {target.dtype}")
    target[...] = result
    return target

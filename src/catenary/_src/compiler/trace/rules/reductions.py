"""Lowering rules for NumPy's reductions, scans and statistics."""

import functools
import math
from typing import Any

import numpy

from catenary._src.base.dtypes import is_boolean, is_floating
from catenary._src.base.primitives.sums import long_sum
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.build import apply
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.trace.rules.registry import Fixed, as_node, axes_of, lowers
from catenary._src.compiler.trace.rules.ufuncs import Method


def _combined(op: Op, y: Any, a: Any, axis: Fixed) -> Node:
    if is_boolean(y.dtype):
        op = {Op.ADD: Op.MAXIMUM, Op.MULTIPLY: Op.MINIMUM}.get(op, op)
    x = as_node(a, y.dtype)
    return build.reduce(op, x, axes_of(axis, x))


def _total(
    op: Op, y: Any, a: Any, axis: Fixed = None, dtype: Fixed = None, *, keepdims: Fixed = 0
) -> Node:
    return _combined(op, y, a, axis)


def _extreme(
    op: Op, y: Any, a: Any, axis: Fixed = None, *, keepdims: Fixed = 0, initial: Any = None
) -> Node:
    result = _combined(op, y, a, axis)
    return result if initial is None else apply(op, result, as_node(initial, y.dtype))


def _running(op: Op, y: Any, a: Any, axis: Fixed = None, dtype: Fixed = None) -> Node | None:
    if is_boolean(y.dtype):
        return None
    axis = 0 if axis is None else axis % y.ndim
    shape = (math.prod(y.shape[:axis]), y.shape[axis], math.prod(y.shape[axis + 1 :]))
    return Node(Op.SCAN, (build.reshape(as_node(a, y.dtype), shape),), shape, y.dtype, op)


_FAMILIES: list[tuple[Op, Any, list[Any]]] = [
    (Op.ADD, _total, [numpy.sum]),
    (Op.MULTIPLY, _total, [numpy.prod]),
    (Op.MAXIMUM, _extreme, [numpy.max, numpy.amax, numpy.any]),
    (Op.MINIMUM, _extreme, [numpy.min, numpy.amin, numpy.all]),
    (Op.ADD, _running, [numpy.cumsum]),
    (Op.MULTIPLY, _running, [numpy.cumprod]),
]
for _op, _rule, _functions in _FAMILIES:
    lowers(*_functions)(functools.partial(_rule, _op))
for _op in Op.ADD, Op.MULTIPLY, Op.MAXIMUM, Op.MINIMUM:
    _ufunc = getattr(numpy, _op.value)
    lowers(Method(_ufunc, "reduce"))(functools.partial(_total, _op, axis=0))
    lowers(Method(_ufunc, "accumulate"))(functools.partial(_running, _op, axis=0))


@lowers(long_sum)
def _long_sum(y: Any, x: Any, axes: Fixed, dtype: Fixed) -> Node:
    return _combined(Op.ADD, y, x, axes)


@lowers(numpy.count_nonzero)
def _count_nonzero(y: Any, a: Any, axis: Fixed = None, *, keepdims: Fixed = 0) -> Node:
    x = build.cast(as_node(a, build.BOOL), y.dtype)
    return build.reduce(Op.ADD, x, axes_of(axis, x))


@lowers(numpy.trace)
def _trace(y: Any, a: Any, offset: Fixed = 0, axis1: Fixed = 0, axis2: Fixed = 1) -> Node:
    return _combined(Op.ADD, y, numpy.diagonal(a, offset, axis1, axis2), -1)


def _average(x: Node, axes: tuple[int, ...], ddof: int = 0) -> Node:
    count = max(math.prod(x.shape[axis] for axis in axes) - ddof, 0)
    return apply(Op.DIVIDE, build.reduce(Op.ADD, x, axes), count)


def _as_float(y: Any, a: Any) -> Node:
    return as_node(a, numpy.promote_types(y.dtype, numpy.float32))


@lowers(numpy.mean)
def _mean(
    y: Any, a: Any, axis: Fixed = None, dtype: Fixed = None, *, keepdims: Fixed = 0
) -> Node | None:
    x = _as_float(y, a)
    return build.cast(_average(x, axes_of(axis, x)), y.dtype) if is_floating(y.dtype) else None


@lowers(numpy.var)
def _var(y: Any, a: Any, axis: Fixed = None, *, ddof: Fixed = 0, keepdims: Fixed = 0) -> Node:
    x = _as_float(y, a)
    deviation = apply(Op.SUBTRACT, x, _average(x, axes_of(axis, x)))
    squares = apply(Op.MULTIPLY, deviation, deviation)
    return build.cast(_average(squares, axes_of(axis, x), ddof), y.dtype)


@lowers(numpy.std)
def _std(y: Any, a: Any, axis: Fixed = None, *, ddof: Fixed = 0, keepdims: Fixed = 0) -> Node:
    return apply(Op.SQRT, _var(y, a, axis, ddof=ddof))


@lowers(numpy.linalg.norm)
def _norm(
    y: Any, x: Any, ord: Fixed = None, axis: Fixed = None, keepdims: Fixed = 0
) -> Node | None:
    if ord is not None:
        return None
    x = as_node(x, y.dtype)
    return apply(Op.SQRT, build.reduce(Op.ADD, apply(Op.MULTIPLY, x, x), axes_of(axis, x)))


def _position(op: Op, y: Any, a: Any, axis: Fixed = None, *, keepdims: Fixed = 0) -> Node:
    """Lower `argmax` or `argmin`: the first index that holds the extreme value or a NaN."""
    x = as_node(a)
    if axis is None or not x.shape:
        x, axis = build.reshape(x, (x.size,)), 0
    (axis,) = axes_of(axis, x)
    is_extreme = apply(Op.EQUAL, x, build.reduce(op, x, [axis]))
    is_found = apply(Op.BITWISE_OR, is_extreme, apply(Op.NOT_EQUAL, x, x))
    n = x.shape[axis]
    indices = build.reshape(build.iota(n), (n,) + (1,) * (len(x.shape) - axis - 1))
    return build.cast(
        build.reduce(Op.MINIMUM, apply(Op.WHERE, is_found, indices, n), [axis]), y.dtype
    )


lowers(numpy.argmax)(functools.partial(_position, Op.MAXIMUM))
lowers(numpy.argmin)(functools.partial(_position, Op.MINIMUM))

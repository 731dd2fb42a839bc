"""Lowering rules for NumPy's functions that create, rearrange and select elements."""

import math
from typing import Any

import numpy

from catenary._src.base.dtypes import is_floating
from catenary._src.base.primitives.barrier import barrier
from catenary._src.base.user_frames import user_line
from catenary._src.compiler import errors
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.build import apply
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.trace.rules.registry import (
    Fixed,
    as_node,
    axes_of,
    broadcast_as_assigned,
    concrete,
    lowers,
)
from catenary._src.compiler.trace.tracer import astype

# Creating and converting


@lowers(astype, numpy.astype)
def _cast(y: Any, x: Any, dtype: Fixed, *_: Fixed, **options: Fixed) -> Node | None:
    return None if options.get("casting") == "same_value" else as_node(x, y.dtype)


@lowers(numpy.copy)
def _copy(y: Any, a: Any, order: Fixed = None, subok: Fixed = None) -> Node:
    return as_node(a)


@lowers(barrier)
def _barrier(y: Any, x: Any, after: Any) -> Node:
    return build.barrier(as_node(x), as_node(after))


@lowers(numpy.array, numpy.asarray, numpy.asanyarray, numpy.ascontiguousarray)
def _array(y: Any, a: Any, dtype: Fixed = None, **_: Fixed) -> Node:
    return as_node(a, y.dtype)


@lowers(numpy.zeros, numpy.empty)
def _zeros(y: Any, *_: Fixed, **__: Fixed) -> Node:
    y[...] = 0
    return build.full(y.shape, 0, y.dtype)


@lowers(numpy.zeros_like, numpy.empty_like)
def _zeros_like(y: Any, a: Any, *_: Fixed, **__: Fixed) -> Node:
    return _zeros(y)


@lowers(numpy.ones_like)
def _ones_like(y: Any, a: Any, *_: Fixed, **__: Fixed) -> Node:
    return build.full(y.shape, 1, y.dtype)


@lowers(numpy.full)
def _full(y: Any, shape: Fixed, fill_value: Any, *_: Fixed, **__: Fixed) -> Node:
    return broadcast_as_assigned(as_node(fill_value, y.dtype), y.shape)


@lowers(numpy.full_like)
def _full_like(y: Any, a: Any, fill_value: Any, *_: Fixed, **__: Fixed) -> Node:
    return _full(y, y.shape, fill_value)


@lowers(numpy.arange)
def _arange(y: Any, *bounds: Fixed, dtype: Fixed = None) -> Node | None:
    if any(type(bound) is not int for bound in bounds):
        return None
    start, step = (0, 1) if len(bounds) == 1 else (bounds[0], (*bounds, 1)[2])
    counter = apply(Op.MULTIPLY, build.iota(y.size), step)
    return build.cast(apply(Op.ADD, counter, start) if start else counter, y.dtype)


# Rearranging


@lowers(numpy.reshape)
def _reshape(y: Any, a: Any, /, shape: Fixed, order: Fixed = "C", copy: Fixed = None) -> Node:
    x, order = as_node(a), (order or "C").upper()
    if order == "K" and len(x.shape) > 1:  # NumPy has no simple rule for this copy
        a._recording.fail(errors.memory_order(user_line()))
    if order == "F" or (order == "A" and concrete(a).flags.fnc):
        flipped = build.reshape(build.permute(x, range(len(x.shape))[::-1]), y.shape[::-1])
        return build.permute(flipped, range(y.ndim)[::-1])
    return x


@lowers(numpy.ravel)
def _ravel(y: Any, a: Any, order: Fixed = "C") -> Node:
    return _reshape(y, a, y.shape, order)


@lowers(numpy.squeeze, numpy.expand_dims, numpy.atleast_1d, numpy.atleast_2d, numpy.transpose)
def _same_elements(y: Any, a: Any, /, axis: Fixed = None) -> Node | None:
    """Handle a NumPy scalar. For an array these functions return views, which need no rule."""
    return as_node(a) if numpy.size(concrete(a)) == 1 and not isinstance(y, tuple) else None


@lowers(numpy.broadcast_to)
def _broadcast_to(y: Any, array: Any, shape: Fixed) -> Node:
    return build.broadcast(as_node(array), y.shape)


@lowers(numpy.concatenate)
def _concatenate(y: Any, arrays: Any, /, axis: Fixed = 0, *, dtype: Fixed = None) -> Node:
    pieces = [as_node(x, y.dtype) for x in arrays]
    if axis is None:
        return build.concatenate([build.reshape(x, (x.size,)) for x in pieces], 0)
    return build.concatenate(pieces, axis % y.ndim)


@lowers(numpy.stack)
def _stack(y: Any, arrays: Any, axis: Fixed = 0, *, dtype: Fixed = None) -> Node:
    axis = axis % y.ndim
    shape = (*y.shape[:axis], 1, *y.shape[axis + 1 :])
    return build.concatenate([build.reshape(as_node(x, y.dtype), shape) for x in arrays], axis)


@lowers(numpy.hstack)
def _hstack(y: Any, tup: Any) -> Node:
    return _concatenate(y, tup, 1 if y.ndim > 1 else None)


@lowers(numpy.vstack)
def _vstack(y: Any, tup: Any) -> Node:
    pieces = [as_node(x, y.dtype) for x in tup]
    rows = [build.reshape(x, (1, x.size)) if len(x.shape) < 2 else x for x in pieces]
    return build.concatenate(rows, 0)


@lowers(numpy.roll)
def _roll(y: Any, a: Any, shift: Fixed, axis: Fixed = None) -> Node:
    x = as_node(a)
    if axis is None:
        x, axis = build.reshape(x, (x.size,)), 0
    for places, along in numpy.broadcast(shift, axis):
        along = int(along) % len(x.shape)
        n = x.shape[along]
        cut = -int(places) % n
        x = build.concatenate(
            [build.narrow(x, along, cut, n - cut), build.narrow(x, along, 0, cut)], along
        )
    return x


@lowers(numpy.pad)
def _pad(
    y: Any, array: Any, pad_width: Fixed, mode: Fixed = "constant", constant_values: Any = 0
) -> Node | None:
    if mode != "constant" or numpy.ndim(constant_values) or isinstance(pad_width, dict):
        return None
    x, inside = as_node(array), View.dense(y.shape)
    for axis, (before, _) in enumerate(numpy.broadcast_to(numpy.asarray(pad_width), (y.ndim, 2))):
        inside = inside.narrow(axis, int(before), x.shape[axis])
    return build.update(build.broadcast(as_node(constant_values, y.dtype), y.shape), inside, x)


@lowers(numpy.tile)
def _tile(y: Any, A: Any, reps: Fixed) -> Node:
    x = as_node(A)
    shape = (1,) * (y.ndim - len(x.shape)) + x.shape
    spaced = build.reshape(x, [m for n in shape for m in (1, n)])
    pairs = zip(y.shape, shape, strict=True)
    return build.broadcast(spaced, tuple(m for total, n in pairs for m in (total // n, n)))


@lowers(numpy.repeat)
def _repeat(y: Any, a: Any, repeats: Fixed, axis: Fixed = None) -> Node | None:
    if numpy.ndim(repeats):
        return None
    x = as_node(a)
    outer = x.size if axis is None or not x.shape else math.prod(x.shape[: axes_of(axis, x)[0] + 1])
    spaced = build.reshape(x, (outer, 1, x.size // outer))
    return build.broadcast(spaced, (outer, int(repeats), x.size // outer))


# Selecting


@lowers(numpy.where)
def _where(y: Any, condition: Any, a: Any, b: Any, /) -> Node:
    return apply(Op.WHERE, as_node(condition, build.BOOL), as_node(a, y.dtype), as_node(b, y.dtype))


@lowers(numpy.clip)
def _clip(
    y: Any, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Node:
    x = as_node(a, y.dtype)
    for op, *bounds in (Op.MAXIMUM, a_min, min), (Op.MINIMUM, a_max, max):
        for bound in bounds:
            x = x if bound is None else apply(op, x, as_node(bound, y.dtype))
    return x


@lowers(numpy.round, numpy.around)
def _round(y: Any, a: Any, decimals: Fixed = 0) -> Node | None:
    x = as_node(a, y.dtype)
    return None if decimals else apply(Op.RINT, x) if is_floating(y.dtype) else x

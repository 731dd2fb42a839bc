"""The functions of `mxnet.nd` that reshape, index, join and sort arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy

import catenary.functions as F
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, Shape
from catenary._src.base.dtypes import is_floating
from catenary.compat._mxnet.base import MXNetError, choose
from catenary.compat._mxnet.ndarray import operator


@operator("reshape", "Reshape", may_share=True)
def reshape(data: Variable, shape: Any, reverse: bool = False) -> Variable:
    codes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    step = -1 if reverse else 1
    try:
        return data.reshape(_expand_codes(codes[::step], data.shape[::step])[::step])
    except IndexError:
        raise MXNetError(f"reshape: {codes} does not fit the shape {data.shape}") from None


def _expand_codes(codes: Shape, old: Shape) -> list[int]:
    """Expand MXNet's reshape codes against the `old` shape.

    0 keeps an axis, -1 is inferred, -2 keeps all remaining axes, -3 merges two axes, and -4 splits
    one axis into the next two codes.
    """
    new: list[int] = []
    todo, rest = list(codes), list(old)
    while todo:
        code = todo.pop(0)
        if code == -2:
            new, rest = new + rest, []
        elif code == -3:
            new.append(rest.pop(0) * rest.pop(0))
        elif code == -4:
            whole, a, b = rest.pop(0), todo.pop(0), todo.pop(0)
            new += [whole // b if a == -1 else a, whole // a if b == -1 else b]
        else:
            new.append(code or rest[0])
            rest = rest[1:]
    return new


@operator("reshape_like")
def reshape_like(lhs: Variable, rhs: Variable) -> Variable:
    return lhs.reshape(rhs.shape)


@operator("flatten", "Flatten")
def flatten(data: Variable) -> Variable:
    return data.reshape(len(data), math.prod(data.shape[1:]))


@operator("transpose")
def transpose(data: Variable, axes: Any = None) -> Variable:
    return F.transpose(data, axes or None)


@operator("swapaxes", "SwapAxis")
def swapaxes(data: Variable, dim1: int = 0, dim2: int = 0) -> Variable:
    return F.swapaxes(data, dim1, dim2)


@operator("moveaxis")
def moveaxis(tensor: Variable, source: Any, destination: Any) -> Variable:
    return F.moveaxis(tensor, source, destination)


@operator("expand_dims")
def expand_dims(data: Variable, axis: int) -> Variable:
    return F.expand_dims(data, axis)


@operator("squeeze")
def squeeze(data: Variable, axis: Any = None) -> Variable:
    return F.squeeze(data, axis)


@operator("broadcast_to")
def broadcast_to(data: Variable, shape: Sequence[int]) -> Variable:
    """Broadcast to `shape`, in which a 0 keeps that axis's length."""
    old = (1,) * (len(shape) - data.ndim) + data.shape
    return F.broadcast_to(data, tuple(n or m for n, m in zip(shape, old, strict=True)))


@operator("broadcast_axis", "broadcast_axes")
def broadcast_axis(data: Variable, axis: Any, size: Any) -> Variable:
    shape = numpy.array(data.shape)
    shape[numpy.array(axis)] = size
    return F.broadcast_to(data, shape.tolist())


@operator("broadcast_like")
def broadcast_like(lhs: Variable, rhs: Variable) -> Variable:
    return F.broadcast_to(lhs, rhs.shape)


@operator("concat", "Concat")
def concat(*data: Variable, dim: int = 1) -> Variable:
    return F.concat(data, dim)


@operator("stack")
def stack(*data: Variable, axis: int = 0) -> Variable:
    return F.stack(data, axis)


@operator("split", "SliceChannel")
def split(data: Variable, num_outputs: int, axis: int = 1, squeeze_axis: bool = False) -> Any:
    pieces = [
        (F.squeeze(x, axis) if squeeze_axis else x) for x in F.split_axis(data, num_outputs, axis)
    ]
    copies = [x * 1 if is_floating(x.dtype) else x.array.copy() for x in pieces]
    return copies if num_outputs > 1 else copies[0]


@operator("slice")
def slice_(data: Variable, begin: Any, end: Any, step: Any = ()) -> Variable:
    steps = step or [None] * len(begin)
    return data[tuple(slice(*bounds) for bounds in zip(begin, end, steps, strict=True))]


@operator("slice_axis")
def slice_axis(data: Variable, axis: int, begin: int, end: int | None) -> Variable:
    return data[(slice(None),) * (axis % data.ndim) + (slice(begin, end),)]


@operator("tile")
def tile(data: Variable, reps: Any) -> Variable:
    return F.tile(data, reps)


@operator("repeat")
def repeat(data: Variable, repeats: int, axis: int | None = None) -> Variable:
    return F.repeat(data, repeats, axis)


@operator("flip", "reverse")
def flip(data: Variable, axis: Any) -> Variable:
    axes = numpy.lib.array_utils.normalize_axis_tuple(axis, data.ndim)
    return data[tuple(slice(None, None, -1 if i in axes else 1) for i in range(data.ndim))]


@operator("pad", "Pad")
def pad(data: Variable, mode: str, pad_width: Sequence[int], constant_value: float = 0) -> Variable:
    """Pad an array. `pad_width` is flat: before and after axis 0, then axis 1, and so on."""
    widths = list(zip(pad_width[::2], pad_width[1::2], strict=True))
    if mode == "constant":
        return F.pad(data, widths, mode, constant_values=constant_value)
    if mode not in ("edge", "reflect"):
        raise MXNetError(f"mode is 'constant', 'edge' or 'reflect', not {mode!r}")
    return F.pad(data, widths, mode)


def positions(indices: Variable, length: int, mode: str) -> Array:
    """Convert indices, which may be floats, to ints. `mode` clips or wraps them to `length`."""
    whole = indices.array.astype(numpy.int64)
    if mode not in ("clip", "wrap", "raise"):
        raise MXNetError(f"mode is 'clip', 'wrap' or 'raise', not {mode!r}")
    return (
        whole.clip(0, length - 1) if mode == "clip" else whole % length if mode == "wrap" else whole
    )


@operator("take")
def take(a: Variable, indices: Variable, axis: int = 0, mode: str = "clip") -> Variable:
    return a[(slice(None),) * (axis % a.ndim) + (positions(indices, a.shape[axis], mode),)]


@operator("pick")
def pick(
    data: Variable, index: Variable, axis: int = -1, keepdims: bool = False, mode: str = "clip"
) -> Variable:
    """Select one element along `axis` at each position, as given by `index`."""
    axis %= data.ndim
    shape = (*data.shape[:axis], 1, *data.shape[axis + 1 :])
    picked = positions(index, data.shape[axis], mode).reshape(shape)
    numbers = data.xp.arange(data.shape[axis]).reshape((-1,) + (1,) * (data.ndim - axis - 1))
    nothing = data.xp.zeros(data.shape, data.dtype)
    return F.sum(F.where(numbers == picked, data, nothing), axis, keepdims)


@operator("gather_nd")
def gather_nd(data: Variable, indices: Variable) -> Variable:
    """Gather elements by coordinates: row `i` of `indices` indexes axis `i` of `data`."""
    return data[tuple(indices.array.astype(numpy.int64))]


@operator("SequenceMask")
def sequence_mask(
    data: Variable,
    sequence_length: Variable | None = None,
    use_sequence_length: bool = False,
    value: float = 0,
    axis: int = 0,
) -> Variable:
    """Fill `value` past each sequence's end. Time is on `axis`, 0 or 1; the batch on the other."""
    if not use_sequence_length:
        return F.identity(data)
    if sequence_length is None or axis not in (0, 1):
        raise MXNetError("SequenceMask needs a sequence_length, and an axis of 0 or 1")
    inside = data.xp.arange(data.shape[axis])[:, None] < sequence_length.array.astype(numpy.int64)
    inside = (inside.T if axis else inside).reshape(data.shape[:2] + (1,) * (data.ndim - 2))
    return F.where(inside, data, data.xp.full(data.shape, value, data.dtype))


@operator("one_hot")
def one_hot(
    indices: Variable, depth: int, on_value: float = 1, off_value: float = 0, dtype: Any = "float32"
) -> Array:
    is_on = indices.array.astype(numpy.int64)[..., None] == indices.xp.arange(depth)
    return indices.xp.where(is_on, on_value, off_value).astype(dtype)


def _order(data: Variable, axis: int, is_ascend: bool) -> Array:
    """Return the indices of a stable sort of `data`, ascending or descending."""
    if is_ascend:
        return numpy.argsort(data.array, axis, kind="stable")
    backwards = numpy.argsort(numpy.flip(data.array, axis), axis, kind="stable")
    return data.shape[axis] - 1 - numpy.flip(backwards, axis)


def _along(data: Variable, order: Array, axis: int) -> Variable:
    grid = list(numpy.indices(data.shape, sparse=True))
    grid[axis] = order
    return data[tuple(grid)]


@operator("argsort")
def argsort(
    data: Variable, axis: int = -1, is_ascend: bool = True, dtype: Any = "float32"
) -> Array:
    return _order(data, axis, is_ascend).astype(dtype)


@operator("sort")
def sort(data: Variable, axis: int = -1, is_ascend: bool = True) -> Variable:
    return _along(data, _order(data, axis, is_ascend), axis)


@operator("topk")
def topk(
    data: Variable,
    axis: int = -1,
    k: int = 1,
    ret_typ: str = "indices",
    is_ascend: bool = False,
    dtype: Any = "float32",
) -> Any:
    """Select the `k` largest along `axis`, or smallest if `is_ascend`. `k < 1` selects all."""
    if k > data.shape[axis]:
        raise MXNetError(f"topk: k is {k}, but axis {axis} of {data.shape} is shorter")
    order = _order(data, axis, is_ascend)
    count = k if k > 0 else data.shape[axis]
    first = order.take(numpy.arange(count), axis)
    results = {
        "indices": lambda: first.astype(dtype),
        "value": lambda: _along(data, first, axis),
        "both": lambda: [_along(data, first, axis), first.astype(dtype)],
        "mask": lambda: (numpy.argsort(order, axis) < count).astype(data.dtype),
    }
    return choose(results, "ret_typ", ret_typ)()


@operator("zeros_like")
def zeros_like(data: Variable) -> Array:
    return data.xp.zeros_like(data.array)


@operator("ones_like")
def ones_like(data: Variable) -> Array:
    return data.xp.ones_like(data.array)

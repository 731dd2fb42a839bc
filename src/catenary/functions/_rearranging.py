"""Moving, repeating and picking out the elements of one array."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy
from numpy.typing import DTypeLike

from catenary._autograd.families import Fixed, Linear
from catenary._autograd.type_check import invalid
from catenary._autograd.variable import Variable
from catenary._backend import tracing
from catenary._backend.arrays import Array, Shape
from catenary._backend.config import config
from catenary._backend.devices import Device, get_device
from catenary.functions._casting import as_dtype
from catenary.functions._indexing import along, get_item, scatter
from catenary.functions._operands import (
    Operand,
    common_shape,
    integers,
    one_axis,
    some_axes,
    typed,
    variable,
    with_ndim,
)
from catenary.functions._shape import Transpose, broadcast_to, own_node, reshaped


class Copy(Linear):
    _keeps_kinks = True

    def compute(self, x: Array) -> Array:
        return x.copy()

    def transpose(self, gy: Variable) -> Variable:
        return gy


class Send(Linear):
    """A copy on another device."""

    _stays_on_device = False

    def __init__(self, source: Device, target: Device) -> None:
        self.source, self.target = source, target

    def compute(self, x: Array) -> Array:
        return self.target.send_array(x)

    def transpose(self, gy: Variable) -> Variable:
        return Send(self.target, self.source)(gy)


def copy(x: Operand, dst: Any) -> Variable:
    """`x` in new memory on the device `dst`, such as -1 or '@numpy'. Gradients flow back."""
    target, x = get_device(dst), variable("copy", x)
    return Copy()(x) if x.device == target else Send(x.device, target)(x)


def cast(x: Operand, typ: DTypeLike) -> Variable:
    """`x` in the dtype `typ`. Gradients flow between floating-point dtypes only."""
    return own_node(as_dtype(x, typ), x)


def broadcast(*args: Operand) -> Any:
    """The arguments broadcast to one shape: a Variable for one, and otherwise a tuple."""
    xs = [variable("broadcast", x) for x in args]
    if not xs:
        raise invalid("broadcast", "there is nothing to broadcast")
    shape = xs[0].shape
    for x in xs:
        shape = common_shape("broadcast", shape, x.shape)
    ys = tuple([broadcast_to(x, shape) for x in xs])
    return ys if len(ys) > 1 else ys[0]


def flip(x: Operand, axis: int) -> Variable:
    """`x` reversed along an axis."""
    x = variable("flip", x)
    return along(x, one_axis("flip", axis, x.ndim), slice(None, None, -1))


def fliplr(a: Operand) -> Variable:
    """`a` reversed along its second axis."""
    return flip(with_ndim("fliplr", typed("fliplr", a, role="a"), 2), 1)


def flipud(a: Operand) -> Variable:
    """`a` reversed along its first axis."""
    return flip(with_ndim("flipud", typed("flipud", a, role="a"), 1), 0)


def _moved(x: Variable, sources: Sequence[int], places: Sequence[int]) -> Variable:
    placed = dict(zip(places, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return Transpose(tuple([placed[i] if i in placed else next(others) for i in range(x.ndim)]))(x)


def moveaxis(x: Operand, source: int | Sequence[int], destination: int | Sequence[int]) -> Variable:
    """`x` with the axes `source` at the places `destination`. The others keep their order."""
    x = typed("moveaxis", x)
    sources, places = (some_axes("moveaxis", integers(a), x.ndim) for a in (source, destination))
    if len(sources) != len(places):
        raise ValueError(f"moveaxis: {source} and {destination} name different numbers of axes")
    return _moved(x, sources, places)


def rollaxis(x: Operand, axis: int, start: int = 0) -> Variable:
    """`x` with `axis` moved to just before the axis that is now `start`, which may be `x.ndim`."""
    x = variable("rollaxis", x)
    axis = one_axis("rollaxis", axis, x.ndim)
    if start != x.ndim:
        start = one_axis("rollaxis", start, x.ndim)
    return _moved(x, [axis], [start - 1 if axis < start else start])


def diagonal(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Variable:
    """The elements `[i, i + offset]` of two axes, along a last axis that replaces both."""
    x, offset = variable("diagonal", x), operator.index(offset)
    x = _moved(x, some_axes("diagonal", (axis1, axis2), x.ndim), [x.ndim - 2, x.ndim - 1])
    *batch, rows, columns = x.shape
    row, column = max(-offset, 0), max(offset, 0)
    count, step = max(min(rows - row, columns - column), 0), columns + 1
    first = row * columns + column
    return reshaped(x, (*batch, rows * columns))[..., first : first + count * step : step]


def _counts(name: str, counts: int | Sequence[int]) -> tuple[int, ...]:
    counts = integers(counts)
    if min(counts, default=0) < 0:
        raise ValueError(f"{name}: a count must not be negative: {counts}")
    return counts


def tile(x: Operand, reps: int | Sequence[int]) -> Variable:
    """The whole of `x`, repeated `reps` times along each of its last axes, as by `numpy.tile`."""
    x, reps = variable("tile", x), _counts("tile", reps)
    shape = (1,) * (len(reps) - x.ndim) + x.shape
    pairs = list(zip((1,) * (x.ndim - len(reps)) + reps, shape, strict=True))
    spaced = reshaped(x, tuple([m for n in shape for m in (1, n)]))
    filled = broadcast_to(spaced, [m for pair in pairs for m in pair])
    return _fresh(filled, tuple([count * n for count, n in pairs]))


def repeat(x: Operand, repeats: int | Sequence[int], axis: int | None = None) -> Variable:
    """Each element of `x` repeated in place, as by `numpy.repeat`.

    Args:
        x: The values.
        repeats: One count for all, or one for each position along the axis.
        axis: The axis. With None, `x` is flattened first.
    """
    x, counts = variable("repeat", x), _counts("repeat", repeats)
    if axis is None or not x.ndim:
        x = reshaped(x, (x.size,))
    axis = one_axis("repeat", axis or 0, x.ndim)
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if len(counts) == 1:
        filled = broadcast_to(reshaped(x, (*before, n, 1, *after)), (*before, n, *counts, *after))
        return _fresh(filled, (*before, n * counts[0], *after))
    if len(counts) != n:
        raise ValueError(f"repeat: there are {len(counts)} counts for an axis of length {n}")
    return along(x, axis, numpy.repeat(numpy.arange(n), numpy.array(counts, numpy.intp)))


def _fresh(broadcast: Variable, shape: Shape) -> Variable:
    """A broadcast view, reshaped into memory that can be written to."""
    return reshaped(Copy()(broadcast), shape)


def permutate(x: Operand, indices: Operand, axis: int = 0, inv: bool = False) -> Variable:
    """`x` reordered along an axis, so that `y[i] = x[indices[i]]`; with `inv`, the other way.

    Raises:
        ValueError: With `inv` or in debug mode, `indices` does not name each position once.
    """
    x, indices = variable("permutate", x), typed("permutate", indices, "iu", "indices")
    axis = one_axis("permutate", axis, x.ndim)
    if indices.ndim != 1:
        raise invalid("permutate", f"indices must be a vector, but has the shape {indices.shape}")
    if not inv and not config.debug:
        return along(x, axis, indices)
    n, xp = x.shape[axis], x.xp

    def invert(indices: Array) -> Array:
        inverse = xp.full(n, -1)
        if len(indices) == n and tracing.expect(((indices >= -n) & (indices < n)).all()):
            inverse[indices] = xp.arange(n)
        if len(indices) != n or not tracing.expect((inverse >= 0).all()):
            raise ValueError(f"permutate: {indices} does not name each of {n} positions once")
        return inverse

    inverse = Fixed(invert)(indices)
    return along(x, axis, inverse if inv else indices)


def select_item(x: Operand, t: Operand) -> Variable:
    """`x[i, t[i]]` for each row `i` of a matrix.

    Raises:
        IndexError: An element of `t` is out of range.
    """
    x, t = variable("select_item", x), typed("select_item", t, "iu", "t")
    if x.ndim != 2 or t.shape != x.shape[:1]:
        problem = f"t, of shape {t.shape}, must have one index for each row of a matrix: {x.shape}"
        raise invalid("select_item", problem)
    return get_item(x, (numpy.arange(len(x)), t))


def scatter_add(a: Operand, slices: Any, b: Operand) -> Variable:
    """`a`, with `b` added to `a[slices]`. A position that is named twice gets both values.

    >>> scatter_add(numpy.zeros(3), [0, 0, 2], numpy.array([1.0, 2.0, 4.0]))
    variable([3., 0., 4.])
    """
    a, b = variable("scatter_add", a), variable("scatter_add", b)
    shape = get_item(a.array, slices).shape
    if b.shape != shape:
        raise ValueError(f"scatter_add: a[slices] has the shape {shape}, but b has {b.shape}")
    if not numpy.can_cast(b.dtype, a.dtype, "same_kind"):
        raise invalid("scatter_add", f"b, of {b.dtype}, would lose its value as {a.dtype}")
    return a + scatter(as_dtype(b, a.dtype), slices, a.shape)

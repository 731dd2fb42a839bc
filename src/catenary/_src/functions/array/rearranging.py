"""Functions that copy, cast, reorder, repeat or select the elements of an array."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy
from numpy.typing import DTypeLike

from catenary._src.autograd.families import Fixed, Linear
from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, Shape
from catenary._src.base.config import config
from catenary._src.base.devices import Device, get_device
from catenary._src.base.dtypes import is_integral
from catenary._src.base.tracing_hooks import tracing
from catenary._src.functions.array.indexing import along, get_item, scatter
from catenary._src.functions.array.shape import Transpose, broadcast_to, distinct_from, reshaped
from catenary._src.functions.math.casting import as_dtype
from catenary._src.functions.operands import (
    Operand,
    common_shape,
    integers,
    one_axis,
    some_axes,
    typed,
    variable,
    with_ndim,
)


class Copy(Linear):
    moves_elements = True

    def compute(self, x: Array) -> Array:
        return x.copy()

    def transpose(self, gy: Variable) -> Variable:
        return gy


class Send(Linear):
    """A copy to another device."""

    stays_on_device = False

    def __init__(self, source: Device, target: Device) -> None:
        self.source, self.target = source, target

    def compute(self, x: Array) -> Array:
        return self.target.send_array(x)

    def transpose(self, gy: Variable) -> Variable:
        return Send(self.target, self.source)(gy)


def copy(x: Operand, dst: Any) -> Variable:
    """Copy an array to new memory on a device. The gradient flows back to the source device.

    Args:
        x: Input of any dtype.
        dst: The destination, as a device or a specifier such as -1 or "@numpy".

    Returns:
        A Variable on `dst` with the values of `x`.
    """
    target, x = get_device(dst), variable("copy", x)
    return Copy()(x) if x.device == target else Send(x.device, target)(x)


def cast(x: Operand, typ: DTypeLike) -> Variable:
    """Convert an array to another dtype. Gradients flow only between floating-point dtypes.

    Args:
        x: Input of any dtype.
        typ: The new dtype.

    Returns:
        A Variable with the shape of `x` and the dtype `typ`.
    """
    return distinct_from(as_dtype(x, typ), x)


def broadcast(*args: Operand) -> Any:
    """Broadcast arrays against each other, by NumPy's rules.

    Args:
        args: One or more arrays of any dtypes.

    Returns:
        A tuple of Variables of the common shape, or a single Variable for a single argument.
    """
    xs = [variable("broadcast", x) for x in args]
    if not xs:
        raise invalid("broadcast", "there is nothing to broadcast")
    shape = xs[0].shape
    for x in xs:
        shape = common_shape("broadcast", shape, x.shape)
    ys = tuple([broadcast_to(x, shape) for x in xs])
    return ys if len(ys) > 1 else ys[0]


def flip(x: Operand, axis: int) -> Variable:
    """Reverse the order of the elements along an axis.

    Args:
        x: Input of any dtype.
        axis: Axis to reverse.

    Returns:
        A Variable with the shape of `x`.
    """
    x = variable("flip", x)
    return along(x, one_axis("flip", axis, x.ndim), slice(None, None, -1))


def fliplr(a: Operand) -> Variable:
    """Reverse `a` along axis 1, like `a[:, ::-1]`. The input needs at least two axes."""
    return flip(with_ndim("fliplr", variable("fliplr", a), 2), 1)


def flipud(a: Operand) -> Variable:
    """Reverse `a` along axis 0, like `a[::-1]`. The input needs at least one axis."""
    return flip(with_ndim("flipud", variable("flipud", a), 1), 0)


def _moved(x: Variable, sources: Sequence[int], places: Sequence[int]) -> Variable:
    placed = dict(zip(places, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return Transpose(tuple([placed[i] if i in placed else next(others) for i in range(x.ndim)]))(x)


def moveaxis(x: Operand, source: int | Sequence[int], destination: int | Sequence[int]) -> Variable:
    """Move axes to new positions, as `numpy.moveaxis` does. The other axes keep their order.

    Args:
        x: Input of any dtype.
        source: Axis or axes to move.
        destination: New position of each axis in `source`.

    Returns:
        `x` with its axes permuted.
    """
    x = variable("moveaxis", x)
    sources, places = (some_axes("moveaxis", integers(a), x.ndim) for a in (source, destination))
    if len(sources) != len(places):
        raise ValueError(f"moveaxis: {source} and {destination} name different numbers of axes")
    return _moved(x, sources, places)


def rollaxis(x: Operand, axis: int, start: int = 0) -> Variable:
    """Move one axis to lie before another, as `numpy.rollaxis` does.

    Args:
        x: Input of any dtype.
        axis: Axis to move.
        start: Axis of `x` to place it before. The default, 0, moves it to the front, and `x.ndim`
            moves it to the end.

    Returns:
        `x` with its axes permuted.
    """
    x = variable("rollaxis", x)
    axis = one_axis("rollaxis", axis, x.ndim)
    if start != x.ndim:
        start = one_axis("rollaxis", start, x.ndim)
    return _moved(x, [axis], [start - 1 if axis < start else start])


def diagonal(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Variable:
    """Take the elements `[i, i + offset]` of two axes, as `numpy.diagonal` does.

    Args:
        x: Input of any dtype, with at least two axes.
        offset: Distance from the main diagonal: positive above it, and negative below.
        axis1: Axis of the rows.
        axis2: Axis of the columns.

    Returns:
        A Variable without `axis1` and `axis2`, and with the diagonal along a new last axis.
    """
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
    """Repeat a whole array along each axis, as `numpy.tile` does.

    Args:
        x: Input of any dtype.
        reps: Number of copies along each axis. The shorter of `reps` and `x.shape` is padded with
            leading ones.

    Returns:
        A Variable whose shape is the elementwise product of the two.

    Example:
        >>> F.tile(numpy.array([1.0, 2.0]), 2)
        variable([1., 2., 1., 2.])
    """
    x, reps = variable("tile", x), _counts("tile", reps)
    shape = (1,) * (len(reps) - x.ndim) + x.shape
    pairs = list(zip((1,) * (x.ndim - len(reps)) + reps, shape, strict=True))
    spaced = reshaped(x, tuple([m for n in shape for m in (1, n)]))
    filled = broadcast_to(spaced, [m for pair in pairs for m in pair])
    return _writable_copy(filled, tuple([count * n for count, n in pairs]))


def repeat(x: Operand, repeats: int | Sequence[int], axis: int | None = None) -> Variable:
    """Repeat each element consecutively along an axis, as `numpy.repeat` does.

    Args:
        x: Input of any dtype.
        repeats: One count for all elements, or one for each position along `axis`.
        axis: Axis to repeat along. The default, None, flattens `x` first.

    Returns:
        A Variable whose length along `axis` is the total of the counts.

    Example:
        >>> F.repeat(numpy.array([1.0, 2.0]), 2)
        variable([1., 1., 2., 2.])
    """
    x, counts = variable("repeat", x), _counts("repeat", repeats)
    if axis is None or not x.ndim:
        x = reshaped(x, (x.size,))
    axis = one_axis("repeat", axis or 0, x.ndim)
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if len(counts) == 1:
        filled = broadcast_to(reshaped(x, (*before, n, 1, *after)), (*before, n, *counts, *after))
        return _writable_copy(filled, (*before, n * counts[0], *after))
    if len(counts) != n:
        raise ValueError(f"repeat: there are {len(counts)} counts for an axis of length {n}")
    return along(x, axis, numpy.repeat(numpy.arange(n), numpy.array(counts, numpy.intp)))


def _writable_copy(broadcast: Variable, shape: Shape) -> Variable:
    """Copy a read-only broadcast view into writable memory of the given shape."""
    return reshaped(Copy()(broadcast), shape)


def permutate(x: Operand, indices: Operand, axis: int = 0, inv: bool = False) -> Variable:
    """Reorder an array along an axis by a permutation, so that `y[i] = x[indices[i]]`.

    Args:
        x: Input of any dtype.
        indices: Integer permutation, of shape `(x.shape[axis],)`.
        axis: Axis to reorder, 0 by default.
        inv: Apply the inverse permutation, so that `y[indices[i]] = x[i]`.

    Returns:
        A Variable with the shape of `x`.

    Raises:
        ValueError: `indices` is not a permutation. This is checked only with `inv` or in debug
            mode.
    """
    x, indices = variable("permutate", x), typed("permutate", indices, is_integral, "indices")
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
    """Select one element from each row of a matrix.

    Args:
        x: Matrix of shape `(batch, n)` and any dtype.
        t: Integer column indices, of shape `(batch,)`.

    Returns:
        `y` of shape `(batch,)`, with `y[i] = x[i, t[i]]`.

    Raises:
        IndexError: An element of `t` is out of range.

    Example:
        >>> F.select_item(numpy.array([[1.0, 2.0], [3.0, 4.0]]), numpy.array([1, 0]))
        variable([2., 3.])
    """
    x, t = variable("select_item", x), typed("select_item", t, is_integral, "t")
    if x.ndim != 2 or t.shape != x.shape[:1]:
        problem = f"t, of shape {t.shape}, must have one index for each row of a matrix: {x.shape}"
        raise invalid("select_item", problem)
    return get_item(x, (numpy.arange(len(x)), t))


def scatter_add(a: Operand, slices: Any, b: Operand) -> Variable:
    """Return a copy of `a` with `b` added to `a[slices]`. Repeated indices accumulate.

    Args:
        a: Array to add to. It is not modified.
        slices: Any index that `F.get_item` accepts.
        b: Values to add, with exactly the shape of `a[slices]`. They are cast to the dtype of `a`.

    Returns:
        A Variable with the shape and dtype of `a`.

    Example:
        >>> F.scatter_add(numpy.zeros(3), [0, 0, 2], numpy.array([1.0, 2.0, 4.0]))
        variable([3., 0., 4.])
    """
    a, b = variable("scatter_add", a), variable("scatter_add", b)
    shape = get_item(a.array, slices).shape
    if b.shape != shape:
        raise ValueError(f"scatter_add: a[slices] has the shape {shape}, but b has {b.shape}")
    if not numpy.can_cast(b.dtype, a.dtype, "same_kind"):
        raise invalid("scatter_add", f"b, of {b.dtype}, would lose its value as {a.dtype}")
    return a + scatter(as_dtype(b, a.dtype), slices, a.shape)

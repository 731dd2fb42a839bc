"""Indexing, its transpose (scatter-add), and embedding lookup."""

import itertools
import operator
from typing import Any

import numpy

from catenary._src.autograd.families import Fixed, Linear
from catenary._src.autograd.internals import raw_array
from catenary._src.autograd.reverse.accumulation import PartialRead
from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, Shape, get_array_module, is_array
from catenary._src.base.devices import CPU, check_devices
from catenary._src.base.dtypes import SINGLE, is_boolean, is_half, is_integral
from catenary._src.base.primitives.scatters import add_scattered
from catenary._src.base.primitives.sums import add_at
from catenary._src.base.tracing_hooks import tracing
from catenary._src.functions.array.shape import expand_dims
from catenary._src.functions.math.selection import drop
from catenary._src.functions.operands import Operand, typed, variable

#: Placeholder for an array within an index pattern. The array itself is an input of the node.
_ARRAY = object()


class Indexed(Linear):
    def __init__(self, pattern: tuple[Any, ...], shape: Shape) -> None:
        self.pattern = pattern
        self.shape = shape  # of the array that is indexed
        self._input_indexes = range(1, 1 + sum([item is _ARRAY for item in pattern]))

    def index(self, arrays: tuple[Array, ...]) -> tuple[Any, ...]:
        remaining = iter(arrays)
        return tuple([next(remaining) if item is _ARRAY else item for item in self.pattern])


class GetItem(Indexed, PartialRead):
    moves_elements = True

    def compute(self, x: Array, *arrays: Array) -> Array:
        return x[self.index(arrays)]

    def transpose(self, gy: Variable) -> Variable:
        return Scatter(self.pattern, self.shape)(gy, *self.get_retained_inputs())

    def add_transpose(self, total: Array, gy: Array) -> None:
        add_scattered(total, self.index(tuple(self._retained_inputs)), gy)


class Scatter(Indexed):
    """The transpose of `GetItem`: add the first input into an array of zeros, at the index."""

    _makes_zeros = True

    def compute(self, values: Array, *arrays: Array) -> Array:
        if arrays and is_half(values.dtype):
            return self.compute(values.astype(SINGLE), *arrays).astype(values.dtype)
        y = get_array_module(values).zeros(self.shape, values.dtype)
        if arrays:
            add_at(y, self.index(arrays), values)
        else:
            y[self.pattern] = values
        return y

    def transpose(self, gy: Variable) -> Variable:
        return GetItem(self.pattern, self.shape)(gy, *self.get_retained_inputs())


def get_item(x: Operand, slices: Any) -> Variable:
    """Index an array by NumPy's rules. `x[slices]` on a Variable calls this function.

    An element that is selected several times receives the sum of the gradients.

    Args:
        x: Input of any shape and dtype.
        slices: An integer, a slice, None, an ellipsis, an integer or boolean array (or list, or
            Variable), or a tuple of these.

    Returns:
        The selected elements, with the shape that NumPy would give.

    Raises:
        IndexError: An index is out of range.

    Example:
        >>> F.get_item(numpy.array([1.0, 2.0, 3.0]), [2, 0])
        variable([3., 1.])
    """
    x = variable("get_item", x)
    pattern, arrays = _parsed(slices)
    return GetItem(pattern, x.shape)(x, *_for_device(x, x.shape, pattern, arrays))


def scatter(values: Variable, slices: Any, shape: Shape) -> Variable:
    """Zeros of `shape`, with `values` added at `slices`: the transpose of `get_item`."""
    pattern, arrays = _parsed(slices)
    return Scatter(pattern, shape)(values, *_for_device(values, shape, pattern, arrays))


def _parsed(slices: Any) -> tuple[tuple[Any, ...], list[Variable]]:
    """Split an index into a pattern with `_ARRAY` placeholders, and the arrays that fill them."""
    pattern, arrays = [], []
    for item in slices if isinstance(slices, tuple) else (slices,):
        if isinstance(item, list | tuple | range):
            item = numpy.array(item)
            item = item if item.size else item.astype(numpy.intp)
        if isinstance(item, Variable) or is_array(item):
            arrays.append(variable("get_item", item))
            item = _ARRAY
        elif isinstance(item, numpy.integer):
            item = operator.index(item)
        elif type(item) is slice:  # convert array bounds to ints, since the user may mutate them
            bounds = item.start, item.stop, item.step
            item = slice(*[operator.index(x) if is_array(x) else x for x in bounds])
        pattern.append(item)
    return tuple(pattern), arrays


def _for_device(
    x: Variable, shape: Shape, pattern: tuple[Any, ...], arrays: list[Variable]
) -> list[Variable]:
    """Move the index arrays to the device of `x`.

    CuPy silently wraps an index that is out of range. So for a GPU, first index a dummy NumPy array
    with the smallest and largest indices, which raises `IndexError` if one is out of range.
    """
    if not arrays or (device := x.device) is CPU:
        return arrays
    if gpu.is_gpu_array(raw_array(x)) and tracing.current() is None:
        spans = [_extremes(raw_array(index)) for index in arrays]
        for end in 0, 1:
            remaining = iter(spans)
            parts = [next(remaining)[end] if item is _ARRAY else [item] for item in pattern]
            numpy.broadcast_to(False, shape)[tuple(itertools.chain(*parts))]
    return [wrap(device.send(raw_array(index))) for index in arrays]


def _extremes(index: Array) -> list[list[Any]]:
    """Return two basic-index replacements for an index array: its minimum and its maximum."""
    if not is_integral(index.dtype) or not index.size:
        return [[slice(None)] * (index.ndim if is_boolean(index.dtype) else 1)] * 2
    return numpy.stack([index.min(), index.max()]).reshape(2, 1).tolist()


def embed_id(x: Operand, W: Operand, ignore_label: int | None = None) -> Variable:
    """Look up rows of an embedding matrix.

    Args:
        x: Integer ids of any shape. A negative id counts from the last row.
        W: Embedding matrix of shape `(vocabulary, features)`.
        ignore_label: Optional id, such as that of padding, which gives a row of zeros.

    Returns:
        The rows `W[x]`, of shape `(*x.shape, features)`.

    Raises:
        IndexError: An id is out of range.

    Example:
        >>> F.embed_id(numpy.array([1, -1]), numpy.array([[1.0, 2.0], [3.0, 4.0]]), ignore_label=-1)
        variable([[3., 4.],
                  [0., 0.]])
    """
    ids, W = typed("embed_id", x, is_integral), typed("embed_id", W, role="W")
    if W.ndim != 2:
        raise invalid("embed_id", f"W must be a matrix, but has the shape {W.shape}")
    if ignore_label is None:
        return get_item(W, ids)
    check_devices("embed_id", [ids.array, W.array])
    ignored = Fixed(lambda ids: ids == ignore_label)(ids)
    ids = drop(ignored, ids)
    return drop(expand_dims(ignored, -1), get_item(W, ids))


def along(x: Variable, axis: int, index: Any) -> Variable:
    """Index `x` along one non-negative axis."""
    return get_item(x, (*[slice(None)] * axis, index))

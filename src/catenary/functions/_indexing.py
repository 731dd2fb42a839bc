"""Reading elements by index."""

import itertools
import operator
from typing import Any

import numpy

from catenary._autograd.families import Fixed, Linear
from catenary._autograd.type_check import invalid
from catenary._autograd.variable import Variable, wrap
from catenary._backend import gpu, tracing
from catenary._backend.arrays import Array, Shape, get_array_module, is_array
from catenary._backend.devices import CPU, check_devices
from catenary._backend.sums import add_at
from catenary.functions._casting import HALF, SINGLE
from catenary.functions._operands import Operand, typed, variable
from catenary.functions._selection import drop
from catenary.functions._shape import expand_dims

#: Marks the place in an index of an array, which is an input of the node.
_ARRAY = object()


class Indexed(Linear):
    def __init__(self, pattern: tuple[Any, ...], shape: Shape) -> None:
        self.pattern = pattern
        self.shape = shape  # of the array that is indexed
        self._input_indexes = range(1, 1 + sum([item is _ARRAY for item in pattern]))

    def index(self, arrays: tuple[Array, ...]) -> tuple[Any, ...]:
        remaining = iter(arrays)
        return tuple([next(remaining) if item is _ARRAY else item for item in self.pattern])


class GetItem(Indexed):
    _keeps_kinks = True

    def compute(self, x: Array, *arrays: Array) -> Array:
        return x[self.index(arrays)]

    def transpose(self, gy: Variable) -> Variable:
        return Scatter(self.pattern, self.shape)(gy, *self.get_retained_inputs())


class Scatter(Indexed):
    """Zeros, with the first input added at the index."""

    _makes_zeros = True

    def compute(self, values: Array, *arrays: Array) -> Array:
        if arrays and values.dtype == HALF:
            return self.compute(values.astype(SINGLE), *arrays).astype(HALF)
        y = get_array_module(values).zeros(self.shape, values.dtype)
        if arrays:
            add_at(y, self.index(arrays), values)
        else:
            y[self.pattern] = values
        return y

    def transpose(self, gy: Variable) -> Variable:
        return GetItem(self.pattern, self.shape)(gy, *self.get_retained_inputs())


def get_item(x: Operand, slices: Any) -> Variable:
    """`x[slices]`, by NumPy's rules. An element that is read twice gets both gradients.

    Raises:
        IndexError: An index is out of range.
    """
    x = variable("get_item", x)
    pattern, arrays = _parsed(slices)
    return GetItem(pattern, x.shape)(x, *_for_device(x, x.shape, pattern, arrays))


def scatter(values: Variable, slices: Any, shape: Shape) -> Variable:
    """Zeros of `shape`, with `values` added at `slices`: the transpose of `get_item`."""
    pattern, arrays = _parsed(slices)
    return Scatter(pattern, shape)(values, *_for_device(values, shape, pattern, arrays))


def _parsed(slices: Any) -> tuple[tuple[Any, ...], list[Variable]]:
    """An index as its pattern and its arrays."""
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
        elif type(item) is slice:  # a bound may be an array, which the user may change
            bounds = item.start, item.stop, item.step
            item = slice(*[operator.index(x) if is_array(x) else x for x in bounds])
        pattern.append(item)
    return tuple(pattern), arrays


def _for_device(
    x: Variable, shape: Shape, pattern: tuple[Any, ...], arrays: list[Variable]
) -> list[Variable]:
    """The arrays of an index, on the device of `x`.

    CuPy would wrap a number that is out of range round, so NumPy first tries the extremes.
    """
    if not arrays or (device := x.device) is CPU:
        return arrays
    if gpu.is_gpu_array(x._array) and tracing.current() is None:
        spans = [_extremes(index._array) for index in arrays]
        for end in 0, 1:
            remaining = iter(spans)
            parts = [next(remaining)[end] if item is _ARRAY else [item] for item in pattern]
            numpy.broadcast_to(False, shape)[tuple(itertools.chain(*parts))]
    return [wrap(device.send(index._array)) for index in arrays]


def _extremes(index: Array) -> list[list[Any]]:
    """The parts of a basic index that stand for the least of an array, and for the greatest."""
    if index.dtype.kind not in "iu" or not index.size:
        return [[slice(None)] * (index.ndim if index.dtype.kind == "b" else 1)] * 2
    return numpy.stack([index.min(), index.max()]).reshape(2, 1).tolist()


def embed_id(x: Operand, W: Operand, ignore_label: int | None = None) -> Variable:
    """The rows of `W` that the ids `x` name, with the shape `x.shape + (W.shape[1],)`.

    Args:
        x: Integer ids. A negative one counts from the last row.
        W: One row for each id.
        ignore_label: An id that gives a row of zeros.

    Raises:
        IndexError: An id is out of range.
    """
    ids, W = typed("embed_id", x, "iu"), typed("embed_id", W, role="W")
    if W.ndim != 2:
        raise invalid("embed_id", f"W must be a matrix, but has the shape {W.shape}")
    if ignore_label is None:
        return get_item(W, ids)
    check_devices("embed_id", [ids.array, W.array])
    ignored = Fixed(lambda ids: ids == ignore_label)(ids)
    ids = drop(ignored, ids)
    return drop(expand_dims(ignored, -1), get_item(W, ids))


def along(x: Variable, axis: int, index: Any) -> Variable:
    """`x` indexed along one axis, which is counted from the front."""
    return get_item(x, (*[slice(None)] * axis, index))

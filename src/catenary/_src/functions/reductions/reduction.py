"""Reductions along axes: sum, mean, max and min."""

import math

import numpy

from catenary._src.autograd.families import Fixed, Linear, Select
from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, Shape, get_array_module
from catenary._src.base.primitives.sums import sum_along
from catenary._src.functions.array.shape import BroadcastTo, SumTo, broadcast_for_grad, reshaped
from catenary._src.functions.math.casting import as_dtype, widened
from catenary._src.functions.math.selection import keep
from catenary._src.functions.operands import (
    Axes,
    Operand,
    check_same_dtype,
    check_same_shape,
    some_axes,
    typed,
)
from catenary._src.functions.reductions.safe_scaling import binary_scale, common_offset


class Mean(Linear):
    _discards = False

    def __init__(self, axes: tuple[int, ...], keepdims: bool) -> None:
        self.axes, self.keepdims = axes, keepdims

    def count(self, shape: Shape) -> int:
        return math.prod([shape[axis] for axis in self.axes])

    def compute(self, x: Array) -> Array:
        # The sum may be out of range when the mean is not.
        count = self.count(x.shape)
        if x.dtype.itemsize < 8:
            total = x.sum(self.axes, numpy.float64, keepdims=self.keepdims)
            return (total / count).astype(x.dtype)
        scale = 0.5 ** count.bit_length()
        scaled = sum_along(x * scale, self.axes) / (count * scale)
        with numpy.errstate(over="ignore", invalid="ignore"):  # scaling would round tiny values
            plain = sum_along(x, self.axes) / count
        y = get_array_module(x).where(abs(plain) < math.inf, plain, scaled)
        return y.reshape(reduced_shape(x.shape, self.axes, self.keepdims))

    def transpose(self, gy: Variable) -> Variable:
        shape = self.inputs[0].shape
        share = as_dtype(widened(gy) / (self.count(shape) or 1), gy.dtype)
        return BroadcastTo(shape)(reshaped(share, reduced_shape(shape, self.axes, True)))


class Extreme(Select):
    """The largest or the smallest element along `axes`, which are kept with length 1."""

    _output_indexes = (0,)

    def __init__(self, axes: tuple[int, ...]) -> None:
        self.axes = axes

    def gate(self, index: int, v: Variable) -> Variable:
        (x,), (y,), axes = self.get_retained_inputs(), self.get_retained_outputs(), self.axes
        wide = widened(v)
        # A NaN propagates to the result, so it counts as a winner and the count is never zero.
        winners = Fixed(lambda x, y: (x == y) | (x != x))(x, y)
        dtype = wide.dtype
        count = Fixed(lambda winners: sum_along(winners, axes, dtype))(winners)
        return keep(winners, broadcast_for_grad(as_dtype(wide / count, v.dtype), x.shape))


class Max(Extreme):
    def compute(self, x: Array) -> Array:
        return x.max(self.axes, keepdims=True)


class Min(Extreme):
    def compute(self, x: Array) -> Array:
        return x.min(self.axes, keepdims=True)


def reduced_shape(shape: Shape, axes: tuple[int, ...], keepdims: bool) -> Shape:
    if keepdims:
        return tuple([1 if axis in axes else n for axis, n in enumerate(shape)])
    return tuple([n for axis, n in enumerate(shape) if axis not in axes])


def summed(x: Variable, axes: tuple[int, ...], keepdims: bool = False) -> Variable:
    """Compute `F.sum` without checks, over valid non-negative axes."""
    shape = reduced_shape(x.shape, axes, keepdims)
    if not shape:
        return SumTo(())(x)
    return reshaped(SumTo(reduced_shape(x.shape, axes, True))(x), shape)


def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Variable:
    """Sum the elements along some axes. float16 is accumulated in float32.

    Args:
        x: Input of any shape.
        axis: Axis or axes to reduce. The default, None, is all axes.
        keepdims: Keep the reduced axes, with length 1.

    Returns:
        A Variable with the dtype of `x`, and its shape reduced over `axis`.

    Example:
        >>> F.sum(numpy.array([[1.0, 2.0], [3.0, 4.0]]), axis=1)
        variable([3., 7.])
    """
    x = typed("sum", x)
    if axis is None and not keepdims:
        return SumTo(())(x)
    return summed(x, some_axes("sum", axis, x.ndim), keepdims)


def mean(
    x: Operand, axis: Axes = None, weights: Operand | None = None, keepdims: bool = False
) -> Variable:
    """Compute the mean, or the weighted mean, along some axes.

    Args:
        x: Input of any shape.
        axis: Axis or axes to reduce. The default, None, is all axes.
        weights: Optional weights, which make the result `sum(x * weights) / sum(weights)`. They
            have the dtype of `x`, and the shape `(x.shape[axis],)` for a single axis or `x.shape`
            if `axis` is None.
        keepdims: Keep the reduced axes, with length 1.

    Returns:
        A Variable with the dtype of `x`, and its shape reduced over `axis`.

    Example:
        >>> F.mean(numpy.array([1.0, 5.0]), weights=numpy.array([3.0, 1.0]))
        variable(2.)
    """
    x = typed("mean", x)
    axes = some_axes("mean", axis, x.ndim)
    if weights is None:
        return Mean(axes, keepdims)(x)
    weights = typed("mean", weights, role="weights")
    check_same_dtype("mean", x, weights)
    if axis is None:
        check_same_shape("mean", x, weights)
    elif len(axes) != 1 or weights.shape != (x.shape[axes[0]],):
        problem = f"weights of shape {weights.shape} do not fit axis {axis} of {x.shape}"
        raise invalid("mean", problem)
    else:
        weights = reshaped(weights, (1,) * axes[0] + weights.shape + (1,) * (x.ndim - 1 - axes[0]))
    return weighted_mean(x, weights, axes, keepdims)


def average(
    x: Operand, axis: Axes = None, weights: Operand | None = None, keepdims: bool = False
) -> Variable:
    """Compute the mean or the weighted mean. This is an alias of `F.mean`.

    Args:
        x: Input of any shape.
        axis: Axis or axes to average over. The default, None, is all axes.
        weights: Optional weights, of shape `(x.shape[axis],)`, or `x.shape` if `axis` is None.
        keepdims: Keep the reduced axes, with length 1.

    Returns:
        The mean, with the shape of `x` reduced over `axis`.
    """
    return mean(x, axis, weights, keepdims)


def weighted_mean(
    x: Variable, weights: Variable, axes: tuple[int, ...], keepdims: bool
) -> Variable:
    """Compute `sum(x * weights) / sum(weights)` over `axes`, even if either sum overflows.

    `weights` has as many axes as `x`, and the same lengths along `axes`.
    """
    if not x.size:
        return Mean(axes, keepdims)(x)
    values, weights = as_dtype(x, numpy.float64), as_dtype(weights, numpy.float64)
    weights = weights / Fixed(lambda weights: binary_scale(weights, axes))(weights)
    shares = weights / summed(weights, axes, True)
    # Subtract the common offset first. Otherwise it would cancel in the gradient of the weights,
    # and leave its rounding error there.
    offset = Fixed(lambda values: common_offset(values, axes))(values)
    y = summed((values - offset) * shares, axes, True) + offset
    return as_dtype(reshaped(y, reduced_shape(x.shape, axes, keepdims)), x.dtype)


def _extreme(name: str, kind: type[Extreme], x: Operand, axis: Axes, keepdims: bool) -> Variable:
    x = typed(name, x)
    axes = some_axes(name, axis, x.ndim)
    if any(x.shape[i] == 0 for i in axes):
        raise ValueError(f"{name}: there are no elements along axes {axes} of the shape {x.shape}")
    return reshaped(kind(axes)(x), reduced_shape(x.shape, axes, keepdims))


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Variable:
    """Take the maximum along some axes. Tied maxima share the gradient equally.

    Args:
        x: Input of any shape.
        axis: Axis or axes to reduce. The default, None, is all axes.
        keepdims: Keep the reduced axes, with length 1.

    Returns:
        A Variable with the dtype of `x`, and its shape reduced over `axis`.

    Example:
        >>> x = ct.Variable(numpy.array([2.0, 1.0, 2.0]))
        >>> ct.grad([F.max(x)], [x])
        [variable([0.5, 0. , 0.5])]
    """
    return _extreme("max", Max, x, axis, keepdims)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Variable:
    """Take the minimum along some axes. Tied minima share the gradient equally.

    Args:
        x: Input of any shape.
        axis: Axis or axes to reduce. The default, None, is all axes.
        keepdims: Keep the reduced axes, with length 1.

    Returns:
        A Variable with the dtype of `x`, and its shape reduced over `axis`.
    """
    return _extreme("min", Min, x, axis, keepdims)

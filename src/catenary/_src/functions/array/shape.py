"""Shape operations: reshaping, transposing, broadcasting, and summing down to a shape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy

from catenary._src.autograd.families import Linear
from catenary._src.autograd.internals import raw_array
from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, Shape, get_array_module
from catenary._src.base.config import config
from catenary._src.base.dtypes import is_half
from catenary._src.base.primitives.sums import sum_along
from catenary._src.functions.operands import (
    Axes,
    Operand,
    broadcasts_to,
    common_shape,
    integers,
    one_axis,
    some_axes,
    variable,
)


class Identity(Linear):
    moves_elements, _discards = True, False

    def compute(self, x: Array) -> Array:
        return x

    def transpose(self, gy: Variable) -> Variable:
        return gy


class Reshape(Linear):
    moves_elements, _discards = True, False

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def compute(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def transpose(self, gy: Variable) -> Variable:
        return Reshape(self.inputs[0].shape)(gy)


class Transpose(Linear):
    moves_elements, _discards = True, False

    def __init__(self, axes: tuple[int, ...]) -> None:
        self.axes = axes

    def compute(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def transpose(self, gy: Variable) -> Variable:
        return Transpose(tuple(map(self.axes.index, range(len(self.axes)))))(gy)


class BroadcastTo(Linear):
    moves_elements, _discards = True, False

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def compute(self, x: Array) -> Array:
        shape = self.shape
        if type(x) is numpy.ndarray and x.flags.c_contiguous and x.size:
            strides = _broadcast_strides(x, shape)
            if strides is not None:  # a quarter of the cost of `numpy.broadcast_to`
                y = numpy.ndarray(shape, x.dtype, x, 0, strides)
                y.setflags(write=False)
                return y
        return get_array_module(x).broadcast_to(x, shape)

    def transpose(self, gy: Variable) -> Variable:
        return SumTo(self.inputs[0].shape)(gy)


def _broadcast_strides(x: Array, shape: Shape) -> Shape | None:
    """Return the strides of `x` broadcast to `shape` in the common cases, and otherwise None.

    The cases are: only leading axes are added, `x` has one element, or `x` is a column.
    """
    new = len(shape) - x.ndim
    if shape[new:] == x.shape:
        return (0,) * new + x.strides
    if x.size == 1 and new >= 0:
        return (0,) * len(shape)
    return (*x.strides[:-1], 0) if shape and x.shape == (*shape[:-1], 1) else None


class SumTo(Linear):
    _discards = False

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def compute(self, x: Array) -> Array:
        if not self.shape and type(x) is numpy.ndarray and x.flags.forc and not is_half(x.dtype):
            return numpy.asarray(numpy.add.reduce(x, None))  # the cheapest pairwise summation
        target = (1,) * (x.ndim - len(self.shape)) + self.shape
        axes = tuple([axis for axis, n in enumerate(x.shape) if n != target[axis]])
        return sum_along(x, axes).reshape(self.shape)

    def transpose(self, gy: Variable) -> Variable:
        return BroadcastTo(self.inputs[0].shape)(gy)


def reshaped(x: Variable, shape: Shape) -> Variable:
    """Reshape without checks. Return `x` itself if it already has the shape."""
    return x if raw_array(x).shape == shape else Reshape(shape)(x)


def distinct_from(y: Variable, *inputs: Any) -> Variable:
    """Return `y`, behind a new identity node if it is one of `inputs`.

    A public function must not return its own input. The gradient of the result would then be that
    of the input, which includes the input's other uses.
    """
    return Identity()(y) if any(y is x for x in inputs) else y


def broadcast_for_grad(x: Variable, shape: Shape) -> Variable:
    """Broadcast `x` to `shape` if it needs a gradient. NumPy broadcasts a constant implicitly."""
    if x.node.requires_grad and raw_array(x).shape != shape and config.enable_backprop:
        return BroadcastTo(shape)(x)
    return x


def broadcast_pair(name: str, a: Variable, b: Variable) -> tuple[Variable, Variable]:
    """Broadcast `a` and `b` against each other, as the inputs of an elementwise node."""
    if a.shape == b.shape:
        return a, b
    shape = common_shape(name, a.shape, b.shape)
    return broadcast_for_grad(a, shape), broadcast_for_grad(b, shape)


def identity(*inputs: Operand) -> Any:
    """Return new Variables that share the inputs' arrays and pass gradients through unchanged.

    Args:
        inputs: Arrays or Variables of any shapes and dtypes.

    Returns:
        One Variable for one input, and otherwise a tuple.
    """
    ys = tuple([Identity()(variable("identity", x)) for x in inputs])
    return ys[0] if len(ys) == 1 else ys


def reshape(x: Operand, shape: int | Sequence[int]) -> Variable:
    """Give an array a new shape with the same number of elements, in row-major order.

    Args:
        x: Input of any dtype.
        shape: The new shape. One length may be -1, and is then inferred.

    Returns:
        A Variable of that shape.

    Example:
        >>> F.reshape(numpy.zeros((2, 6)), (3, -1)).shape
        (3, 4)
    """
    x, asked = variable("reshape", x), integers(shape)
    known = math.prod(n for n in asked if n != -1)
    shape = asked
    if known and asked.count(-1) == 1:
        shape = tuple([x.size // known if n == -1 else n for n in asked])
    if min(shape, default=0) < 0 or math.prod(shape) != x.size:
        raise invalid("reshape", f"an array of shape {x.shape} cannot take the shape {asked}")
    return Reshape(shape)(x)


def flatten(x: Operand) -> Variable:
    """Reshape `x`, of any dtype, to a vector of shape `(x.size,)` in row-major order."""
    x = variable("flatten", x)
    return Reshape((x.size,))(x)


def expand_dims(x: Operand, axis: int) -> Variable:
    """Insert an axis of length 1.

    Args:
        x: Input of any dtype.
        axis: Position of the new axis in the result. A negative position counts from the end.

    Returns:
        A Variable with one more axis than `x`.
    """
    x = variable("expand_dims", x)
    axis = one_axis("expand_dims", axis, x.ndim + 1)
    return Reshape((*x.shape[:axis], 1, *x.shape[axis:]))(x)


def squeeze(x: Operand, axis: Axes = None) -> Variable:
    """Remove axes of length 1.

    Args:
        x: Input of any dtype.
        axis: Axis or axes to remove, which must have length 1. The default, None, removes every
            such axis.

    Returns:
        `x` without those axes.
    """
    x = variable("squeeze", x)
    axes = some_axes("squeeze", axis, x.ndim)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise ValueError(f"squeeze: axis {axis} of the shape {x.shape} does not have length 1")
    return Reshape(tuple([n for i, n in enumerate(x.shape) if n != 1 or i not in axes]))(x)


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Variable:
    """Permute the axes of an array.

    Args:
        x: Input of any dtype.
        axes: A permutation of the axes. The default, None, reverses their order.

    Returns:
        A Variable whose axis `i` is axis `axes[i]` of `x`.

    Example:
        >>> F.transpose(numpy.zeros((2, 3, 4)), (2, 0, 1)).shape
        (4, 2, 3)
    """
    x = variable("transpose", x)
    order = some_axes("transpose", axes, x.ndim)
    if len(order) != x.ndim:
        raise invalid("transpose", f"{axes} does not name each of {x.ndim} axes")
    return Transpose(order[::-1] if axes is None else order)(x)


def swapaxes(x: Operand, axis1: int, axis2: int) -> Variable:
    """Exchange two axes of an array.

    Args:
        x: Input of any dtype.
        axis1: One axis.
        axis2: The other axis.

    Returns:
        `x` with the two axes exchanged.
    """
    x = variable("swapaxes", x)
    i, j = one_axis("swapaxes", axis1, x.ndim), one_axis("swapaxes", axis2, x.ndim)
    order = list(range(x.ndim))
    order[i], order[j] = j, i
    return Transpose(tuple(order))(x)


def broadcast_to(x: Operand, shape: int | Sequence[int]) -> Variable:
    """Broadcast an array to a shape, by NumPy's rules.

    Args:
        x: Input of any dtype.
        shape: The target shape.

    Returns:
        A read-only view of that shape. If `x` has the shape already, the result shares its array.
    """
    x, shape = variable("broadcast_to", x), integers(shape)
    if not broadcasts_to(x.shape, shape):
        raise invalid("broadcast_to", f"the shape {x.shape} does not broadcast to {shape}")
    return (Identity() if x.shape == shape else BroadcastTo(shape))(x)


def sum_to(x: Operand, shape: int | Sequence[int]) -> Variable:
    """Sum an array down to a shape: the adjoint of `F.broadcast_to`.

    Args:
        x: Values to sum.
        shape: The target shape, which must broadcast to the shape of `x`.

    Returns:
        A Variable of that shape.

    Example:
        >>> F.sum_to(numpy.ones((2, 3)), (1, 3))
        variable([[2., 2., 2.]])
    """
    x, shape = variable("sum_to", x), integers(shape)
    if not broadcasts_to(shape, x.shape):
        raise invalid("sum_to", f"the shape {x.shape} cannot be summed to {shape}")
    return (Identity() if x.shape == shape else SumTo(shape))(x)

"""Functions that give the elements of one array another shape, or add them up to one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy

from catenary._autograd.families import Linear
from catenary._autograd.type_check import invalid
from catenary._autograd.variable import Variable
from catenary._backend.arrays import Array, Shape, get_array_module
from catenary._backend.config import config
from catenary._backend.sums import sum_along
from catenary.functions._casting import HALF
from catenary.functions._operands import (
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
    _keeps_kinks, _discards = True, False

    def compute(self, x: Array) -> Array:
        return x

    def transpose(self, gy: Variable) -> Variable:
        return gy


class Reshape(Linear):
    _keeps_kinks, _discards = True, False

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def compute(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def transpose(self, gy: Variable) -> Variable:
        return Reshape(self.inputs[0].shape)(gy)


class Transpose(Linear):
    _keeps_kinks, _discards = True, False

    def __init__(self, axes: tuple[int, ...]) -> None:
        self.axes = axes

    def compute(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def transpose(self, gy: Variable) -> Variable:
        return Transpose(tuple(map(self.axes.index, range(len(self.axes)))))(gy)


class BroadcastTo(Linear):
    _keeps_kinks, _discards = True, False

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def compute(self, x: Array) -> Array:
        shape = self.shape
        if type(x) is numpy.ndarray and x.flags.c_contiguous and x.size:
            strides = _usual_strides(x, shape)
            if strides is not None:  # at a quarter of the cost of NumPy's function
                y = numpy.ndarray(shape, x.dtype, x, 0, strides)
                y.setflags(write=False)
                return y
        return get_array_module(x).broadcast_to(x, shape)

    def transpose(self, gy: Variable) -> Variable:
        return SumTo(self.inputs[0].shape)(gy)


def _usual_strides(x: Array, shape: Shape) -> Shape | None:
    """Those of `x` broadcast to `shape`, if it gets new leading axes, is a column or one number."""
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
        if not self.shape and type(x) is numpy.ndarray and x.flags.forc and x.dtype != HALF:
            return numpy.asarray(numpy.add.reduce(x, None))  # pairwise, at the least cost
        target = (1,) * (x.ndim - len(self.shape)) + self.shape
        axes = tuple([axis for axis, n in enumerate(x.shape) if n != target[axis]])
        return sum_along(x, axes).reshape(self.shape)

    def transpose(self, gy: Variable) -> Variable:
        return BroadcastTo(self.inputs[0].shape)(gy)


def reshaped(x: Variable, shape: Shape) -> Variable:
    """`reshape` to a shape that is known to fit."""
    return x if x._array.shape == shape else Reshape(shape)(x)


def own_node(y: Variable, *inputs: Any) -> Variable:
    """The result `y` of a public function, at a node of its own even if there was nothing to do.

    Otherwise its gradient would be that of the input, from all the input's uses.
    """
    return Identity()(y) if any(y is x for x in inputs) else y


def stretched(x: Variable, shape: Shape) -> Variable:
    """`x` as an operand of a node that works at `shape`. A constant is left to NumPy."""
    if x._node.requires_grad and x._array.shape != shape and config.enable_backprop:
        return BroadcastTo(shape)(x)
    return x


def aligned(name: str, a: Variable, b: Variable) -> tuple[Variable, Variable]:
    """`a` and `b` as the operands of a node that works element by element."""
    if a._array.shape == b._array.shape:
        return a, b
    shape = common_shape(name, a._array.shape, b._array.shape)
    return stretched(a, shape), stretched(b, shape)


def identity(*inputs: Operand) -> Any:
    """New Variables with the same arrays: one for one input, and otherwise a tuple."""
    ys = tuple([Identity()(variable("identity", x)) for x in inputs])
    return ys[0] if len(ys) == 1 else ys


def reshape(x: Operand, shape: int | Sequence[int]) -> Variable:
    """`x` with a new shape, in which one length may be -1 to have it worked out."""
    x, asked = variable("reshape", x), integers(shape)
    known = math.prod(n for n in asked if n != -1)
    shape = asked
    if known and asked.count(-1) == 1:
        shape = tuple([x.size // known if n == -1 else n for n in asked])
    if min(shape, default=0) < 0 or math.prod(shape) != x.size:
        raise invalid("reshape", f"an array of shape {x.shape} cannot take the shape {asked}")
    return Reshape(shape)(x)


def flatten(x: Operand) -> Variable:
    """`x` with one dimension."""
    x = variable("flatten", x)
    return Reshape((x.size,))(x)


def expand_dims(x: Operand, axis: int) -> Variable:
    """`x` with a new axis of length 1, which is `axis` of the result."""
    x = variable("expand_dims", x)
    axis = one_axis("expand_dims", axis, x.ndim + 1)
    return Reshape((*x.shape[:axis], 1, *x.shape[axis:]))(x)


def squeeze(x: Operand, axis: Axes = None) -> Variable:
    """`x` without the given axes of length 1, or without all of them."""
    x = variable("squeeze", x)
    axes = some_axes("squeeze", axis, x.ndim)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise ValueError(f"squeeze: axis {axis} of the shape {x.shape} does not have length 1")
    return Reshape(tuple([n for i, n in enumerate(x.shape) if n != 1 or i not in axes]))(x)


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Variable:
    """`x` with its axes in the given order, or reversed."""
    x = variable("transpose", x)
    order = some_axes("transpose", axes, x.ndim)
    if len(order) != x.ndim:
        raise invalid("transpose", f"{axes} does not name each of {x.ndim} axes")
    return Transpose(order[::-1] if axes is None else order)(x)


def swapaxes(x: Operand, axis1: int, axis2: int) -> Variable:
    """`x` with two axes exchanged."""
    x = variable("swapaxes", x)
    i, j = one_axis("swapaxes", axis1, x.ndim), one_axis("swapaxes", axis2, x.ndim)
    order = list(range(x.ndim))
    order[i], order[j] = j, i
    return Transpose(tuple(order))(x)


def broadcast_to(x: Operand, shape: int | Sequence[int]) -> Variable:
    """`x` repeated to fill `shape`, by NumPy's rules, as a read-only view."""
    x, shape = variable("broadcast_to", x), integers(shape)
    if not broadcasts_to(x.shape, shape):
        raise invalid("broadcast_to", f"the shape {x.shape} does not broadcast to {shape}")
    return (Identity() if x.shape == shape else BroadcastTo(shape))(x)


def sum_to(x: Operand, shape: int | Sequence[int]) -> Variable:
    """`x` summed down to `shape`: the transpose of `broadcast_to`."""
    x, shape = variable("sum_to", x), integers(shape)
    if not broadcasts_to(shape, x.shape):
        raise invalid("sum_to", f"the shape {x.shape} cannot be summed to {shape}")
    return (Identity() if x.shape == shape else SumTo(shape))(x)

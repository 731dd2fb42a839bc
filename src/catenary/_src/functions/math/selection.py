"""Elementwise selection: `where`, `clip`, `maximum`, `minimum`, and the masking nodes they use."""

from collections.abc import Sequence
from typing import Any

import numpy

from catenary._src.autograd.families import Fixed, Linear, Select
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.dtypes import is_arithmetic, is_boolean, is_floating
from catenary._src.base.tracing_hooks import native
from catenary._src.functions.array.shape import broadcast_for_grad, broadcast_pair
from catenary._src.functions.math.arithmetic import matched
from catenary._src.functions.operands import (
    Accepts,
    Operand,
    common_shape,
    plain_number,
    typed,
    variable,
)


class Where(Linear):
    _input_indexes = (0,)

    def compute(self, condition: Array, a: Array, b: Array) -> Array:
        return get_array_module(a).where(condition, a, b)

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> Sequence[Variable]:
        (condition,) = self.get_retained_inputs()
        return [(keep if index == 1 else drop)(condition, grads[0]) for index in indexes]


class Mask(Linear):
    """The input where a mask has the value `kept`, and zero elsewhere."""

    _input_indexes = (1,)
    _makes_zeros = True

    def __init__(self, kept: bool) -> None:
        self.kept = kept

    def compute(self, x: Array, mask: Array) -> Array:
        return _masked(x, mask, self.kept)

    def transpose(self, gy: Variable) -> Variable:
        return Mask(self.kept)(gy, *self.get_retained_inputs())


@native.kernel
def _masked(x: Array, mask: Array, kept: bool) -> Array:
    if type(x) is type(mask) is numpy.ndarray and x.size > 1024 and x.itemsize <= 8:
        # NumPy's `where` branches on each element. Multiplying the bit patterns by the mask is
        # faster, and just as exact.
        bits = x.view(f"i{x.itemsize}") * (mask if kept else ~mask)
        return bits.view(x.dtype)
    xp = get_array_module(x)
    return xp.where(mask, x, 0) if kept else xp.where(mask, 0, x)


def keep(mask: Variable, v: Variable) -> Variable:
    """Return `v` where `mask` is true, and zero elsewhere, even where `v` is NaN.

    `mask` must broadcast to the shape of `v`.
    """
    return Mask(True)(v, mask)


def drop(mask: Variable, v: Variable) -> Variable:
    """Return zero where `mask` is true, and `v` elsewhere: the opposite of `keep`."""
    return Mask(False)(v, mask)


class Absolute(Select):
    def compute(self, x: Array) -> Array:
        return abs(x)

    def gate(self, index: int, v: Variable) -> Variable:
        return v * Fixed(numpy.sign)(*self.get_retained_inputs())


class Clip(Select):
    def __init__(self, low: float | None, high: float | None) -> None:
        self.low, self.high = low, high

    def compute(self, x: Array) -> Array:
        y = x if self.low is None else numpy.maximum(x, _bound(self.low, x))
        return y if self.high is None else numpy.minimum(y, _bound(self.high, x))

    def gate(self, index: int, v: Variable) -> Variable:
        clip = self.clone().compute
        return keep(Fixed(lambda x: (clip(x) == x) | (x != x))(*self.get_retained_inputs()), v)


def _bound(value: float, x: Array) -> Array:
    with numpy.errstate(over="ignore"):  # a bound beyond the dtype's range is as good as infinity
        return get_array_module(x).asarray(value, x.dtype)


class Extremum(Select):
    """The base class of the elementwise maximum and minimum of two inputs."""

    _input_indexes = (0, 1)
    first_wins: numpy.ufunc

    def gate(self, index: int, v: Variable) -> Variable:
        first_wins = self.first_wins
        is_first = Fixed(lambda a, b: first_wins(a, b) | (a != a))(*self.get_retained_inputs())
        return (drop if index else keep)(is_first, v)


class Maximum(Extremum):
    compute = numpy.maximum
    first_wins = numpy.greater_equal


class Minimum(Extremum):
    compute = numpy.minimum
    first_wins = numpy.less_equal


def same_dtype_pair(
    name: str, a: Any, b: Any, accepts: Accepts = is_floating
) -> tuple[Variable, Variable]:
    """Return two operands of one dtype. A Python number is cast, but an array is not."""
    a, b = (x if isinstance(x, float | int) else variable(name, x) for x in (a, b))
    if not isinstance(a, Variable | numpy.generic) and not isinstance(b, Variable):
        if not isinstance(b, numpy.generic):
            raise TypeError(f"{name}: two Python numbers give no dtype. Make one of them an array")
        b = variable(name, b)
    return matched(name, a, b, accepts)


def where(condition: Operand, x: Operand, y: Operand) -> Variable:
    """Choose each element from `x` where `condition` is true, and from `y` elsewhere.

    The branch that is not taken contributes exactly zero to every derivative, even where its own
    value or derivative is infinite or NaN.

    Args:
        condition: Boolean array.
        x: Floating-point or integer values to take where `condition` is true.
        y: Values to take elsewhere, with the dtype of `x`. One of the two may be a Python number.

    Returns:
        A Variable with the broadcast shape of all three inputs.

    Example:
        >>> x = ct.Variable(numpy.array([0.0, 4.0]))
        >>> ct.grad([F.where(x.array > 0, F.sqrt(x), 0)], [x])
        [variable([0.  , 0.25])]
    """
    condition = typed("where", condition, is_boolean, "condition")
    x, y = same_dtype_pair("where", x, y, is_arithmetic)
    shape = common_shape("where", common_shape("where", condition.shape, x.shape), y.shape)
    return Where()(condition, broadcast_for_grad(x, shape), broadcast_for_grad(y, shape))


def clip(x: Operand, x_min: float | None, x_max: float | None) -> Variable:
    """Limit each element to the interval `[x_min, x_max]`. The derivative at a bound is 1.

    Args:
        x: Input of any shape.
        x_min: Lower bound, as a number, or None for no lower bound.
        x_max: Upper bound, as a number, or None for no upper bound. At least one bound is required.

    Returns:
        A Variable with the shape and dtype of `x`.

    Example:
        >>> F.clip(numpy.array([-2.0, 0.5, 2.0]), 0, 1)
        variable([0. , 0.5, 1. ])
    """
    if x_min is None and x_max is None:
        raise ValueError("clip: x_min and x_max are both None")
    if x_min != x_min or x_max != x_max:
        raise ValueError(f"clip: a bound is NaN: {x_min}, {x_max}")
    if x_min is not None and x_max is not None and not x_min <= x_max:
        raise ValueError(f"clip: x_min, {x_min}, must not be above x_max, {x_max}")
    return Clip(plain_number(x_min), plain_number(x_max))(typed("clip", x))


def maximum(x1: Operand, x2: Operand) -> Variable:
    """Take the elementwise maximum of two arrays. A tie sends the gradient to `x1`.

    Args:
        x1: First input.
        x2: Second input, with the dtype of `x1`. One of the two may be a Python number.

    Returns:
        A Variable with the broadcast shape of the inputs.
    """
    return Maximum()(*broadcast_pair("maximum", *same_dtype_pair("maximum", x1, x2)))


def minimum(x1: Operand, x2: Operand) -> Variable:
    """Take the elementwise minimum of two arrays. A tie sends the gradient to `x1`.

    Args:
        x1: First input.
        x2: Second input, with the dtype of `x1`. One of the two may be a Python number.

    Returns:
        A Variable with the broadcast shape of the inputs.
    """
    return Minimum()(*broadcast_pair("minimum", *same_dtype_pair("minimum", x1, x2)))

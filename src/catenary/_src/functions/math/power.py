"""Powers and roots, whose derivatives of every order are correct at zero wherever they exist."""

from typing import Any

import numpy

from catenary._src.autograd.families import Elementwise, Partial, Reciprocal, elementwise
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.dtypes import SINGLE, is_half
from catenary._src.functions.array.shape import Identity, broadcast_for_grad
from catenary._src.functions.math.arithmetic import operands
from catenary._src.functions.operands import Operand, constant, plain_number, typed

_square = elementwise("square", lambda x: x * x, lambda x, y: x * 2)
_reciprocal = elementwise("reciprocal", lambda x: 1 / x, lambda x, y: -_square(y))
_sqrt = elementwise("sqrt", numpy.sqrt, lambda x, y: Reciprocal(y * 2))
# Multiply by the constant first, so that no intermediate overflows before the result does.
_rsqrt = elementwise("rsqrt", lambda x: 1 / numpy.sqrt(x), lambda x, y: y * -0.5 * _square(y))
_rcbrt = elementwise("rcbrt", lambda x: 1 / numpy.cbrt(x), lambda x, y: y / -3 * y * _square(y))
# Written in terms of the reciprocal root, all terms of a derivative have one sign and none cancel.
_cbrt = elementwise("cbrt", numpy.cbrt, lambda x, y: _square(_rcbrt(x) * 3**-0.5))


class ScalarPower(Elementwise):
    """`factor * x**exponent`, where `factor` and `exponent` are Python numbers."""

    label = "power"

    def __init__(self, exponent: float, factor: float = 1) -> None:
        self.exponent, self.factor = exponent, factor

    def compute(self, x: Array) -> Array:
        if is_half(x.dtype):
            return self.compute(x.astype(SINGLE)).astype(x.dtype)
        if x.dtype == SINGLE and self.factor != 1 and self.exponent not in (1, 2, 3):
            # The power may be out of range when the product is not.
            return self.compute(x.astype(numpy.float64)).astype(SINGLE)
        y = x**self.exponent
        return y if self.factor == 1 else y * self.factor

    def derivative(self, index: int, *values: Variable) -> Partial:
        (x, y), exponent, factor = values, self.exponent, self.factor * self.exponent
        if exponent == 0:
            return None
        if exponent < 0 and self.factor == 1:  # zero is a pole anyway, so dividing by x is safe
            return y * (exponent / x)
        return x * factor if exponent == 2 else ScalarPower(exponent - 1, factor)(x)


class PowerTerm(Elementwise):
    """`c * x**p * log(x)**logs`, the form of each term of any derivative of `x**p`.

    It is zero wherever `c` or `x**p` is, even if another factor is infinite.
    """

    label = "power"
    _input_indexes = (0, 1, 2)

    def __init__(self, logs: int) -> None:
        self.logs = logs

    def compute(self, c: Array, x: Array, p: Array) -> Array:
        if is_half(x.dtype):
            return self.compute(*[a.astype(SINGLE) for a in (c, x, p)]).astype(x.dtype)
        xp = get_array_module(x)
        base = xp.where(c == 0, 1, x)
        y = base**p
        if self.logs:
            y = y * xp.log(xp.where(y == 0, 1, base)) ** self.logs
        return c * y

    def derivative(self, index: int, *values: Variable) -> Partial:
        c, x, p, y = values
        if index == 0:
            return PowerTerm(self.logs)(constant(1, x), x, p)
        if index == 2:
            return PowerTerm(self.logs + 1)(c, x, p)
        lower = p - 1
        d = PowerTerm(self.logs)(broadcast_for_grad(c * p, y.shape), x, lower)
        return d + PowerTerm(self.logs - 1)(c * self.logs, x, lower) if self.logs else d


def power(x: Any, exponent: Any) -> Variable:
    exponent = plain_number(exponent)
    if isinstance(exponent, float | int):
        x = typed("power", x, role="the base")
        if exponent == 2:
            return _square(x)
        return Identity()(x) if exponent == 1 else ScalarPower(exponent)(x)
    x, exponent = operands("power", x, exponent)
    return PowerTerm(0)(constant(1, x), x, exponent)


def square(x: Operand) -> Variable:
    """Compute the square, `x * x`."""
    return _square(typed("square", x))


def reciprocal(x: Operand) -> Variable:
    """Compute the reciprocal, `1 / x`."""
    return _reciprocal(typed("reciprocal", x))


def sqrt(x: Operand) -> Variable:
    """Compute the square root. The derivative at zero is infinite."""
    return _sqrt(typed("sqrt", x))


def rsqrt(x: Operand) -> Variable:
    """Compute the reciprocal square root, `1 / sqrt(x)`."""
    return _rsqrt(typed("rsqrt", x))


def cbrt(x: Operand) -> Variable:
    """Compute the real cube root. `x` may be negative."""
    return _cbrt(typed("cbrt", x))


def rcbrt(x: Operand) -> Variable:
    """Compute the reciprocal cube root, `1 / cbrt(x)`."""
    return _rcbrt(typed("rcbrt", x))

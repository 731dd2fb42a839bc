"""The nodes that `kinks.py` builds its correction terms from.

A correction term is a polynomial in a value that is zero. Its value and its first derivative are
zero too, even where its coefficients overflow.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy

from catenary._src.autograd.families import BackwardOnly, Elementwise, Fixed, Linear
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.config import config
from catenary._src.base.modes import modes
from catenary._src.functions.math.selection import Where


class Correction(Elementwise):
    """Zeros that have the derivatives of the input, which is a correction term."""

    def compute(self, term: Array) -> Array:
        return get_array_module(term).full_like(term, -0.0)  # adding -0.0 changes no float

    def derivative(self, index: int, *values: Variable) -> float:
        return 1.0

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> list[Variable | None]:
        """Pass a gradient on only if it may be differentiated again, since its value is zero."""
        is_recorded = config.enable_backprop and not modes.discards_graph
        return [grads[0] if is_recorded else None]


def saturated(x: Variable) -> Variable:
    """Replace infinities by the largest finite numbers, whose product with zero is not NaN."""
    largest = float(numpy.finfo(x.dtype).max)
    bounded = Fixed(lambda a: get_array_module(a).clip(a, -largest, largest))(x)
    return Where()(Fixed(lambda a: abs(a) == math.inf)(x), bounded, x)


class SaturateGradient(BackwardOnly):
    """The identity, with a gradient that is `saturated`."""

    def transform(self, gy: Variable) -> Variable:
        return saturated(gy)


class AddZero(Linear):
    """Adds a second input of constant zeros. That changes only signs of zero, so kinks are kept."""

    _input_indexes = (1,)
    _keeps_kinks, _discards = True, False

    def compute(self, x: Array, zeros: Array) -> Array:
        return x + zeros

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> Sequence[Variable]:
        return grads


class CosineSeries(Elementwise):
    """A derivative of the series `sum(sign**k * u**k / (2 * k)!)`, evaluated at `u = 0`.

    The series is `cos(sqrt(u))` for the sign -1, and `cosh(sqrt(u))` for the sign 1.
    """

    def __init__(self, sign: int, order: int) -> None:
        self.sign, self.order = sign, order

    def compute(self, u: Array) -> Array:
        k = self.order
        value = self.sign**k * math.factorial(k) / math.factorial(2 * k)
        return get_array_module(u).full_like(u, value)

    def derivative(self, index: int, *values: Variable) -> Variable:
        return CosineSeries(self.sign, self.order + 1)(values[0])

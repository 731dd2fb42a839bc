"""The nodes that corrections are built from.

A correction is a polynomial in a value that is zero. Its value and its first derivative are zero
too, even where its coefficients overflow.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy

from catenary._src.autograd.families import Annotated, BackwardOnly, Elementwise, Fixed
from catenary._src.autograd.internals import (
    raw_array,
)
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.base.arrays import Array, force_array, get_array_module
from catenary._src.base.config import config, force_backprop_mode, using_config
from catenary._src.base.modes import modes
from catenary._src.functions.math.selection import Where
from catenary._src.transforms.taylor import Series


class Corrected(Annotated):
    """Returns its first input, and adds the derivatives of its second, which is a correction."""

    passes_first_only = False

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> list[Variable | None]:
        """Skip the correction, whose gradient is zero, unless that may be differentiated again."""
        is_recorded = config.enable_backprop and not modes.discards_graph
        return [grads[0] if index == 0 or is_recorded else None for index in indexes]

    def jvp(self, tangents: tuple[Any, ...]) -> Sequence[Variable]:
        present = [tangent for tangent in tangents if tangent is not None]
        return [sum(present[1:], present[0])]


def _finite(x: Array, dtype: Any) -> Array:
    """Clip `x` to the range of `dtype`, and make NaN the maximum, so that `0 * x` is 0."""
    xp, largest = get_array_module(x), float(numpy.finfo(dtype).max)
    return force_array(xp.where(x == x, xp.clip(x, -largest, largest), largest), dtype)


def saturated(x: Variable) -> Variable:
    """Make `x` finite. The elements that already are keep their derivatives."""
    bounded = Fixed(functools.partial(_finite, dtype=x.dtype))(x)
    return Where()(Fixed(numpy.isfinite)(x), x, bounded)


class SaturateGradient(BackwardOnly):
    """The identity, with a gradient that is `saturated`."""

    def transform(self, gy: Variable) -> Variable:
        return saturated(gy)


@functools.cache
def _interned(orders: tuple[int, ...]) -> tuple[int, ...]:
    """Return one object for equal tuples, so that Taylor mode merges the nodes that hold them."""
    return orders


class Coefficient(Elementwise):
    """A coefficient of an elementwise function's expansion in terms `t[i]` that are zero.

    The inputs are the function's arguments `x`, then each square `u[i] = t[i]**2`. For one term,

        f(x + t) = f(x) + even(x, u) + odd(x, u) * t,

    where `even` sums `D^(2k) f(x) * u**k / (2k)!` over `k > 0`, and `odd` sums
    `D^(2k+1) f(x) * u**k / (2k+1)!`. With several terms, each subset has such a coefficient.

    Args:
        function: The node of `f`, outside any graph.
        arguments: For each term, the index of the argument that it is added to.
        is_odd: For each term, whether it is in the subset.
        orders: How often the coefficient has been differentiated by each input.
    """

    def __init__(
        self,
        function: Elementwise,
        arguments: Sequence[int],
        is_odd: Sequence[bool],
        orders: tuple[int, ...],
    ) -> None:
        self.function, self.arguments, self.is_odd = function, arguments, is_odd
        self.orders, self._input_indexes = _interned(orders), range(len(orders))

    @property
    def vanishes_at_infinity(self) -> bool:  # type: ignore[override]
        return self.function.vanishes_at_infinity

    def compute(self, *arrays: Array) -> Array:
        count, like = len(arrays) - len(self.arguments), arrays[-1]
        orders, powers, factor = list(self.orders[:count]), self.orders[count:], 1.0
        if not (any(powers) or any(self.is_odd)):
            return get_array_module(like).zeros_like(like)
        for index, k, is_odd in zip(self.arguments, powers, self.is_odd, strict=True):
            orders[index] += 2 * k + is_odd
            factor /= math.perm(2 * k + is_odd, k + is_odd)
        with numpy.errstate(all="ignore"), force_backprop_mode(), using_config("debug", False):
            d = _partial_derivative(self.function, arrays[:count], orders, like)
            # A derivative that does not exist, as the third of `x**2.5`, is left to the chain rule.
            return _finite(get_array_module(d).where(numpy.isfinite(d), d * factor, 0), like.dtype)

    def derivative(self, index: int, *values: Variable) -> Variable:
        orders = tuple([n + (i == index) for i, n in enumerate(self.orders)])
        return Coefficient(self.function, self.arguments, self.is_odd, orders)(*values[:-1])


def _partial_derivative(
    function: Elementwise, arrays: Sequence[Array], orders: Sequence[int], like: Array
) -> Array:
    """Differentiate `function` by each argument as often as `orders` says, in float64."""
    xp = get_array_module(like)
    xs = [
        wrap(force_array(x, numpy.float64) if x.dtype == like.dtype else x, order > 0, None, None)
        for x, order in zip(arrays, orders, strict=True)
    ]
    y, ones = function.clone()(*xs), xp.ones(like.shape, numpy.float64)
    for x, order in zip(xs, orders, strict=True):
        if order:
            term = Series({x.node: [wrap(ones, writer=None)]}).derivative(y.node, order)
            if term is None:
                return ones * 0
            y = term
    return raw_array(y)

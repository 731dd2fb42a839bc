"""Exact comparisons of norms with their limits, in integer and decimal arithmetic.

They are slow, and are needed only where a norm is within rounding error of its limit. The module
loads at the first such case.
"""

import decimal
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array

#: Integer orders up to this are compared exactly. Other orders use `_DIGITS` decimal digits.
_LARGEST_EXACT_ORDER = 32
_DIGITS = 60


def norm_exceeds(arrays: Sequence[Array], limit: float, count: int = 1) -> bool:
    """Whether the sum of the squares of `arrays` exceeds `count * limit**2`."""
    return _sum_of_squares(arrays) > count * Fraction(limit) ** 2


def rows_exceed(rows: Array, weights: Array, ratio: float, floor: float) -> list[list[bool]]:
    """A column of whether each row's norm exceeds `ratio * max(floor, norm of its weights)`."""
    factor, least = Fraction(ratio) ** 2, Fraction(floor) ** 2
    return [
        [
            numpy.isfinite(w).all()
            and _sum_of_squares([row]) > factor * max(_sum_of_squares([w]), least)
        ]
        for row, w in zip(_on_host(rows), _on_host(weights), strict=True)
    ]


def p_norm_exceeds(arrays: Sequence[Array], limit: float, order: float) -> bool:
    """Whether the `order`-norm of `arrays` exceeds `limit`."""
    joined = numpy.concatenate([_on_host(x).ravel() for x in arrays] + [[0.0]])
    values, counts = numpy.unique(abs(joined), return_counts=True)
    if order == math.inf or values[-1] > limit:
        return bool(values[-1] > limit)
    pairs = list(zip(values.tolist(), counts.tolist(), strict=True))
    if order == int(order) <= _LARGEST_EXACT_ORDER:
        power = int(order)
        return sum(n * Fraction(x) ** power for x, n in pairs) > Fraction(limit) ** power
    if values[-1] == limit:  # any other nonzero element puts the norm above the limit
        return int(counts[1:].sum()) > 1
    number = decimal.Decimal
    with decimal.localcontext(decimal.Context(_DIGITS, decimal.ROUND_CEILING)):
        return sum(n * (number(x) / number(limit)) ** number(order) for x, n in pairs) > 1


def _sum_of_squares(arrays: Sequence[Array]) -> Fraction:
    """The sum of the squares of finite arrays."""
    total = Fraction(0)
    for array in arrays:
        fractions, exponents = numpy.frexp(_on_host(array).ravel())
        integers = numpy.ldexp(fractions, 53).astype(numpy.int64)
        for exponent in numpy.unique(exponents).tolist():
            squares = sum(n * n for n in integers[exponents == exponent].tolist())
            total += squares * Fraction(4) ** (exponent - 53)
    return total


def _on_host(x: Array) -> Array:
    return numpy.asarray(gpu.to_host(x), numpy.float64)

"""Shifts and scales that bring values into a range where their statistics cannot overflow.

They are functions of arrays, to be applied with `Fixed`: a statistic does not depend on them, so
they count as constants at every order. The axes are kept with length 1.
"""

import numpy

from catenary._backend.arrays import Array, get_array_module


def nearest_to_zero(low: Array, high: Array) -> Array:
    """The number from `low` to `high` that is nearest to zero.

    Subtracting it enlarges none of those numbers, and leaves exactly zero if they are all equal.
    """
    return numpy.minimum(numpy.maximum(low, 0), high)


def common_offset(x: Array, axes: tuple[int, ...]) -> Array:
    """`nearest_to_zero` for the values along `axes`, or 0 where that is not finite."""
    offset = nearest_to_zero(x.min(axes, keepdims=True), x.max(axes, keepdims=True))
    return get_array_module(x).where(numpy.isfinite(offset), offset, 0)


def largest_magnitude(x: Array, axes: tuple[int, ...]) -> Array:
    """The largest of `abs(x)` along `axes`, within the normal range of its dtype."""
    limits = numpy.finfo(x.dtype)
    largest = abs(x).max(axes, keepdims=True) if x.size else x.sum(axes, keepdims=True)
    return largest.clip(float(limits.tiny), float(limits.max))


def binary_scale(x: Array, axes: tuple[int, ...], most: int = 500) -> Array:
    """A power of two near the `largest_magnitude` of float64 values, so dividing by it is exact.

    Its exponent lies within `most` of zero. The default leaves room to multiply a gradient by it.
    """
    return numpy.exp2(numpy.floor(numpy.log2(largest_magnitude(x, axes))).clip(-most, most))

"""`numpy.var` and `numpy.std` for Variables, which overflow or underflow only if the result does.

Both compute in float64, and take non-negative axes. The divisor is the number of values minus
`ddof`.
"""

import math

import numpy

from catenary._src.autograd.families import Fixed
from catenary._src.autograd.variable import Variable
from catenary._src.functions.array.shape import reshaped
from catenary._src.functions.math.casting import as_dtype
from catenary._src.functions.reductions.l2_norm import norm
from catenary._src.functions.reductions.reduction import Mean, reduced_shape, summed
from catenary._src.functions.reductions.safe_scaling import binary_scale, common_offset


def variance(x: Variable, axes: tuple[int, ...], ddof: float, keepdims: bool) -> Variable:
    """The sum of the squared deviations from the mean, over the degrees of freedom."""
    freedom = _degrees_of_freedom("var", x, axes, ddof)
    deviations = _centred(_shifted(x, axes), axes)
    # Divide before multiplying: no term then exceeds the result, although a plain square could.
    return as_dtype(summed(deviations * (deviations / freedom), axes, keepdims), x.dtype)


def standard_deviation(x: Variable, axes: tuple[int, ...], ddof: float, keepdims: bool) -> Variable:
    """Return the square root of `variance`. Where it is zero, its derivative is zero too."""
    freedom, shifted = _degrees_of_freedom("std", x, axes, ddof), _shifted(x, axes)
    scale = Fixed(lambda x: binary_scale(x, axes))(shifted)
    y = norm(_centred(shifted / scale, axes), axes, keepdims=True) / math.sqrt(freedom) * scale
    return as_dtype(reshaped(y, reduced_shape(x.shape, axes, keepdims)), x.dtype)


def _degrees_of_freedom(name: str, x: Variable, axes: tuple[int, ...], ddof: float) -> float:
    count = math.prod([x.shape[axis] for axis in axes])
    if count <= max(ddof, 0):
        raise ValueError(f"numpy.{name}: {count} values leave no degree of freedom at ddof={ddof}")
    return count - ddof


def _shifted(x: Variable, axes: tuple[int, ...]) -> Variable:
    """Subtract the common offset of `x`, so rounding in the mean cannot swamp the deviations."""
    wide = as_dtype(x, numpy.float64)
    return wide - Fixed(lambda x: common_offset(x, axes))(wide)


def _centred(x: Variable, axes: tuple[int, ...]) -> Variable:
    return x - Mean(axes, True)(x)

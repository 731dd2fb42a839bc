"""`arctan2`, the angle of a point in the plane, with derivatives that avoid overflow."""

import numpy

from catenary._src.autograd.families import Primitive, elementwise
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.functions.array.shape import broadcast_pair
from catenary._src.functions.math.casting import as_dtype, widened
from catenary._src.functions.math.selection import same_dtype_pair
from catenary._src.functions.operands import Operand


def _compute_inverted(a: Array, b: Array) -> Array:
    limit = float(numpy.finfo(a.dtype).max)
    with numpy.errstate(over="ignore"):  # if the radius overflows, the result is subnormal
        radius = numpy.hypot(a, b)
    return get_array_module(a).clip(a, -limit, limit) / radius / radius


# a**2 - b**2, computed as (a - b) * (a + b). The product is accurate where a and b are close, and
# finite where only their squares overflow.
_square_diff: Primitive = elementwise(
    "squares_apart", lambda a, b: (a - b) * (a + b), lambda a, b, y: a * 2, lambda a, b, y: b * -2
)
# a / (a**2 + b**2). Every derivative of arctan2 is a polynomial in this function of (a, b) and of
# (b, a).
_inverted: Primitive = elementwise(
    "inverted",
    _compute_inverted,
    lambda a, b, y: _square_diff(_inverted(b, a), y),
    lambda a, b, y: y * -2 * _inverted(b, a),
)
_arctan2 = elementwise(
    "arctan2", numpy.arctan2, lambda a, b, y: _inverted(b, a), lambda a, b, y: -_inverted(a, b)
)


def arctan2(x1: Operand, x2: Operand) -> Variable:
    """Compute the angle of the point `(x2, x1)` elementwise, as `numpy.arctan2` does.

    At the origin the derivative is NaN.

    Args:
        x1: The y coordinates.
        x2: The x coordinates, with the dtype of `x1`. One of the two may be a Python number.

    Returns:
        Angles in radians from -pi to pi, with the broadcast shape of `x1` and `x2`.
    """
    x1, x2 = same_dtype_pair("arctan2", x1, x2)
    return as_dtype(_arctan2(*broadcast_pair("arctan2", widened(x1), widened(x2))), x1.dtype)

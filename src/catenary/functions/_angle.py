"""The angle of a point in the plane."""

import numpy

from catenary._autograd.families import Primitive, elementwise
from catenary._autograd.variable import Variable
from catenary._backend.arrays import Array, get_array_module
from catenary.functions._casting import as_dtype, widened
from catenary.functions._operands import Operand
from catenary.functions._selection import alternatives
from catenary.functions._shape import aligned


def _compute_inverted(a: Array, b: Array) -> Array:
    limit = float(numpy.finfo(a.dtype).max)
    with numpy.errstate(over="ignore"):  # the result is subnormal by then
        radius = numpy.hypot(a, b)
    return get_array_module(a).clip(a, -limit, limit) / radius / radius


# The product is accurate where the two are close, and finite where only their squares overflow.
_squares_apart: Primitive = elementwise(
    "squares_apart", lambda a, b: (a - b) * (a + b), lambda a, b, y: a * 2, lambda a, b, y: b * -2
)
# a / (a**2 + b**2). Each derivative is a polynomial in this and its mirror image.
_inverted: Primitive = elementwise(
    "inverted",
    _compute_inverted,
    lambda a, b, y: _squares_apart(_inverted(b, a), y),
    lambda a, b, y: y * -2 * _inverted(b, a),
)
_arctan2 = elementwise(
    "arctan2", numpy.arctan2, lambda a, b, y: _inverted(b, a), lambda a, b, y: -_inverted(a, b)
)


def arctan2(x1: Operand, x2: Operand) -> Variable:
    """The angle of the point `(x2, x1)`, from -pi to pi. At the origin its derivative is NaN."""
    x1, x2 = alternatives("arctan2", x1, x2)
    return as_dtype(_arctan2(*aligned("arctan2", widened(x1), widened(x2))), x1.dtype)

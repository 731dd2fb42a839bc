"""Exponentials, logarithms, circular and hyperbolic functions, and rounding."""

import math

import numpy

from catenary._src.autograd.families import Primitive, Reciprocal, elementwise
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.dtypes import is_arithmetic
from catenary._src.functions.math.power import rsqrt, square
from catenary._src.functions.operands import Operand, typed

_exp = elementwise("exp", numpy.exp, lambda x, y: y, vanishes_at_infinity=True)
# The derivative is exp(x), not y + 1, which would round to zero for very negative x.
_expm1 = elementwise("expm1", numpy.expm1, lambda x, y: exp(x), discards=True)
_log = elementwise("log", numpy.log, lambda x, y: Reciprocal(x))
_log2 = elementwise("log2", numpy.log2, lambda x, y: (1 / math.log(2)) / x)
_log10 = elementwise("log10", numpy.log10, lambda x, y: (1 / math.log(10)) / x)
_log1p = elementwise("log1p", numpy.log1p, lambda x, y: Reciprocal(x + 1))

_sin = elementwise("sin", numpy.sin, lambda x, y: cos(x))
_cos = elementwise("cos", numpy.cos, lambda x, y: -sin(x))
_tan = elementwise("tan", numpy.tan, lambda x, y: square(y) + 1)
_arcsin = elementwise("arcsin", numpy.arcsin, lambda x, y: rsqrt(_one_minus_square(x)))
_arccos = elementwise("arccos", numpy.arccos, lambda x, y: -rsqrt(_one_minus_square(x)))
_arctan = elementwise("arctan", numpy.arctan, lambda x, y: square(_cos_arctan(x)))

_sinh = elementwise("sinh", numpy.sinh, lambda x, y: cosh(x))
_cosh = elementwise("cosh", numpy.cosh, lambda x, y: sinh(x))
_tanh = elementwise("tanh", numpy.tanh, lambda x, y: _sech_squared(x, y))
_arcsinh = elementwise("arcsinh", numpy.arcsinh, lambda x, y: _cos_arctan(x))
_arccosh = elementwise("arccosh", numpy.arccosh, lambda x, y: rsqrt(x - 1) * rsqrt(x + 1))
_arctanh = elementwise("arctanh", numpy.arctanh, lambda x, y: Reciprocal(_one_minus_square(x)))

_sign = elementwise("sign", numpy.sign, None)
_fix = elementwise("fix", numpy.trunc, None)
_floor = elementwise("floor", numpy.floor, None)
_ceil = elementwise("ceil", numpy.ceil, None)

# 1 - x**2. The factored form is accurate near 1, but the product rule would cancel near 0, so the
# derivative is given directly.
_one_minus_square: Primitive = elementwise(
    "one_minus_square", lambda x: (1 - x) * (1 + x), lambda x, y: x * -2
)


def _compute_sech_squared(x: Array, tanh_x: Array) -> Array:
    sech = abs(tanh_x)
    sech += 1
    sech *= numpy.exp(-abs(x))
    sech *= sech
    return sech


# 1 - tanh(x)**2. Differentiating that formula in tanh(x) keeps the graphs of higher derivatives
# small. The value is computed from x, because the subtraction would round the tails to zero.
_sech_squared: Primitive = elementwise(
    "sech_squared", _compute_sech_squared, None, lambda x, t, y: t * -2
)


def _compute_sin_arctan(x: Array) -> Array:
    limit = float(numpy.finfo(x.dtype).max)
    x = get_array_module(x).clip(x, -limit, limit)
    return x / numpy.hypot(x, 1)


# cos(arctan(x)) = 1 / sqrt(1 + x**2), and sin(arctan(x)) = x / sqrt(1 + x**2). Both are bounded,
# and each derivative is a product of the two, so nothing overflows at any order.
_cos_arctan: Primitive = elementwise(
    "cos_arctan", lambda x: 1 / numpy.hypot(x, 1), lambda x, y: -(_sin_arctan(x) * square(y))
)
_sin_arctan: Primitive = elementwise(
    "sin_arctan", _compute_sin_arctan, lambda x, y: _cos_arctan(x) ** 3
)


def exp(x: Operand) -> Variable:
    """Compute the exponential, `e**x`."""
    return _exp(typed("exp", x))


def expm1(x: Operand) -> Variable:
    """Compute `exp(x) - 1`, accurately near zero."""
    return _expm1(typed("expm1", x))


def log(x: Operand) -> Variable:
    """Compute the natural logarithm."""
    return _log(typed("log", x))


def log2(x: Operand) -> Variable:
    """Compute the base-2 logarithm."""
    return _log2(typed("log2", x))


def log10(x: Operand) -> Variable:
    """Compute the base-10 logarithm."""
    return _log10(typed("log10", x))


def log1p(x: Operand) -> Variable:
    """Compute `log(1 + x)`, accurately near zero."""
    return _log1p(typed("log1p", x))


def sin(x: Operand) -> Variable:
    """Compute the sine of an angle in radians."""
    return _sin(typed("sin", x))


def cos(x: Operand) -> Variable:
    """Compute the cosine of an angle in radians."""
    return _cos(typed("cos", x))


def tan(x: Operand) -> Variable:
    """Compute the tangent of an angle in radians."""
    return _tan(typed("tan", x))


def arcsin(x: Operand) -> Variable:
    """Compute the inverse sine of `x` in [-1, 1], in radians."""
    return _arcsin(typed("arcsin", x))


def arccos(x: Operand) -> Variable:
    """Compute the inverse cosine of `x` in [-1, 1], in radians."""
    return _arccos(typed("arccos", x))


def arctan(x: Operand) -> Variable:
    """Compute the inverse tangent, in radians."""
    return _arctan(typed("arctan", x))


def sinh(x: Operand) -> Variable:
    """Compute the hyperbolic sine."""
    return _sinh(typed("sinh", x))


def cosh(x: Operand) -> Variable:
    """Compute the hyperbolic cosine, whose curve is a catenary."""
    return _cosh(typed("cosh", x))


def tanh(x: Operand) -> Variable:
    """Compute the hyperbolic tangent. Its derivatives keep their relative accuracy in the tails.

    Example:
        >>> x = ct.Variable(numpy.float32([10]))
        >>> print(f"{ct.grad([F.tanh(x)], [x])[0].item():.3g}")
        8.24e-09
    """
    return _tanh(typed("tanh", x))


def arcsinh(x: Operand) -> Variable:
    """Compute the inverse hyperbolic sine."""
    return _arcsinh(typed("arcsinh", x))


def arccosh(x: Operand) -> Variable:
    """Compute the inverse hyperbolic cosine of `x >= 1`."""
    return _arccosh(typed("arccosh", x))


def arctanh(x: Operand) -> Variable:
    """Compute the inverse hyperbolic tangent of `x` in (-1, 1)."""
    return _arctanh(typed("arctanh", x))


def sign(x: Operand) -> Variable:
    """Return the sign of floating-point or integer `x`: -1, 0 or 1. The derivative is zero."""
    return _sign(typed("sign", x, is_arithmetic))


def fix(x: Operand) -> Variable:
    """Round floating-point or integer `x` towards zero. The derivative is zero."""
    return _fix(typed("fix", x, is_arithmetic))


def floor(x: Operand) -> Variable:
    """Round floating-point or integer `x` down. The derivative is zero."""
    return _floor(typed("floor", x, is_arithmetic))


def ceil(x: Operand) -> Variable:
    """Round floating-point or integer `x` up. The derivative is zero."""
    return _ceil(typed("ceil", x, is_arithmetic))


def radians(x: Operand) -> Variable:
    """Convert an angle from degrees to radians."""
    return typed("radians", x) * (math.pi / 180)

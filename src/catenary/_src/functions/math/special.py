"""The log-gamma and polygamma functions, and the inverses of the error function.

SciPy computes their values in float64 on the host, also for a GPU or inside a compiled step.
"""

import math

import numpy

from catenary._src.autograd.families import Primitive, elementwise
from catenary._src.autograd.function_node import all_true
from catenary._src.autograd.internals import raw_array
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, force_array
from catenary._src.base.devices import on_host
from catenary._src.base.dtypes import is_integral
from catenary._src.base.tracing_hooks import tracing
from catenary._src.functions.array.shape import broadcast_for_grad
from catenary._src.functions.math.casting import as_dtype, in_float64
from catenary._src.functions.operands import Operand, common_shape, typed

_HALF_ROOT_PI = math.sqrt(math.pi) / 2


@tracing.primitive
@on_host
def _special(name: str, *arrays: Array) -> Array:
    import scipy.special

    return numpy.asarray(getattr(scipy.special, name)(*arrays))


def _compute_growth(tail: Array, y: Array) -> Array:
    with numpy.errstate(invalid="ignore"):
        growth = _special("erfcx", abs(y)) * _HALF_ROOT_PI / tail
    return numpy.where(tail == 0, numpy.inf, growth)


# The derivative of erfinv is sqrt(pi) / 2 * exp(y**2), and is differentiated by that formula. Its
# value is computed from x through the tail erfc(|y|), because the exponential would magnify the
# rounding error of y.
_erfinv_slope: Primitive = elementwise(
    "erfinv_slope", lambda x, y: _compute_growth(1 - abs(x), y), None, lambda x, y, z: y * 2 * z
)
_erfcinv_slope: Primitive = elementwise(
    "erfcinv_slope",
    lambda x, y: -_compute_growth(numpy.minimum(x, 2 - x), y),
    None,
    lambda x, y, z: y * 2 * z,
)
_erfinv = elementwise("erfinv", lambda x: _special("erfinv", x), _erfinv_slope)
_erfcinv = elementwise("erfcinv", lambda x: _special("erfcinv", x), _erfcinv_slope)

_lgamma = elementwise("lgamma", lambda x: _special("gammaln", x), lambda x, y: digamma(x))
_polygamma: Primitive = elementwise(
    "polygamma",
    lambda n, x: _special("polygamma", n, x),
    None,
    lambda n, x, y: _polygamma(n + 1, x),
)


def erfinv(x: Operand) -> Variable:
    """Compute the inverse of `F.erf`, for `x` in [-1, 1]."""
    return in_float64("erfinv", _erfinv, x)


def erfcinv(x: Operand) -> Variable:
    """Compute the inverse of `F.erfc`, for `x` in [0, 2]."""
    return in_float64("erfcinv", _erfcinv, x)


def ndtri(x: Operand) -> Variable:
    """Compute the standard normal quantile of `x` in [0, 1]: the inverse of `F.ndtr`."""
    return in_float64("ndtri", lambda x: _erfcinv(x * 2) * -math.sqrt(2), x)


def lgamma(x: Operand) -> Variable:
    """Compute the logarithm of the absolute value of the gamma function."""
    return in_float64("lgamma", _lgamma, x)


def digamma(x: Operand) -> Variable:
    """Compute the digamma function, the derivative of `F.lgamma`."""
    return polygamma(0, typed("digamma", x))


def polygamma(n: Operand | int, x: Operand) -> Variable:
    """Compute the polygamma function, the nth derivative of `F.digamma`.

    Args:
        n: Non-negative order, as an integer or an integer array that broadcasts with `x`.
        x: Points to evaluate at.

    Returns:
        A Variable with the broadcast shape, and the dtype of `x`.

    Example:
        >>> F.polygamma(1, numpy.array([1.0])) * 6 / numpy.pi**2
        variable([1.])
    """
    x = typed("polygamma", x)
    orders = typed(
        "polygamma", force_array(n, like=x) if isinstance(n, int) else n, is_integral, "n"
    )
    if not all_true(raw_array(orders) >= 0):
        raise ValueError("polygamma: the order n must not be negative")
    shape = common_shape("polygamma", x.shape, orders.shape)
    wide = broadcast_for_grad(as_dtype(x, numpy.float64), shape)
    return as_dtype(_polygamma(as_dtype(orders, numpy.int64), wide), x.dtype)

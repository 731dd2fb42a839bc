"""Activation functions that work element by element."""

import numpy

from catenary._src.autograd.families import (
    Elementwise,
    Fixed,
    Partial,
    Primitive,
    Select,
    elementwise,
)
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.functions.math.casting import as_dtype, in_float32, widened
from catenary._src.functions.math.elementary import expm1
from catenary._src.functions.math.selection import Clip, Where, keep
from catenary._src.functions.operands import Operand, plain_number, typed


class ReLU(Select):
    # Retain the output, not the input: the next layer retains the output anyway, and the mask can
    # be derived from it, so the input's memory can be freed.
    _input_indexes = ()
    _output_indexes = (0,)

    def compute(self, x: Array) -> Array:
        return numpy.maximum(x, 0)

    def gate(self, index: int, v: Variable) -> Variable:
        return keep(Fixed(lambda y: y != 0)(*self.get_retained_outputs()), v)


class LeakyReLU(Select):
    def __init__(self, slope: float) -> None:
        self.slope = slope

    def slopes(self, x: Array) -> Array:
        xp = get_array_module(x)
        slope = xp.asarray(self.slope, x.dtype)
        if 0 < self.slope <= 1:  # NumPy's `where` is several times slower
            return xp.maximum((x > 0).astype(x.dtype), slope)
        return xp.where(x > 0, xp.asarray(1, x.dtype), slope)

    def compute(self, x: Array) -> Array:
        return x * self.slopes(x)

    def gate(self, index: int, v: Variable) -> Variable:
        return v * Fixed(self.clone().slopes)(*self.get_retained_inputs())


def compute_sigmoid(x: Array) -> Array:
    """Compute the sigmoid of an array, without overflow."""
    small = numpy.exp(-abs(x))
    y = numpy.maximum(small, (x >= 0).astype(x.dtype))
    small += 1
    y /= small
    return y


def _compute_sigmoid_slope(x: Array, sigmoid_x: Array) -> Array:
    small = numpy.exp(-abs(x))
    total = 1 + small
    total *= total
    small /= total
    return small


# With s = sigmoid(x), `_sigmoid_slope` is s * (1 - s) and `_one_minus_2s` is 1 - 2 * s. Both are
# differentiated by those formulas in s, but their values are computed from x, because the
# subtractions cancel in the tails and near zero.
_sigmoid = elementwise(
    "sigmoid", compute_sigmoid, lambda x, y: _sigmoid_slope(x, y), vanishes_at_infinity=True
)
_sigmoid_slope: Primitive = elementwise(
    "sigmoid_slope",
    _compute_sigmoid_slope,
    None,
    lambda x, s, y: _one_minus_2s(x, s),
    vanishes_at_infinity=True,
)
_one_minus_2s: Primitive = elementwise(
    "sigmoid_bend", lambda x, s: numpy.tanh(x * -0.5), None, lambda x, s, y: -2
)


def gated_slope(u: Variable, rate: Variable) -> Variable:
    """Return the derivative of `x * sigmoid(u)` with respect to `x`, given `rate = x * du/dx`."""
    gate = _sigmoid(u)
    return gate + rate * _sigmoid_slope(u, gate)


#: A sigmoid is saturated in every dtype beyond this magnitude. Clipping `x` to it avoids the NaN of
#: `inf * 0`.
_CUTOFF = 1024.0


def _silu_slope(x: Variable, y: Variable) -> Variable:
    x = Clip(-_CUTOFF, _CUTOFF)(x)
    return gated_slope(x, x)


_silu = elementwise(
    "silu", lambda x: numpy.maximum(x, -_CUTOFF) * compute_sigmoid(x), _silu_slope, discards=True
)


class Softplus(Elementwise):
    _discards = True

    def __init__(self, beta: float) -> None:
        self.beta = beta

    def compute(self, x: Array) -> Array:
        ramp = numpy.maximum(x, 0) if self.beta > 0 else numpy.minimum(x, 0)
        with numpy.errstate(over="ignore"):  # if the exponent overflows, the exponential is 0
            return ramp + numpy.log1p(numpy.exp(abs(x) * -abs(self.beta))) / self.beta

    def derivative(self, index: int, *values: Variable) -> Partial:
        with numpy.errstate(over="ignore"):
            return _sigmoid(values[0] if self.beta == 1 else values[0] * self.beta)


def relu(x: Operand) -> Variable:
    """Compute the rectified linear unit, `max(x, 0)`. The derivative at zero is 0.

    Args:
        x: Input of any shape.

    Returns:
        The activations, with the shape and dtype of `x`.

    Example:
        >>> F.relu(numpy.array([-1.0, 0.0, 2.0]))
        variable([0., 0., 2.])
    """
    return ReLU()(typed("relu", x))


def leaky_relu(x: Operand, slope: float = 0.2) -> Variable:
    """Compute the leaky ReLU: `x` where `x > 0`, and `slope * x` elsewhere.

    Args:
        x: Input of any shape.
        slope: Factor for negative inputs, 0.2 by default. It is also the derivative at zero.

    Returns:
        The activations, with the shape and dtype of `x`.

    Example:
        >>> F.leaky_relu(numpy.array([-1.0, 2.0]))
        variable([-0.2,  2. ])
    """
    x = typed("leaky_relu", x)
    return ReLU()(x) if slope == 0 else LeakyReLU(plain_number(slope))(x)


def sigmoid(x: Operand) -> Variable:
    """Compute the logistic sigmoid, `1 / (1 + exp(-x))`.

    The value and its derivatives keep their relative accuracy in the tails.

    Args:
        x: Input of any shape.

    Returns:
        The activations, with the shape and dtype of `x`.

    Example:
        >>> F.sigmoid(numpy.array([-numpy.inf, 0.0, numpy.inf]))
        variable([0. , 0.5, 1. ])
    """
    return _sigmoid(typed("sigmoid", x))


def softplus(x: Operand, beta: float = 1.0) -> Variable:
    """Compute `log(1 + exp(beta * x)) / beta`, a smooth `F.relu`, without overflow.

    Args:
        x: Input of any shape.
        beta: Sharpness, 1 by default. It must not be zero. Larger values come closer to `F.relu`.

    Returns:
        The activations, with the shape and dtype of `x`.
    """
    if beta == 0:
        raise ValueError("softplus: beta must not be zero")
    return in_float32("softplus", Softplus(plain_number(beta)), x)


def log_sigmoid(x: Operand) -> Variable:
    """Compute `log(sigmoid(x))`, accurately in both tails."""
    return softplus(typed("log_sigmoid", x), -1)


def silu(x: Operand) -> Variable:
    """Compute the sigmoid linear unit, `x * sigmoid(x)`: `F.swish` with `beta` fixed at 1."""
    return in_float32("silu", _silu, x)


def elu(x: Operand, alpha: float = 1.0) -> Variable:
    """Compute the exponential linear unit: `x` where `x > 0`, and `alpha * (exp(x) - 1)` elsewhere.

    The method is from Clevert, Unterthiner and Hochreiter (2015).

    Args:
        x: Input of any shape.
        alpha: Scale of the negative part, 1 by default. It is also the derivative at zero.

    Returns:
        The activations, with the shape and dtype of `x`.
    """
    x = typed("elu", x)
    negative = Fixed(lambda x: x <= 0)(x)
    curve = expm1(keep(negative, widened(x))) * plain_number(alpha)
    return Where()(negative, as_dtype(curve, x.dtype), x)

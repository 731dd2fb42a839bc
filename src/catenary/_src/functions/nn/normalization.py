"""Layer and group normalisation, which normalise each example by its own statistics.

The statistics are part of the graph, so derivatives of every order include them.
"""

import math

import numpy

from catenary._src.autograd.families import Fixed
from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array
from catenary._src.base.dtypes import SINGLE
from catenary._src.functions.array.shape import reshaped
from catenary._src.functions.math.casting import as_dtype, widened
from catenary._src.functions.math.power import rsqrt, square
from catenary._src.functions.operands import (
    Operand,
    check_groups,
    check_same_dtype,
    plain_number,
    typed,
)
from catenary._src.functions.reductions.reduction import summed
from catenary._src.functions.reductions.safe_scaling import nearest_to_zero


def unit_scaled(
    name: str, x: Variable, axes: tuple[int, ...], eps: float
) -> tuple[Variable, Variable, Variable, Variable]:
    """Shift and scale `x` into [-1, 1] along `axes`, so that its statistics cannot overflow.

    Normalisation is invariant to shifting `x`, and to scaling `x` together with `sqrt(eps)`. The
    shift and the scale can therefore be constants in the graph.

    Args:
        name: The calling function, for error messages.
        x: Values to normalise.
        axes: Axes that the statistics are taken over.
        eps: The constant that the caller adds to the variance.

    Returns:
        `(x - shift) / scale`, `eps / scale**2`, `shift` and `scale`.
    """
    if not eps >= 0:
        raise ValueError(f"{name}: eps must not be negative, but is {eps}")
    if any(x.shape[axis] == 0 for axis in axes):
        raise invalid(name, "x has no values to take statistics of")
    floor, tiny = plain_number(eps) ** 0.5, float(numpy.finfo(x.dtype).tiny)

    def reach(low: Array, high: Array, shift: Array) -> Array:
        return numpy.maximum(numpy.maximum(high - shift, shift - low), floor).clip(tiny)

    low = Fixed(lambda x: x.min(axes, keepdims=True))(x)
    high = Fixed(lambda x: x.max(axes, keepdims=True))(x)
    shift = Fixed(nearest_to_zero)(low, high)
    scale = Fixed(reach)(low, high, shift)
    return (x - shift) / scale, square(floor / scale), shift, scale


def _standardized(name: str, rows: Variable, eps: float) -> Variable:
    """`(rows - mean) / sqrt(var + eps)` along the last axis."""
    axes, count = (rows.ndim - 1,), rows.shape[-1]
    z, z_eps, _, _ = unit_scaled(name, rows, axes, eps)
    centred = z - summed(z, axes, True) / count
    return centred * rsqrt(summed(square(centred), axes, True) / count + z_eps)


def _per_channel(name: str, x: Variable, role: str, value: Operand) -> Variable:
    value = typed(name, value, role=role)
    if value.shape != x.shape[1:2]:
        problem = f"x, of shape {x.shape}, needs a {role} of {x.shape[1:2]}, not {value.shape}"
        raise invalid(name, problem)
    return value


def check_is_matrix(name: str, x: Operand) -> None:
    if x.ndim != 2:
        raise invalid(name, f"x must be a matrix, but has the shape {x.shape}")


def layer_normalization(x: Operand, gamma: Operand, beta: Operand, eps: float = 1e-5) -> Variable:
    """Normalise each row by its own mean and variance, then scale and shift it.

    The result is `gamma * (x - mean) / sqrt(var + eps) + beta` (Ba, Kiros and Hinton 2016). The
    statistics never overflow for a finite `x`.

    Args:
        x: Input of shape `(batch, features)`.
        gamma: Scale, of shape `(features,)` and with the dtype of `x`.
        beta: Shift, with the shape and dtype of `gamma`.
        eps: Added to the variance to avoid division by zero.

    Returns:
        A Variable with the shape and dtype of `x`.

    Example:
        >>> F.layer_normalization(numpy.array([[1e300, 5e300]]), numpy.ones(2), numpy.zeros(2))
        variable([[-1.,  1.]])
    """
    name = "layer_normalization"
    x = typed(name, x)
    check_is_matrix(name, x)
    gamma, beta = _per_channel(name, x, "gamma", gamma), _per_channel(name, x, "beta", beta)
    check_same_dtype(name, x, gamma)
    check_same_dtype(name, x, beta)
    return as_dtype(_standardized(name, widened(x), eps) * widened(gamma) + widened(beta), x.dtype)


def check_has_channels(name: str, x: Operand) -> None:
    if x.ndim < 2:
        raise invalid(name, f"x, of shape {x.shape}, must have a batch axis and a channel axis")


def group_normalization(
    x: Operand, groups: int, gamma: Operand, beta: Operand, eps: float = 1e-5
) -> Variable:
    """Normalise each group of channels of each example, then scale and shift each channel.

    The result is `gamma * (x - mean) / sqrt(var + eps) + beta`, with the mean and variance taken
    over the channels of a group and all positions (Wu and He 2018).

    Args:
        x: Input of shape `(batch, channels, ...)`.
        groups: Number of groups of consecutive channels. It must divide `channels`.
        gamma: Scale, of shape `(channels,)`.
        beta: Shift, with the shape and dtype of `gamma`.
        eps: Added to the variance to avoid division by zero.

    Returns:
        A Variable with the shape and dtype of `x`.

    Example:
        >>> x = numpy.array([[1.0, 3.0, 50.0, 10.0]])
        >>> F.group_normalization(x, 2, numpy.ones(4), numpy.zeros(4), eps=0)
        variable([[-1.,  1.,  1., -1.]])
    """
    name = "group_normalization"
    x = typed(name, x)
    check_has_channels(name, x)
    batch, channels, *space = x.shape
    gamma, beta = _per_channel(name, x, "gamma", gamma), _per_channel(name, x, "beta", beta)
    groups = check_groups(name, groups, input=channels)
    check_same_dtype(name, gamma, beta)
    dtype = numpy.result_type(SINGLE, x.dtype, gamma.dtype)
    rows = reshaped(as_dtype(x, dtype), (batch, groups, channels // groups * math.prod(space)))
    gamma, beta = [
        reshaped(as_dtype(v, dtype), (channels, *[1] * len(space))) for v in (gamma, beta)
    ]
    return as_dtype(reshaped(_standardized(name, rows, eps), x.shape) * gamma + beta, x.dtype)

"""Batch normalisation, built from differentiable functions.

The batch statistics are part of the graph, so derivatives of every order include them.
"""

import math
import warnings

import numpy

from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, Shape, get_array_module, is_array
from catenary._src.base.config import config
from catenary._src.base.dtypes import is_floating
from catenary._src.base.modes import modes
from catenary._src.functions.array.shape import reshaped
from catenary._src.functions.math.casting import as_dtype
from catenary._src.functions.math.power import rsqrt, square
from catenary._src.functions.nn.normalization import unit_scaled
from catenary._src.functions.operands import Axes, Operand, plain_number, some_axes, typed
from catenary._src.functions.reductions import reduction
from catenary._src.functions.reductions.reduction import reduced_shape


def batch_normalization(
    x: Operand,
    gamma: Operand,
    beta: Operand,
    *,
    eps: float = 2e-5,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    decay: float = 0.9,
    axis: Axes = None,
) -> Variable:
    """Normalise each channel by the mean and variance of the batch, then scale and shift it.

    The result is `gamma * (x - mean) / sqrt(var + eps) + beta` (Ioffe and Szegedy 2015). float16 is
    computed in float32. A channel keeps its old running statistics if the batch's contribution to
    either is not finite.

    Args:
        x: Input, usually of shape `(batch, channels, ...)`.
        gamma: Scale, with the shape of `x` without the axes in `axis`; usually `(channels,)`.
        beta: Shift, with the shape of `gamma`.
        eps: Added to the variance to avoid division by zero.
        running_mean: Array with the shape of `gamma`, updated in place to
            `decay * running_mean + (1 - decay) * mean`. Pass both running arrays or neither.
        running_var: Array updated in the same way with the unbiased variance.
        decay: Weight of the old running statistics.
        axis: Axes to average over. By default `gamma` is aligned with the axes of `x` from axis 1
            on, and all other axes are averaged over.

    Returns:
        The normalised batch, with the shape and dtype of `x`.

    Example:
        >>> x = numpy.array([[1.0], [5.0]])
        >>> F.batch_normalization(x, numpy.ones(1), numpy.zeros(1), eps=0).array.ravel()
        array([-1.,  1.])
    """
    return normalize_batch(x, gamma, beta, eps, running_mean, running_var, decay, axis, ddof=1)


def normalize_batch(
    x: Operand,
    gamma: Operand,
    beta: Operand,
    eps: float,
    running_mean: Array | None,
    running_var: Array | None,
    decay: float,
    axis: Axes,
    ddof: int,
) -> Variable:
    """Run `batch_normalization`, with the divisor `count - ddof` for the running variance."""
    name = "batch_normalization"
    x = typed(name, x)
    axes, (wide, gamma, beta) = _align_stats(name, x, axis, gamma=gamma, beta=beta)
    if modes.is_single_example and 0 in axes:
        raise ValueError(
            "BatchNormalization in training mode mixes the examples of a batch, so none has a "
            "gradient of its own to clip. Use GroupNormalization or LayerNormalization, or fixed "
            "statistics from public data with config.train set to False."
        )
    _check_running(name, reduced_shape(x.shape, axes, False), running_mean, running_var)
    z, z_eps, shift, scale = unit_scaled(name, wide, axes, eps)
    count = math.prod([x.shape[i] for i in axes])
    if count == 1:
        warnings.warn(
            f"{name}: with one value for each channel the result is always beta. "
            "To evaluate a model, set config.train to False",
            stacklevel=3,
        )
    mean = reduction.mean(z, axes, keepdims=True)
    centred = z - mean
    var = reduction.mean(square(centred), axes, keepdims=True)
    if running_mean is not None and not config.in_recomputing:
        decay = plain_number(decay)
        share, correction = 1 - decay, count / max(count - ddof, 1)
        # Weight the variance before undoing the scaling: the weighted term may be finite where the
        # variance itself would overflow.
        with numpy.errstate(over="ignore", invalid="ignore"):
            of_mean = (mean.array * scale.array + shift.array) * share
            of_var = var.array * (share * correction) * scale.array * scale.array
        _update_running_stats([running_mean, running_var], [of_mean, of_var], decay)
    return as_dtype(centred * (gamma * rsqrt(var + z_eps)) + beta, x.dtype)


def fixed_batch_normalization(
    x: Operand,
    gamma: Operand,
    beta: Operand,
    mean: Operand,
    var: Operand,
    eps: float = 2e-5,
    axis: Axes = None,
) -> Variable:
    """Apply `F.batch_normalization` with given statistics, as at test time.

    Args:
        x: Input, usually of shape `(batch, channels, ...)`.
        gamma: Scale, with the shape of `x` without the axes in `axis`; usually `(channels,)`.
        beta: Shift, with the shape of `gamma`.
        mean: Mean to subtract, with the shape of `gamma`.
        var: Variance, with the shape of `gamma`.
        eps: Added to the variance to avoid division by zero.
        axis: Axes of `x` that the statistics are shared over. By default `gamma` is aligned with
            the axes of `x` from axis 1 on, and is shared over all others.

    Returns:
        `gamma * (x - mean) / sqrt(var + eps) + beta`, with the shape and dtype of `x`.
    """
    name = "fixed_batch_normalization"
    x = typed(name, x)
    _, (wide, gamma, beta, mean, var) = _align_stats(
        name, x, axis, gamma=gamma, beta=beta, mean=mean, var=var
    )
    return as_dtype((wide - mean) * (gamma * rsqrt(var + eps)) + beta, x.dtype)


def channel_shape(shape: Shape, axis: Axes) -> Shape:
    """The shape of the statistics of a batch that is averaged over `axis`."""
    return reduced_shape(shape, some_axes("batch_normalization", axis, len(shape)), False)


def _align_stats(
    name: str, x: Variable, axis: Axes, **per_channel: Operand
) -> tuple[tuple[int, ...], list[Variable]]:
    """Return the reduction axes, and `[x, *per_channel]` in one dtype and broadcastable shapes."""
    others = {role: typed(name, value, role=role) for role, value in per_channel.items()}
    if axis is None:
        axis = (0, *range(others["gamma"].ndim + 1, x.ndim))
    axes = some_axes(name, axis, x.ndim)
    channels = reduced_shape(x.shape, axes, False)
    for role, value in others.items():
        if value.shape != channels:
            problem = f"x, of shape {x.shape}, needs a {role} of {channels}, not {value.shape}"
            raise invalid(name, problem)
    dtype = numpy.result_type(numpy.float32, x.dtype, *[value.dtype for value in others.values()])
    shape = reduced_shape(x.shape, axes, True)
    return axes, [
        as_dtype(x, dtype),
        *[reshaped(as_dtype(v, dtype), shape) for v in others.values()],
    ]


def _check_running(name: str, channels: Shape, mean: Array | None, var: Array | None) -> None:
    if mean is None and var is None:
        return
    for role, array in (("running_mean", mean), ("running_var", var)):
        if array is None or not is_array(array):
            raise TypeError(f"{name}: {role} must be an array, not {array.__class__.__name__}")
        if array.shape != channels or not is_floating(array.dtype):
            found = f"{array.dtype} of shape {array.shape}"
            raise invalid(name, f"{role} must be floating-point of shape {channels}, not {found}")


def _update_running_stats(averages: list[Array], shares: list[Array], decay: float) -> None:
    """Set each running statistic to `decay * old + share`, where both shares are finite."""
    xp = get_array_module(*averages)
    shares = [share.reshape(averages[0].shape) for share in shares]
    finite = xp.isfinite(shares[0]) & xp.isfinite(shares[1])
    for average, share in zip(averages, shares, strict=True):
        old = average.astype(numpy.promote_types(average.dtype, share.dtype))
        with numpy.errstate(over="ignore", invalid="ignore"):
            new = decay * old + share
        largest = float(numpy.finfo(average.dtype).max)  # a variance easily exceeds float16's
        average[...] = xp.where(finite, xp.clip(new, -largest, largest), old)

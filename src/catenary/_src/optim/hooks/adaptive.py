"""Clipping hooks that derive their threshold from the weights or from earlier gradient norms."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, force_array
from catenary._src.base.checks import checked_count
from catenary._src.base.devices import get_device_from_array
from catenary._src.clipping.arithmetic import Arithmetic
from catenary._src.clipping.by_norm import Rescaling, clipping
from catenary._src.clipping.by_other_norms import unitwise_clipping
from catenary._src.clipping.norms import quick_norm
from catenary._src.io.protocol.base import AbstractSerializer
from catenary._src.optim.hooks.norm_clipping import (
    NamedParameters,
    NonfiniteAction,
    NormClipping,
    Rescalings,
    Setting,
    checked_finite,
    checked_paths,
    is_under,
)
from catenary._src.optim.hooks.percentiles import empty_sketch, percentile_of, with_value
from catenary._src.optim.markers import built_in
from catenary._src.optim.rollback import on_rollback


@built_in
class AdaptiveGradientClipping(NormClipping):
    """Adaptive gradient clipping (Brock et al. 2021), which limits gradients relative to weights.

    The gradient of each unit is scaled to a norm of at most `clipping * max(norm(weights), eps)`. A
    unit is one slice along a parameter's first axis, such as a row of a linear layer. A vector or a
    scalar is a single unit. Changing `clipping` or `eps` never recompiles a step.

    Args:
        clipping: The largest allowed ratio of a unit's gradient norm to its weight norm.
        eps: A lower bound on the weight norm, so that weights that start at zero can move.
        nonfinite: "raise" or "skip", for a step whose gradients hold infinity or NaN. See
            `GradientClipping`.
        exclude: The paths, such as "/head", of links or parameters to leave unclipped. The paper
            excludes the last layer.

    Attributes:
        skipped: The number of steps skipped because a gradient was not finite.

    Example:
        >>> layer = L.Linear(2, 2, nobias=True, initialW=numpy.array([[3, 4], [30, 40]]))
        >>> optimizer = ct.optimizers.SGD().setup(layer)
        >>> optimizer.add_hook(AdaptiveGradientClipping(0.1))
        >>> optimizer.update(lambda: F.sum(layer.W[:, 0]))
        >>> layer.W.grad.round(5)
        array([[0.5, 0. ],
               [1. , 0. ]], dtype=float32)
    """

    name = "AdaptiveGradientClipping"
    clipping = Setting(checked_finite)
    eps = Setting(checked_finite)
    exclude = Setting(checked_paths)
    _exclude: tuple[str, ...]

    def __init__(
        self,
        clipping: float = 0.01,
        eps: float = 1e-3,
        nonfinite: NonfiniteAction = "raise",
        *,
        exclude: str | Iterable[str] = (),
    ) -> None:
        super().__init__(nonfinite)
        self.clipping, self.eps, self.exclude = clipping, eps, exclude

    def _paths(self) -> Iterable[str]:
        return self._exclude

    def _plan(self, arithmetic: Arithmetic, named: NamedParameters) -> Rescalings:
        plan: Rescalings = []
        for path, p in named:
            if p.array is None or any(is_under(path, prefix) for prefix in self._exclude):
                plan.append((clipping(arithmetic, [p.grad], math.inf), [p]))
            else:
                rows, weights = _units(p.grad), _units(p.array)
                plan.append(
                    (unitwise_clipping(arithmetic, rows, weights, self.clipping, self.eps), [p])
                )
        return plan

    def _rescale(
        self, parameters: Sequence[Variable], rescaling: Rescaling, owned: set[int]
    ) -> None:
        for p in parameters:
            p.grad = rescaling.apply(_units(p.grad)).reshape(p.shape)


def _units(x: Array) -> Array:
    """Reshape `x` to a matrix with one row for each unit."""
    return x.reshape((x.shape[0], math.prod(x.shape[1:])) if x.ndim > 1 else (1, x.size))


class _HistoryClipping(NormClipping):
    """Clips the global 2-norm to a limit that `_next_limit` computes from the array `_history`."""

    _plan_is_stateful = True

    def __init__(self, nonfinite: NonfiniteAction, history: Array) -> None:
        super().__init__(nonfinite)
        self._history = history
        self.norm: Any = None
        self.limit: Any = None

    def _next_limit(self, xp: Any, norm: Array) -> tuple[Array, Array]:
        """Return this step's limit and the updated history, for a positive, finite norm."""
        raise NotImplementedError

    def _plan(self, arithmetic: Arithmetic, named: NamedParameters) -> Rescalings:
        xp, limits, parameters = arithmetic.xp, arithmetic.limits, [p for _, p in named]
        gradients = [p.grad for p in parameters]
        norm = quick_norm(arithmetic, gradients)
        self._history = get_device_from_array(norm.root).send(self._history)
        self.norm = force_array(norm.value(arithmetic))[()]
        with numpy.errstate(all="ignore"):
            # Round up, so that a limit equal to this step's norm does not clip the gradient.
            seen = xp.minimum(self.norm * (norm.above + 4 * limits.roundoff), limits.largest)
            limit, history = self._next_limit(xp, seen)
            # Ignore a zero norm: it gives no scale, and a limit of zero would stop training.
            limit = force_array(xp.where(seen > 0, limit, math.inf))
        rescaling = Rescaling(arithmetic, gradients, limit, norm=norm)
        if rescaling.finite:
            on_rollback(vars(self).update, {"_history": self._history, "limit": self.limit})
            self._history, self.limit = xp.where(seen > 0, history, self._history), limit[()]
        return [(rescaling, parameters)]

    def serialize(self, serializer: AbstractSerializer) -> None:
        super().serialize(serializer)
        self._history = serializer("history", self._history)


def _checked_percent(value: Any, name: str) -> Any:
    if (value := checked_finite(value, name)) > 100:
        raise ValueError(f"{name} must be at most 100, not {value}")
    return value


@built_in
class AutoClip(_HistoryClipping):
    """AutoClip (Seetharaman et al. 2020): clips the global norm to a percentile of past norms.

    The percentile includes the current step, and excludes steps whose gradient is zero. It is exact
    for the first 1,024 steps, and is then estimated from a sketch of that size.

    Args:
        percentile: The percentile, above 0 and at most 100. Changing it never recompiles a step.
        nonfinite: "raise" or "skip", for a step whose gradients hold infinity or NaN. See
            `GradientClipping`.

    Attributes:
        norm: The global norm of the last step before clipping, or None before the first step.
        limit: The threshold of the last step that was not skipped.
        skipped: The number of steps skipped because a gradient was not finite.

    Example:
        >>> layer = L.Linear(1, 1, nobias=True)
        >>> optimizer = ct.optimizers.SGD().setup(layer)
        >>> optimizer.add_hook(hook := AutoClip(percentile=50))
        >>> for slope in 1, 2, 1000:
        ...     optimizer.update(lambda: slope * F.sum(layer.W))
        >>> print(hook.norm, hook.limit.round(6))
        1000.0 2.0
    """

    name = "AutoClip"
    percentile = Setting(_checked_percent)

    def __init__(self, percentile: float = 10, nonfinite: NonfiniteAction = "raise") -> None:
        super().__init__(nonfinite, empty_sketch())
        self.percentile = percentile

    def _next_limit(self, xp: Any, norm: Array) -> tuple[Array, Array]:
        sketch = with_value(xp, self._history, norm)
        return percentile_of(xp, sketch, self.percentile), sketch


def _checked_decay(value: Any, name: str) -> Any:
    if (value := checked_finite(value, name)) >= 1:
        raise ValueError(f"{name} must be less than 1, not {value}")
    return value


def _checked_warmup(value: Any, name: str) -> int:
    return checked_count(name, value, least=2)  # a standard deviation needs two steps


@built_in
class ZClip(_HistoryClipping):
    """ZClip (Kumar et al. 2025): clips only steps whose global norm is far above its average.

    The hook keeps a moving mean and standard deviation of the norm. With `z = (norm - mean) / std`,
    a step with `z > z_threshold` is clipped to the norm `mean + z_threshold**2 * std / z`. The
    statistics are then updated with the clipped norm. Steps whose gradient is zero are not counted.
    Changing a setting never recompiles a step.

    Args:
        alpha: The decay rate of the moving statistics, above 0 and below 1.
        z_threshold: The z-score above which a step is clipped.
        warmup: The number of initial steps, at least 2, that are not clipped. Their norms
            initialise the statistics.
        nonfinite: "raise" or "skip", for a step whose gradients hold infinity or NaN. See
            `GradientClipping`.

    Attributes:
        norm: The global norm of the last step before clipping, or None before the first step.
        limit: The threshold of the last step that was not skipped. It is infinite if that step was
            not a spike.
        skipped: The number of steps skipped because a gradient was not finite.

    Example:
        >>> layer = L.Linear(1, 1, nobias=True)
        >>> optimizer = ct.optimizers.SGD().setup(layer)
        >>> optimizer.add_hook(hook := ZClip(warmup=2))
        >>> for slope in 1, 3, 12:  # a mean of 2 and a deviation of 1, and then z is 10
        ...     optimizer.update(lambda: slope * F.sum(layer.W))
        >>> print(hook.limit.round(6))
        2.625
    """

    name = "ZClip"
    alpha = Setting(_checked_decay)
    z_threshold = Setting(checked_finite)
    warmup = Setting(_checked_warmup)

    def __init__(
        self,
        alpha: float = 0.97,
        z_threshold: float = 2.5,
        warmup: int = 25,
        nonfinite: NonfiniteAction = "raise",
    ) -> None:
        super().__init__(nonfinite, numpy.zeros(3))
        self.alpha, self.z_threshold, self.warmup = alpha, z_threshold, warmup

    def _next_limit(self, xp: Any, norm: Array) -> tuple[Array, Array]:
        count, mean, std = self._history  # not the variance, which could overflow
        is_warm, z = count >= self.warmup, (norm - mean) / std
        is_spike = is_warm & (z > self.z_threshold)
        limit = xp.where(is_spike, mean + self.z_threshold * (self.z_threshold / z) * std, math.inf)
        # With a share of 1 / n, the same update gives the plain mean and variance of the warm-up.
        share = xp.where(is_warm, 1 - self.alpha, 1 / (count + 1))
        gap, kept = xp.minimum(norm, limit) - mean, xp.sqrt(1 - share)
        spread = xp.sqrt(share) * xp.where(is_warm, 1 - share, kept) * gap
        return limit, xp.stack([count + 1, mean + share * gap, xp.hypot(kept * std, spread)])

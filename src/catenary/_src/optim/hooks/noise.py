"""The hook that adds random noise to gradients."""

from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, Shape, force_array
from catenary._src.base.devices import get_device_from_array
from catenary._src.base.provenance import picklable
from catenary._src.base.random import distributions
from catenary._src.clipping.checks import checked_bound
from catenary._src.optim.hooks.base import PerParameterHook
from catenary._src.optim.markers import built_in


@picklable
def exponential_decay_noise(xp: Any, shape: Shape, dtype: DTypeLike, hook: Any, opt: Any) -> Array:
    """Draw normal noise of variance `hook.eta / (1 + t)**0.55`, after `t` steps of rule `opt`."""
    deviation = (hook.eta / (1 + opt.t) ** 0.55) ** 0.5
    return distributions.normal(
        0.0, deviation, shape, dtype, device=get_device_from_array(xp.empty(0))
    )


@built_in
class GradientNoise(PerParameterHook):
    """Adds random noise to each gradient (Neelakantan et al. 2015).

    By default the noise is normal, with mean 0 and variance `eta / (1 + t)**0.55` after `t` steps.

    Args:
        eta: The variance in the first step, at least 0. Changing it never recompiles a step.
        noise_func: A function that returns the noise for one parameter, called as
            `noise_func(xp, shape, dtype, hook, update_rule)`. For a compiled step, it must draw
            from `catenary.random`.
    """

    name = "GradientNoise"

    def __init__(
        self, eta: float, noise_func: Callable[..., Array] = exponential_decay_noise
    ) -> None:
        self.eta, self.noise_func = checked_bound(eta, "GradientNoise: eta"), noise_func
        if self.eta < 0:
            raise ValueError(f"GradientNoise: eta is a variance, so it cannot be {eta}")

    def __call__(self, rule: Any, param: Variable) -> None:
        if rule is not None and param.grad is not None:
            noise = self.noise_func(param.xp, param.shape, param.dtype, self, rule)
            param.grad = force_array(param.grad + noise, param.dtype)

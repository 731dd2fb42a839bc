"""The hook for layer-wise adaptive rate scaling (LARS)."""

from typing import Any

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import force_array
from catenary._src.clipping.checks import checked_bound
from catenary._src.optim.hooks.base import PerParameterHook
from catenary._src.optim.hooks.decay import wide_value
from catenary._src.optim.hooks.norm_clipping import norm_of
from catenary._src.optim.markers import built_in


@built_in
class GradientLARS(PerParameterHook):
    """Layer-wise adaptive rate scaling (You, Gitman and Ginsburg 2017).

    For each parameter `w` with gradient `g`:

        g = (g + weight_decay * w) * norm(w) / (norm(g) + weight_decay * norm(w) + eps)

    Changing a setting never recompiles a step.

    Args:
        threshold: If `norm(w)` is at most this, weight decay is added but `g` is not scaled.
        weight_decay: The rate of weight decay.
        eps: Added to the denominator to avoid division by zero.
    """

    name = "GradientLARS"

    def __init__(
        self, threshold: float = 0.01, weight_decay: float = 0.0, eps: float = 1e-9
    ) -> None:
        self.threshold = checked_bound(threshold, "GradientLARS: threshold")
        self.weight_decay = checked_bound(weight_decay, "GradientLARS: weight_decay")
        self.eps = checked_bound(eps, "GradientLARS: eps")

    def __call__(self, rule: Any, param: Variable) -> None:
        if param.array is None or param.grad is None:
            return
        xp, size = param.xp, norm_of(param.array)
        divisor = norm_of(param.grad) + self.weight_decay * size + self.eps
        is_scaled = (size > self.threshold) & (divisor != 0)
        rate = xp.where(is_scaled, size, 1) / xp.where(is_scaled, divisor, 1)
        param.grad = force_array(
            (param.grad + self.weight_decay * wide_value(param)) * rate, param.dtype
        )

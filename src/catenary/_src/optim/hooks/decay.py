"""Hooks that add the gradient of an L2 or L1 penalty."""

from typing import Any

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, force_array
from catenary._src.base.dtypes import at_least_single
from catenary._src.clipping.checks import checked_bound
from catenary._src.optim.hooks.base import PerParameterHook
from catenary._src.optim.markers import built_in


def wide_value(param: Variable) -> Array:
    """Return the parameter's array in at least float32: a small rate rounds to 0 in float16."""
    return param.array.astype(at_least_single(param.dtype), copy=False)


@built_in
class WeightDecay(PerParameterHook):
    """L2 regularisation: adds `rate * w` to the gradient of each parameter `w`.

    This is the gradient of the penalty `rate / 2 * sum(w**2)`. For decay that is decoupled from the
    gradient, see `ct.optimizers.AdamW`.

    Args:
        rate: The strength of the penalty. It is also an attribute, and changing it never recompiles
            a step.

    Example:
        >>> layer = L.Linear(1, 1, initialW=8.0, nobias=True)
        >>> optimizer = ct.optimizers.SGD(lr=1.0).setup(layer)
        >>> optimizer.add_hook(WeightDecay(0.25))
        >>> optimizer.update(lambda: F.sum(0 * layer.W))
        >>> layer.W
        variable W([[6.]])
    """

    name = "WeightDecay"

    def __init__(self, rate: float) -> None:
        self.rate = checked_bound(rate, "WeightDecay: rate")

    def __call__(self, rule: Any, param: Variable) -> None:
        if param.array is not None and param.grad is not None:
            param.grad = force_array(param.grad + self.rate * wide_value(param), param.dtype)


@built_in
class Lasso(PerParameterHook):
    """L1 regularisation: adds `rate * sign(w)` to the gradient of each parameter `w`.

    This is the gradient of the penalty `rate * sum(abs(w))`.

    Args:
        rate: The strength of the penalty. It is also an attribute, and changing it never recompiles
            a step.
    """

    name = "Lasso"

    def __init__(self, rate: float) -> None:
        self.rate = checked_bound(rate, "Lasso: rate")

    def __call__(self, rule: Any, param: Variable) -> None:
        if param.array is not None and param.grad is not None:
            penalty = self.rate * param.xp.sign(wide_value(param))
            param.grad = force_array(param.grad + penalty, param.dtype)

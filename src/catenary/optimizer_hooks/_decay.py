"""Regularisation through the gradient."""

from typing import Any

from catenary._autograd.variable import Variable
from catenary._backend.arrays import Array, at_least_single, force_array
from catenary._backend.tracing import StateOwner
from catenary._clipping.checks import checked_bound


def wide_value(param: Variable) -> Array:
    """The array in float32 at least, since a small rate rounds to 0 beside float16."""
    return param.array.astype(at_least_single(param.dtype), copy=False)


class WeightDecay(StateOwner):
    """Adds `rate * parameter` to each gradient, as a penalty of `rate / 2 * parameter**2` would.

    Attributes:
        rate: It may be changed between steps, and that never recompiles one.
    """

    name = "WeightDecay"
    timing = "pre"
    call_for_each_param = True
    _live_numbers = True

    def __init__(self, rate: float) -> None:
        self.rate = checked_bound(rate, "WeightDecay: rate")

    def __call__(self, rule: Any, param: Variable) -> None:
        if param.array is not None and param.grad is not None:
            param.grad = force_array(param.grad + self.rate * wide_value(param), param.dtype)


class Lasso(StateOwner):
    """Adds `rate * sign(parameter)` to each gradient, as a penalty of `rate * |parameter|` would.

    Attributes:
        rate: It may be changed between steps, and that never recompiles one.
    """

    name = "Lasso"
    timing = "pre"
    call_for_each_param = True
    _live_numbers = True

    def __init__(self, rate: float) -> None:
        self.rate = checked_bound(rate, "Lasso: rate")

    def __call__(self, rule: Any, param: Variable) -> None:
        if param.array is not None and param.grad is not None:
            penalty = self.rate * param.xp.sign(wide_value(param))
            param.grad = force_array(param.grad + penalty, param.dtype)

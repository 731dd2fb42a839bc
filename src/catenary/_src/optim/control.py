"""What trainers and optimizer wrappers may do with an optimizer, beyond its public methods.

Each function also takes a wrapper that forwards attributes, such as a `PrivateOptimizer`.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

from catenary._src.autograd.variable import Variable
from catenary._src.nn.link import Link
from catenary._src.optim.optimizer import GradientMethod, Optimizer
from catenary._src.optim.ownership import rules_of
from catenary._src.optim.rule import UpdateRule


def require_target(optimizer: Optimizer) -> Link:
    """Return the optimizer's model, or raise if `setup` has not been called."""
    return optimizer._require_target()


def current_loss_scale(optimizer: Optimizer) -> float | None:
    """Return the loss scale for the next backward pass, or None without loss scaling."""
    return optimizer._loss_scale


def has_dynamic_loss_scale(optimizer: Optimizer) -> bool:
    """Whether the loss scale follows overflows, as opposed to being fixed or off."""
    return optimizer._scaling is not None and optimizer._scaling._interval is not None


def compute_gradients(
    optimizer: GradientMethod, lossfun: Callable[..., Variable], args: Any, kwds: Any
) -> None:
    """Run the forward and backward pass of `optimizer.update(lossfun, ...)`, with no step."""
    optimizer._differentiate(lossfun, args, kwds)


def late_parameter_count(optimizer: Optimizer) -> int:
    """Count the parameters that were added to the model after `setup`, and give them rules."""
    with optimizer._own_rules():
        return getattr(getattr(optimizer, "_owned", None), "late_count", 0)


def all_hooks(optimizer: Optimizer) -> list[Any]:
    """Return the hooks of the optimizer and of its update rules."""
    with optimizer._own_rules():
        owners = [optimizer, *rules_of(optimizer.target)]
    return [hook for each in owners for hooks in each._hooks.values() for hook in hooks.values()]


def can_skip_steps(optimizer: Any) -> bool:
    """Whether `skip_steps` works on the optimizer, as it does on a `GradientMethod`."""
    return hasattr(optimizer, "_skip_steps")


def skip_steps(optimizer: Any, count: int) -> None:
    """Make the next `count` updates take no step, as when a trainer retries a failed update."""
    optimizer._skip_steps(count)


def steps_to_skip(optimizer: Optimizer) -> int:
    """Return how many of the steps from `skip_steps` are left."""
    return len(getattr(optimizer, "_steps_to_skip", ()))


def was_stopped_midway(optimizer: Any, error: BaseException) -> bool:
    """Whether `error` left a step half done that `optimizer.t` already counts."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_code is GradientMethod._begin.__code__ for frame in frames):
        return False  # an error in `_begin` changes nothing
    inside = [frame.f_locals.get("self") for frame in frames]
    return any(isinstance(x, UpdateRule) for x in inside) and any(x is optimizer for x in inside)


def is_confidential(optimizer: Any) -> bool:
    """Whether a run's reports and files may depend on its data only through noisy releases.

    A wrapper for differential privacy says so with the attribute `_is_confidential`.
    """
    return getattr(optimizer, "_is_confidential", False)

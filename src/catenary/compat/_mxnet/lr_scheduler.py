"""`mxnet.lr_scheduler`: the learning rate as a function of the number of updates."""

import math
from collections.abc import Sequence
from typing import Any

from catenary.compat._mxnet.base import choose

__all__ = """CosineScheduler FactorScheduler LRScheduler MultiFactorScheduler
PolyScheduler""".split()


class LRScheduler:
    """The base class of schedulers, with an optional warm-up. A subclass defines `__call__`.

    An optimizer that is given a learning rate overwrites `base_lr`. As in MXNet, the warm-up and
    the schedules with a `max_update` still use the `base_lr` passed to this constructor.
    """

    def __init__(
        self,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        if warmup_steps < 0 or warmup_begin_lr > base_lr:
            raise ValueError("a warm-up takes 0 or more steps, and starts at or below base_lr")
        self.base_lr = self.warmup_final_lr = base_lr
        self.warmup_steps, self.warmup_begin_lr = warmup_steps, warmup_begin_lr
        self._rises = choose({"linear": True, "constant": False}, "warmup_mode", warmup_mode)

    def get_warmup_lr(self, num_update: int) -> float:
        share = num_update / self.warmup_steps if self._rises else 0
        return self.warmup_begin_lr + share * (self.warmup_final_lr - self.warmup_begin_lr)

    def __call__(self, num_update: int) -> float:
        if num_update < self.warmup_steps:
            return self.get_warmup_lr(num_update)
        return self._rate(num_update)

    def _rate(self, num_update: int) -> float:
        raise NotImplementedError(f"{type(self).__name__} does not define __call__")


class FactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after every `step` updates, down to `stop_factor_lr`."""

    def __init__(
        self, step: int, factor: float = 1, stop_factor_lr: float = 1e-8, *args: Any, **kwargs: Any
    ) -> None:
        if step < 1 or factor > 1:
            raise ValueError(f"step must be at least 1 and factor at most 1: {step}, {factor}")
        super().__init__(*args, **kwargs)
        self.step, self.factor, self.stop_factor_lr = step, factor, stop_factor_lr

    def _rate(self, num_update: int) -> float:
        drops = max(num_update - 1, 0) // self.step
        if drops == 0:
            return self.base_lr
        return max(self.base_lr * self.factor**drops, self.stop_factor_lr)


class MultiFactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after each number of updates in `step`."""

    def __init__(self, step: Sequence[int], factor: float = 1, *args: Any, **kwargs: Any) -> None:
        if min(step, default=0) < 1 or factor > 1:
            raise ValueError(f"each step must be at least 1 and factor at most 1: {step}, {factor}")
        super().__init__(*args, **kwargs)
        self.step, self.factor = step, factor

    def _rate(self, num_update: int) -> float:
        return self.base_lr * self.factor ** len([end for end in self.step if num_update > end])


class _Descent(LRScheduler):
    """Decays from the initial rate to `final_lr`, from the end of the warm-up to `max_update`."""

    def __init__(
        self, max_update: int, base_lr: float = 0.01, final_lr: float = 0, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(base_lr, *args, **kwargs)
        if max_update <= self.warmup_steps:
            raise ValueError(f"max_update must be above {self.warmup_steps}, not {max_update}")
        self.max_update, self.final_lr = max_update, final_lr

    def _remaining(self, done: float) -> float:
        raise NotImplementedError

    def _rate(self, num_update: int) -> float:
        done = min((num_update - self.warmup_steps) / (self.max_update - self.warmup_steps), 1)
        return self.final_lr + (self.warmup_final_lr - self.final_lr) * self._remaining(done)


class CosineScheduler(_Descent):
    """Decays the rate along half a cosine."""

    def _remaining(self, done: float) -> float:
        return (1 + math.cos(math.pi * done)) / 2


class PolyScheduler(_Descent):
    """Decays the rate in proportion to `(1 - progress) ** pwr`."""

    def __init__(
        self, max_update: int, base_lr: float = 0.01, pwr: float = 2, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(max_update, base_lr, *args, **kwargs)
        self.power = pwr

    def _remaining(self, done: float) -> float:
        return (1 - done) ** self.power

"""Schedules for a hyperparameter, such as the learning rate."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from catenary._serialization.entries import is_loading, optional_float
from catenary._serialization.transaction import at_end
from catenary.optimizers._settings import set_by_schedule, value_before_load
from catenary.training.extension import Extension

if TYPE_CHECKING:
    from catenary.optimizer import Optimizer
    from catenary.training._trainer import Trainer


class Shift(Extension):
    """Sets an attribute of an optimizer to a function of `t`, the number of calls so far.

    The value is always a Python float, since another type would recompile a compiled step.
    """

    _initializes_from_state = _reads_only_numbers = True
    _loaded_init: float | None = None

    def __init__(self, attr: str, init: float | None, optimizer: Optimizer | None) -> None:
        self._attr, self._optimizer = attr, optimizer
        self._init: Any = init
        self._t = 0
        self._loaded_value: float | None = None
        self._shifted: Any = None
        self._is_stale = False  # whether a file has been loaded since it last set the value

    def _value(self, t: int) -> float:
        raise NotImplementedError

    def initialize(self, trainer: Trainer) -> None:
        """Set the first value, or the one that a loaded snapshot was taken with."""
        optimizer = self._get_optimizer(trainer)
        if optimizer is self._shifted and not self._is_stale:  # the run goes on after a break
            return
        current = value_before_load(optimizer, self._attr)
        # An earlier shift of this attribute may have restored a later value than the first.
        first_values = vars(trainer).setdefault("_first_values", {})
        place = id(optimizer), self._attr
        if self._init is None:
            self._init = first_values.get(place, current)
        first_values[place] = self._value(0)
        if self._starts_anew():
            self._loaded_value = None
        value = self._value(self._t) if self._loaded_value is None else self._loaded_value
        set_by_schedule(optimizer, self._attr, float(value))
        self._set(trainer, value)

    def __call__(self, trainer: Trainer) -> None:
        self._t += 1
        self._set(trainer, self._value(self._t))

    def _starts_anew(self) -> bool:
        """Whether this run was given another `init` than the one that a snapshot came from."""
        return self._loaded_init not in (None, float(self._init))

    def _get_optimizer(self, trainer: Trainer) -> Any:
        return self._optimizer or trainer.updater.get_optimizer("main")

    def _set(self, trainer: Trainer, value: float) -> None:
        self._shifted, self._loaded_value = self._get_optimizer(trainer), None
        setattr(self._shifted, self._attr, float(value))
        self._is_stale = False

    def serialize(self, serializer: Any) -> None:
        """Save or load `t` and the attribute's value, whichever extension set that last."""
        self._t = serializer("_t", self._t)
        value = self._loaded_value
        if value is None and self._shifted is not None:
            value = getattr(self._shifted, self._attr)
        value = optional_float(serializer, "_last_value", value)
        init = self._loaded_init if self._shifted is None else float(self._init)
        init = optional_float(serializer, "_init", init)
        if is_loading(serializer):
            self._loaded_init = init
            if value is None or self._shifted is None or self._starts_anew():
                self._loaded_value, self._is_stale = value, True
            else:  # in the middle of a run
                self._loaded_value, self._is_stale = None, False
                at_end(functools.partial(setattr, self._shifted, self._attr, float(value)))


class _ScalingShift(Shift):
    """`init` times a factor, which stops where the value reaches `target`."""

    def __init__(
        self,
        attr: str,
        init: float | None,
        target: float | None,
        optimizer: Optimizer | None,
        grows: bool,
    ) -> None:
        super().__init__(attr, init, optimizer)
        self._target, self._grows = target, grows

    def _factor(self, t: int) -> float:
        raise NotImplementedError

    def _value(self, t: int) -> float:
        if t == 0:
            return self._init
        try:
            value = self._init * self._factor(t)
        except (OverflowError, ZeroDivisionError):
            if self._target is None:
                raise
            value = math.copysign(math.inf, self._init)
        if self._target is None:
            return value
        rises = self._grows == (self._init > 0)
        return min(value, self._target) if rises else max(value, self._target)


class ExponentialShift(_ScalingShift):
    """Sets the optimizer's `attr` to `init * rate**t` at its call number `t`.

    Args:
        attr: The attribute, such as 'lr' or 'alpha'.
        rate: The factor for each call.
        init: The first value; by default, the optimizer's when the run starts.
        target: The value at which to stop.
        optimizer: By default, the updater's main one.
    """

    def __init__(
        self,
        attr: str,
        rate: float,
        init: float | None = None,
        target: float | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(attr, init, target, optimizer, grows=rate > 1)
        self._rate = _not_negative("rate", rate)

    def _factor(self, t: int) -> float:
        return self._rate**t


class StepShift(_ScalingShift):
    """Sets `attr` to `init * gamma**(t // step)`. The rest is as in `ExponentialShift`."""

    def __init__(
        self,
        attr: str,
        gamma: float,
        step: int,
        init: float | None = None,
        target: float | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(attr, init, target, optimizer, grows=gamma > 1)
        self._gamma, self._step = float(gamma), _positive("step", step)

    def _factor(self, t: int) -> float:
        return self._gamma ** (t // self._step)


class InverseShift(_ScalingShift):
    """Sets `attr` to `init * (1 + gamma * t)**-power`. The rest is as in `ExponentialShift`."""

    def __init__(
        self,
        attr: str,
        gamma: float,
        power: float,
        init: float | None = None,
        target: float | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(attr, init, target, optimizer, grows=power < 0)
        self._gamma, self._power = _not_negative("gamma", gamma), power

    def _factor(self, t: int) -> float:
        return (1 + self._gamma * t) ** -self._power


class PolynomialShift(_ScalingShift):
    """Sets `attr` to `init * max(1 - t / max_count, 0)**rate`. See `ExponentialShift`."""

    def __init__(
        self,
        attr: str,
        rate: float,
        max_count: int,
        init: float | None = None,
        target: float | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(attr, init, target, optimizer, grows=rate <= 0)
        self._rate, self._max_count = rate, _positive("max_count", max_count)

    def _factor(self, t: int) -> float:
        return max(1 - t / self._max_count, 0) ** self._rate


class LinearShift(Shift):
    """Moves `attr` between the two values in `value_range` as `t` crosses `time_range`."""

    def __init__(
        self,
        attr: str,
        value_range: tuple[float, float],
        time_range: tuple[float, float],
        optimizer: Optimizer | None = None,
    ) -> None:
        self._first, self._last = value_range
        self._start, self._end = time_range
        super().__init__(attr, self._first, optimizer)

    def _value(self, t: int) -> float:
        if t <= self._start:
            return self._first
        if t >= self._end:
            return self._last
        share = (t - self._start) / (self._end - self._start)
        return self._first + share * (self._last - self._first)


class MultistepShift(Shift):
    """Starts `attr` at `init`, and multiplies it by `gamma` at each `t` in `step_value`.

    One call passes at most one step, and the steps come in the order given.
    """

    def __init__(
        self,
        attr: str,
        gamma: float,
        step_value: Sequence[int],
        init: float | None,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(attr, init, optimizer)
        self._gamma, self._step_value = gamma, step_value

    def _steps_passed(self, t: int) -> int:
        passed_at = 0
        for count, step in enumerate(self._step_value):
            passed_at = max(passed_at + 1, math.ceil(step))
            if passed_at > t:
                return count
        return len(self._step_value)

    def _value(self, t: int) -> float:
        return self._init * self._gamma ** self._steps_passed(t)

    def serialize(self, serializer: Any) -> None:
        super().serialize(serializer)
        serializer("_current_step", self._steps_passed(self._t))  # Chainer's key; t implies it


class WarmupShift(Shift):
    """Raises `attr` in a line from `warmup_start` to `init` in `warmup_iter` calls, then rests."""

    def __init__(
        self,
        attr: str,
        warmup_start: float,
        warmup_iter: int,
        init: float,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(attr, init, optimizer)
        self._start, self._length = warmup_start, warmup_iter

    def _value(self, t: int) -> float:
        if t >= self._length:
            return self._init
        return (t * self._init + (self._length - t) * self._start) / self._length

    def __call__(self, trainer: Trainer) -> None:
        if self._t < self._length:
            super().__call__(trainer)
        else:
            self._t += 1


def _not_negative(name: str, value: float) -> float:
    if not value >= 0:
        raise ValueError(f"{name} must not be negative, but it is {value}")
    return float(value)


def _positive(name: str, value: int) -> int:
    if not value > 0:
        raise ValueError(f"{name} must be above 0, not {value}")
    return value

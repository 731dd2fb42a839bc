"""Schedules for a hyperparameter, such as the learning rate."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from catenary._src.io.protocol.entries import is_loading, optional_float
from catenary._src.io.protocol.transaction import on_commit
from catenary._src.optim.saved_hyperparameters import set_by_schedule, value_before_load
from catenary._src.training.extension import Extension

if TYPE_CHECKING:
    from catenary._src.optim.optimizer import Optimizer
    from catenary._src.training.trainer import Trainer


class Shift(Extension):
    """The base class of schedules: sets an optimizer attribute to `_value(t)` at call `t`.

    The value is always a Python float, since a change of type would recompile a compiled step.
    """

    _initializes_from_state = _reads_only_numbers = True
    _loaded_init: float | None = None

    def __init__(self, attr: str, init: float | None, optimizer: Optimizer | None) -> None:
        self._attr, self._optimizer = attr, optimizer
        self._init: Any = init
        self._t = 0
        self._loaded_value: float | None = None
        self._shifted: Any = None
        self._is_stale = False  # whether a snapshot was loaded after the value was last set

    def _value(self, t: int) -> float:
        raise NotImplementedError

    def initialize(self, trainer: Trainer) -> None:
        """Set the attribute before `trainer` starts: to its initial value, or to a loaded one."""
        optimizer = self._get_optimizer(trainer)
        if optimizer is self._shifted and not self._is_stale:  # continuing an interrupted run
            return
        current = value_before_load(optimizer, self._attr)
        # Another schedule for this attribute may already have restored a mid-run value, so the
        # schedules share their initial values through the trainer.
        first_values = vars(trainer).setdefault("_first_values", {})
        place = id(optimizer), self._attr
        if self._init is None:
            self._init = first_values.get(place, current)
        first_values[place] = self._value(0)
        if self._init_changed():
            self._loaded_value = None
        value = self._value(self._t) if self._loaded_value is None else self._loaded_value
        set_by_schedule(optimizer, self._attr, float(value))
        self._set(trainer, value)

    def __call__(self, trainer: Trainer) -> None:
        self._t += 1
        self._set(trainer, self._value(self._t))

    def _init_changed(self) -> bool:
        """Whether this run's `init` differs from the `init` stored in the loaded snapshot."""
        return self._loaded_init not in (None, float(self._init))

    def _get_optimizer(self, trainer: Trainer) -> Any:
        return self._optimizer or trainer.updater.get_optimizer("main")

    def _set(self, trainer: Trainer, value: float) -> None:
        self._shifted, self._loaded_value = self._get_optimizer(trainer), None
        setattr(self._shifted, self._attr, float(value))
        self._is_stale = False

    def serialize(self, serializer: Any) -> None:
        """Save or load the call count and the attribute's value, whichever extension set it.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        self._t = serializer("_t", self._t)
        value = self._loaded_value
        if value is None and self._shifted is not None:
            value = getattr(self._shifted, self._attr)
        value = optional_float(serializer, "_last_value", value)
        init = self._loaded_init if self._shifted is None else float(self._init)
        init = optional_float(serializer, "_init", init)
        if is_loading(serializer):
            self._loaded_init = init
            if value is None or self._shifted is None or self._init_changed():
                self._loaded_value, self._is_stale = value, True
            else:  # in the middle of a run
                self._loaded_value, self._is_stale = None, False
                on_commit(functools.partial(setattr, self._shifted, self._attr, float(value)))


class _ScalingShift(Shift):
    """A schedule of the form `init * _factor(t)`, clamped at `target`."""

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
    """Sets an optimizer's `attr` to `init * rate**t`, where `t` counts this extension's calls.

    Like every schedule, it runs on each iteration unless `Trainer.extend` is given a trigger. To
    halve the learning rate every 10 epochs, use
    `trainer.extend(ExponentialShift("lr", 0.5), trigger=(10, "epoch"))`.

    Args:
        attr: The optimizer's attribute, such as 'lr' or 'alpha'.
        rate: The factor applied at each call. It must not be negative.
        init: The initial value. The default is the optimizer's value when the run starts.
        target: The value at which the schedule stops changing. The default is no limit.
        optimizer: The optimizer to change. The default is the updater's main optimizer.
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
    """Sets an optimizer's `attr` to `init * gamma**(t // step)` at call `t`.

    Args:
        attr: The optimizer's attribute, such as 'lr'.
        gamma: The factor applied every `step` calls.
        step: The number of calls between changes. It must be positive.
        init: The initial value. The default is the optimizer's value when the run starts.
        target: The value at which the schedule stops changing. The default is no limit.
        optimizer: The optimizer to change. The default is the updater's main optimizer.
    """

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
    """Sets an optimizer's `attr` to `init * (1 + gamma * t)**-power` at call `t`.

    Args:
        attr: The optimizer's attribute, such as 'lr'.
        gamma: The coefficient of `t`. It must not be negative.
        power: The exponent of the decay. A negative power makes the value grow.
        init: The initial value. The default is the optimizer's value when the run starts.
        target: The value at which the schedule stops changing. The default is no limit.
        optimizer: The optimizer to change. The default is the updater's main optimizer.
    """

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
    """Sets an optimizer's `attr` to `init * max(1 - t / max_count, 0)**rate` at call `t`.

    Args:
        attr: The optimizer's attribute, such as 'lr'.
        rate: The exponent. A rate of 1 gives linear decay.
        max_count: The number of calls that the decay takes. It must be positive.
        init: The initial value. The default is the optimizer's value when the run starts.
        target: The value at which the schedule stops changing. The default is no limit.
        optimizer: The optimizer to change. The default is the updater's main optimizer.
    """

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
    """Interpolates an optimizer's `attr` linearly between two values, over a range of calls.

    Args:
        attr: The optimizer's attribute, such as 'lr'.
        value_range: The pair `(first, last)` of values.
        time_range: The pair `(start, end)` of call counts. The value is `first` up to call `start`,
            and `last` from call `end` on.
        optimizer: The optimizer to change. The default is the updater's main optimizer.
    """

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
    """Multiplies an optimizer's `attr` by `gamma` at each of the given milestones.

    Args:
        attr: The optimizer's attribute, such as 'lr'.
        gamma: The factor applied at each milestone.
        step_value: The milestones, as counts of this extension's calls. They are passed in the
            order given, and one call passes at most one milestone.
        init: The initial value, or None for the optimizer's value when the run starts.
        optimizer: The optimizer to change. The default is the updater's main optimizer.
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
        serializer("_current_step", self._steps_passed(self._t))  # only Chainer reads this key


class WarmupShift(Shift):
    """Ramps an optimizer's `attr` linearly from `warmup_start` to `init`.

    After the warm-up this extension no longer sets the attribute, so another schedule can.

    Args:
        attr: The optimizer's attribute, such as 'lr'.
        warmup_start: The value at the start of the run.
        warmup_iter: The number of calls that the warm-up takes.
        init: The value at the end of the warm-up.
        optimizer: The optimizer to change. The default is the updater's main optimizer.
    """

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

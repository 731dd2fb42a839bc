"""Triggers that depend on the run's progress, in iterations, epochs or seconds."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from catenary._src.base.checks import check_choice
from catenary._src.base.provenance import picklable
from catenary._src.io.protocol.entries import optional

if TYPE_CHECKING:
    from catenary._src.training.trainer import Trainer

Trigger = Callable[["Trainer"], bool]
TriggerLike = Trigger | tuple[float, str] | None

_UNKNOWN = -1


class _Progress:
    """The base class of triggers that remember the run's position at their previous call."""

    def __init__(self, unit: str) -> None:
        check_choice("a trigger's unit", unit, "epoch", "iteration")
        self.unit = unit
        self._previous_iteration = 0
        self._previous_epoch_detail = 0.0

    def _position(self, updater: Any) -> float:
        return updater.iteration if self.unit == "iteration" else updater.epoch_detail

    def _advance(self, updater: Any) -> tuple[float, float]:
        """Record the current position, and return `(previous, current)` in this trigger's unit."""
        iteration, epochs = self._previous_iteration, self._previous_epoch_detail
        self._previous_iteration = updater.iteration
        if self.unit == "iteration":
            self._previous_epoch_detail = getattr(updater, "epoch_detail", epochs)
            before = updater.iteration - 1 if iteration == _UNKNOWN else iteration
            return before, updater.iteration
        now = self._previous_epoch_detail = updater.epoch_detail
        return (updater.previous_epoch_detail or 0 if epochs == _UNKNOWN else epochs), now

    def serialize(self, serializer: Any) -> None:
        """Save or load the previous position. If the file lacks it, assume one update ago.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        try:
            iteration = serializer("previous_iteration", self._previous_iteration)
            epochs = serializer("previous_epoch_detail", float(self._previous_epoch_detail))
        except KeyError:
            iteration = epochs = _UNKNOWN
        self._previous_iteration, self._previous_epoch_detail = iteration, epochs


class IntervalTrigger(_Progress):
    """Fires each time the run passes a multiple of `period`.

    Args:
        period: The length of the interval: a positive number, which may be a fraction.
        unit: 'epoch' or 'iteration'.

    Example:
        >>> from types import SimpleNamespace
        >>> trainers = [SimpleNamespace(updater=SimpleNamespace(iteration=i)) for i in (1, 2, 3, 4)]
        >>> list(map(IntervalTrigger(2, "iteration"), trainers))
        [False, True, False, True]
    """

    def __init__(self, period: float, unit: str) -> None:
        super().__init__(unit)
        self.period = _positive(period)

    def __call__(self, trainer: Trainer) -> bool:
        before, now = self._advance(trainer.updater)
        return before // self.period != now // self.period

    def _is_past(self, trainer: Trainer) -> bool:
        return self._position(trainer.updater) >= self.period

    def get_training_length(self) -> tuple[float, str]:
        """Return `(period, unit)`: the length of a run that has this as its stop trigger."""
        return self.period, self.unit

    def __str__(self) -> str:
        return f"{type(self).__name__}({self.period}, {self.unit!r})"


class ManualScheduleTrigger(_Progress):
    """Fires each time the run passes one of the given points.

    Args:
        points: A number, or an iterable of numbers, in `unit`.
        unit: 'epoch' or 'iteration'.

    Attributes:
        finished: Whether the run has passed all the points.
    """

    def __init__(self, points: float | Iterable[float], unit: str) -> None:
        super().__init__(unit)
        self.points = list(points) if isinstance(points, Iterable) else [points]
        self.finished = False

    def __call__(self, trainer: Trainer) -> bool:
        before, now = self._advance(trainer.updater)
        self.finished = all(point <= now for point in self.points)
        return any(before < point <= now for point in self.points)

    def _is_past(self, trainer: Trainer) -> bool:
        return 0 < max(self.points, default=0) <= self._position(trainer.updater)

    def serialize(self, serializer: Any) -> None:
        super().serialize(serializer)
        self.finished = optional(serializer, "finished", self.finished)


class OnceTrigger:
    """Fires only at its first call.

    Args:
        call_on_resume: Also fire at the first call of each run resumed from a snapshot.
    """

    def __init__(self, call_on_resume: bool = False) -> None:
        self._is_first = True
        self._is_due_anyway = call_on_resume

    @property
    def finished(self) -> bool:
        """Whether the trigger will not fire again."""
        return not (self._is_first or self._is_due_anyway)

    def __call__(self, trainer: Trainer) -> bool:
        fires = not self.finished
        self._is_first = self._is_due_anyway = False
        return fires

    def serialize(self, serializer: Any) -> None:
        """Save or load whether the trigger has fired.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        self._is_first = optional(serializer, "_flag_first", self._is_first)


class TimeTrigger:
    """Fires at regular intervals of the trainer's `elapsed_time`.

    Args:
        period: The length of the interval, in seconds. It must be positive.
    """

    def __init__(self, period: float) -> None:
        self._period = self._next_time = _positive(period)

    def __call__(self, trainer: Trainer) -> bool:
        fires = trainer.elapsed_time > self._next_time
        if fires:
            self._next_time += self._period
        return fires

    def _is_past(self, trainer: Trainer) -> bool:
        return trainer.elapsed_time > self._period

    def serialize(self, serializer: Any) -> None:
        """Save or load the next firing time, which is never earlier than one `period`.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        self._next_time = max(serializer("next_time", float(self._next_time)), self._period)


def is_past(stop_trigger: Trigger, trainer: Trainer) -> bool:
    """Whether the run is already past its stop trigger's stopping point, as after a resume."""
    return hasattr(stop_trigger, "_is_past") and bool(stop_trigger._is_past(trainer))


def get_trigger(trigger: TriggerLike) -> Trigger:
    """Convert any accepted form of a trigger to a callable.

    Args:
        trigger: A callable that takes the trainer, a pair `(period, unit)`, or None.

    Returns:
        The callable unchanged, an `IntervalTrigger` for a pair, or a trigger that never fires for
        None.

    Example:
        >>> print(get_trigger((2, "epoch")))
        IntervalTrigger(2, 'epoch')
    """
    if callable(trigger):
        return trigger
    if trigger is None:
        return _never
    if not isinstance(trigger, tuple | list) or len(trigger) != 2:
        raise TypeError(f"a trigger is a callable or a pair such as (1, 'epoch'), not {trigger!r}")
    return IntervalTrigger(*trigger)


@picklable
def _never(trainer: Trainer) -> bool:
    return False


def _positive(period: float) -> float:
    if not isinstance(period, numbers.Real):
        raise TypeError(f"a trigger's period must be a number, not {period!r}")
    if not float(period) > 0:
        raise ValueError(f"a trigger's period must be above 0, not {period}")
    return period


TRIGGERS = (IntervalTrigger, ManualScheduleTrigger, OnceTrigger, TimeTrigger)

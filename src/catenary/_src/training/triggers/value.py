"""Triggers that watch a reported value."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from catenary._src.base.checks import check_choice
from catenary._src.io.protocol.entries import (
    optional,
    optional_child,
    optional_float,
    serialize_child,
)
from catenary._src.reporting.summary import DictSummary
from catenary._src.training.batch_weighting import weighted_observation
from catenary._src.training.private_reports import IsPublic, why_missing
from catenary._src.training.triggers.schedule import TriggerLike, get_trigger, is_past

if TYPE_CHECKING:
    from catenary._src.training.trainer import Trainer


class BestValueTrigger:
    """Fires at the end of each interval in which the mean of an observed value is the best so far.

    The first interval always fires. If the value was not reported during an interval, the trigger
    raises KeyError.

    Args:
        key: The value's key in the observation, such as 'validation/main/loss'.
        compare: Called as `compare(best, new)`, and returns whether `new` is better.
        trigger: Ends an interval. The default is every epoch.
    """

    def __init__(
        self, key: str, compare: Callable[[float, float], bool], trigger: TriggerLike = (1, "epoch")
    ) -> None:
        self._key, self._compare = key, compare
        self._interval_trigger = get_trigger(trigger)
        self._summary = DictSummary()
        self._best_value: float | None = None

    def __call__(self, trainer: Trainer) -> bool:
        if self._key in trainer.observation:
            self._summary.add({self._key: weighted_observation(trainer)[self._key]})
        if not self._interval_trigger(trainer):
            return False
        means, self._summary = self._summary.compute_mean(), DictSummary()
        if self._key not in means:
            seen = sorted(trainer.observation)
            fault = f"no number was reported as {self._key!r}; the last names were {seen}"
            raise KeyError(fault + why_missing(self._key, trainer.updater))
        value, best = float(means[self._key]), self._best_value
        # Every comparison with NaN is false, so replace a best value of NaN explicitly.
        if (
            best is None
            or (math.isnan(best) and not math.isnan(value))
            or self._compare(best, value)
        ):
            self._best_value = value
            return True
        return False

    def serialize(self, serializer: Any) -> None:
        """Save or load the best value, and the statistics of the current interval.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        serialize_child(serializer, "interval_trigger", self._interval_trigger)
        serialize_child(serializer, "summary", self._summary)
        self._best_value = optional_float(serializer, "best_value", self._best_value)

    def _withhold(self, is_public: IsPublic) -> None:
        if not is_public(self._key):
            self._summary, self._best_value = DictSummary(), None


class MaxValueTrigger(BestValueTrigger):
    """Fires at the end of each interval in which the mean of `key` was the highest so far.

    Args:
        key: The value's key in the observation, such as 'validation/main/accuracy'.
        trigger: Ends an interval. The default is every epoch.
    """

    def __init__(self, key: str, trigger: TriggerLike = (1, "epoch")) -> None:
        super().__init__(key, operator.lt, trigger)


class MinValueTrigger(BestValueTrigger):
    """Fires at the end of each interval in which the mean of `key` was the lowest so far.

    Args:
        key: The value's key in the observation, such as 'validation/main/loss'.
        trigger: Ends an interval. The default is every epoch.
    """

    def __init__(self, key: str, trigger: TriggerLike = (1, "epoch")) -> None:
        super().__init__(key, operator.gt, trigger)


class EarlyStoppingTrigger:
    """A stop trigger that fires when an observed value has stopped improving.

    Args:
        check_trigger: When to check. A check compares the value's mean since the previous check
            with the best mean so far. The default is every epoch.
        monitor: The value's key in the observation.
        patience: The number of consecutive checks without improvement that ends the run. The
            default is 3.
        mode: 'max' if higher is better, or 'min' if lower is better. 'auto' means 'max' if
            `monitor` contains 'accuracy', and 'min' otherwise.
        verbose: Print the direction of the comparison, and the epoch of an early stop.
        max_trigger: Ends the run even if the value still improves. The default is 100 epochs.
        patients: An older spelling of `patience`.

    Attributes:
        best: The best mean so far.
        count: The number of checks since the last improvement.
    """

    def __init__(
        self,
        check_trigger: TriggerLike = (1, "epoch"),
        monitor: str = "main/loss",
        patience: int | None = None,
        mode: str = "auto",
        verbose: bool = False,
        max_trigger: TriggerLike = (100, "epoch"),
        *,
        patients: int | None = None,
    ) -> None:
        if patience is not None and patients is not None:
            raise TypeError("patients is another spelling of patience: give only one")
        check_choice("mode", mode, "auto", "max", "min")
        self.patience = next(x for x in (patience, patients, 3) if x is not None)
        self.monitor, self.verbose = monitor, verbose
        self._interval_trigger = get_trigger(check_trigger)
        self._max_trigger: Any = get_trigger(max_trigger)
        self._summary = DictSummary()
        is_max = mode == "max" or (mode == "auto" and "accuracy" in monitor)
        self._is_better = operator.gt if is_max else operator.lt
        self.best = -math.inf if is_max else math.inf
        self.count = 0
        if verbose:
            print("early stopping: operator is", "greater" if is_max else "less")

    def __call__(self, trainer: Trainer) -> bool:
        if self.monitor in trainer.observation:
            self._summary.add({self.monitor: weighted_observation(trainer)[self.monitor]})
        if self._max_trigger(trainer):
            return True
        if not self._interval_trigger(trainer):
            return False
        means, self._summary = self._summary.compute_mean(), DictSummary()
        if self.monitor not in means:
            cause = why_missing(self.monitor, trainer.updater)
            warnings.warn(f"{self.monitor} is not in observation{cause}", stacklevel=2)
            return False
        value = float(means[self.monitor])
        if self._is_better(value, self.best):
            self.best, self.count = value, 0
        else:
            self.count += 1
        stops = self.count >= self.patience
        if stops and self.verbose:
            print(f"Epoch {trainer.updater.epoch}: early stopping")
        return stops

    def _withhold(self, is_public: IsPublic) -> None:
        if not is_public(self.monitor):
            self._summary, self.count = DictSummary(), 0
            self.best = -math.inf if self._is_better is operator.gt else math.inf

    def _is_past(self, trainer: Trainer) -> bool:
        has_checked = self.count > 0 or math.isfinite(self.best)
        return is_past(self._max_trigger, trainer) or (has_checked and self.count >= self.patience)

    def get_training_length(self) -> tuple[float, str]:
        """Return the maximum length of the run as `(length, unit)`, from `max_trigger`."""
        return self._max_trigger.get_training_length()

    def serialize(self, serializer: Any) -> None:
        """Save or load `best`, `count`, both triggers and the current interval's statistics.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        self.best = optional(serializer, "best", self.best)
        self.count = optional(serializer, "count", self.count)
        optional_child(serializer, "interval_trigger", self._interval_trigger)
        optional_child(serializer, "max_trigger", self._max_trigger)
        optional_child(serializer, "summary", self._summary)


TRIGGERS = (BestValueTrigger, EarlyStoppingTrigger, MaxValueTrigger, MinValueTrigger)

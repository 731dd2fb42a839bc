"""Validation of the settings that the privacy guarantee depends on."""

import difflib
import math
import numbers
from typing import Any

from catenary._src.base.checks import checked_count

#: The share of `dataset_size` by which the true size may differ from it.
_ROUNDING = 0.1


def real(value: Any, name: str, *, may_be_zero: bool = False, below: float = math.inf) -> float:
    """Return `value` as a float, or raise unless it is positive (or an allowed 0) and `< below`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, not {type(value).__name__}")
    number = float(value)
    if not (0 < number < below or (may_be_zero and number == 0)):
        least = "at least 0" if may_be_zero else "positive"
        most = "finite" if below == math.inf else f"less than {below:g}"
        raise ValueError(f"{name} must be {least} and {most}, not {value}")
    return number


def sample_rate(batch_size: Any, dataset_size: Any) -> float:
    """The chance that an example is in a batch."""
    expected = checked_count("batch_size", batch_size)
    size = checked_count("dataset_size", dataset_size)
    if expected > size:
        raise ValueError(f"batch_size is {expected}, which is more than dataset_size, {size}")
    return expected / size


def is_near(size: int, dataset_size: int) -> bool:
    """Whether `dataset_size` may be `size` rounded, or the size of a neighbouring data set."""
    return size > 0 and abs(size - dataset_size) <= max(_ROUNDING * dataset_size, 1)


def checked_budget(budget: Any, noise_multiplier: float) -> tuple[float, float] | None:
    if budget is None:
        return None
    if not isinstance(budget, tuple | list) or len(budget) != 2:
        raise TypeError(f"budget must be a pair (epsilon, delta), not {budget!r}")
    if not noise_multiplier:
        raise ValueError("a budget needs noise, but noise_multiplier is 0")
    return real(budget[0], "the epsilon of budget"), real(budget[1], "the delta of budget", below=1)


def refuse_misspelling(name: str) -> None:
    """Raise if `name` looks like a misspelt setting, which would be forwarded with no effect."""
    settings = "max_norm", "noise_multiplier", "batch_size", "dataset_size"
    if meant := difflib.get_close_matches(name, settings, 1, cutoff=0.68):
        raise AttributeError(f"a PrivateOptimizer has no {name}: did you mean {meant[0]}?")

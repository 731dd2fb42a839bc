"""Means and deviations of reported values."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy

from catenary._autograd.variable import as_array
from catenary._backend import tracing
from catenary._backend.arrays import force_array, get_array_module
from catenary._serialization.base import AbstractSerializer
from catenary._serialization.entries import is_loading, optional_float

_HOST_NUMBERS = frozenset([float, int, numpy.ndarray, numpy.float32, numpy.float64])


class Summary(tracing.StateOwner):
    """The weighted mean and standard deviation of a stream of numbers, in float64.

    They keep their accuracy in a stream of any length, and overflow for no finite values.
    """

    _live_numbers = True

    def __init__(self) -> None:
        self._weight: Any = 0
        self._sum: Any = 0.0
        self._lost: Any = 0.0  # what rounding has taken from `_sum`
        # Running values (Welford 1962), which stay in range where sums of powers do not.
        self._mean: Any = 0.0
        self._deviation: Any = 0.0

    def add(self, value: Any, weight: Any = 1) -> None:
        """Add a number, which may be a 0-d array or Variable."""
        value, weight = as_array(value), as_array(weight)
        is_on_host = type(self._mean) is float and {type(value), type(weight)} <= _HOST_NUMBERS
        if is_on_host and not getattr(value, "ndim", 0):  # Python's floats are the fastest
            self._add(float(value), float(weight), math.hypot)
            return
        # Unlike its 0-d arrays, NumPy's scalars mix with arrays on a GPU.
        value, weight = (force_array(x, numpy.float64)[()] for x in (value, weight))
        with numpy.errstate(all="ignore"):
            self._add(value, weight, numpy.hypot)

    def _add(self, value: Any, weight: Any, hypot: Callable[[Any, Any], Any]) -> None:
        total, term = self._weight + weight, weight * value
        divisor = total + (total == 0)
        old, new = self._weight / divisor, weight / divisor
        half_gap = 0.5 * value - 0.5 * self._mean
        self._deviation = hypot(
            self._deviation * abs(old) ** 0.5, half_gap * (2 * abs(old * new) ** 0.5)
        )
        self._mean = self._mean + half_gap * new + half_gap * new
        before, self._sum, self._weight = self._sum, self._sum + term, total
        self._lost = self._lost + (term - (self._sum - before))

    def compute_mean(self) -> Any:
        """The mean."""
        if type(self._weight) is int and not self._weight:
            raise ZeroDivisionError("an empty Summary has no mean")
        xp = get_array_module(self._sum)
        total = xp.asarray(self._sum) + xp.where(xp.isfinite(self._lost), self._lost, 0)
        has_overflowed = ~xp.isfinite(total) & xp.isfinite(self._mean)
        return xp.where(has_overflowed, self._mean, total / self._weight)[()]

    def make_statistics(self) -> tuple[Any, Any]:
        """The mean and the standard deviation."""
        return self.compute_mean(), force_array(self._deviation)[()]

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load Chainer's sums, and the running values where the file has them."""
        weight, mean, deviation = map(float, (self._weight, self._mean, self._deviation))
        is_count = weight.is_integer() and not is_loading(serializer)  # Chainer's is an int
        state = _from_sums(
            serializer("_x", float(self._sum)),
            serializer("_x2", weight * (mean * mean + deviation * deviation)),
            serializer("_n", int(weight) if is_count else weight),
        )
        for name in "_lost", "_mean", "_deviation":
            if (stored := optional_float(serializer, name, float(getattr(self, name)))) is not None:
                state[name] = stored
        vars(self).update(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_sum_of_squares" in state:  # a pickle that holds only the sums
            state = _from_sums(state["_sum"], state["_sum_of_squares"], state["_weight"])
        vars(self).update(state)


def _from_sums(total: float, squares: float, weight: float) -> dict[str, float]:
    """The attributes of a `Summary` whose values and their squares have these weighted sums."""
    total, squares, weight = float(total), float(squares), float(weight)
    mean = total / (weight or 1)
    deviation = max(squares / (weight or 1) - mean * mean, 0) ** 0.5  # rounding may go below 0
    return {"_weight": weight, "_sum": total, "_lost": 0.0, "_mean": mean, "_deviation": deviation}


class DictSummary(tracing.StateOwner):
    """A `Summary` for each key in a stream of dicts.

    >>> summary = DictSummary()
    >>> summary.add({"loss": 1.0})
    >>> summary.add({"loss": (4.0, 2)})
    >>> float(summary.compute_mean()["loss"])
    3.0
    """

    def __init__(self) -> None:
        self._summaries: dict[str, Summary] = {}

    def add(self, d: Mapping[str, Any]) -> None:
        """Add each value that is a scalar, or a pair of one and its weight. Others are skipped."""
        pairs = with_weight(d, 1)
        for key, (_, weight) in pairs.items():
            if not _is_scalar(weight):
                raise ValueError(f"the weight of {key!r} must be a scalar, not {weight!r}")
        for key, (value, weight) in pairs.items():
            if _is_scalar(value):
                self._summaries.setdefault(key, Summary()).add(value, weight)

    def compute_mean(self) -> dict[str, Any]:
        """The mean for each key."""
        return {key: summary.compute_mean() for key, summary in self._summaries.items()}

    def _total_weights(self) -> dict[str, float]:
        return {key: float(summary._weight) for key, summary in self._summaries.items()}

    def make_statistics(self) -> dict[str, Any]:
        """The mean for each key, and the standard deviation under the key plus '.std'."""
        statistics = {}
        for key, summary in self._summaries.items():
            statistics[key], statistics[f"{key}.std"] = summary.make_statistics()
        return statistics

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load the keys and their summaries."""
        keys = json.loads(serializer("_names", json.dumps(list(self._summaries))))
        self._summaries = {key: self._summaries.get(key) or Summary() for key in keys}
        for index, summary in enumerate(self._summaries.values()):
            summary.serialize(serializer["_summaries"][str(index)])


def with_weight(values: Mapping[str, Any], weight: float) -> dict[str, tuple[Any, Any]]:
    """Each value as a pair of itself and `weight`, unless it is such a pair already."""
    return {key: x if isinstance(x, tuple) else (x, weight) for key, x in values.items()}


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0

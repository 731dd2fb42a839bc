"""Running means and standard deviations of reported values."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy

from catenary._src.autograd.variable import as_array
from catenary._src.base.arrays import force_array, get_array_module
from catenary._src.base.tracing_hooks import tracing
from catenary._src.io.protocol.base import AbstractSerializer
from catenary._src.io.protocol.entries import is_loading, optional_float

_HOST_NUMBERS = frozenset([float, int, numpy.ndarray, numpy.float32, numpy.float64])


class Summary(tracing.StateOwner):
    """Accumulates the weighted mean and standard deviation of a stream of scalars, in float64.

    Both statistics stay accurate for a stream of any length, and finite values never make them
    overflow.

    Example:
        >>> summary = Summary()
        >>> summary.add(1.0)
        >>> summary.add(3.0)
        >>> [round(float(x), 6) for x in summary.make_statistics()]
        [2.0, 1.0]
    """

    _dynamic_scalars = True

    def __init__(self) -> None:
        self._weight: Any = 0
        self._sum: Any = 0.0
        self._lost: Any = 0.0  # what rounding has dropped from `_sum` (compensated summation)
        # The running mean and deviation (Welford 1962). A sum of squares could overflow.
        self._mean: Any = 0.0
        self._deviation: Any = 0.0

    def add(self, value: Any, weight: Any = 1) -> None:
        """Add one value.

        Args:
            value: A number, a 0-d array or a 0-d Variable.
            weight: The value's weight, such as a batch size, in any of the same forms.
        """
        value, weight = as_array(value), as_array(weight)
        is_on_host = type(self._mean) is float and {type(value), type(weight)} <= _HOST_NUMBERS
        if is_on_host and not getattr(value, "ndim", 0):  # Python's floats are the fastest
            self._add(float(value), float(weight), math.hypot)
            return
        # Use NumPy scalars, which unlike 0-d NumPy arrays can be combined with GPU arrays.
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
        self._mean = self._mean + half_gap * new + half_gap * new  # the whole gap could overflow
        before, self._sum, self._weight = self._sum, self._sum + term, total
        self._lost = self._lost + (term - (self._sum - before))

    def compute_mean(self) -> Any:
        """Return the weighted mean, or raise `ZeroDivisionError` if nothing has been added."""
        if type(self._weight) is int and not self._weight:
            raise ZeroDivisionError("an empty Summary has no mean")
        xp = get_array_module(self._sum)
        total = xp.asarray(self._sum) + xp.where(xp.isfinite(self._lost), self._lost, 0)
        has_overflowed = ~xp.isfinite(total) & xp.isfinite(self._mean)
        return xp.where(has_overflowed, self._mean, total / self._weight)[()]

    def make_statistics(self) -> tuple[Any, Any]:
        """Return the weighted mean and the population standard deviation, as a pair."""
        return self.compute_mean(), force_array(self._deviation)[()]

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load the statistics.

        A file has the sums that Chainer stores, and the more accurate running values, which are
        optional when loading.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        weight, mean, deviation = map(float, (self._weight, self._mean, self._deviation))
        is_count = weight.is_integer() and not is_loading(serializer)  # Chainer saves an int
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
    """Return a `Summary`'s attributes, from the weighted sums of its values and their squares."""
    total, squares, weight = float(total), float(squares), float(weight)
    mean = total / (weight or 1)
    deviation = max(squares / (weight or 1) - mean * mean, 0) ** 0.5  # rounding may go below 0
    return {"_weight": weight, "_sum": total, "_lost": 0.0, "_mean": mean, "_deviation": deviation}


class DictSummary(tracing.StateOwner):
    """Accumulates a `Summary` for each key in a stream of dicts, such as observations.

    Example:
        >>> summary = DictSummary()
        >>> summary.add({"loss": 1.0})
        >>> summary.add({"loss": (4.0, 2)})
        >>> float(summary.compute_mean()["loss"])
        3.0
    """

    def __init__(self) -> None:
        self._summaries: dict[str, Summary] = {}

    def add(self, d: Mapping[str, Any]) -> None:
        """Add one dict of values.

        Args:
            d: For each key, a scalar or a pair `(scalar, weight)`. The default weight is 1. Values
                that are not scalars are ignored.

        Raises:
            ValueError: A weight is not a scalar.
        """
        pairs = with_weight(d, 1)
        for key, (_, weight) in pairs.items():
            if not _is_scalar(weight):
                raise ValueError(f"the weight of {key!r} must be a scalar, not {weight!r}")
        for key, (value, weight) in pairs.items():
            if _is_scalar(value):
                self._summaries.setdefault(key, Summary()).add(value, weight)

    def compute_mean(self) -> dict[str, Any]:
        """Return a dict with the weighted mean of each key."""
        return {key: summary.compute_mean() for key, summary in self._summaries.items()}

    def make_statistics(self) -> dict[str, Any]:
        """Return a dict with the mean under each key, and the standard deviation as "<key>.std"."""
        statistics = {}
        for key, summary in self._summaries.items():
            statistics[key], statistics[f"{key}.std"] = summary.make_statistics()
        return statistics

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load the keys and their summaries through `serializer`."""
        keys = json.loads(serializer("_names", json.dumps(list(self._summaries))))
        self._summaries = {key: self._summaries.get(key) or Summary() for key in keys}
        for index, summary in enumerate(self._summaries.values()):
            summary.serialize(serializer["_summaries"][str(index)])


def total_weights(summary: DictSummary) -> dict[str, float]:
    """Return the sum of the weights that have been added under each key."""
    return {key: float(each._weight) for key, each in summary._summaries.items()}


def keep_keys(summary: DictSummary, is_kept: Callable[[str], bool]) -> None:
    """Drop the statistics of each key that `is_kept` rejects."""
    summary._summaries = {key: x for key, x in summary._summaries.items() if is_kept(key)}


def with_weight(values: Mapping[str, Any], weight: float) -> dict[str, tuple[Any, Any]]:
    """Pair each value with `weight`, unless the value is already a `(value, weight)` tuple."""
    return {key: x if isinstance(x, tuple) else (x, weight) for key, x in values.items()}


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0

"""The collectors of a job: the sum of clipped gradients, and rows of gradients or of norms.

Each pairs a plan, for native chunks, with the same computation for one eager example.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy

from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.dtypes import at_least_single
from catenary._src.clipping.arithmetic import Arithmetic
from catenary._src.clipping.by_norm import Rescaling, clipping
from catenary._src.clipping.norms import quick_norm
from catenary._src.compiler.per_example import rounding
from catenary._src.compiler.per_example.batch import Batch
from catenary._src.compiler.per_example.job import ExampleResult
from catenary._src.compiler.per_example.passes import plans
from catenary._src.functions.clipping.trees import full_norm
from catenary._src.reporting.reporter import report


class ClippedSums:
    """The totals of a batch's examples, whose gradients are each clipped to `max_norm`.

    Args:
        weights: The arrays of the weights that have gradients.
        groups: The number of each weight's group, counted from 0. Each of `k` groups is clipped to
            `max_norm / sqrt(k)`.
        stability: See `plans.Clipping`.

    Attributes:
        gradients: The clipped gradient of each weight.
        count: The number of examples.
        unclipped: The number of examples whose norm was at most `max_norm`.
        loss: The sum of the losses.
        bounded_loss: The sum of the clamped losses.
    """

    def __init__(
        self,
        weights: Sequence[Array],
        max_norm: float,
        groups: tuple[int, ...],
        stability: float | None,
    ) -> None:
        self._weights, self._max_norm = weights, max_norm
        self.plan = plans.Clipping(groups, stability)
        self.limit = max_norm / math.sqrt(max(groups, default=0) + 1)
        self.gradients: list[Array] = []
        self.count = self.unclipped = 0
        self.loss = self.bounded_loss = 0.0
        #: For each name and `id` of an observer: the observer, a total and a count.
        self._reports: dict[tuple[str, int], tuple[object, float, int]] = {}

    def add_chunk(self, start: int, count: int, outputs: list[Array], labels: list[Any]) -> None:
        gradients, scalars = outputs[: len(self._weights)], outputs[len(self._weights) : -1]
        self._add(ExampleResult(gradients, scalars, labels), count, int(outputs[-1]))

    def add_example(self, row: int, result: ExampleResult) -> None:
        gradients, is_unclipped = _clipped(result.gradients, self.plan, self.limit)
        self._add(result._replace(gradients=gradients), 1, is_unclipped)

    def _add(self, totals: ExampleResult, count: int, unclipped: int) -> None:
        """Add the totals of `count` examples, taking ownership of their arrays."""
        if self.count:
            for total, gradient in zip(self.in_float64(), totals.gradients, strict=True):
                total += gradient
        else:
            self.gradients = totals.gradients
        self.count += count
        self.unclipped += unclipped
        (loss, *values), labels = map(float, totals.scalars), totals.labels
        self.loss += loss
        if 2 * len(values) > len(labels):
            self.bounded_loss += values.pop(0)
        for name, observer, value in zip(labels[::2], labels[1::2], values, strict=True):
            _, total, seen = self._reports.get((name, id(observer)), (observer, 0.0, 0))
            self._reports[name, id(observer)] = observer, total + value, seen + count

    def in_float64(self) -> list[Array]:
        """Convert the gradients to float64, as all further sums need, and return them."""
        self.gradients = [x.astype(numpy.float64, copy=False) for x in self._gradients_or_zeros()]
        return self.gradients

    def round(self, batch_size: int) -> None:
        """Cast the gradients to their final dtypes, which are public and so ignore the data."""
        is_wide = rounding.needs_float64(batch_size, self._max_norm)
        self.gradients = [
            total.astype(numpy.float64 if is_wide else at_least_single(weight.dtype), copy=False)
            for total, weight in zip(self._gradients_or_zeros(), self._weights, strict=True)
        ]

    def _gradients_or_zeros(self) -> list[Array]:
        return self.gradients or [get_array_module(x).zeros(x.shape) for x in self._weights]

    def report_means(self) -> None:
        for (name, _), (observer, total, count) in self._reports.items():
            report({name: total / count}, observer)


def _clipped(
    gradients: Sequence[Array], plan: plans.Clipping, limit: float
) -> tuple[list[Array], bool]:
    """Clip one example's gradients eagerly. Also return whether they were within the limit.

    Clipping works over the dtype's whole range. The results are float64, so that summing them loses
    no precision. An example with any NaN or infinity gives zeros.
    """
    arithmetic = Arithmetic(*gradients[:1])
    rescalings: dict[int, Rescaling] = {}
    for group in set(plan.groups):
        arrays = [x for x, number in zip(gradients, plan.groups, strict=True) if number == group]
        if plan.stability is None:
            rescalings[group] = clipping(arithmetic, arrays, limit)
        else:
            norm = float(quick_norm(arithmetic, arrays).value(arithmetic))
            share = norm / (norm + plan.stability) if norm < math.inf else 1.0
            target = arithmetic.number(limit * share)
            rescalings[group] = Rescaling(arithmetic, arrays, target, enlarge=True)
    if not all(rescaling.finite for rescaling in rescalings.values()):
        return [numpy.zeros_like(x, numpy.float64) for x in gradients], False
    scaled = [rescalings[group].apply(x) for x, group in zip(gradients, plan.groups, strict=True)]
    is_unclipped = not any(rescaling.active for rescaling in rescalings.values())
    return [arithmetic.widen(x) for x in scaled], is_unclipped


class GradientRows:
    """For each weight, an array with a row for each of `size` examples."""

    plan: plans.ExamplePlan = staticmethod(plans.gradients)
    limit = 0.0

    def __init__(self, size: int, weights: Sequence[Array]) -> None:
        self.arrays = [get_array_module(x).empty((size, *x.shape), x.dtype) for x in weights]

    def add_chunk(self, start: int, count: int, outputs: list[Array], labels: list[Any]) -> None:
        """Copy all rows but the padding. `add_example` overwrites those that were left out."""
        for array, rows in zip(self.arrays, outputs, strict=True):
            array[start : start + len(rows)] = rows[: len(array) - start]

    def add_example(self, row: int, result: ExampleResult) -> None:
        for array, gradient in zip(self.arrays, result.gradients, strict=True):
            array[row] = gradient


class NormRows(GradientRows):
    """One array with the norm of each example's gradient."""

    plan = staticmethod(plans.norms)

    def __init__(self, batch: Batch) -> None:
        self.arrays = [get_array_module(*batch.columns).empty(batch.size, numpy.float64)]

    def add_example(self, row: int, result: ExampleResult) -> None:
        self.arrays[0][row] = full_norm([x.astype(numpy.float64) for x in result.gradients])

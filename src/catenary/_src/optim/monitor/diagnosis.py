"""Analysing a `GradientMonitor`'s history: which layer has a problem, and since which step.

A *span* is a run of consecutive steps that the history has merged. The *global norm* is the norm of
all gradients together.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy

from catenary._src.base.arrays import Array
from catenary._src.optim.monitor import history as _history
from catenary._src.optim.monitor.history import (
    CLIPPED_NORM,
    LAYER_NORMS,
    LAYER_RATIOS,
    NORM,
    History,
)

#: A layer explodes when its norm exceeds both `_EXPLOSION` times the median global norm so far and
#: `_ABOVE_START` times the initial one. The second test ignores noise in a converged run.
_EXPLOSION, _ABOVE_START = 30, 3
#: An explosion lasts while the layer's norm is this many times its own earlier median.
_RAISED = 3
#: A layer vanishes when its norm is below `_NEGLIGIBLE` times the current global norm, or below
#: `_COLLAPSED` times the initial one.
_NEGLIGIBLE, _COLLAPSED = 1e-4, 1e-7
#: The number of spans that count as the start of a run, and of steps that a problem must last.
_FEW = 5
_HEALTHY_PERCENT = 90
NO_FINDINGS = "No layer explodes or vanishes."
_NAMED_LAYERS, _TABLE_ROWS = 3, 10


class Finding(NamedTuple):
    """A problem in one layer. `what` is a verb phrase, such as "explodes since", before a step."""

    layer: str
    what: str
    since: int
    detail: str

    def __str__(self) -> str:
        return f"{self.layer} {self.what} step {self.since}: {self.detail}."


class Analysis:
    """Statistics and findings computed from the spans of a `History` that hold steps.

    Attributes:
        first, last: Each span's first and last step, counted from 1.
        levels: The geometric mean for each span and column, or NaN if no value was finite.
        peaks: The largest finite value for each span and column, or NaN.
        faults: The number of infinite or NaN values for each span and column.
        taken, clipped, skipped: The number of steps of each kind in each span.
        usual: For each span, the median global norm of the earlier spans.
    """

    def __init__(self, history: History) -> None:
        history.flush()
        count = -(-history.recorded // history.span_length)
        self.layers, self.steps = history.layer_paths, history.recorded
        self.first = 1 + history.span_length * numpy.arange(count)
        self.last = numpy.minimum(self.first + history.span_length - 1, self.steps)
        sums, self.peaks = history.column_sums[:count], history.column_peaks[:count]
        positive, self.faults = sums[:, _history.POSITIVE], sums[:, _history.NOT_FINITE]
        means = numpy.exp(sums[:, _history.LOGARITHMS] / numpy.maximum(positive, 1))
        self.levels = numpy.where(positive > 0, means, self.peaks)
        self.taken, self.clipped, self.skipped = history.outcomes[:count].T
        self._samples = history.sampled_norms[:count]
        totals = self.levels[:, NORM]
        self.usual = numpy.array([median(totals[: max(span, 1)]) for span in range(count)])
        starts = self.usual[numpy.minimum(numpy.arange(count), _FEW)]
        self._start = median(totals[totals > 0][:_FEW])
        with numpy.errstate(over="ignore"):
            ceiling = numpy.maximum(_EXPLOSION * self.usual, _ABOVE_START * starts)
        self._is_exploding = self.peaks[:, LAYER_NORMS] > ceiling[:, None]
        self._has_huge_update = self.levels[:, LAYER_RATIOS] > _EXPLOSION**2

    def findings(self) -> list[list[Finding]]:
        """Return a list for each kind of problem found, with the earliest and worst layer first."""
        with numpy.errstate(all="ignore"):
            kinds = self._explosions(), self._faults(), self._overshoots(), self._vanishings()
            explosions, faults, overshoots, vanishings = (
                [finding for *_, finding in sorted(kind)] for kind in kinds
            )
        if faults and overshoots and overshoots[0].since < faults[0].since:
            faults, overshoots = overshoots, faults  # the cause before the symptom
        return [kind for kind in (explosions, faults, overshoots, vanishings) if kind]

    def _explosion_onsets(self) -> Iterator[tuple[int, int, int, float]]:
        """Yield a tuple for each layer that explodes.

        The tuple has the layer's index, the span in which its norm began to rise, the span in which
        it first exploded, and its median norm before that.
        """
        for number in numpy.flatnonzero(self._is_exploding.any(axis=0)).tolist():
            peaks, levels = (x[:, LAYER_NORMS][:, number] for x in (self.peaks, self.levels))
            onset = int(self._is_exploding[:, number].argmax())
            own = median(levels[: max(onset, 1)], self.usual[onset])
            yield number, _start_of_run(peaks[:onset] > _RAISED * own), onset, own

    def _explosions(self) -> Iterator[tuple[int, float, Finding]]:
        for number, start, onset, own in self._explosion_onsets():
            peaks, exploding = self.peaks[:, LAYER_NORMS][:, number], self._is_exploding[:, number]
            since, top = int(self.first[start]), int(numpy.where(exploding, peaks, 0).argmax())
            detail = (
                f"its norm reached {peaks[top]:.3g} {self._at(top)}, "
                f"where the whole gradient's had been about {self.usual[onset]:.3g}"
            )
            if (after := self.peaks[top, CLIPPED_NORM]) < peaks[top] and self.clipped[top]:
                detail += f", and clipping held that to {after:.3g}"
            what = "explodes since"
            if (peaks[onset:] < _RAISED * own).any():
                times = numpy.count_nonzero(numpy.diff(exploding, prepend=False) & exploding)
                what = "exploded at" if times == 1 else f"exploded {times} times since"
            yield onset, -peaks[onset] / own, Finding(self.layers[number], what, since, detail)

    def _faults(self) -> Iterator[tuple[int, int, Finding]]:
        for number, faults in enumerate(self.faults[:, LAYER_NORMS].T):
            if faults.any():
                since = int(self.first[(faults > 0).argmax()])
                detail = f"in {faults.sum():.0f} of {self.steps - since + 1} steps"
                what = "has held infinity or NaN since"
                yield since, number, Finding(self.layers[number], what, since, detail)

    def _overshoots(self) -> Iterator[tuple[int, float, Finding]]:
        """Find updates larger than the weights, which reveal gradients that start out huge.

        A layer initialised to zero has such updates for a step or two, so several are required.
        """
        lengths = self.last - self.first + 1
        for number, levels in enumerate(self.levels[:, LAYER_RATIOS].T):
            is_over = levels > 1
            if lengths[is_over].sum() >= _FEW or self._has_huge_update[:, number].any():
                onset = int(is_over.argmax())
                top = numpy.nanmax(self.peaks[:, LAYER_RATIOS][:, number])
                detail = f"its updates were up to {top:.3g} times its weights"
                since = int(self.first[onset])
                finding = Finding(self.layers[number], "has overshot since", since, detail)
                yield onset, -levels[onset], finding

    def _vanishings(self) -> Iterator[tuple[int, float, Finding]]:
        # Cap the reference norm: next to an exploding layer, a healthy one would look negligible.
        totals = numpy.fmin(self.levels[:, NORM], numpy.fmin(self.usual, _EXPLOSION * self._start))
        floor = numpy.fmax(numpy.fmax(_NEGLIGIBLE * totals, _COLLAPSED * self._start), 0)
        for number, peaks in enumerate(self.peaks[:, LAYER_NORMS].T):
            spans = numpy.flatnonzero((peaks >= 0) & (self.peaks[:, NORM] >= 0))
            if not (is_low := peaks[spans] <= floor[spans])[-1:].any():
                continue
            onset = int(spans[_start_of_run(is_low)])
            since = int(self.first[onset])
            if self.last[spans[-1]] - since + 1 >= _FEW:
                level = median(self.levels[onset:, LAYER_NORMS][:, number])
                total = median(self.levels[: onset + 1, NORM])
                detail = f"its norm is about {level:.3g}, and the whole gradient's was {total:.3g}"
                detail = detail if level > 0 else "its gradient is zero"
                finding = Finding(self.layers[number], "vanishes since", since, detail)
                yield onset, level if level > 0 else 0, finding

    def _at(self, span: int) -> str:
        first, last = self.first[span], self.last[span]
        return f"at step {first}" if first == last else f"in steps {first} to {last}"

    def clipped_share(self) -> float:
        """Return the fraction of the steps taken in which a gradient was clipped."""
        return int(self.clipped.sum()) / max(int(self.taken.sum()), 1)

    def suggested_threshold(self) -> float | None:
        """Return a percentile of the global norms, excluding explosions and their aftermath."""
        is_healthy = ~self._is_exploding.any(axis=1)
        totals = self.levels[:, NORM]
        latest = median(totals[-_FEW:], math.inf)
        for _, start, onset, _ in self._explosion_onsets():
            calm = _RAISED * self.usual[onset]
            is_healthy[onset:] &= numpy.logical_or.accumulate(totals[onset:] <= calm)
            if start and latest > calm:
                is_healthy[start:] = False
        # A gradient that is huge from the start is no outlier, but its updates dwarf the weights.
        # Require that of most layers, since a single layer may simply have started near zero.
        is_diverged = 2 * self._has_huge_update.sum(axis=1) > len(self.layers)
        is_healthy &= ~numpy.logical_or.accumulate(is_diverged)
        norms = self._samples[is_healthy & (self._samples > 0) & (self._samples < math.inf)]
        return float(numpy.percentile(norms, _HEALTHY_PERCENT)) if norms.size else None

    def summary(self) -> str:
        """The findings and the main figures, as a few lines of text."""
        if not self.steps:
            return "No steps yet."
        share, skipped = self.clipped_share(), self.skipped.sum()
        lines = [f"{self.steps} steps: {share:.1%} clipped, {skipped} skipped."]
        names = ["Norm before clipping", "Norm after clipping"] if share else ["Norm"]
        for column, name in enumerate(names):
            if (middle := median(self.levels[:, column])) > 0:
                top = numpy.nanmax(self.peaks[:, column])
                lines.append(f"{name}: median {middle:.3g}, at most {top:.3g}.")
        findings = self.findings()
        for first, *others in findings:
            named = ", ".join(f"{x.layer} (step {x.since})" for x in others[:_NAMED_LAYERS])
            more = f" and {len(others) - _NAMED_LAYERS} more" if others[_NAMED_LAYERS:] else ""
            lines.append(f"{first} Also {named}{more}." if others else str(first))
        if not findings:
            lines.append(NO_FINDINGS)
        if (threshold := self.suggested_threshold()) is not None:
            within = f"{_HEALTHY_PERCENT}% of the healthy steps are within it"
            lines.append(f"Suggested threshold: {threshold:.2g} ({within}).")
        elif self._has_huge_update.any():
            lines.append("No step was healthy. Try smaller initial weights or a lower rate.")
        return "\n".join(
            [*lines, "", *self._table([x.layer for xs in findings for x in xs])]
        ).rstrip()

    def _table(self, flagged: list[str]) -> Iterator[str]:
        shown = list(dict.fromkeys([*flagged, *self.layers]))[:_TABLE_ROWS]
        width = max(map(len, ["layer", *shown]))
        yield f"{'layer':{width}}  median norm  largest norm  update/weight"
        for number, layer in enumerate(self.layers):
            if layer in shown:
                norms, ratios = (self.levels[:, x][:, number] for x in (LAYER_NORMS, LAYER_RATIOS))
                top = numpy.fmax.reduce(self.peaks[:, LAYER_NORMS][:, number])
                figures = _lower_median(norms[norms >= 0]), top, _lower_median(ratios[ratios >= 0])
                yield "{:{}}  {:11.3g}  {:12.3g}  {:13.3g}".format(layer, width, *figures)
        if len(self.layers) > len(shown):
            yield f"and {len(self.layers) - len(shown)} more layers"


def median(values: Array, default: float = math.nan) -> float:
    """Return the median of the positive values. Of two middle values, take the lower.

    The lower one is less likely to belong to an explosion.
    """
    return _lower_median(values[values > 0], default)


def _lower_median(values: Array, default: float = math.nan) -> float:
    return float(numpy.sort(values)[(values.size - 1) // 2]) if values.size else default


def _start_of_run(flags: Array) -> int:
    """Return the index at which the trailing run of true values begins."""
    return int(numpy.flatnonzero(~flags).max(initial=-1)) + 1

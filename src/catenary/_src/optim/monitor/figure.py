"""Drawing the matplotlib figure of `GradientMonitor.plot`."""

from typing import Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.optional import require
from catenary._src.optim.monitor.diagnosis import NO_FINDINGS, Analysis, Finding, median
from catenary._src.optim.monitor.history import CLIPPED_NORM, LAYER_NORMS, LAYER_RATIOS, NORM

_BLUE, _ORANGE, _RED, _GREY = "#1f6fb2", "#e8890c", "#c62828", "#555555"
#: Line colours. Red is reserved for the layer at fault. More layers are drawn as a heat map.
_COLOURS = [_BLUE, "#2e9e6b", _ORANGE, "#7b52ab", "#17a2b8", "#8c6d31", "#d667b0", "#777777"]
_SHARE_POINTS = 64
#: A span's peak is marked if it is this many times the span's geometric mean.
_SPIKE = 10
#: An axis extends at most this factor beyond the typical values, so that those stay legible.
_REACH = 1e8


def draw(stats: Analysis) -> Any:
    """Return a matplotlib Figure with four panels, each plotted against the step."""
    figure = require("matplotlib.figure", "plot").Figure(figsize=(12, 7), layout="constrained")
    (overall, norms), (shares, ratios) = figure.subplots(2, 2, sharex=True)
    culprit = next((kind[0] for kind in stats.findings()), None)
    headline = str(culprit or NO_FINDINGS).replace(": ", ":\n", 1)
    figure.suptitle(headline, color=_RED if culprit else _GREY, fontsize=12, linespacing=1.4)
    figure.get_layout_engine().set(h_pad=0.1, w_pad=0.1)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
        axes.set_axisbelow(True)
    _global_norm(overall, stats)
    _shares(shares, stats)
    _layers(norms, stats, LAYER_NORMS, "Gradient norm of each layer", culprit)
    _layers(ratios, stats, LAYER_RATIOS, "Update over weights", culprit)
    for axes in shares, ratios:
        axes.set(xlabel="step", xlim=(0.5, stats.steps + 0.5 + 0.01 * stats.steps))
        axes.xaxis.get_major_locator().set_params(integer=True)
        if (span := stats.last[0]) > 1:
            axes.set_xlabel(f"step, in spans of {span}")
    if culprit is not None:
        for axes in overall, norms, shares, ratios:
            axes.axvline(culprit.since, color=_RED, linewidth=0.8, linestyle=":")
    return figure


def _series(axes: Any, stats: Analysis, column: int, colour: str, name: str, **style: Any) -> None:
    """Plot one column's geometric means as a line, with a stem up to each spike in a span."""
    levels, peaks = (_drawable(x[:, column]) for x in (stats.levels, stats.peaks))
    is_gap = numpy.isnan(numpy.pad(levels, 1, constant_values=numpy.nan))
    is_lone = is_gap[:-2] & ~is_gap[1:-1] & is_gap[2:]  # isolated points need a marker
    dots = is_lone | (len(levels) < 20)
    style = {"linewidth": 1, "color": colour, **style}
    axes.plot(stats.last, levels, label=name, marker=".", markevery=dots.tolist(), **style)
    if (is_spike := peaks > _SPIKE * levels).any():
        steps = stats.last[is_spike]
        axes.vlines(steps, levels[is_spike], peaks[is_spike], **style)
        axes.scatter(steps, peaks[is_spike], s=12, **style)


def _drawable(values: Array) -> Array:
    return numpy.where(values > 0, numpy.clip(values, 1e-200, 1e200), numpy.nan)


def _limits(stats: Analysis, columns: slice) -> tuple[float, float]:
    """Return axis limits for some columns, within `_REACH` of their values early in the run."""
    levels, peaks = (_drawable(x[:, columns]) for x in (stats.levels, stats.peaks))
    usual = [median(column[column > 0][: len(column) // 4 + 1]) for column in levels.T]
    if not numpy.any(levels > 0):
        return 0.1, 10
    low = max(numpy.nanmin(levels), numpy.nanmin(usual) / _REACH)
    high = min(numpy.nanmax(peaks), numpy.nanmax(usual) * _REACH)
    margin = max(1.5, (20 * low / high) ** 0.5)  # so that the axis spans a power of ten
    return low / margin, high * margin


def _logarithmic(axes: Any, low: float, high: float) -> None:
    axes.set(yscale="log", ylim=(low, high))
    axes.tick_params(axis="y", which="minor", labelleft=False)
    if high < 100 * low:  # powers of ten alone would leave a single label
        axes.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
        axes.yaxis.set_major_formatter("{x:g}")


def _add_heading(axes: Any, title: str) -> None:
    """Add the title, and below it a legend with as many rows as the labels need."""
    _, labels = axes.get_legend_handles_labels()
    columns = max(1, min(4, 80 // (max(map(len, labels), default=0) + 6)))
    if sum(len(label) + 6 for label in labels) <= 90:
        columns = max(len(labels), 1)
    rows = max(-(-len(labels) // columns), 1)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold", pad=6 + 14 * rows)
    if labels:
        place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
        axes.legend(ncols=columns, frameon=False, fontsize=9, columnspacing=1.2, **place)


def _global_norm(axes: Any, stats: Analysis) -> None:
    _logarithmic(axes, *_limits(stats, slice(0, 2)))
    before, after = stats.levels[stats.taken > 0, :2].T
    is_changed = not numpy.array_equal(before, after, equal_nan=True)
    _series(axes, stats, NORM, _BLUE, "before the hooks" if is_changed else "norm")
    if is_changed:
        _series(axes, stats, CLIPPED_NORM, _ORANGE, "after")
    if (threshold := stats.suggested_threshold()) is not None:
        label = f"suggested threshold {threshold:.2g}"
        axes.axhline(threshold, color=_GREY, linestyle="--", linewidth=1, label=label)
    if (faulty := stats.last[stats.faults[:, NORM] > 0]).size:
        style = {"transform": axes.get_xaxis_transform(), "color": _RED, "label": "not finite"}
        axes.plot(faulty, numpy.full(faulty.size, 0.98), "|", **style)
    _add_heading(axes, "Norm of the whole gradient")


def _shares(axes: Any, stats: Analysis) -> None:
    starts = numpy.arange(0, len(stats.first), -(-len(stats.first) // _SHARE_POINTS))
    edges = numpy.append(stats.first[starts], stats.steps + 1) - 0.5
    below = numpy.zeros(starts.size)
    kinds = ("clipped", stats.clipped, _ORANGE), ("skipped", stats.skipped, _RED)
    for name, counts, colour in kinds:
        above = below + 100 * numpy.add.reduceat(counts, starts) / numpy.diff(edges)
        label = f"{name}: {counts.sum()} of {stats.steps}"
        axes.stairs(above, edges, baseline=below, fill=True, color=colour, alpha=0.5, label=label)
        below = above
    if not below.any():
        centre = {"ha": "center", "va": "center", "transform": axes.transAxes, "color": _GREY}
        axes.text(0.5, 0.5, "No step was clipped or skipped.", **centre)
    axes.set_ylim(0, 102)
    axes.yaxis.set_major_formatter("{x:.0f}%")
    _add_heading(axes, "Share of the steps")


def _layers(
    axes: Any, stats: Analysis, columns: slice, title: str, culprit: Finding | None
) -> None:
    low, high = _limits(stats, columns)
    if len(stats.layers) > len(_COLOURS):
        _layers_as_image(axes, stats, columns, (low, high), culprit)
        _add_heading(axes, title)
        return
    _logarithmic(axes, low, high)
    numbers = range(stats.levels.shape[1])[columns]
    for layer, column, colour in zip(stats.layers, numbers, _COLOURS, strict=False):
        if culprit is not None and layer == culprit.layer:
            _series(axes, stats, column, _RED, layer, linewidth=1.4, zorder=3)
        else:
            _series(axes, stats, column, colour, layer)
    _add_heading(axes, title)


def _layers_as_image(
    axes: Any, stats: Analysis, columns: slice, limits: tuple[float, float], culprit: Finding | None
) -> None:
    count, edges = len(stats.layers), numpy.append(stats.first, stats.steps + 1) - 0.5
    scale = require("matplotlib.colors", "plot").LogNorm(*limits)
    values = _drawable(stats.peaks[:, columns].T)
    image = axes.pcolormesh(edges, numpy.arange(count + 1) - 0.5, values, norm=scale, cmap="magma")
    axes.figure.colorbar(image, ax=axes, pad=0.01)
    rows, spans = numpy.nonzero(stats.faults[:, columns].T)
    if rows.size:
        style = {"color": _RED, "markersize": 3, "label": "not finite"}
        axes.plot(stats.last[spans], rows, "x", **style)
    stride = -(-count // 16)
    marked = stats.layers.index(culprit.layer) if culprit else 0
    ticks = range(marked % stride, count, stride)
    axes.set_yticks(ticks, [stats.layers[number] for number in ticks], fontsize=8)
    if culprit is not None:
        axes.get_yticklabels()[ticks.index(marked)].set(color=_RED, fontweight="bold")
    axes.set_ylim(count - 0.5, -0.5)
    axes.grid(False)

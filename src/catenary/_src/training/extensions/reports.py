"""Extensions that average the observations over intervals, and keep the results in a file."""

from __future__ import annotations

import importlib.util
import json
import os
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from catenary._src.base.optional import require
from catenary._src.io.protocol.entries import as_json, optional_child, serialize_child
from catenary._src.io.protocol.files import atomic_write
from catenary._src.reporting.summary import DictSummary
from catenary._src.training.batch_weighting import weighted_observation
from catenary._src.training.extension import Extension
from catenary._src.training.private_reports import IsPublic, why_missing, withhold
from catenary._src.training.resume_state import is_confidential
from catenary._src.training.triggers.schedule import TriggerLike, get_trigger

if TYPE_CHECKING:
    from catenary._src.training.trainer import Trainer


class Report(Extension):
    """The base class of reports: passes each interval's mean observations to `_record`."""

    _is_output = _reads_only_numbers = True

    def __init__(self, keys: Iterable[str] | None, trigger: TriggerLike) -> None:
        self._keys = [keys] if isinstance(keys, str) else None if keys is None else list(keys)
        self._trigger = get_trigger(trigger)
        self._summary = DictSummary()

    def __call__(self, trainer: Trainer) -> None:
        observation, updater = weighted_observation(trainer), trainer.updater
        if self._keys is not None:
            observation = {key: observation[key] for key in self._keys if key in observation}
        self._summary.add(observation)
        if trainer.is_before_training or self._trigger(trainer):
            entry = {key: float(mean) for key, mean in self._summary.compute_mean().items()}
            entry |= {"epoch": int(updater.epoch), "iteration": int(updater.iteration)}
            if not is_confidential(updater):
                entry["elapsed_time"] = trainer.elapsed_time
            try:
                self._record(entry, trainer.out)
            # Even after an error, so that a resumed run does not count this interval twice.
            finally:
                self._summary = DictSummary()

    def _record(self, entry: dict[str, Any], folder: str | os.PathLike[str]) -> None:
        raise NotImplementedError

    def serialize(self, serializer: Any) -> None:
        serialize_child(serializer, "_trigger", self._trigger)
        serialize_child(serializer, "_summary", self._summary)

    def _withhold(self, is_public: IsPublic) -> None:
        withhold(self._summary, is_public)
        withhold(self._trigger, is_public)


class LogReport(Report):
    """Logs the mean of each observed number over each interval, and writes the log as JSON.

    Each entry is a dict, which also has 'epoch', 'iteration' and, unless the run is private,
    'elapsed_time'.

    Args:
        keys: The observation keys to log. The default is all keys.
        trigger: Ends an interval. The default is every epoch.
        postprocess: Called with each new entry before it is logged, and may modify the entry.
        filename: The file name in the trainer's output folder. The default is 'log'. The name is
            formatted with the latest entry, as in 'log_{epoch}'.
        log_name: An older name of `filename`. With `log_name=None` and no `filename`, no file is
            written.
    """

    def __init__(
        self,
        keys: Iterable[str] | None = None,
        trigger: TriggerLike = (1, "epoch"),
        postprocess: Callable[[dict[str, Any]], object] | None = None,
        filename: str | None = None,
        *,
        log_name: str | None = "log",
    ) -> None:
        super().__init__(keys, trigger)
        self._postprocess = postprocess
        self._log_name = log_name if filename is None else filename
        self._log: list[dict[str, Any]] = []

    @property
    def log(self) -> list[dict[str, Any]]:
        """The list of entries so far, oldest first."""
        return self._log

    def _record(self, entry: dict[str, Any], folder: str | os.PathLike[str]) -> None:
        if self._postprocess is not None:
            self._postprocess(entry)
        self._log.append(entry)
        if self._log_name is not None:
            with atomic_write(os.path.join(folder, self._log_name.format(**entry))) as file:
                file.write(json.dumps(self._log, indent=4).encode())

    def serialize(self, serializer: Any) -> None:
        super().serialize(serializer)
        self._log = as_json(serializer, "_log", self._log)

    def _withhold(self, is_public: IsPublic) -> None:
        super()._withhold(is_public)
        self._log = [{key: x for key, x in old.items() if is_public(key)} for old in self._log]


class PlotReport(Report):
    """Plots the mean of observed numbers over each interval, and saves the plot to a file.

    If matplotlib is not installed, the constructor warns and nothing is drawn.

    Args:
        y_keys: The observation key to plot, or several keys for one line each.
        x_key: The horizontal axis: 'iteration', 'epoch', 'elapsed_time' or an observation key.
        trigger: Ends an interval. The default is every epoch.
        postprocess: Called before each save with the figure, the axes and the interval's
            `ct.DictSummary`.
        filename: The file name in the trainer's output folder. The default is 'plot.png'. The
            suffix selects the image format.
        marker: The matplotlib marker for the points.
        grid: Draw grid lines.
        file_name: An older name of `filename`.
    """

    def __init__(
        self,
        y_keys: str | Iterable[str],
        x_key: str = "iteration",
        trigger: TriggerLike = (1, "epoch"),
        postprocess: Callable[[Any, Any, DictSummary], object] | None = None,
        filename: str | None = None,
        marker: str = "x",
        grid: bool = True,
        *,
        file_name: str = "plot.png",
    ) -> None:
        super().__init__(y_keys, trigger)
        self._x_key, self._postprocess, self._marker, self._grid = x_key, postprocess, marker, grid
        self._file_name = file_name if filename is None else filename
        self._data: dict[str, list[Any]] = {key: [] for key in self._keys or ()}
        if x_key not in ("iteration", "epoch", "elapsed_time", *self._data):
            self._keys = [*self._data, x_key]
        try:
            require("matplotlib", "plot")
        except ModuleNotFoundError as error:
            warnings.warn(f"PlotReport will draw nothing, as {error}", stacklevel=2)

    @staticmethod
    def available() -> bool:
        """Whether matplotlib is installed."""
        return importlib.util.find_spec("matplotlib") is not None

    def __call__(self, trainer: Trainer) -> None:
        self._why_no_x = why_missing(self._x_key, trainer.updater)
        super().__call__(trainer)

    def _withhold(self, is_public: IsPublic) -> None:
        super()._withhold(is_public)
        for key in self._data:
            if not (is_public(key) and is_public(self._x_key)):
                self._data[key] = []

    def _record(self, entry: dict[str, Any], folder: str | os.PathLike[str]) -> None:
        for key, points in self._data.items():
            if key in entry:
                if self._x_key not in entry:
                    fault = f"PlotReport's x_key, {self._x_key!r}, was not reported"
                    raise KeyError(fault + self._why_no_x)
                points.append([entry[self._x_key], entry[key]])
        if any(self._data.values()) and self.available():
            self._draw(os.path.join(folder, self._file_name))

    def _draw(self, path: str) -> None:
        figure = require("matplotlib.figure", "plot").Figure()
        axes = figure.add_subplot(xlabel=self._x_key)
        axes.grid(self._grid)
        for key, points in self._data.items():
            if points:
                axes.plot(*zip(*points, strict=True), marker=self._marker, label=key)
        if self._postprocess is not None:
            self._postprocess(figure, axes, self._summary)
        axes.legend(bbox_to_anchor=(1.05, 1), loc="upper left", borderaxespad=0)
        with atomic_write(path) as file:
            figure.savefig(file, format=os.path.splitext(path)[1][1:] or None, bbox_inches="tight")

    def serialize(self, serializer: Any) -> None:
        optional_child(serializer, "_trigger", self._trigger)
        optional_child(serializer, "_summary", self._summary)
        stored = as_json(serializer, f"_plot_{self._file_name}", self._data)
        self._data = {key: stored.get(key, []) for key in self._data}

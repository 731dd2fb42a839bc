"""Extensions that write to the terminal."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO

from catenary._src.io.protocol.entries import serialize_child
from catenary._src.training.extension import Extension
from catenary._src.training.extensions.display import OutputStream, ProgressDisplay
from catenary._src.training.extensions.reports import LogReport
from catenary._src.training.private_reports import IsPublic, withhold

if TYPE_CHECKING:
    from catenary._src.training.trainer import Trainer


class PrintReport(Extension):
    """Prints a table with a row for each entry of a `LogReport`.

    Args:
        entries: The keys to show as columns, such as `["epoch", "main/loss"]`.
        log_report: The name under which a `LogReport` is registered with the trainer, or a
            `LogReport` for this extension to run itself.
        out: The text stream to write to. The default is standard output.
    """

    _is_output = True

    def __init__(
        self,
        entries: Sequence[str],
        log_report: str | LogReport = "LogReport",
        out: TextIO | None = None,
    ) -> None:
        if not isinstance(log_report, str | LogReport):
            raise TypeError(f"log_report must be a LogReport or its name, not {log_report!r}")
        self._columns = [(key, max(10, len(key))) for key in entries]
        self._log_report, self._out = log_report, OutputStream(out)
        self._header = "  ".join(key.ljust(width) for key, width in self._columns) + "\n"
        self._printed = 0

    def __call__(self, trainer: Trainer) -> None:
        if self._header:
            self._out.show(self._header)
            self._header = ""
        if isinstance(self._log_report, str):
            log = trainer.get_extension(self._log_report).log
        else:
            self._log_report(trainer)
            log = self._log_report.log
        for entry in log[self._printed :]:
            cells = (_cell(entry.get(key, ""), width) for key, width in self._columns)
            self._out.show(self._out.eraser + "".join(cells) + "\n")
        self._printed = len(log)

    def serialize(self, serializer: Any) -> None:
        serialize_child(serializer, "_log_report", self._log_report)

    def _withhold(self, is_public: IsPublic) -> None:
        withhold(self._log_report, is_public)


def _cell(value: Any, width: int) -> str:
    text = f"{value:g}" if isinstance(value, numbers.Real) else str(value)
    return text.ljust(width) + "  "


class ProgressBar(Extension):
    """Shows the progress of the run, its speed and the estimated time left.

    A terminal gets two bars, and a notebook one line. A log file gets a line of plain text for each
    tenth of the run, and once a minute.

    Args:
        training_length: The length of the run, such as `(20, "epoch")` or `(1000, "iteration")`.
            The default is the length that the stop trigger gives.
        update_interval: The number of iterations between redraws.
        bar_length: The width of a bar, in characters.
        out: The text stream to write to. The default is standard output.
    """

    _is_output = True

    def __init__(
        self,
        training_length: tuple[float, str] | None = None,
        update_interval: int = 100,
        bar_length: int = 50,
        out: TextIO | None = None,
    ) -> None:
        if update_interval < 1:
            raise ValueError(f"update_interval must be at least 1, not {update_interval}")
        self._training_length, self._update_interval = training_length, update_interval
        self._display = ProgressDisplay(bar_length, out)

    def __call__(self, trainer: Trainer) -> None:
        if self._training_length is None:
            if not hasattr(trainer.stop_trigger, "get_training_length"):
                raise TypeError("the stop trigger has no length: give ProgressBar training_length")
            self._training_length = trainer.stop_trigger.get_training_length()
        updater = trainer.updater
        if updater.iteration % self._update_interval:
            return
        length, unit = self._training_length
        done = (updater.iteration if unit == "iteration" else updater.epoch_detail) / length
        self._display.draw(
            {"     total": done, "this epoch": updater.epoch_detail % 1},
            f"{updater.iteration:10} iter, {updater.epoch} epoch / {length} {unit}s",
            updater.iteration,
        )

    def finalize(self) -> None:
        self._display.erase()

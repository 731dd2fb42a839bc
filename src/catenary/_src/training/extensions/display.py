"""Showing progress in a terminal, in a notebook and in a log file."""

import collections
import contextlib
import datetime
import math
import os
import sys
import time
from typing import Any, Literal, TextIO

from catenary._src.base.provenance import pickled_as

#: A notebook supports only carriage returns, so a line is erased by writing this many spaces.
_NOTEBOOK_WIDTH = 100
_ERASERS = {"terminal": "\033[J", "notebook": f"\r{' ' * _NOTEBOOK_WIDTH}\r", "log": ""}
#: A log file gets a line for each tenth of the run, and after this many seconds without a line.
_LOG_SECONDS = 60


@pickled_as("Screen")
class OutputStream:
    """An output stream. With `out=None`, `sys.stdout` is looked up at each write."""

    def __init__(self, out: TextIO | None) -> None:
        if out is not None and not hasattr(out, "write"):
            raise TypeError(f"out must be a stream, not {out!r}")
        self._out = out

    @property
    def stream(self) -> Any:
        return sys.stdout if self._out is None else self._out

    @property
    def kind(self) -> Literal["terminal", "notebook", "log"]:
        if any(base.__module__.startswith("ipykernel") for base in type(self.stream).__mro__):
            return "notebook"
        is_terminal = getattr(self.stream, "isatty", bool)() and os.environ.get("TERM") != "dumb"
        return "terminal" if is_terminal else "log"

    @property
    def eraser(self) -> str:
        """The text that removes a progress bar."""
        return _ERASERS[self.kind]

    def show(self, text: str) -> None:
        self.stream.write(text)
        if hasattr(self.stream, "flush"):
            self.stream.flush()


@pickled_as("Display")
class ProgressDisplay(OutputStream):
    """Progress bars that the next output overwrites. A log file gets occasional plain lines."""

    def __init__(self, bar_length: int = 50, out: TextIO | None = None) -> None:
        super().__init__(out)
        self._bar_length = bar_length
        self._recent: collections.deque[tuple[int, float, float]] = collections.deque(maxlen=100)
        self._logged = -1, -math.inf

    def draw(self, bars: dict[str, float], status: str, count: int) -> None:
        """Draw the bars, a status line, the speed and the time left.

        Args:
            bars: The completed fraction of each bar, by label. The first bar is the whole job.
            status: The text to show with the bars.
            count: The units of work done so far, from which the speed is computed.
        """
        (label, done), *_ = bars.items()
        rate, left = self._estimate_speed(count, done)
        if self.kind == "terminal":
            lines = [_bar(name, share, self._bar_length) for name, share in bars.items()]
            lines += [status, f"{rate:10.5g} iters/sec. Estimated time to finish: {left}."]
            text = "\n".join(line[: self._columns()] for line in lines)  # avoid wrapping
            self.show(f"{self.eraser}{text}\n\033[{len(lines)}A")
            return
        line = f"{_bar(label.strip(), done, 20)} {' '.join(status.split())}"
        if rate < math.inf:
            line += f", {rate:.3g}/s, {datetime.timedelta(seconds=int(left.total_seconds()))} left"
        tenth, now = math.floor(10 * done), time.monotonic()
        if self.kind == "notebook":
            self.show("\r" + line[:_NOTEBOOK_WIDTH].ljust(_NOTEBOOK_WIDTH))
        elif tenth != self._logged[0] or now - self._logged[1] >= _LOG_SECONDS:
            self._logged = tenth, now
            self.show(line + "\n")

    def erase(self) -> None:
        self.show(self.eraser)

    def _estimate_speed(self, count: int, done: float) -> tuple[float, datetime.timedelta]:
        """Estimate the rate of `count` and the time until `done` reaches 1, from recent calls."""
        self._recent.append((count, done, time.perf_counter()))
        counted, advanced, seconds = (
            now - then for now, then in zip(self._recent[-1], self._recent[0], strict=True)
        )
        left = datetime.timedelta(seconds=max(1 - done, 0) * seconds / (advanced or math.inf))
        return counted / seconds if seconds else math.inf, left

    def _columns(self) -> int | None:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            return os.get_terminal_size(self.stream.fileno()).columns or None
        return None


def _bar(label: str, done: float, length: int) -> str:
    done = min(done, 1.0)
    return f"{label} [{('#' * int(done * length)).ljust(length, '.')}] {done:6.2%}"

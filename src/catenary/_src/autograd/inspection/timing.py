"""The base class of the timer hooks for functions and for links."""

import sys
import time
from typing import Any, ClassVar, TextIO

__role__ = "impure"  # see `base.provenance.Role`

_UNITS = {"sec": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


class Timer:
    """Times calls, which may be nested.

    Attributes:
        call_history: The name and the seconds of each call, in the order in which they ended.
    """

    name = "TimerHook"
    _heading: ClassVar[str]

    def __init__(self) -> None:
        self.call_history: list[tuple[str, float]] = []
        self._starts: dict[int, float] = {}  # keyed by call, since a call that raises never stops
        self._outermost: list[tuple[float, float]] = []  # (start, seconds) of each top-level call

    def _start(self, call: object) -> None:
        self._starts[id(call)] = time.perf_counter()

    def _stop(self, call: object, name: str) -> None:
        start = self._starts.pop(id(call), None)
        if start is None:  # the timer became active during this call
            return
        seconds = time.perf_counter() - start
        self.call_history.append((name, seconds))
        while self._outermost and self._outermost[-1][0] >= start:
            self._outermost.pop()
        self._outermost.append((start, seconds))

    def total_time(self) -> float:
        """Return the seconds spent in all calls, counting nested calls only once."""
        return sum(seconds for _, seconds in self._outermost)

    def summary(self) -> dict[str, dict[str, Any]]:
        """Return a dict from each name to its 'elapsed_time' in seconds and its 'occurrence'."""
        records: dict[str, dict[str, Any]] = {}
        for name, seconds in self.call_history:
            record = records.setdefault(name, {"elapsed_time": 0.0, "occurrence": 0})
            record["elapsed_time"] += seconds
            record["occurrence"] += 1
        return records

    def print_report(self, unit: str = "auto", file: TextIO | None = None) -> None:
        """Print `summary` as a table.

        Args:
            unit: 'sec', 'ms', 'us' or 'ns'. Or 'auto' for the one that suits the longest time, or
                'auto_foreach' for the one that suits each.
            file: Where to print. The default is standard output.
        """
        if unit not in (choices := (*_UNITS, "auto", "auto_foreach")):
            raise ValueError(f"unit must be one of {', '.join(choices)}, not {unit!r}")
        records = self.summary()
        if unit == "auto":
            unit = _unit_for(max((r["elapsed_time"] for r in records.values()), default=0))
        rows = [(self._heading, "ElapsedTime", "Occurrence")]
        for name, record in records.items():
            seconds = record["elapsed_time"]
            shown = unit if unit in _UNITS else _unit_for(seconds)
            rows.append((name, f"{seconds / _UNITS[shown]:.2f}{shown}", str(record["occurrence"])))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print(*map(str.rjust, row, widths), sep="  ", file=file or sys.stdout, flush=True)


def _unit_for(seconds: float) -> str:
    return next((unit for unit, size in _UNITS.items() if seconds >= size), "ns")

"""`profile`: measuring the time that each native kernel takes."""

import collections
import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from catenary._src.base.modes import modes

_SHOWN = 20


@dataclass(frozen=True)
class KernelTime:
    """One row of a profile: the totals of the kernels that share a name and a source line.

    Attributes:
        name: A readable description of the kernels. A product gives its lengths as m x k x n.
        line: The place in the user's source, as `path:number`, or "" if there is none.
        count: How many times the kernels ran.
        seconds: The time in the kernels, added up over the threads.
        operations: The number of floating-point operations. A function such as `exp` counts as one.
    """

    name: str
    line: str
    count: int
    seconds: float
    operations: int

    @property
    def gflops(self) -> float:
        """The rate of one thread, in 1e9 operations a second."""
        return self.operations / self.seconds / 1e9 if self.seconds else 0.0


class Counters(Protocol):
    """The measurements of one native program within one `profile` block."""

    seconds: float
    calls: int

    def rows(self) -> Iterator[KernelTime]: ...


CountersByProgram = dict[object, Counters]


class Profile:
    """The measurements of a `profile` block. Printing a profile gives a table of kernels."""

    def __init__(self, counters: CountersByProgram) -> None:
        self._counters = counters

    @property
    def calls(self) -> int:
        """The number of native calls."""
        return sum(each.calls for each in self._counters.values())

    @property
    def seconds(self) -> float:
        """The total wall time of the native calls."""
        return sum(each.seconds for each in self._counters.values())

    @property
    def kernels(self) -> tuple[KernelTime, ...]:
        """One `KernelTime` for each kernel name and source line, the slowest first."""
        alike = collections.defaultdict(list)
        for each in self._counters.values():
            for row in each.rows():
                alike[row.name, row.line].append(row)
        rows = (_total(name, line, rows) for (name, line), rows in alike.items())
        return tuple(sorted(rows, key=lambda row: -row.seconds))

    def __repr__(self) -> str:
        rows = list(self.kernels)
        if not rows:
            return "No native code ran on the CPU. A compiled step is native from its third call."
        if len(rows) > _SHOWN:
            rows[_SHOWN:] = [_total("all others", "", rows[_SHOWN:])]
        busy, width = sum(row.seconds for row in rows), max(len(row.name) for row in rows)
        lines = [
            f"{self.calls} native calls took {self.seconds * 1e3:.2f} ms",
            f"thread ms share GFLOP/s  count  {'kernel':{width}}  line",
        ]
        lines += [
            f"{row.seconds * 1e3:9.3f} {row.seconds / (busy or 1):5.0%} {row.gflops:7.1f} "
            f"{row.count:6}  {row.name:{width}}  {os.path.basename(row.line)}".rstrip()
            for row in rows
        ]
        return "\n".join(lines)


def _total(name: str, line: str, rows: Iterable[KernelTime]) -> KernelTime:
    columns = zip(*((row.count, row.seconds, row.operations) for row in rows), strict=True)
    return KernelTime(name, line, *map(sum, columns))


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Time each kernel of the native CPU calls that this thread makes in the block.

    The calls run normally, and give the same results as outside the block. Each program is compiled
    once more, with a timer around each kernel; that compilation is not counted.

    Returns:
        A context manager that yields a `Profile`, which prints as a table. Its `calls` is the
        number of native calls, and `seconds` is their wall time. Its `kernels` are rows, slowest
        first, with a `name`, `line`, `count`, `seconds`, `operations` and `gflops`.

    >>> square = ct.compile(lambda x: F.matmul(x, x))
    >>> with ct.profile() as profile:
    ...     for _ in range(5):
    ...         y = square(numpy.ones((8, 8)))
    >>> profile.calls, [(row.name, row.operations) for row in profile.kernels]
    (3, [('product 8x8x8', 3072)])
    """
    outer, modes.profile_counters = modes.profile_counters, {}
    try:
        yield Profile(modes.profile_counters)
    finally:
        modes.profile_counters = outer

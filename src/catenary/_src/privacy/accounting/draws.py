"""Matching each update with the batch that was drawn for it."""

import collections
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

#: Unused batches count as selected by length if their total length is less probable than this.
_IMPLAUSIBLE = 1e-9
#: The same threshold for skipped batches that were all empty, which is the usual mistake.
_IMPLAUSIBLE_IF_EMPTY = 0.02


class Draw(NamedTuple):
    """The record of one sampled batch.

    Attributes:
        number: The number of batches that were drawn before this one.
        stream: The call of `batches`, or the iterator, that produced the batch.
        expected: The expected length of the batch.
    """

    number: int
    stream: Hashable
    length: int
    expected: float


class _Lengths:
    """The total length of some batches, for testing whether they were selected by length."""

    def __init__(self) -> None:
        self.count, self.total, self.expected = 0, 0, 0.0

    def add(self, draw: Draw, times: int = 1) -> None:
        self.count += times
        self.total += times * draw.length
        self.expected += times * draw.expected

    def chance(self) -> float:
        """A Chernoff bound on the probability of this total. It is 1 for a single batch."""
        total, mean = self.total, self.expected
        if self.count < 2 or mean <= 0:
            return 1.0
        return math.exp(total - mean - (total * math.log(total / mean) if total else 0))


class _EmptyStreak:
    """The latest run of batches in which exactly the empty ones went unused."""

    def __init__(self) -> None:
        self._unused, self._log_chance = 0, 0.0

    def add(self, draw: Draw, is_used: bool) -> None:
        if is_used != bool(draw.length):
            self._unused, self._log_chance = 0, 0.0
        elif not is_used:
            self._unused += 1
            self._log_chance -= draw.expected
        elif self._unused:
            self._log_chance += math.log(-math.expm1(-draw.expected))

    def chance(self) -> float:
        return math.exp(self._log_chance) if self._unused >= 2 else 1.0


class Draws:
    """The batches that have been drawn and are waiting for an update.

    A batch is *skipped* when an update uses a later batch of the same stream. The batches of an
    abandoned stream keep waiting. Both kinds are *unused* once an update uses a later batch of any
    stream.
    """

    def __init__(self) -> None:
        self._waiting: dict[int, Draw] = {}
        self._streams: dict[Hashable, collections.deque[Draw]] = {}
        self._last_used: Hashable = None
        #: The draws that are newer than every draw used so far.
        self._ahead: collections.deque[Draw] = collections.deque()
        self._skipped, self._unused, self._empty = _Lengths(), _Lengths(), _EmptyStreak()

    def add(self, draw: Draw) -> None:
        self._waiting[draw.number] = draw
        self._ahead.append(draw)
        self._streams.setdefault(draw.stream, collections.deque()).append(draw)

    def waiting_in(self, stream: Hashable) -> int:
        return len(self._streams.get(stream, ()))

    def is_waiting(self, number: int, stream: Hashable) -> bool:
        return number in self._waiting and self._waiting[number].stream is stream

    def candidates(self, length: int, known: Iterable[int]) -> dict[int, int]:
        """Map the draws that fit a batch of `length`, the likeliest first, to how many each skips.

        `known` lists the draws that own the batch's arrays. It is empty for a transformed batch.
        """
        draws = [self._waiting[n] for n in sorted(known) if n in self._waiting]
        if len(draws) != 1 or draws[0].length != length:
            queues = self._queues()
            draws += [queue[place] for place in (0, 1) for queue in queues if place < len(queue)]
            draws += [queue[-1] for queue in queues]
        return {x.number: self._streams[x.stream].index(x) for x in draws if x.length == length}

    def _queues(self) -> list[collections.deque[Draw]]:
        """Each stream's queue of draws: the last used stream first, then from newest to oldest."""
        newest_first = [*self._streams.values()][::-1]
        return sorted(newest_first, key=lambda queue: queue[0].stream is not self._last_used)

    def take(self, number: int) -> None:
        """Mark draw `number` as used, and the earlier draws of its stream as skipped."""
        self._note_use(self._waiting[number])
        stream = self._last_used = self._waiting[number].stream
        queue = self._streams[stream]
        while (draw := self._waiting.pop(queue.popleft().number)).number != number:
            self._skipped.add(draw)
        if not queue:
            del self._streams[stream]

    def _note_use(self, used: Draw) -> None:
        if len(self._ahead) == 1 and self._ahead[0] is used:
            self._ahead.clear()
            self._empty.add(used, is_used=True)
            return
        while self._ahead and self._ahead[0].number <= used.number:
            draw = self._ahead.popleft()
            self._unused.add(draw)
            if draw is not used:
                self._empty.add(draw, is_used=False)
        self._unused.add(used, -1)
        self._empty.add(used, is_used=True)

    def drop_next(self) -> int | None:
        """Consume the next due draw, for an update that matched none, and return its length."""
        if not self._streams:
            return None
        draw = self._queues()[0][0]
        self.take(draw.number)
        return draw.length

    def are_skips_biased(self) -> bool:
        """Whether the skipped batches, or all the unused ones, were too short or long."""
        if self._unused.count < 2:
            return False
        if not self._skipped.total and self._skipped.chance() < _IMPLAUSIBLE_IF_EMPTY:
            return True
        tests = self._skipped, self._unused, self._empty
        return any(test.chance() < _IMPLAUSIBLE for test in tests)

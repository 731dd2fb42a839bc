"""Matching each update with the batch that was drawn for it."""

import collections
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

#: Skipped batches count as picked by length if chance gives such a total less often than this.
_IMPLAUSIBLE = 1e-9
#: The same, if they were all empty, which is the usual slip.
_IMPLAUSIBLE_IF_EMPTY = 0.02


class Draw(NamedTuple):
    """A batch that was handed out.

    Attributes:
        number: How many were drawn before it.
        stream: The call of `batches`, or the iterator, that it came from.
        expected: The mean length of such batches.
    """

    number: int
    stream: Hashable
    length: int
    expected: float


class Draws:
    """The batches that no update has used yet.

    One that is passed over for a later batch of its own stream is *skipped*. Those of a stream that
    was abandoned just go on waiting.
    """

    def __init__(self) -> None:
        self._waiting: dict[int, Draw] = {}
        self._streams: dict[Hashable, collections.deque[Draw]] = {}
        self._last_used: Hashable = None
        self._skipped, self._skipped_length, self._skipped_expected = 0, 0, 0.0

    def add(self, draw: Draw) -> None:
        self._waiting[draw.number] = draw
        self._streams.setdefault(draw.stream, collections.deque()).append(draw)

    def waiting_in(self, stream: Hashable) -> int:
        return len(self._streams.get(stream, ()))

    def is_waiting(self, number: int, stream: Hashable) -> bool:
        return number in self._waiting and self._waiting[number].stream is stream

    def candidates(self, length: int, known: Iterable[int | None]) -> list[int]:
        """The numbers of the draws that a batch of this length may be, the most likely first.

        `known` are those that its very arrays came from. A batch that was transformed has none.
        """
        queues = self._queues()
        draws = [self._waiting[n] for n in known if n is not None and n in self._waiting]
        draws += [queue[place] for place in (0, 1) for queue in queues if place < len(queue)]
        draws += [queue[-1] for queue in queues]
        return [draw.number for draw in draws if draw.length == length]

    def _queues(self) -> list[collections.deque[Draw]]:
        """The draws of each stream: the one that was used last, and then the newest first."""
        newest_first = [*self._streams.values()][::-1]
        return sorted(newest_first, key=lambda queue: queue[0].stream is not self._last_used)

    def skipped_by(self, number: int) -> int:
        """How many batches an update on this draw would skip."""
        draw = self._waiting[number]
        return self._streams[draw.stream].index(draw)

    def take(self, number: int) -> None:
        """Use this draw up, and those that it skips."""
        stream = self._last_used = self._waiting[number].stream
        queue = self._streams[stream]
        while (draw := self._waiting.pop(queue.popleft().number)).number != number:
            self._skipped += 1
            self._skipped_length += draw.length
            self._skipped_expected += draw.expected
        if not queue:
            del self._streams[stream]

    def drop_next(self) -> int | None:
        """Use up the batch that was due, for an update that matched none, and give its length."""
        if not self._streams:
            return None
        draw = self._queues()[0][0]
        self.take(draw.number)
        return draw.length

    def are_skips_biased(self) -> bool:
        """Whether the skipped batches were too short or long for chance, by Chernoff's bound."""
        total, mean = self._skipped_length, self._skipped_expected
        if self._skipped < 2:
            return False
        if not total:
            return math.exp(-mean) < _IMPLAUSIBLE_IF_EMPTY
        return math.exp(total - mean - total * math.log(total / mean)) < _IMPLAUSIBLE

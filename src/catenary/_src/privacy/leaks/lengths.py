"""Detecting values computed from the batch, by a length that tracks the batch's length."""

from collections.abc import Hashable
from typing import NamedTuple

#: The extra matches required once a value's length has differed from the batch's. Over a long run,
#: a length that varies independently will match a few times in a row by chance.
_HANDICAP = 12


class _Streak(NamedTuple):
    """A run of matches: the axes that matched, the last length, and the number of matches."""

    axes: frozenset[int]
    length: int
    matches: int


_BROKEN = _Streak(frozenset(), -1, -_HANDICAP)


class LengthWatch:
    """Tracks which values have the batch's length from one update to the next.

    Poisson batches vary in length, so one match may be chance, but matches at two different lengths
    are not.

    A *place* is where the loss finds a value, and an *origin* tells apart the shapes in its graph.

    Attributes:
        following: The places that have been found to follow the batch in this update.
    """

    def __init__(self) -> None:
        self._length = 0
        self._earlier: dict[Hashable, _Streak] = {}
        self._current: dict[Hashable, _Streak] = {}
        self.following: set[Hashable] = set()

    def begin_update(self, length: int) -> None:
        self._length, self._current, self.following = length, {}, set()

    def end_update(self) -> None:
        self._earlier |= self._current

    def shape_follows(
        self, place: Hashable, shape: tuple[int, ...], origin: Hashable = None
    ) -> bool:
        return self._follows(place, origin, shape, is_count=False)

    def count_follows(self, place: Hashable, count: int) -> bool:
        """Whether an integer tracks the batch's length.

        It takes three matches, and an increase by one is ignored, since counters do that.
        """
        return self._follows(place, None, (count,), is_count=True)

    def _follows(
        self, place: Hashable, origin: Hashable, shape: tuple[int, ...], is_count: bool
    ) -> bool:
        key, length = (place, origin), self._length
        if length not in shape:
            self._current[key] = _BROKEN
            return False
        axes = frozenset(axis for axis, size in enumerate(shape) if size == length)
        old = self._earlier.get(key, _Streak(axes, -2, 0))
        if axes.isdisjoint(old.axes):
            old = _BROKEN._replace(axes=axes)
        is_new = length != old.length and not (is_count and length == old.length + 1)
        streak = self._current[key] = _Streak(axes & old.axes, length, old.matches + is_new)
        if streak.matches < (3 if is_count else 2):
            return False
        self.following.add(place)
        return True

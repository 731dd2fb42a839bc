"""The static memory plan, in which buffers with disjoint lifetimes share space in one arena."""

import bisect
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)

ALIGNMENT = 64
#: Unused bytes after each buffer. Without them, buffers of a round size compete for the same
#: cache sets.
GAP = 64


def padded(size: int) -> int:
    """The bytes from the start of a buffer to the start of the next."""
    return -(-size // ALIGNMENT) * ALIGNMENT + GAP


def assign_offsets(
    steps: Sequence[Iterable[Key]],
    sizes: Mapping[Key, int],
    owners: Mapping[Key, Key] | None = None,
) -> tuple[dict[Key, int], int]:
    """Assign each buffer an offset in the arena, by first fit.

    Args:
        steps: The buffers that each step uses. A buffer is live from its first step to its last.
        sizes: The size in bytes of each buffer to place.
        owners: Maps a buffer to another, at least as large, whose memory it shares.

    Returns:
        The offset in bytes of each buffer that is used, and the size of the arena.
    """
    owner = {key: (owners or {}).get(key, key) for key in sizes}
    used = [list(dict.fromkeys(owner[key] for key in step if key in sizes)) for step in steps]
    last = {key: i for i, step in enumerate(used) for key in step}
    spans: dict[Key, tuple[int, int]] = {}
    arena = _FreeList()
    for i, step in enumerate(used):
        for key in step:
            if key not in spans:
                spans[key] = arena.take(padded(sizes[key]))
        for key in step:
            if last[key] == i:
                arena.release(*spans[key])
    total = max((end for _, end in spans.values()), default=0)
    return {key: spans[first][0] for key, first in owner.items() if first in spans}, total


class _FreeList:
    """The unused ranges of an endless arena, by address. No two of them touch."""

    def __init__(self) -> None:
        self._holes = [(0, sys.maxsize)]

    def take(self, size: int) -> tuple[int, int]:
        """Return the start and the end of the lowest unused range of `size` bytes."""
        holes = self._holes
        i = next(i for i, (start, end) in enumerate(holes) if end - start >= size)
        start, end = holes[i]
        holes[i : i + 1] = [(start + size, end)] * (start + size < end)
        return start, start + size

    def release(self, start: int, end: int) -> None:
        holes = self._holes
        first = last = bisect.bisect(holes, (start, end))
        if first and holes[first - 1][1] == start:
            first -= 1
            start = holes[first][0]
        if holes[last][0] == end:
            end = holes[last][1]
            last += 1
        holes[first:last] = [(start, end)]

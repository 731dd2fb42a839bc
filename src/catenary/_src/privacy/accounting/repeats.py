"""Detecting an update that reuses the batch of an earlier update."""

import zlib
from typing import Any

from catenary._src.base import gpu
from catenary._src.privacy.leaks.contents import is_array
from catenary._src.privacy.leaks.weak_id_dict import WeakIdDict

#: About how many elements of a column are compared, in two whole rows or more.
_COMPARED = 2048


class Repeats:
    """The batches used so far, identified by their draws or else by their arrays."""

    def __init__(self) -> None:
        self._draws: set[int] = set()
        self._contents: WeakIdDict[int] = WeakIdDict()

    def is_repeat(self, columns: list[Any], known: set[int]) -> bool:
        """Whether these columns were noted before. `known` lists the draws that they came from."""
        if known:
            return known <= self._draws
        noted = [self._contents.get(column) for column in columns]
        return None not in noted and noted == list(map(_contents, columns))

    def note(self, columns: list[Any], known: set[int]) -> None:
        self._draws |= known
        for column in [] if known else filter(_has_contents, columns):
            self._contents.put(column, _contents(column))


def _has_contents(column: Any) -> bool:
    return is_array(column) and column.size > 0


def _contents(column: Any) -> int:
    """A checksum of a few rows, which changes when a reused buffer is refilled."""
    step = min(column.size // _COMPARED, len(column) // 2) or 1
    return zlib.crc32(gpu.to_host(column[::step]).tobytes())

"""Recognising an array that holds copies of a batch's rows, in any order."""

import math
from collections.abc import Hashable
from typing import Any

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array
from catenary._src.base.dtypes import is_real
from catenary._src.privacy.leaks.contents import is_array
from catenary._src.privacy.leaks.weak_id_dict import WeakIdDict

#: The number of rows to search for.
_PROBES = 8
#: The most rows that are compared whole.
_SURVEYED = 64
#: A row with less information than this may be equal by chance.
_TELLING_BITS = 32
#: An array that only resembles private rows counts as public after this many full batches.
_MOST_SEARCHES = 4


class RowSearch:
    """Detects a part of the batch, or the array that the data set was copied or computed from.

    Each array is searched once, and again with later batches only if the result was inconclusive.
    """

    def __init__(self, dataset_length: int) -> None:
        #: An array that holds the data set has at least this many rows.
        self._long = max(dataset_length // 2, _PROBES) if dataset_length else math.inf
        self._results: WeakIdDict[bool] = WeakIdDict()
        self._inconclusive_searches: WeakIdDict[int] = WeakIdDict()
        self._columns: list[Any] = []
        #: The places whose arrays were allowed because the search was inconclusive.
        self.inconclusive: set[Hashable] = set()

    def look_for(self, columns: list[Any]) -> None:
        self._columns = columns

    def cached_result(self, array: Array) -> bool | None:
        """The result of an earlier conclusive search, or None."""
        return self._results.get(array)

    def finds_rows(self, place: Hashable, array: Array) -> bool:
        columns = {id(x): x for x in self._columns if is_numeric(x)}.values()
        if not columns or not is_numeric(array):
            return False
        answers = {self._holds_rows(array, column) for column in columns}
        if True in answers or None not in answers:
            self._results.put(array, True in answers)
            return True in answers
        self.inconclusive.add(place)
        searches = (self._inconclusive_searches.get(array) or 0) + any(
            len(x) >= _PROBES for x in columns
        )
        self._inconclusive_searches.put(array, searches)
        if searches >= _MOST_SEARCHES:
            self._results.put(array, False)
        return False

    def _holds_rows(self, array: Array, column: Array) -> bool | None:
        """Whether `array` holds rows of `column`, or None if the match may be chance."""
        if (array := _as_rows_of(column, array)) is None:
            return False
        if len(array) < self._long:
            if not _are_all_in(array, column):
                return False
            return (len(column) >= _PROBES and is_part_of(array, column)) or None
        rows = _spaced(column, _PROBES)
        found = rows[[_is_in(row, array) for row in rows]]
        if 2 * len(found) < len(rows):
            return None if len(found) else False
        return _are_telling(found, column, 3) or None


def is_part_of(array: Array, column: Array) -> bool:
    """Whether `array` consists of rows of `column`, with a match too good to be chance."""
    if (array := _as_rows_of(column, array)) is None or not _are_all_in(array, column):
        return False
    # A public table of targets may match too, but its rows would repeat in `column`.
    return _are_telling(_spaced(array, _PROBES), column, 1)


def _as_rows_of(column: Array, array: Array) -> Array | None:
    """View `array` with rows as wide as those of `column`. Return None if no view does that."""
    width = column.size // len(column)
    if width < 2 or array.size % width:
        return None
    if array.flags.c_contiguous:
        return array.reshape(-1, width)
    return array if array.size == len(array) * width else None


def _are_all_in(array: Array, column: Array) -> bool:
    """Whether sampled rows of `array` all occur in `column`. The first row usually decides."""
    if not _is_in(_flat(array[:1])[0], column):
        return False
    return all(_is_in(row, column) for row in _spaced(array, _PROBES))


def is_numeric(value: Any) -> bool:
    return is_array(value) and value.ndim > 0 and value.size > 0 and is_real(value.dtype)


def single_on_host(array: Array) -> numpy.ndarray:
    """Convert to float32 on the host, so that copies compare equal whatever their dtypes."""
    with numpy.errstate(all="ignore"):
        return numpy.asarray(gpu.to_host(array), numpy.float32)


def _flat(rows: Array) -> numpy.ndarray:
    return single_on_host(rows).reshape(len(rows), -1)


def _spaced(rows: Array, count: int) -> numpy.ndarray:
    return _flat(rows[:: -(-len(rows) // count)])


def _is_in(row: numpy.ndarray, rows: Array) -> bool:
    """Whether `row` occurs in `rows`. Candidates are narrowed by its largest elements first."""
    left: Any = slice(None)
    for index in numpy.argsort(-abs(row))[:32]:
        if numpy.isnan(row[index]):
            break
        agrees = (
            single_on_host(rows[(left, *numpy.unravel_index(index, rows.shape[1:]))]) == row[index]
        )
        left = numpy.flatnonzero(agrees) if isinstance(left, slice) else left[agrees]
        if len(left) <= _PROBES:
            break
    numbers = range(len(rows)) if isinstance(left, slice) else left
    candidates = (single_on_host(rows[int(number)]).ravel() for number in numbers[:_SURVEYED])
    return any(numpy.array_equal(row, other, equal_nan=True) for other in candidates)


def _are_telling(rows: numpy.ndarray, column: Array, least: int) -> bool:
    """Whether at least `least` distinct rows are informative, and `column` seldom repeats any."""
    if _count_different(_telling(rows)) < least:
        return False
    surveyed = _telling(_spaced(column, _SURVEYED))
    return _count_different(surveyed) >= 0.9 * len(surveyed)


def _count_different(rows: numpy.ndarray) -> int:
    return len({row.tobytes() for row in rows})


def _telling(rows: numpy.ndarray) -> numpy.ndarray:
    """Select the informative rows: those with many bits, unlike one-hot labels or small counts."""
    values = numpy.nan_to_num(rows, nan=0, posinf=0, neginf=0).astype(numpy.float64)
    is_round = values.round(3).astype(numpy.float32) == values.astype(numpy.float32)
    digits = numpy.log2(2 + abs(values)) + 4 * (values % 1 != 0)
    is_new = numpy.diff(values, prepend=0) != 0
    return rows[(numpy.where(is_round, digits, 16) * is_new).sum(1) >= _TELLING_BITS]

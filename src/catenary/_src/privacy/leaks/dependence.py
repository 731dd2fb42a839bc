"""Statistical tests of whether an array or a number was computed from private rows."""

import collections
import functools
import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array
from catenary._src.base.dtypes import is_floating
from catenary._src.privacy.leaks.contents import is_array
from catenary._src.privacy.leaks.rows import is_numeric, is_part_of
from catenary._src.privacy.leaks.weak_id_dict import WeakIdDict

#: The most rows, and the most elements of each, that two arrays are compared on.
_ROWS, _ELEMENTS = 512, 1024
#: The most elements of a candidate statistic, such as a mean, that are compared.
_PROBES = 8
#: Independent arrays agree this well with a chance of about `2**-_EVIDENCE_BITS`.
_EVIDENCE_BITS = 19
#: A moment is no evidence if it matches by chance with a higher probability than this.
_RARE = 1e-4
#: A place is tested in this many first updates, and afterwards when its count is a power of two.
_FIRST_TESTS = 4


class DependenceSearch:
    """Compares what a loss can reach with the columns of the batch and of the data set.

    Args:
        dataset: The arrays that the data set takes its examples from.
        length: The length of the data set. A longer array may also have public rows.

    Attributes:
        untested: The places that some update allowed without testing them.
    """

    def __init__(self, dataset: Iterable[Any] = (), length: int = 0) -> None:
        # A memory-mapped file is left out, since it would have to be read whole.
        in_memory = (x for x in dataset if is_numeric(x) and not isinstance(x, numpy.memmap))
        self._dataset = [*map(_Column, in_memory)]
        self._whole = [column.rows for column in self._dataset if len(column.rows) == length]
        self._batch: list[_Column] = []
        self._updates: collections.Counter[Hashable] = collections.Counter()
        self._results: dict[Hashable, bool] = {}
        self._tested: dict[Hashable, tuple[Any, ...]] = {}
        self._found: WeakIdDict[bool] = WeakIdDict()
        self.untested: set[Hashable] = set()

    def look_for(self, columns: Iterable[Any]) -> None:
        """Set the batch's columns at the start of an update, or clear them at its end."""
        self._batch = [_Column(x) for x in {id(x): x for x in columns}.values() if is_numeric(x)]
        self._results = {}

    def finds(self, place: Hashable, value: Any) -> bool:
        """Whether `value`, an array or a real number, was computed from one of the columns."""
        if self._found.get(value):
            return True
        if place not in self._results:
            count = self._updates[place] + 1
            is_due = count <= _FIRST_TESTS or count.bit_count() == 1
            if not is_due:
                self.untested.add(place)
            is_found = self._results[place] = is_due and self._test(place, value)
            self._updates[place] += not is_found
            if is_found and is_numeric(value):
                self._found.put(value, True)
        return self._results[place]

    def _test(self, place: Hashable, value: Any) -> bool:
        array = _plain(value if is_array(value) and value.ndim else [gpu.to_host(value)])
        if not is_numeric(array):
            return False
        # A value that is unchanged since an earlier batch was not computed from this batch.
        if self._tested.get(place) == (summary := (array.shape, _probed(array).tobytes())):
            return False
        if not (is_found := self._depends(array)):
            self._tested[place] = summary
        return is_found

    def _depends(self, array: Array) -> bool:
        with numpy.errstate(all="ignore"):
            columns = [*self._batch, *self._dataset]
            if any(x.is_summed_up_by(array) or x.lines_up_with(array) for x in columns):
                return True
        return any(is_part_of(array, rows) for rows in self._whole)


def is_centred(batch: Any) -> bool:
    """Whether the batch's own mean was subtracted from it: per feature, per channel or overall."""
    with numpy.errstate(all="ignore"):
        return is_numeric(batch) and is_floating(batch.dtype) and _Column(batch).is_centred()


class _Moments(NamedTuple):
    """The means and standard deviations of several groups, each of `size` values.

    Attributes:
        coarseness: Roughly the probability that another sample has exactly the same mean, which is
            high for discrete data such as bits.
    """

    mean: Array
    deviation: Array
    size: int
    coarseness: float


class _Column:
    """An array with a row for each private example."""

    def __init__(self, rows: Array) -> None:
        self.rows = _plain(rows)
        self._moments: dict[int, list[_Moments]] = {}

    def lines_up_with(self, array: Array) -> bool:
        """Whether each row of `array` is a function of this column's row with the same index."""
        if len(array) != len(self.rows) or len(array) < 2 * _EVIDENCE_BITS:
            return False
        ours, theirs = _sampled(self.rows), _sampled(array)
        kinds = _kinds_of_rows(ours)
        if 2 * (kinds.max() + 1) <= len(kinds):
            return _is_function_of_labels(_kinds_of_rows(theirs), kinds)
        return _turn_alike(ours, theirs)

    def is_summed_up_by(self, array: Array) -> bool:
        """Whether `array` is a statistic of this column: per feature, per channel or overall.

        The statistics tested are the mean, sum, standard deviation and variance.
        """
        if self.rows.ndim == 1 and not is_floating(self.rows.dtype):
            return False  # any simple fraction may be the mean of some labels
        if array.size not in self._sizes():
            return False
        found = _probed(array)
        if not (is_telling := _is_telling(found)).any():
            return False
        if array.size not in self._moments:
            self._moments[array.size] = [*map(_moments, self._grouped(array.size))]
        for mean, deviation, count, coarseness in self._moments[array.size]:
            telling = len({*found[is_telling & (deviation > 1e-3 * abs(mean))].tolist()})
            # The tolerance must exceed the rounding error of a long sum, yet reject another sample
            # of the same population, which differs by about one standard error.
            rounding = 3e-7 * (abs(mean) + deviation)
            closeness = min(0.01, 2.0 ** (-_EVIDENCE_BITS / max(telling, 1)))
            error = numpy.minimum(closeness * deviation / count**0.5, rounding * count**0.5)
            gaps = found - mean, found / count - mean, found - deviation, found**0.5 - deviation
            is_match = any((abs(gap) <= rounding + error).all() for gap in gaps)
            if is_match and coarseness**telling < _RARE:
                return True
        return False

    def is_centred(self) -> bool:
        for groups in (groups for size in self._sizes() for groups in self._grouped(size)):
            mean, deviation, count, coarseness = _moments(groups)
            varying = len({*deviation[deviation > 0].tolist()})
            error = deviation * min(1e-5, _RARE ** (1 / max(varying, 1)) / count**0.5)
            if (abs(mean) <= error).all() and coarseness**varying < _RARE:
                first = _moments([group[:4] for group in groups])
                # Else rows were centred singly.
                if (abs(first.mean) > 1e-3 * first.deviation).any():
                    return True
        return False

    def _sizes(self) -> set[int]:
        """The sizes that a statistic may have: per feature, per channel (first or last), or 1."""
        shape = self.rows.shape[1:]
        return {math.prod(shape), *shape[:1], *shape[-1:], 1}

    def _grouped(self, size: int) -> list[list[Array]]:
        """For each way to pool the values into `size` groups, a sample of those groups."""
        rows, probes = self.rows, _probes(size).tolist()
        if size == 1:
            return [[rows]]
        if size == rows.size // len(rows):
            return [[rows[:, *numpy.unravel_index(i, rows.shape[1:])] for i in probes]]
        axes = {axis for axis in (1, rows.ndim - 1) if rows.shape[axis] == size}
        return [[rows[*[slice(None)] * axis, i] for i in probes] for axis in axes]


def _plain(array: Any) -> Array:
    """Convert a subclass such as `numpy.matrix` to a plain array. GPU arrays are unchanged."""
    return array if gpu.is_gpu_array(array) else numpy.asarray(array)


def _probed(array: Array) -> numpy.ndarray:
    return _on_host(array[numpy.unravel_index(_probes(array.size), array.shape)])


def _on_host(array: Array) -> numpy.ndarray:
    return numpy.asarray(gpu.to_host(array), numpy.float64)


@functools.lru_cache(maxsize=64)
def _probes(size: int) -> numpy.ndarray:
    """Flat indices to sample, spread by the golden ratio so as not to all hit an image's border."""
    if size <= _PROBES:
        return numpy.arange(size)
    return numpy.unique((numpy.arange(1, _PROBES + 1) * 0.6180339887 % 1 * size).astype(int))


def _moments(groups: list[Array]) -> _Moments:
    """Compute the moments of each group in pieces, so that no large group is copied whole."""
    size, sums = groups[0].size, numpy.zeros((2, len(groups)))
    step = max(2**18 * len(groups[0]) // size, 1)
    for number, group in enumerate(groups):
        for start in range(0, len(group), step):
            piece = _on_host(group[start : start + step])
            sums[:, number] += piece.sum(), numpy.square(piece).sum()
    mean, square = sums / size
    deviation = numpy.sqrt(numpy.maximum(square - mean**2, 0))
    widest = groups[int(deviation.argmax())]
    values = numpy.unique(_on_host(widest[: max(_ROWS * len(widest) // size, 1)]))
    spacing = numpy.diff(values).min(initial=math.inf)
    return _Moments(mean, deviation, size, min(1.0, spacing / (2.5 * deviation.max() * size**0.5)))


def _is_telling(values: numpy.ndarray) -> numpy.ndarray:
    """Mask the values that do not look like literals, such as 0.25, 1 / 255 or 1 / sqrt(768)."""
    forms = abs(values) ** numpy.array([[1], [-1], [2], [-2]])
    # Scale to four digits before the point.
    digits = forms * 10 ** (3 - numpy.floor(numpy.log10(forms)))
    return (abs(digits - digits.round()) > 2e-7 * digits).all(0)


def _sampled(array: Array) -> numpy.ndarray:
    """A matrix of evenly spaced rows of `array`, with evenly spaced elements of each."""
    width = array.size // len(array)
    count = min(_ROWS, max(2**22 // width, 4 * _EVIDENCE_BITS))
    rows = array[:: -(-len(array) // count)]
    return numpy.nan_to_num(_on_host(rows.reshape(len(rows), -1)[:, :: -(-width // _ELEMENTS)]))


def _kinds_of_rows(rows: numpy.ndarray) -> numpy.ndarray:
    """Assign each row an integer class, which equal rows share."""
    numbers: dict[bytes, int] = {}
    return numpy.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows])


def _is_function_of_labels(kinds: numpy.ndarray, labels: numpy.ndarray) -> bool:
    """Whether `labels` determine `kinds`.

    Sorted or cyclic labels are no evidence, since public data may follow the same pattern.
    """
    if len({*zip(labels.tolist(), kinds.tolist(), strict=True)}) > labels.max() + 1:
        return False
    period = int(labels.max()) + 1
    changes = (numpy.count_nonzero(kinds[lag:] != kinds[:-lag]) for lag in (1, period))
    return bool(min(changes) >= _EVIDENCE_BITS)


def _turn_alike(a: numpy.ndarray, b: numpy.ndarray) -> bool:
    """Test whether `a` and `b` are correlated, by a sign test that ignores shift and scale.

    The test takes the difference within each pair of rows. Swapping a pair negates its difference,
    so for independent arrays it is a fair coin whether two successive differences are aligned in
    both. Dependence is reported if 90% agree, as they do after a rescaling.
    """
    ours, theirs = _turns(a), _turns(b)
    agreement = (ours * theirs)[ours * theirs != 0]
    if not agreement.size or abs(ours.mean()) > 0.8:  # any two smooth curves would agree
        return False
    share = float(numpy.mean(agreement > 0))
    entropy = -sum(p * math.log2(p) for p in (share, 1 - share) if p)
    return bool(share >= 0.9 and agreement.size * (1 - entropy) >= _EVIDENCE_BITS)


def _turns(rows: numpy.ndarray) -> numpy.ndarray:
    """For each two successive differences, the sign of their inner product."""
    differences = rows[1::2] - rows[: len(rows) - 1 : 2]
    differences /= abs(differences).mean(0) + 1e-300
    return numpy.sign(numpy.nan_to_num((differences[1:] * differences[:-1]).sum(1)))

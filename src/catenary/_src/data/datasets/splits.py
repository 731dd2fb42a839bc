"""Subsets, splits and cross-validation folds: views of a data set that copy no examples."""

import itertools
import numbers
import operator
import warnings
from typing import Any

import numpy

from catenary._src.base.checks import checked_count
from catenary._src.base.provenance import Role
from catenary._src.data.base import DatasetMixin


@Role.PURE.mark
class SubDataset(DatasetMixin):
    """A view of the examples `start` to `finish - 1` of a data set, optionally after reordering.

    Example `i` is `dataset[order[start + i]]`. Negative indices count from the end.

    Args:
        dataset: The underlying data set.
        start: The first position to include.
        finish: The position after the last one to include.
        order: A permutation of `range(len(dataset))`. The default is the data set's own order.

    Example:
        >>> SubDataset("abcd", 1, 3, order=[3, 2, 1, 0])[:]
        ['c', 'b']
    """

    _outside_loading = ("_dataset",)

    def __init__(self, dataset: Any, start: int, finish: int, order: Any = None) -> None:
        size = len(dataset)
        if not 0 <= operator.index(start) <= operator.index(finish) <= size:
            raise ValueError(f"{start} to {finish} is not a part of a data set of {size} examples")
        if order is not None and len(order) != size:
            raise ValueError(f"the order has {len(order)} positions, for {size} examples")
        self._dataset, self._start, self._size, self._order = dataset, start, finish - start, order

    def __len__(self) -> int:
        return self._size

    def get_example(self, i: int) -> Any:
        if not -self._size <= i < self._size:
            raise IndexError(f"index {i} is out of range for a data set of {self._size} examples")
        index = self._start + operator.index(i) % self._size
        return self._dataset[index if self._order is None else self._order[index]]


Pair = tuple[SubDataset, SubDataset]


def split_dataset(dataset: Any, split_at: int, order: Any = None) -> Pair:
    """Split a data set in two.

    Args:
        dataset: The data set to split.
        split_at: The number of examples in the first part.
        order: A permutation of `range(len(dataset))` to apply first. The default is no reordering.

    Returns:
        A pair of `SubDataset` views: the first `split_at` examples, and the rest.

    Example:
        >>> [part[:] for part in split_dataset("abcde", 3)]
        [['a', 'b', 'c'], ['d', 'e']]
    """
    if not isinstance(split_at, numbers.Integral):
        raise TypeError(f"split_at must be an integer, not {split_at!r}")
    first = SubDataset(dataset, 0, split_at, order)
    return first, SubDataset(dataset, split_at, len(dataset), order)


def split_dataset_random(dataset: Any, first_size: int, seed: int | None = None) -> Pair:
    """Split a data set in two at random.

    Args:
        dataset: The data set to split.
        first_size: The number of examples in the first part.
        seed: The seed of the shuffle. With the default, None, each call gives a different split,
            whatever NumPy's global seed is.

    Returns:
        A pair of `SubDataset` views: `first_size` random examples, and the rest.
    """
    return split_dataset(dataset, first_size, _random_order(dataset, seed))


def split_dataset_n(dataset: Any, n: int, order: Any = None) -> list[SubDataset]:
    """Split a data set into `n` parts of equal size, dropping the last `len(dataset) % n` examples.

    Args:
        dataset: The data set to split.
        n: The number of parts.
        order: A permutation of `range(len(dataset))` to apply first. The default is no reordering.

    Returns:
        A list of `n` `SubDataset` views.

    Example:
        >>> [part[:] for part in split_dataset_n("abcde", 2)]
        [['a', 'b'], ['c', 'd']]
    """
    size = len(dataset) // checked_count("n", n)
    return [SubDataset(dataset, i * size, (i + 1) * size, order) for i in range(n)]


def split_dataset_n_random(dataset: Any, n: int, seed: int | None = None) -> list[SubDataset]:
    """Split a data set at random into `n` parts of equal size, as `split_dataset_n` does in order.

    Args:
        dataset: The data set to split.
        n: The number of parts.
        seed: The seed of the shuffle, as in `split_dataset_random`.

    Returns:
        A list of `n` `SubDataset` views.
    """
    return split_dataset_n(dataset, n, _random_order(dataset, seed))


def get_cross_validation_datasets(
    dataset: Any, n_folds: int | None = None, order: Any = None, *, n_fold: int | None = None
) -> list[Pair]:
    """Split a data set for k-fold cross-validation.

    Each example is in exactly one validation set, and their sizes differ by at most one.

    Args:
        dataset: The data set to split.
        n_folds: The number of folds.
        order: A permutation of `range(len(dataset))` to apply first. The default is no reordering.
        n_fold: A deprecated name of `n_folds`.

    Returns:
        A list with one `(training, validation)` pair of `SubDataset` views for each fold.

    Example:
        >>> [(train[:], valid[:]) for train, valid in get_cross_validation_datasets(range(3), 3)]
        [([0, 1], [2]), ([2, 0], [1]), ([1, 2], [0])]
    """
    if n_fold is not None:
        warnings.warn("n_fold is now n_folds", DeprecationWarning, stacklevel=2)
    count, size = checked_count("n_folds", n_fold if n_folds is None else n_folds), len(dataset)
    if 0 < size < count:
        raise ValueError(f"{size} examples are too few for {count} folds")
    order = numpy.arange(size) if order is None else numpy.asarray(order)
    borders = [size * i // count for i in range(count, -1, -1)]
    return [
        split_dataset(dataset, size - (end - start), numpy.roll(order, size - end))
        for end, start in itertools.pairwise(borders)
    ]


def get_cross_validation_datasets_random(
    dataset: Any, n_folds: int, seed: int | None = None, *, n_fold: int | None = None
) -> list[Pair]:
    """Shuffle a data set, and split it as `get_cross_validation_datasets` does.

    Args:
        dataset: The data set to split.
        n_folds: The number of folds.
        seed: The seed of the shuffle, as in `split_dataset_random`.
        n_fold: A deprecated name of `n_folds`.

    Returns:
        A list with one `(training, validation)` pair of `SubDataset` views for each fold.
    """
    order = _random_order(dataset, seed)
    return get_cross_validation_datasets(dataset, n_folds, order, n_fold=n_fold)


def _random_order(dataset: Any, seed: int | None) -> Any:
    return numpy.random.RandomState(seed).permutation(len(dataset))

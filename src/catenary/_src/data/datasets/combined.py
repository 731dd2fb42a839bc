"""Data sets built from other data sets, by zipping, concatenating or transforming them."""

from collections.abc import Callable, Mapping
from typing import Any

from catenary._src.data.base import DatasetMixin

__role__ = "pure"  # see `base.provenance.Role`


class TupleDataset:
    """Zips data sets: example `i` is the tuple of each data set's example `i`.

    A slice gives a list of tuples.

    Args:
        *datasets: One or more arrays or data sets of equal length.

    Example:
        >>> pairs = TupleDataset("abc", [1, 2, 3])
        >>> pairs[0], pairs[1:]
        (('a', 1), [('b', 2), ('c', 3)])
    """

    _outside_loading = ("_datasets",)

    def __init__(self, *datasets: Any) -> None:
        self._length = _common_length(dict(enumerate(datasets)))
        self._datasets = datasets

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        fields = [dataset[index] for dataset in self._datasets]
        return list(zip(*fields, strict=True)) if isinstance(index, slice) else tuple(fields)


class DictDataset:
    """Zips named data sets: example `i` is a dict of each data set's example `i`.

    A slice gives a list of dicts.

    Args:
        **datasets: One or more arrays or data sets of equal length. The keywords become the keys.

    Example:
        >>> DictDataset(x="abc", t=[1, 2, 3])[-1]
        {'x': 'c', 't': 3}
    """

    _outside_loading = ("_datasets",)

    def __init__(self, **datasets: Any) -> None:
        self._length = _common_length(datasets)
        self._datasets = datasets

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        fields = {key: dataset[index] for key, dataset in self._datasets.items()}
        if not isinstance(index, slice):
            return fields
        return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]


class ConcatenatedDataset(DatasetMixin):
    """Joins data sets end to end. Negative indices are not supported.

    Args:
        *datasets: The data sets, in order.

    Example:
        >>> ConcatenatedDataset("ab", "c")[:]
        ['a', 'b', 'c']
    """

    _outside_loading = ("_datasets",)

    def __init__(self, *datasets: Any) -> None:
        self._datasets = datasets

    def __len__(self) -> int:
        return sum(map(len, self._datasets))

    def get_example(self, i: int) -> Any:
        rest = i
        for dataset in self._datasets:
            if 0 <= rest < len(dataset):
                return dataset[rest]
            rest -= len(dataset)
        raise IndexError(f"index {i} is not from 0 to {len(self) - 1}")


class TransformDataset(DatasetMixin):
    """Applies a function to each example of a data set, every time that the example is read.

    Results are not cached, so a random transform gives data augmentation.

    Args:
        dataset: The underlying data set.
        transform: Takes one example, and returns the transformed example.

    Example:
        >>> TransformDataset([1, 2, 3], lambda x: 10 * x)[:2]
        [10, 20]
    """

    _outside_loading = ("_dataset",)

    def __init__(self, dataset: Any, transform: Callable[[Any], Any]) -> None:
        self._dataset, self._transform = dataset, transform

    def __len__(self) -> int:
        return len(self._dataset)

    def get_example(self, i: int) -> Any:
        return self._transform(self._dataset[i])


def _common_length(datasets: Mapping[Any, Any]) -> int:
    lengths = {name: len(dataset) for name, dataset in datasets.items()}
    if not lengths:
        raise ValueError("at least one data set is needed")
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the data sets must have one length, but they have {lengths}")
    return max(lengths.values())


def fields_of(dataset: TupleDataset | DictDataset) -> Any:
    """Return the data sets that `dataset` zips: a tuple of them, or a dict by key."""
    return dataset._datasets

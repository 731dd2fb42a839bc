"""`scatter_dataset`: splitting a data set into one shard for each rank.

To make all shards equally long, a shorter shard *borrows* a copy of an example from another shard.
Evaluation and private training must leave that duplicate out.
"""

from typing import Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.modes import modes
from catenary._src.base.provenance import picklable
from catenary._src.data.base import DatasetMixin
from catenary._src.data.datasets.combined import DictDataset, TupleDataset, fields_of
from catenary._src.distributed.communicator import Communicator, checked_communicator

#: The lengths of this process's shards that have borrowed an example.
_padded_lengths: set[int] = set()


@picklable
class Shard(DatasetMixin):
    """One rank's examples, followed by any example borrowed to make the lengths equal.

    Attributes:
        own: The examples assigned to this rank, without the borrowed one.
    """

    _outside_loading = ("own", "_borrowed")

    def __init__(self, own: Any, borrowed: Any) -> None:
        self.own, self._borrowed = own, borrowed

    def __len__(self) -> int:
        return len(self.own) + len(self._borrowed)

    def get_example(self, i: int) -> Any:
        if not -len(self) <= i < len(self):
            raise IndexError(f"index {i} is out of range for a data set of {len(self)} examples")
        i %= len(self)
        if i < len(self.own):
            return self.own[i]
        modes.has_read_borrowed = True
        return self._borrowed[i - len(self.own)]


def scatter_dataset(
    dataset: Any,
    comm: Communicator,
    root: int = 0,
    shuffle: bool = False,
    seed: int | None = None,
    max_buf_len: int | None = None,
    *,
    force_equal_length: bool = True,
) -> Shard:
    """Split the data set of rank `root` into shards, and give one shard to each rank.

    Every rank must call this function. For arrays, lists, and a `TupleDataset` or `DictDataset` of
    those, each rank is sent only its own examples. Any other data set is pickled whole, and still
    loads its examples on demand.

    Args:
        dataset: Anything with a length and indexing. Ranks other than `root` may pass None.
        comm: The communicator from `create_communicator`.
        root: The rank that has the data set, by default 0. Only that rank's `shuffle`, `seed` and
            `force_equal_length` are used.
        shuffle: Assign the examples in a random order. By default the shards are consecutive.
        seed: The seed of the shuffle. The default, None, gives a new order each time, so give a
            seed if the run may be resumed.
        max_buf_len: Ignored, and accepted for compatibility with ChainerMN. There is no size limit.
        force_equal_length: If true, the default, pad each shorter shard with one example from
            another shard, so that the ranks' epochs end together. A multi-node evaluator and a
            private optimizer leave that example out. Pass False if you copy the shard, since the
            duplicate cannot be identified in a copy.

    Returns:
        This rank's shard, a data set of about `len(dataset) / comm.size` examples.
    """
    channel = checked_communicator(comm)._channel

    def shards() -> list[Shard]:
        if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
            kind = type(dataset).__name__
            raise TypeError(f"rank {root} must give a data set to scatter, not a {kind}")
        size, count = len(dataset), channel.size
        order = numpy.random.RandomState(seed).permutation(size) if shuffle else numpy.arange(size)
        shares = numpy.array_split(order, count)
        spares = iter(numpy.resize(order, count))
        borrowed = [
            [next(spares)] if force_equal_length and len(share) < len(shares[0]) else []
            for share in shares
        ]
        return [
            Shard(_rows(dataset, share), _rows(dataset, numpy.array(extra, int)))
            for share, extra in zip(shares, borrowed, strict=True)
        ]

    shard = channel.scatter("scattering a data set", shards, root)
    if len(shard) > len(shard.own):
        _padded_lengths.add(len(shard))
    return shard


def may_hold_a_borrowed_example(dataset: Any) -> bool:
    """Whether `dataset` is as long as a padded shard, and so may be a view or copy of one."""
    return len(dataset) in _padded_lengths


def borrowed_position(dataset: Any) -> int | None:
    """Find the borrowed example's index in a shard or its wrapper, by reading; None if absent."""
    for position in reversed(range(len(dataset) if may_hold_a_borrowed_example(dataset) else 0)):
        modes.has_read_borrowed = False
        dataset[position]
        if modes.has_read_borrowed:
            return position
    return None


def _rows(dataset: Any, rows: Array) -> Any:
    """Select `rows` of a data set: a copy for arrays and lists, and otherwise a lazy view."""
    kind = type(dataset)
    if kind is numpy.ndarray:
        return dataset[rows]
    if kind in (list, tuple):
        return [dataset[row] for row in rows]
    if kind is TupleDataset:
        return TupleDataset(*(_rows(field, rows) for field in fields_of(dataset)))
    if kind is DictDataset:
        return DictDataset(**{key: _rows(field, rows) for key, field in fields_of(dataset).items()})
    return _Rows(dataset, rows)


@picklable
class _Rows(DatasetMixin):
    _outside_loading = ("_dataset", "_rows")

    def __init__(self, dataset: Any, rows: Array) -> None:
        self._dataset, self._rows = dataset, rows

    def __len__(self) -> int:
        return len(self._rows)

    def get_example(self, i: int) -> Any:
        return self._dataset[int(self._rows[i])]

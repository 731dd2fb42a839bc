"""Reading Poisson batches from a data set."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.dtypes import is_real
from catenary._src.compiler.api import IsolationPolicy
from catenary._src.data.base import Iterator
from catenary._src.data.convert import EmptyBatch, concat_examples
from catenary._src.data.datasets.combined import TupleDataset, fields_of
from catenary._src.data.iterators.serial import read_examples
from catenary._src.io.protocol.base import AbstractSerializer

Converter = Callable[..., Any]


def read_batch(
    dataset: Any, rows: Array, converter: Converter | None, policy: IsolationPolicy
) -> Any:
    """Read the examples at `rows`, as a list or as the result of `converter`.

    Random numbers that the data set or the converter draws come from a secret seed, as dropout's
    do.
    """
    if converter is concat_examples:  # fast path: index whole arrays at once
        if _is_numeric(dataset):
            return dataset[rows]
        if type(dataset) is TupleDataset and all(map(_is_numeric, fields_of(dataset))):
            return tuple(field[rows] for field in fields_of(dataset))
    with policy.seeding_for(dataset, converter):
        examples = read_examples(dataset, rows.tolist()) if len(rows) else EmptyBatch(dataset[0])
        return examples if converter is None else converter(examples)


def _is_numeric(data: object) -> bool:
    return type(data) is numpy.ndarray and is_real(data.dtype)


class PoissonIterator(Iterator):
    """An endless iterator of Poisson batches. An epoch is `dataset_size / batch_size` batches.

    Args:
        dataset: Anything with a length and indexing.
        batch_size: The expected length of a batch.
        dataset_size: The public size of the data set, which defines an epoch.
        draw: Takes this iterator and the data set, and returns the next batch. With `again=True` it
            returns the last batch again, unless an update has used that batch.
        policy: Returns the `IsolationPolicy` under which the last batch is converted.
    """

    repeat = True
    _is_put_back = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        dataset_size: int,
        draw: Callable[..., Any],
        policy: Callable[[], IsolationPolicy],
    ) -> None:
        self.dataset, self.batch_size, self._draw = dataset, batch_size, draw
        self._count = 0
        self._epoch_size, self._policy = dataset_size, policy

    def _converting(self, converter: Converter) -> contextlib.AbstractContextManager[None]:
        """The context for an updater's converter, whose random numbers must be secret too."""
        if converter is concat_examples:
            return contextlib.nullcontext()
        return self._policy().seeding_for(converter)

    def __next__(self) -> list[Any]:
        self._count += 1
        again, self._is_put_back = self._is_put_back, False
        return self._draw(self, self.dataset, again=again)

    def _epochs_after(self, count: int) -> float:
        return count * self.batch_size / self._epoch_size

    @property
    def epoch(self) -> int:
        return int(self.epoch_detail)

    @property
    def epoch_detail(self) -> float:
        return self._epochs_after(self._count)

    @property
    def previous_epoch_detail(self) -> float | None:
        return self._epochs_after(self._count - 1) if self._count else None

    @property
    def is_new_epoch(self) -> bool:
        return self.epoch > int(self.previous_epoch_detail or 0)

    def serialize(self, serializer: AbstractSerializer) -> None:
        count, self._count = self._count, serializer("count", self._count)
        self._is_put_back |= self._count == count - 1  # a Trainer rewinds by one after a failure

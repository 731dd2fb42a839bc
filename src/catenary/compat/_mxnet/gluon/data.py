"""`mxnet.gluon.data`: data sets, samplers and the `DataLoader`."""

from __future__ import annotations

import collections
import concurrent.futures
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy

from catenary.compat._mxnet.ndarray import NDArray, from_array

__role__ = "impure"  # see `base.provenance.Role`

__all__ = """ArrayDataset BatchSampler DataLoader Dataset RandomSampler SequentialSampler
SimpleDataset""".split()


class Dataset:
    """The base class of Gluon data sets. A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} does not define __len__")

    def filter(self, fn: Callable[[Any], object]) -> Dataset:
        """The examples for which `fn` is true."""
        return _Chosen(self, [i for i in range(len(self)) if fn(self[i])])

    def take(self, count: int | None) -> Dataset:
        """The first `count` examples."""
        return _Chosen(self, range(len(self))[:count])

    def transform(self, fn: Callable[..., Any], lazy: bool = True) -> Dataset:
        """Map `fn` over the examples, unpacking tuples: on access if `lazy`, or else at once."""
        mapped = _Transformed(self, fn)
        return mapped if lazy else SimpleDataset([mapped[i] for i in range(len(self))])

    def transform_first(self, fn: Callable[[Any], Any], lazy: bool = True) -> Dataset:
        """The data set with `fn` applied to the first part of each example."""
        return self.transform(lambda x, *rest: (fn(x), *rest) if rest else fn(x), lazy)


class SimpleDataset(Dataset):
    """A data set that wraps a list or an array."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __getitem__(self, index: int) -> Any:
        return self._data[index]

    def __len__(self) -> int:
        return len(self._data)


class _Transformed(SimpleDataset):
    def __init__(self, data: Dataset, function: Callable[..., Any]) -> None:
        self._data, self._function = data, function

    def __getitem__(self, index: int) -> Any:
        example = self._data[index]
        return self._function(*example) if isinstance(example, tuple) else self._function(example)


class _Chosen(SimpleDataset):
    """The examples of `source` at `indices`."""

    def __init__(self, source: Dataset, indices: Sequence[int]) -> None:
        self._source, self._data = source, indices

    def __getitem__(self, index: int) -> Any:
        return self._source[self._data[index]]


class ArrayDataset(Dataset):
    """Zips arrays of equal length: example `i` has item `i` of each array."""

    def __init__(self, *args: Any) -> None:
        if len({len(x) for x in args}) != 1:
            raise ValueError(f"the arrays need one length, not {[len(x) for x in args]}")
        # Index a 1-D NDArray through NumPy, which gives scalars, so that a batch is 1-D again.
        self._data = [x.asnumpy() if isinstance(x, NDArray) and x.ndim == 1 else x for x in args]

    def __getitem__(self, index: int) -> Any:
        parts = tuple(x[index] for x in self._data)
        return parts if len(parts) > 1 else parts[0]

    def __len__(self) -> int:
        return len(self._data[0])


class SequentialSampler:
    """Yields the indices from 0 to `length - 1` in order."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __iter__(self) -> Iterator[int]:
        return iter(range(self._length))

    def __len__(self) -> int:
        return self._length


class RandomSampler(SequentialSampler):
    """Yields the indices from 0 to `length - 1` in a new random order on each pass."""

    def __iter__(self) -> Iterator[int]:
        return iter(numpy.random.permutation(self._length).tolist())


class BatchSampler:
    """Groups a sampler's indices into lists of `batch_size`.

    `last_batch` says what happens to a short final batch: "keep" yields it, "discard" drops it, and
    "rollover" carries it into the next pass.
    """

    def __init__(self, sampler: Any, batch_size: int, last_batch: str = "keep") -> None:
        if last_batch not in ("keep", "discard", "rollover"):
            raise ValueError(f"last_batch is 'keep', 'discard' or 'rollover', not {last_batch!r}")
        if batch_size is None or batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        self._sampler, self._size, self._last_batch = sampler, batch_size, last_batch
        self._left_over: list[int] = []

    def __iter__(self) -> Iterator[list[int]]:
        batch, self._left_over = self._left_over, []
        for index in self._sampler:
            batch.append(index)
            if len(batch) == self._size:
                yield batch
                batch = []
        if self._last_batch == "rollover":
            self._left_over = batch
        elif batch and self._last_batch == "keep":
            yield batch

    def __len__(self) -> int:
        whole, rest = divmod(len(self._left_over) + len(self._sampler), self._size)
        return whole + (rest > 0 and self._last_batch == "keep")


def _stacked(examples: Sequence[Any]) -> Any:
    if isinstance(examples[0], tuple):
        return [_stacked(parts) for parts in zip(*examples, strict=True)]
    return from_array(numpy.stack([numpy.asarray(x) for x in examples]))


class DataLoader:
    """Iterates over a data set in batches. `num_workers` threads fetch `prefetch` batches ahead.

    `pin_memory`, `pin_device_id`, `thread_pool` and `timeout` are ignored, since they concern GPUs
    and worker processes.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: Any = None,
        shuffle: bool = False,
        sampler: Any = None,
        last_batch: str | None = None,
        batch_sampler: Any = None,
        batchify_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        pin_device_id: int = 0,
        prefetch: int | None = None,
        thread_pool: bool = False,
        timeout: float = 120,
    ) -> None:
        if batch_sampler is None:
            if sampler is not None and shuffle:
                raise ValueError("give either shuffle or a sampler")
            if sampler is None:
                sampler = (RandomSampler if shuffle else SequentialSampler)(len(dataset))
            batch_sampler = BatchSampler(sampler, batch_size, last_batch or "keep")
        elif batch_size is not None or shuffle or sampler is not None or last_batch is not None:
            raise ValueError("a batch_sampler decides batch_size, shuffle, sampler and last_batch")
        self._dataset, self._batches = dataset, batch_sampler
        self._batchify, self._workers = batchify_fn or _stacked, num_workers
        self._prefetch = 2 * num_workers if prefetch is None else prefetch

    def _fetch(self, indices: Sequence[int]) -> Any:
        return self._batchify([self._dataset[i] for i in indices])

    def __iter__(self) -> Iterator[Any]:
        if self._workers < 1:
            yield from map(self._fetch, self._batches)
            return
        with concurrent.futures.ThreadPoolExecutor(self._workers) as pool:
            ahead: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
            for indices in self._batches:
                ahead.append(pool.submit(self._fetch, indices))
                if len(ahead) > self._prefetch:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)

    def __len__(self) -> int:
        return len(self._batches)

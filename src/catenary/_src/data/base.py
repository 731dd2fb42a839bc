"""The base classes of data sets and iterators."""

import contextlib
from typing import Any, Self

import numpy

from catenary._src.io.protocol.base import AbstractSerializer


class DatasetMixin:
    """A base class for data sets: a subclass defines `__len__` and `get_example`.

    The mixin adds indexing by an integer, which gives one example, and by a slice, a list or an
    array of integers, which gives a list of examples.

    Example:
        >>> class Squares(DatasetMixin):
        ...     def __len__(self):
        ...         return 4
        ...
        ...     def get_example(self, i):
        ...         return i * i
        >>> Squares()[2], Squares()[1:], Squares()[[3, 0]]
        (4, [1, 4, 9], [9, 0])
    """

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} does not define __len__")

    def get_example(self, i: int) -> Any:
        """Return the example at index `i`."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_example")

    def __getitem__(self, index: Any) -> Any:
        """Return one example, or a list of examples for a slice, a list or an array of indices."""
        if isinstance(index, slice):
            index = range(*index.indices(len(self)))
        elif not isinstance(index, list) and not (isinstance(index, numpy.ndarray) and index.ndim):
            return self.get_example(index)
        return [self.get_example(i) for i in index]


class Iterator:
    """The base class of iterators, which yield batches: lists of examples.

    A subclass defines `__next__`. To work with a `ct.training.Trainer`, it also needs the
    attributes below. The end of a `with` block calls `finalize`.

    Attributes:
        batch_size: The number of examples in a batch.
        epoch: The number of completed passes over the data set.
        epoch_detail: The progress in epochs, including the fraction of the current epoch.
        previous_epoch_detail: `epoch_detail` before the last batch, or None before the first.
        is_new_epoch: Whether the last batch completed an epoch.
    """

    _outside_loading: tuple[str, ...] = ("dataset",)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define __next__")

    def next(self) -> Any:
        """Return the next batch, as `next(iterator)` does."""
        return self.__next__()

    def finalize(self) -> None:
        """Release resources, such as worker processes. Calling this twice is safe."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.finalize()

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load the iterator's position.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """


def conversion_context(iterator: Any, converter: Any) -> contextlib.AbstractContextManager[None]:
    """Return the context in which `converter` must run on a batch of `iterator`.

    A private iterator defines `_converting`, to keep the converter's random numbers secret.
    """
    return getattr(iterator, "_converting", contextlib.nullcontext)(converter)

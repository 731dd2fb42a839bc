"""`BatchIterator`, which decides the examples of each batch, and `SerialIterator`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.checks import checked_count
from catenary._src.base.provenance import pickled_as
from catenary._src.data.base import Iterator
from catenary._src.data.iterators.order import ShuffleOrderSampler
from catenary._src.io.protocol.base import AbstractSerializer, Deserializer, Serializer
from catenary._src.io.protocol.entries import optional

Sampler = Callable[[Array, int], Any]


@pickled_as("Place")
class Cursor(NamedTuple):
    """An iterator's position. `order` is None if the examples come in the data set's own order."""

    epoch: int
    position: int
    order: Array


class BatchIterator(Iterator):
    """The base class of built-in iterators. It picks each batch's indices, for `_fetch` to read."""

    #: The key under which the order is saved, and another key that Chainer's files may use.
    _order_keys = ("order", "_order")

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        order_sampler: Sampler | None = None,
    ) -> None:
        if shuffle is not None and order_sampler is not None:
            raise ValueError("give `shuffle` or `order_sampler`, not both")
        if order_sampler is None and (shuffle is None or shuffle):
            order_sampler = ShuffleOrderSampler()
        self.dataset, self.batch_size = dataset, checked_count("batch_size", batch_size)
        self.order_sampler, self._repeat = order_sampler, repeat
        self.reset()

    def reset(self) -> None:
        """Start again from epoch 0, in a new order."""
        self._order: Array = None
        if self.order_sampler is not None:
            first = self.order_sampler(numpy.arange(len(self.dataset)), 0)
            self._order = None if first is None else numpy.array(first)
        self.epoch = self.current_position = 0
        self.is_new_epoch = False
        self._previous_epoch_detail = -1.0

    @property
    def repeat(self) -> bool:
        """Whether the iterator continues after the first epoch."""
        return self._repeat

    @property
    def epoch_detail(self) -> float:
        """The progress in epochs, including the fraction of the current epoch."""
        return self.epoch + self.current_position / max(epoch_size(self), 1)

    @property
    def previous_epoch_detail(self) -> float | None:
        """`epoch_detail` before the last batch, or None before the first."""
        return None if self._previous_epoch_detail < 0 else self._previous_epoch_detail

    @property
    def _cursor(self) -> Cursor:
        return Cursor(self.epoch, self.current_position, self._order)

    def __next__(self) -> list[Any]:
        if epoch_size(self) == 0 and self._repeat:
            raise ValueError("cannot repeat an empty data set")
        start = self._cursor
        if self._is_over(start):
            raise StopIteration
        indices, end = self._step(start, self._draw_order)
        before = self._previous_epoch_detail, self.is_new_epoch
        try:
            self._previous_epoch_detail = self.epoch_detail
            self.is_new_epoch = end.epoch > start.epoch
            self.epoch, self.current_position, self._order = end
            return self._fetch(start, indices)
        except KeyboardInterrupt:  # only Ctrl-C rewinds, so that a loop can skip a bad batch
            self._previous_epoch_detail, self.is_new_epoch = before
            self.epoch, self.current_position, self._order = start
            raise

    def _fetch(self, start: Cursor, indices: list[int]) -> list[Any]:
        """Read the examples of the batch at `start`. The iterator has already advanced past it."""
        raise NotImplementedError

    def _is_over(self, cursor: Cursor) -> bool:
        return not self._repeat and (cursor.epoch > 0 or epoch_size(self) == 0)

    def _step(self, start: Cursor, draw_order: Sampler) -> tuple[list[int], Cursor]:
        """Return the indices of the batch at `start`, and the cursor after that batch."""
        epoch, position, order = start
        size = epoch_size(self)
        indices: list[int] = []
        while len(indices) < self.batch_size:
            stop = min(size, position + self.batch_size - len(indices))
            indices += range(position, stop) if order is None else order[position:stop].tolist()
            position = stop
            if position == size:
                epoch, position = epoch + 1, 0
                if order is not None:
                    order = draw_order(order, start.position if epoch == start.epoch + 1 else 0)
                if not self._repeat:
                    break
        return indices, Cursor(epoch, position, order)

    def _draw_order(self, order: Array, position: int) -> Array:
        if self.order_sampler is None:
            return order
        new = numpy.array(self.order_sampler(order.copy(), position))
        if new.shape != order.shape:
            raise ValueError(f"the order sampler gave shape {new.shape}, after {order.shape}")
        return new

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load the position and the order.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        self.current_position = serializer("current_position", self.current_position)
        self.epoch = serializer("epoch", self.epoch)
        self.is_new_epoch = serializer("is_new_epoch", self.is_new_epoch)
        if self._order is not None:
            order = self._order if isinstance(serializer, Serializer) else self._order.copy()
            self._order = _serialize_order(serializer, self._order_keys, order)
        self._previous_epoch_detail = serializer(
            "previous_epoch_detail", self._previous_epoch_detail
        )
        if hasattr(self.order_sampler, "serialize"):
            self.order_sampler.serialize(serializer["order_sampler"])  # type: ignore[union-attr]
        if isinstance(serializer, Deserializer):
            self._check_loaded(serializer)

    def _check_loaded(self, serializer: Deserializer) -> None:
        if not 0 <= self.current_position < max(epoch_size(self), 1):
            position, size = self.current_position, epoch_size(self)
            raise ValueError(f"the saved current_position is {position}, in an epoch of {size}")
        if self._order is None:
            if any(optional(serializer, key, None) is not None for key in self._order_keys):
                raise ValueError("the saved iterator has an order, but this one does not shuffle")
        elif self._order.size and self._order.max() >= len(self.dataset):
            raise ValueError(f"the saved order does not fit {len(self.dataset)} examples")


def epoch_size(iterator: BatchIterator) -> int:
    """Return the number of examples in one epoch, which an order sampler may decide."""
    return len(iterator.dataset if iterator._order is None else iterator._order)


def last_batch_share(iterator: object) -> float:
    """Return the length of a built-in iterator's last batch over its `batch_size`; else 1."""
    if not isinstance(iterator, BatchIterator) or iterator._repeat or not iterator.epoch:
        return 1  # only the batch that ends the data is short
    return epoch_size(iterator) % iterator.batch_size / iterator.batch_size or 1


def _serialize_order(serializer: AbstractSerializer, keys: tuple[str, str], order: Array) -> Array:
    try:
        return serializer(keys[0], order)
    except KeyError as missing:
        try:
            return serializer(keys[1], order)
        except KeyError:
            raise missing from None


class SerialIterator(BatchIterator):
    """Yields the examples of a data set in batches, reading each batch when it is requested.

    Args:
        dataset: Anything with a length and indexing.
        batch_size: The number of examples in a batch.
        repeat: Continue for ever, filling an epoch's last batch from the next epoch. Otherwise
            there is one epoch, whose last batch may be short.
        shuffle: Draw a new order for each epoch from NumPy's global generator. This is the default,
            unless there is an `order_sampler`.
        order_sampler: Gives each epoch's order. See `OrderSampler`.

    Attributes:
        epoch: The number of completed epochs.
        is_new_epoch: Whether the last batch completed an epoch.
        current_position: The number of examples read so far in this epoch.

    Example:
        >>> list(SerialIterator("abcde", 2, repeat=False, shuffle=False))
        [['a', 'b'], ['c', 'd'], ['e']]
    """

    def _fetch(self, start: Cursor, indices: list[int]) -> list[Any]:
        return read_examples(self.dataset, indices)


def read_examples(dataset: Any, indices: list[int]) -> list[Any]:
    """Return the examples at `indices`."""
    try:
        return [dataset[index] for index in indices]
    except StopIteration as error:  # callers would take it for the end of the iterator
        raise RuntimeError("the data set raised StopIteration") from error

"""The order in which an epoch visits the examples."""

import json
from typing import Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.io.protocol.base import AbstractSerializer
from catenary._src.io.protocol.entries import optional
from catenary._src.io.protocol.random_state import checked_state


class OrderSampler:
    """The base class of callables that give the order in which each epoch visits the examples.

    If a sampler has a `serialize` method, the iterator saves and loads it under 'order_sampler'.
    """

    def __call__(self, current_order: Array, current_position: int) -> Array:
        """Return the indices to visit in the next epoch. Every epoch must have equally many.

        Args:
            current_order: The order of the epoch that is ending, or 0, 1, 2, ... before the first.
            current_position: The position in `current_order` at which its last batch starts.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define __call__")


class ShuffleOrderSampler(OrderSampler):
    """Draws a new random permutation of the examples for each epoch.

    Args:
        random_state: A `RandomState` or a `Generator`, which is saved with the iterator. The
            default is NumPy's global generator, which a Trainer's snapshot saves.
    """

    def __init__(self, random_state: Any = None) -> None:
        self._random = random_state

    def __call__(self, current_order: Array, current_position: int) -> Array:
        source = numpy.random if self._random is None else self._random
        return source.permutation(len(current_order))

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load the state of the sampler's own generator, if one was given.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        source = self._random
        if isinstance(source, numpy.random.RandomState):
            source.set_state(_as_json(serializer, source.get_state(legacy=False)))
        elif isinstance(source, numpy.random.Generator):
            source.bit_generator.state = _as_json(serializer, source.bit_generator.state)


def _as_json(serializer: AbstractSerializer, state: Any) -> Any:
    text = json.dumps(state, default=numpy.ndarray.tolist)
    return checked_state(json.loads(optional(serializer, "random_state", text)))

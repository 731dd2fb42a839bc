"""The objects that a `serialize` method is given."""

from __future__ import annotations

import enum
from typing import Any, Self

from catenary._serialization.transaction import transaction

#: The `_numbering` under which the links of a Sequential go by their positions among its layers.
BY_POSITION = "{position}"
#: The entry of a Sequential that has a row `(position, number in the file)` for each link.
LAYERS_KEY = "_layers"


class Owner(enum.Enum):
    """What all the entries directly under one path belong to."""

    LINK = enum.auto()
    RULE = enum.auto()


class AbstractSerializer:
    """The argument of a `serialize` method. One such method both saves and loads.

    >>> class Best:
    ...     loss = numpy.inf
    ...
    ...     def serialize(self, serializer):
    ...         self.loss = serializer("loss", self.loss)
    >>> best = Best()
    >>> ct.serializers.NpzDeserializer({"loss": numpy.array(0.25)}).load(best)
    >>> best.loss
    0.25
    """

    #: What the links of a Sequential go under: Chainer's numbers, their positions, or both.
    _numbering = "{number}"

    def __getitem__(self, key: str) -> AbstractSerializer:
        """The serializer for a part of the object, whose keys lie under `key`."""
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__")

    def __call__(self, key: str, value: Any) -> Any:
        """Save `value` and return it, or return what was saved in its place.

        Loading fills an array in place, and gives a number or a string the type of `value`. For a
        `value` of None it returns the stored array, whatever its shape.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define __call__")


class Serializer(AbstractSerializer):
    """The base class of those that save."""

    def save(self, obj: Any) -> None:
        """Save an object that has a `serialize` method."""
        _require_serializable(obj)
        obj.serialize(self)


class Deserializer(AbstractSerializer):
    """The base class of those that load."""

    def load(self, obj: Any) -> None:
        """Load into an object that has a `serialize` method. An error leaves it as it was."""
        _require_serializable(obj)
        with transaction(obj):
            self._fill(obj)

    def _fill(self, obj: Any) -> None:
        obj.serialize(self)

    # Links and update rules check a load through the methods below. These defaults serve a user's
    # deserializer, which can tell nothing of its file but the value of a key.

    def _supplies(self, key: str) -> bool:
        """Whether a call for `key` reads the file, rather than leave the value as it is."""
        return True

    def _error(self, key: str, problem: str) -> ValueError:
        """An error that names the file and the whole key."""
        return ValueError(f"{key!r} {problem}")

    def _claim(self, owner: Owner) -> None:
        """Have the load check that each entry directly under this path was read."""

    def _strictly(self) -> Self:
        """A deserializer for the same path that raises for a key which the file lacks."""
        return self

    def _layers(self) -> Any:
        """The entry `LAYERS_KEY`, even if keys are being ignored; None if there is none."""
        try:
            return self(LAYERS_KEY, None)
        except KeyError:
            return None

    def _subfolders(self, expected: list[str]) -> list[str]:
        """The parts that the file has directly under this path, in its order.

        There are none if that is not known, as when some of them or of `expected` are renamed.
        """
        return []

    def _entries(self) -> list[str]:
        """The keys of the values that the file has directly under this path, if that is known."""
        return []

    def _lists_in_layer_order(self) -> bool:
        """Whether the file is known to list the links of each Sequential in layer order."""
        return False


def _require_serializable(obj: Any) -> None:
    if not callable(getattr(obj, "serialize", None)):
        raise TypeError(f"a {type(obj).__name__} cannot be saved or loaded: it has no `serialize`")

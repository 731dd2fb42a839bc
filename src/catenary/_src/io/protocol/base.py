"""The base classes of serializers and deserializers: the argument of a `serialize` method."""

from __future__ import annotations

import enum
from typing import Any

from catenary._src.io.protocol.transaction import transaction

#: The `link_key_format` that stores a Sequential's links by position among all its layers.
BY_POSITION = "{position}"
#: The key of a Sequential's layer table, with a row `(position, number in the file)` per link.
LAYERS_KEY = "_layers"


class Owner(enum.Enum):
    """The kind of object that owns all the entries directly under a path: link or update rule."""

    LINK = enum.auto()
    RULE = enum.auto()


class AbstractSerializer:
    """The argument of a `serialize` method, which uses the same code to save and to load.

    The method calls `value = serializer(key, value)` for each value, and passes `serializer[key]`
    to the `serialize` method of each part. A `Serializer` saves the values, and a `Deserializer`
    replaces them.

    Example:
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

    _numbering = "{number}"  # see `link_key_format`

    def __getitem__(self, key: str) -> AbstractSerializer:
        """Return the serializer for a part of the object, whose keys get the prefix `key/`."""
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__")

    def __call__(self, key: str, value: Any) -> Any:
        """Save or load one value.

        Args:
            key: The value's name, relative to this serializer's path.
            value: The current value: an array, a number, a string, a list or tuple, or None.

        Returns:
            When saving, `value`. When loading, the stored value: an array is filled in place and
            returned, and a number or a string gets the type of `value`. If `value` is None, the
            result is the stored array, whatever its shape.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define __call__")


class Serializer(AbstractSerializer):
    """The base class of serializers that save. A subclass defines `__getitem__` and `__call__`."""

    def save(self, obj: Any) -> None:
        """Save `obj`, which may be anything that has a `serialize` method."""
        _require_serializable(obj)
        obj.serialize(self)


class Deserializer(AbstractSerializer):
    """The base class of serializers that load. A subclass defines `__getitem__` and `__call__`."""

    def load(self, obj: Any) -> None:
        """Load into `obj`, which needs a `serialize` method. An error leaves `obj` unchanged."""
        _require_serializable(obj)
        with transaction(obj):
            self._load_into(obj)

    def _load_into(self, obj: Any) -> None:
        obj.serialize(self)

    def _view(self) -> FileView:
        return FileView(self)


class FileView:
    """What links and update rules may ask about a file, at one deserializer's path.

    These defaults suit a user's own deserializer, which exposes only the value of each key.
    """

    def __init__(self, deserializer: Any) -> None:
        self._deserializer = deserializer

    def supplies(self, key: str) -> bool:
        """Whether a call for `key` would read the file, instead of returning the current value."""
        return True

    def error(self, key: str, problem: str) -> ValueError:
        """Build an error about the value at `key`, which names the file if that is known."""
        return ValueError(f"{key!r} {problem}")

    def claim(self, owner: Owner) -> None:
        """Register this path's owner, so that the load checks for unread entries under the path."""

    def strict_deserializer(self) -> Deserializer:
        """Return a deserializer for the same path that raises KeyError for a missing key."""
        return self._deserializer

    def layer_table(self) -> Any:
        """Load a Sequential's layer table, even if `ignore_names` matches it. None if absent."""
        try:
            return self._deserializer(LAYERS_KEY, None)
        except KeyError:
            return None

    def subfolders(self, expected: list[str]) -> list[str]:
        """List the file's subfolders directly under this path, in file order.

        The list is empty if they are unknown, as when `rename` changes the numbers of the
        subfolders or of those in `expected`.
        """
        return []

    def value_keys(self) -> list[str]:
        """List the keys of the file's values directly under this path; empty if unknown."""
        return []

    def lists_in_layer_order(self) -> bool:
        """Whether the file is known to list the links of each Sequential in layer order."""
        return False


def file_view(serializer: Any) -> FileView:
    """Return the view of the file at a serializer's path. A user's may have no base class."""
    return serializer._view() if isinstance(serializer, Deserializer) else FileView(serializer)


def link_key_format(serializer: Any) -> str:
    """Return the template for the key of a link in a Sequential: its number, position or both."""
    return getattr(serializer, "_numbering", AbstractSerializer._numbering)


def _require_serializable(obj: Any) -> None:
    if not callable(getattr(obj, "serialize", None)):
        raise TypeError(f"a {type(obj).__name__} cannot be saved or loaded: it has no `serialize`")

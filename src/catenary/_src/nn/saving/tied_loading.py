"""Loading values that several paths of a model share, such as tied weights."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import numpy
from numpy.lib.array_utils import byte_bounds

from catenary._src.base import gpu
from catenary._src.base.arrays import Array, is_array, same_elements
from catenary._src.io.protocol.base import Deserializer, file_view

if TYPE_CHECKING:
    from catenary._src.nn.link import Link

_Load = Callable[["Link", str, Deserializer], None]


class TiedValues:
    """Tracks the values that one load has filled so far.

    A value that several paths share needs an entry under only one of them. If the file has more
    than one such entry, they must be equal.
    """

    def __init__(self) -> None:
        self._models: list[Link] = []
        self._holders: collections.Counter[Hashable] | None = None
        self._memories: dict[int, _LoadedBytes] = {}
        self._filled: set[tuple[int, str]] = set()
        self._lacking: list[tuple[Link, str, KeyError]] = []
        self._links: set[int] = set()

    def enter(self, link: Link) -> None:
        """Register a link that is about to be loaded, together with its descendants."""
        if id(link) not in self._links:
            self._links.update(map(id, link.links()))
            self._models.append(link)
            self._holders = None

    def load(self, link: Link, name: str, serializer: Deserializer, load: _Load) -> None:
        """Call `load(link, name, serializer)`, which fills one parameter or persistent value."""
        array = _array_of(link, name)
        was_filled = self._loaded_mask(array)
        before = gpu.to_host(array).copy() if was_filled.any() else None
        try:
            load(link, name, serializer)
        except KeyError as error:
            if before is None and not self._is_shared(link, name):
                raise
            self._lacking.append((link, name, error))  # another path may supply it
            return
        if not file_view(serializer).supplies(name):
            return
        self._filled.add((id(link), name))
        if (array := _array_of(link, name)) is None:
            return
        memory = self._memories.setdefault(id(_root(array)), _LoadedBytes(_root(array)))
        if before is not None:
            differs = ~same_elements(before, gpu.to_host(array))
            if (differs & was_filled).any():
                raise file_view(serializer).error(
                    name,
                    f"differs from {memory.key_for(array)!r}, but in this model the two are tied. "
                    "To take one of them, put the other in ignore_names",
                )
        memory.fill(array, getattr(serializer, "path", "") + name)

    def finish(self) -> None:
        """Raise for a shared value that no path has supplied."""
        for link, name, error in self._lacking:
            array = _array_of(link, name)
            if (id(link), name) not in self._filled and not self._loaded_mask(array).all():
                raise error

    def _loaded_mask(self, array: Array | None) -> Array:
        """Return a mask, broadcastable to `array`, of the elements that have been loaded."""
        memory = None if array is None else self._memories.get(id(_root(array)))
        return numpy.False_ if memory is None else memory.loaded_mask(array)

    def _is_shared(self, link: Link, name: str) -> bool:
        if self._holders is None:
            self._holders = collections.Counter(
                _identity(each, key)
                for model in self._models
                for each in model.links()
                for key in each._params | each._persistent
            )
        return self._holders[_identity(link, name)] > 1


class _LoadedBytes:
    """Tracks which bytes of one allocation have been loaded, directly or through views."""

    def __init__(self, root: Array) -> None:
        self._root = root
        self._keys: list[tuple[str, Array]] = []
        self._is_whole = False
        self._flags: Array = None

    def fill(self, array: Array, key: str) -> None:
        self._keys.append((key, array))
        if array is self._root:
            self._is_whole = True
        elif not self._is_whole:
            self.loaded_mask(array)[...] = True

    def loaded_mask(self, array: Array) -> Array:
        if self._is_whole or not array.size:
            return numpy.array(self._is_whole)
        start, stop = byte_bounds(self._root)
        if self._flags is None:
            self._flags = numpy.zeros(stop - start, bool)
        offset = array.__array_interface__["data"][0] - start
        return numpy.ndarray(array.shape, bool, self._flags, offset, array.strides)

    def key_for(self, array: Array) -> str:
        """Return the first key that was loaded into any part of `array`."""
        return next(k for k, x in self._keys if x is array or numpy.shares_memory(x, array))


def _array_of(link: Link, name: str) -> Array | None:
    value = getattr(link, name)
    value = value.array if name in link._params else value
    return value if is_array(value) else None


def _root(array: Array) -> Array:
    """Return the NumPy array that `array` is a view of, or else `array` itself."""
    while isinstance(array, numpy.ndarray) and isinstance(array.base, numpy.ndarray):
        array = array.base
    return array


def _identity(link: Link, name: str) -> Hashable:
    """Return a key that is equal for all paths that may share a value."""
    if (array := _array_of(link, name)) is not None:
        return id(_root(array))
    if name in link._params:
        return min(map(id, getattr(link, name)._holders()))
    return id(link), name

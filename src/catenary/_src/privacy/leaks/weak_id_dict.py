"""A weak dictionary keyed by identity, for arrays, which are unhashable."""

import functools
import weakref
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class WeakIdDict(Generic[T]):
    """Maps objects to values by identity. An entry is dropped when its object is freed."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref[Any], T]] = {}

    def get(self, key: object) -> T | None:
        found = self._items.get(id(key))
        return None if found is None else found[1]

    def put(self, key: object, value: T) -> None:
        forget = functools.partial(self._items.pop, id(key))
        self._items[id(key)] = weakref.ref(key, forget), value

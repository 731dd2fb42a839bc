"""Saving the items of closed containers as a call reads them, so that the call can be undone."""

import collections
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy

from catenary._src.base import object_graph
from catenary._src.base.object_graph import MUTABLE_CONTAINERS, holds, refill, shallow_copy
from catenary._src.compiler.capture.discovery.discovery import VALUES
from catenary._src.compiler.capture.discovery.slots import ContainerUse, Kind, Slot
from catenary._src.compiler.capture.discovery.state import ItemWalk
from catenary._src.compiler.capture.effects import substitution
from catenary._src.compiler.capture.effects.bindings import Bindings
from catenary._src.compiler.trace.undo_log import UndoLog

_PLAIN_DATA = (tuple, frozenset, list, dict, set, bytearray, collections.deque)
_WRITES = ContainerUse.APPEND | ContainerUse.STORE
_ACCESS_BY_METHOD = {
    "append": ContainerUse.APPEND,
    "extend": ContainerUse.APPEND,
    "__setitem__": ContainerUse.STORE,
}


class SavedItems:
    """The closed containers, and the objects inside them, that have been saved during one call."""

    def __init__(self, arrays: UndoLog) -> None:
        self._arrays = arrays
        self._seen: dict[int, Any] = {}
        #: Each has the methods `restore` and `rewrite` of `Bindings`. The oldest is first.
        self._saved: list[Bindings | _SavedContainer] = []

    def save_container(self, container: Any, is_appended_to: bool) -> None:
        """Save which items a container has, or only its length if the call just appends to it."""
        is_enough = is_appended_to and getattr(container, "maxlen", None) is None
        items = None if is_enough else shallow_copy(container)
        self._saved.append(_SavedContainer(container, len(container), items))

    def save(self, value: Any, hints: Collection[str]) -> None:
        """Save all that the step can change within `value`, following the attributes in `hints`."""

        def children(part: Any) -> list[Any]:
            parts = object_graph.contents(part) if type(part) in _PLAIN_DATA else ()
            return [x for x in parts if not issubclass(type(x), VALUES)]

        objects = []
        for part in object_graph.walk(children([value]), children, self._seen):
            if type(part) is numpy.ndarray:
                self._arrays.save(part)
            elif type(part) not in _PLAIN_DATA:
                objects.append(part)
            elif type(part) in MUTABLE_CONTAINERS:
                self.save_container(part, is_appended_to=False)
        if objects:
            walk = ItemWalk(objects, hints)
            self._saved.append(Bindings(walk.slots, tuple(walk.values)))
            for slot, part in zip(walk.slots, walk.values, strict=True):
                if type(part) is bytearray:
                    self.save_container(part, is_appended_to=False)
                elif slot.kind is Kind.ARRAY:
                    self._arrays.save(part)

    def restore(self) -> None:
        for saved in reversed(self._saved):
            saved.restore()
        self._seen, self._saved = {}, []

    def rewrite(self, remove: substitution.StandInRemover) -> None:
        for saved in self._saved:
            saved.rewrite(remove)


class _SavedContainer(NamedTuple):
    """A container with its old length, and its old items unless the call can only append."""

    container: Any
    length: int
    items: Any

    def restore(self) -> None:
        if self.items is None:
            for _ in range(len(self.container) - self.length):
                self.container.pop()
        elif not holds(self.container, self.items):
            refill(self.container, self.items)

    def rewrite(self, remove: substitution.StandInRemover) -> None:
        remove.within(self.container)


class ItemSaver:
    """The listener of a closed container's proxy in an eager call. It saves what the call reads."""

    def __init__(self, items: SavedItems, slot: Slot, container: Any) -> None:
        self.slot, self._container, self._items = slot, container, items

    def prepare(self) -> bool:
        """Save what the call may change without a proxy's help. Return whether it needs a proxy."""
        access = self.slot.access
        if ContainerUse.ANY in access:
            self.use("")
        elif access & _WRITES and isinstance(self._container, MUTABLE_CONTAINERS):
            is_appended_to = ContainerUse.STORE not in access and hasattr(self._container, "append")
            self._items.save_container(self._container, is_appended_to)
        return ContainerUse.LOOKUP in access and ContainerUse.ANY not in access

    def read(self, function: Callable[..., Any], *key: Any) -> Any:
        found = function(self._container, *key)
        self._items.save(found, self.slot.hints)
        return found

    def use(self, method: str) -> None:
        if (
            _ACCESS_BY_METHOD.get(method, ContainerUse.ANY)
            not in self.slot.access & ~ContainerUse.ANY
        ):
            self._items.save(self._container, self.slot.hints)

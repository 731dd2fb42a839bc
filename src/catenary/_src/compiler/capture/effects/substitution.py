"""Installing stand-ins in the places of a layout for one call, and removing them afterwards."""

import collections
import operator
import types
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from catenary._src.autograd.internals import raw_array, set_raw_array
from catenary._src.autograd.variable import Variable
from catenary._src.base.provenance import Role, role_of
from catenary._src.compiler.capture.discovery import places
from catenary._src.compiler.capture.discovery.discovery import VALUES
from catenary._src.compiler.capture.discovery.proxy import unless_closed
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.trace.host import HostScalar
from catenary._src.compiler.trace.tracer import Tracer

#: How many levels of containers and objects are searched for stand-ins.
MAX_DEPTH = 16

_IN_TUPLE = (places.TUPLE_ITEM, places.ARGUMENT)


def install(layout: Layout, values: tuple[Any, ...], held: list[Any]) -> list[Slot]:
    """Put `held[n]` in the place of each slot n; return the slots whose place is read-only.

    A tuple that gets a new item is rebuilt. `held` is updated with the rebuilt tuples and with the
    stand-ins of aliases.
    """
    for slot in layout:
        if slot.kind is Kind.ALIAS:
            held[slot.number] = held[slot.expected]
    items: dict[Slot, dict[int, Any]] = {}
    rebuilt: dict[Hashable, Any] = {}
    fixed = []
    for slot in reversed(layout):  # a tuple is rebuilt after its items
        value = values[slot.number]
        if slot in items:
            parts = [items[slot].get(i, item) for i, item in enumerate(value)]
            # A tuple that is in two places stays one object, if its identity is guarded.
            key = slot if slot.same_as is None else (slot.same_as, *map(type, parts))
            held[slot.number] = rebuilt.setdefault(key, tuple.__new__(type(value), parts))
        if held[slot.number] is value or slot.parent is None:
            continue
        if slot.place.assign is not None:
            slot.place.assign(values[slot.parent.number], slot.key, held[slot.number])
        elif slot.place in _IN_TUPLE:
            items.setdefault(slot.parent, {})[slot.key] = held[slot.number]
        elif slot.place is not places.QUERY:  # the container's proxy hands out the stand-in
            fixed.append(slot)
    return fixed


def can_replace(slot: Slot) -> bool:
    """Whether the step sees what `install` puts in a slot."""
    while slot.place in _IN_TUPLE and slot.parent is not None:
        slot = slot.parent
    return slot.place.assign is not None or slot.place is places.QUERY or slot.number == 0


def replaceable(layout: Layout, slots: set[Slot]) -> set[Slot]:
    """Return the subset of `slots` whose value `install` can replace in every place holding it."""
    fixed = {layout[x.expected] for x in layout if x.kind is Kind.ALIAS and not can_replace(x)}
    return set(filter(can_replace, slots - fixed))


def is_builtin(slot: Slot, value: object, name: str) -> bool:
    """Whether a slot is the global `name`, and no global hides the builtin of that name."""
    return slot.place is places.GLOBAL and slot.key == name and value is places.MISSING


def without_finished_stand_in(value: Any) -> Any:
    """Unwrap a stand-in left by another thread's finished trace; return other values unchanged."""
    is_given = type(value) is HostScalar or (
        type(value) is Tracer and value._storage.original is not None
    )
    return value._release() if is_given and value._recording.is_finished else unless_closed(value)


class StandInRemover:
    """A callable that replaces stand-ins with real objects, throughout a value that a call made.

    Args:
        unwrap: Returns the real object for a stand-in, and any other value unchanged.
        values: The value of each slot. These are not searched, since their parts have slots too.
        held: The stand-in for each of `values`, as `install` left it.
    """

    def __init__(
        self, unwrap: Callable[[Any], Any], values: tuple[Any, ...], held: Sequence[Any] = ()
    ) -> None:
        self._unwrap = unwrap
        self._real = {id(value): value for value in values if not issubclass(type(value), tuple)}
        self._real.update(zip(map(id, held), values, strict=False))
        self._visited: list[object] = []  # kept alive, so that no `id` is used twice

    def __call__(self, value: Any, depth: int = MAX_DEPTH) -> Any:
        if (real := self._unwrap(value)) is not value or issubclass(type(value), VALUES):
            return real
        if id(value) not in self._real and depth:
            self._visited.append(value)
            self._real[id(value)] = value
            if not issubclass(type(value), tuple):
                self.within(value, depth)
            elif items := self._changed(value, depth):
                self._real[id(value)] = tuple.__new__(type(value), items)
        return self._real.get(id(value), value)

    def _changed(self, items: Collection[Any], depth: int) -> list[Any] | None:
        """Return the items with their stand-ins replaced, or None if there are no stand-ins."""
        if all(issubclass(kind, VALUES) for kind in set(map(type, items))):
            return None
        old = list(items)
        new = [self(item, depth - 1) for item in old]
        return None if all(map(operator.is_, old, new)) else new

    def within(self, value: Any, depth: int = MAX_DEPTH) -> None:
        """Replace stand-ins in place, among the items or attributes of a mutable object."""
        kind = type(value)
        if issubclass(kind, dict):
            keys, items = self._changed(value, depth), self._changed(value.values(), depth)
            if keys or items:
                pairs = list(zip(keys or value, items or value.values(), strict=True))
                if keys:
                    value.clear()
                for key, item in pairs:
                    value[key] = item
        elif issubclass(kind, list | collections.deque):
            for index, item in enumerate(self._changed(value, depth) or ()):
                value[index] = item
        elif issubclass(kind, set) and (items := self._changed(value, depth)):
            value.clear()
            value.update(items)
        elif issubclass(kind, Variable):
            set_raw_array(value, self._unwrap(raw_array(value)))
        elif issubclass(kind, BaseException):
            value.args = self(value.args, depth)
        elif kind is types.FunctionType:
            for cell in value.__closure__ or ():
                old = places.CELL_CONTENTS.read(cell, None)
                if (new := self(old, depth - 1)) is not old:
                    cell.cell_contents = new
        elif not issubclass(kind, type | types.ModuleType) and role_of(kind) is not Role.COMPILER:
            attributes = getattr(value, "__dict__", None)
            if type(attributes) is dict:
                self.within(attributes, depth)

"""The names by which a step's code may come to a value that no guard can read."""

import collections
import types
from typing import Any

from catenary._compiler.front import code, places, purity, substitution
from catenary._compiler.front.slots import Kind, Layout, Slot
from catenary._compiler.trace.stand_ins import StandIn

_ATTRIBUTES = (places.ATTRIBUTE, places.SLOT, places.CLASS_ATTRIBUTE)


class Routes:
    """Files each unreadable value under the nearest name that leads to it.

    So a file in a list that is in `self.outputs` counts as read once `.outputs` is loaded. Values
    that read attributes by computed names, such as an `attrgetter`, are filed in the same way.

    Args:
        layout: The step's layout.
        values: The value in each slot.
        held: What each slot holds during the trace. A stand-in looks after itself.

    Attributes:
        by_global: By the `id` of the globals and the name.
        by_cell: By the name of a closure variable of the user's.
        by_attribute: By the attribute's name, each with the object that has the attribute.
        nameless: Those that need no name, such as arguments.
    """

    def __init__(self, layout: Layout, values: tuple[Any, ...], held: list[Any]) -> None:
        self._values = values
        with_stand_ins = {slot for slot in layout if issubclass(type(held[slot.number]), StandIn)}
        self._stood_in = substitution.replaceable(layout, with_stand_ins)
        self.by_global: dict[tuple[int, str], Slot] = {}
        self.by_cell: dict[str, list[Slot]] = collections.defaultdict(list)
        self.by_attribute: dict[str, list[tuple[Any, Slot]]] = collections.defaultdict(list)
        self.nameless: list[Slot] = []
        self._aliases: dict[int, list[Slot]] = collections.defaultdict(list)
        for slot in layout:
            if slot.kind is Kind.ALIAS:
                self._aliases[slot.expected].append(slot)
        self._users_functions = {
            slot.parent for slot in layout if slot.is_users_code and slot.key == "__code__"
        }
        self._filed: set[tuple[Slot, bool]] = set()
        for slot in layout:
            if slot.is_unreadable or code.is_reflector(values[slot.number]):
                self._file(slot, slot)

    def _file(self, slot: Slot, found: Slot) -> None:
        """Note that whoever gets the value in `slot` may come to the one in `found`."""
        if slot in self._stood_in or (slot, found.is_unreadable) in self._filed:
            return
        self._filed.add((slot, found.is_unreadable))
        for alias in self._aliases[slot.number]:
            self._file(alias, found)
        parent = slot.parent
        if parent is None:
            self.nameless.append(found)
        elif slot.place is places.GLOBAL:
            key = id(self._values[parent.number]), slot.key
            if found.is_unreadable or key not in self.by_global:
                self.by_global[key] = found
        elif slot.place is places.CELL and parent in self._users_functions:
            self.by_cell[slot.name].append(found)
        elif slot.place is places.CLASS_ATTRIBUTE and slot.key.startswith("__"):
            if type(self._values[found.number]) is not types.FunctionType:  # whose call is seen
                self.nameless.append(found)  # any instance may call it
        elif slot.place in _ATTRIBUTES and not slot.key.startswith("__"):
            holder = slot.holder
            assert holder is not None
            self.by_attribute[slot.key].append((self._values[holder.number], found))
            if holder.is_foreign:  # its library needs no line of the user's to read it
                self._file(holder, found)
        else:
            self._file(parent, found)

    def by_reflection(self) -> Slot | None:
        """One that `vars` may give. Imports and catenary's private attributes do not count."""
        for name, routes in self.by_attribute.items():
            for owner, found in routes:
                value = self._values[found.number]
                is_import = isinstance(owner, types.ModuleType) and purity.is_code(value)
                is_private = name.startswith("_") and code.is_catenarys(type(owner))
                if found.is_unreadable and not is_import and not is_private:
                    return found
        return None

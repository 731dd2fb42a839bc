"""An index of the names through which a step can reach a value that no guard can read.

Such a value keeps the step eager only if the trace loads one of those names.
"""

import collections
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from catenary._src.compiler.capture.discovery import code, places
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.capture.effects import substitution
from catenary._src.compiler.capture.observation import purity
from catenary._src.compiler.trace.stand_ins import StandIn

#: The mappings in which a lookup gives the item under its key, and nothing else.
_PLAIN_DICTS = (dict, collections.OrderedDict)
#: How many nested keys a route tells apart. A dict may hold itself.
_MAX_KEYS = 3


class Route(NamedTuple):
    """The path from a name to an unreadable value.

    Attributes:
        found: The unreadable value's slot.
        keys: The first keys on the path, if the name holds a dict.
        owner: The object that has the attribute, if the name is an attribute.
    """

    found: Slot
    keys: tuple[str, ...]
    owner: Any = None

    def is_reached_by(self, keys: Sequence[str]) -> bool:
        """Whether code that does only the chained lookups `keys` may reach the value."""
        return all(ours == theirs for ours, theirs in zip(self.keys, keys, strict=False))


class Routes:
    """Indexes each unreadable value by the nearest name that leads to it.

    For example, an open file in the list `self.outputs` counts as read once `.outputs` is loaded.
    Values that read attributes by computed names, such as an `attrgetter`, are indexed in the same
    way.

    Args:
        layout: The step's layout.
        values: The value in each slot.
        held: What each slot holds during the trace. A value with a stand-in is left out, since the
            stand-in reports its own uses.

    Attributes:
        by_global: The routes from each global, keyed by the `id` of the globals and the name.
        by_cell: The routes from each closure variable of a user's function, keyed by name.
        by_attribute: The routes from each attribute, keyed by name.
        nameless: The slots that the step can reach without loading a name, such as arguments.
    """

    def __init__(self, layout: Layout, values: tuple[Any, ...], held: list[Any]) -> None:
        self._values = values
        with_stand_ins = {slot for slot in layout if issubclass(type(held[slot.number]), StandIn)}
        self._with_stand_ins = substitution.replaceable(layout, with_stand_ins)
        self.by_global: dict[tuple[int, str], list[Route]] = collections.defaultdict(list)
        self.by_cell: dict[str, list[Route]] = collections.defaultdict(list)
        self.by_attribute: dict[str, list[Route]] = collections.defaultdict(list)
        self.nameless: list[Slot] = []
        self._aliases: dict[int, list[Slot]] = collections.defaultdict(list)
        for slot in layout:
            if slot.kind is Kind.ALIAS:
                self._aliases[slot.expected].append(slot)
        self._users_functions = {
            slot.parent for slot in layout if slot.is_users_code and slot.key == "__code__"
        }
        self._visited: set[tuple[Slot, bool, tuple[str, ...]]] = set()
        for slot in layout:
            if slot.is_unreadable or code.is_reflector(values[slot.number]):
                self._add_routes(slot, slot)

    def _add_routes(self, slot: Slot, found: Slot, keys: tuple[str, ...] = ()) -> None:
        """Record that code which gets the value in `slot` can reach the value in `found`."""
        if slot in self._with_stand_ins or (slot, found.is_unreadable, keys) in self._visited:
            return
        self._visited.add((slot, found.is_unreadable, keys))
        for alias in self._aliases[slot.number]:
            self._add_routes(alias, found, keys)
        parent = slot.parent
        if parent is None:
            self.nameless.append(found)
        elif slot.place is places.GLOBAL:
            self.by_global[id(self._values[parent.number]), slot.key].append(Route(found, keys))
        elif slot.place is places.CELL and parent in self._users_functions:
            self.by_cell[slot.name].append(Route(found, keys))
        elif slot.place is places.CLASS_ATTRIBUTE and slot.key.startswith("__"):
            # The observer sees each call of a Python function, so those need no route.
            if type(self._values[found.number]) is not types.FunctionType:
                self.nameless.append(found)  # any instance may call a special method
        elif slot.place in places.ATTRIBUTES and not slot.key.startswith("__"):
            holder = slot.holder
            assert holder is not None
            self.by_attribute[slot.key].append(Route(found, keys, self._values[holder.number]))
            # The library may read the attribute without any line of user code.
            if holder.is_foreign:
                self._add_routes(holder, found)
        elif slot.place is places.CELL_CONTENTS and parent.place is places.CELL:
            self._add_routes(parent, found, keys)
        elif self._is_item_of_plain_dict(slot, parent):
            self._add_routes(parent, found, (slot.key, *keys)[:_MAX_KEYS])
        else:
            self._add_routes(parent, found)

    def _is_item_of_plain_dict(self, slot: Slot, parent: Slot) -> bool:
        is_item = slot.place is places.DICT_ITEM and type(slot.key) is str
        return is_item and type(self._values[parent.number]) in _PLAIN_DICTS

    def by_reflection(self) -> Slot | None:
        """Return an unreadable slot that `vars` could expose, or None.

        A module's imports and the private attributes of catenary's objects do not count.
        """
        for name, routes in self.by_attribute.items():
            for found, _, owner in routes:
                value = self._values[found.number]
                is_import = isinstance(owner, types.ModuleType) and purity.is_code(value)
                is_private = name.startswith("_") and code.is_catenarys(type(owner))
                if found.is_unreadable and not is_import and not is_private:
                    return found
        return None

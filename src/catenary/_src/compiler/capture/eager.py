"""Running a step eagerly outside any variant, with a backup that undoes a call that raises.

`discovery/state.py` finds the state to back up.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.capture.discovery.state import CallWalk, StateWalk
from catenary._src.compiler.capture.effects.bindings import SortedSlots
from catenary._src.compiler.capture.effects.snapshot import Backup
from catenary._src.compiler.capture.guards import guards

#: The slot kinds whose exact value or shape matters to a trace, but not to a backup.
_LEAVES = (Kind.VALUE, Kind.ARRAY, Kind.ITEMS)


class EagerCalls:
    """Backs up and runs a step's eager calls. While the last guard holds, no walk is needed."""

    def __init__(self) -> None:
        #: The last layout, its survey, and its guard once two walks have found the same structure.
        self._last: tuple[Layout, SortedSlots | None, guards.Guard | None] = [], None, None
        self._lengths: dict[Hashable, int | None] = {}

    def run(self, call: tuple[Any, ...]) -> Any:
        """Run the call `(function, args, kwargs)`, and undo it if it raises."""
        return self.back_up(call).attempt()

    def back_up(self, call: tuple[Any, ...]) -> Backup:
        """Find the state that the call can reach, and return a backup of that state."""
        layout, survey, guard = (
            self._last
        )  # read once: nested calls in other threads may replace it
        values = guard(call) if guard else None
        if values is None:
            walk = CallWalk(call, self._lengths)
            old, new = relaxed(layout), relaxed(walk.slots)
            is_steady = len(old) == len(new) and not guards.differences(old, new)
            layout, values = walk.slots, tuple(walk.values)
            survey = SortedSlots(layout, values)
            # Compiling a guard costs as much as several walks.
            self._last = layout, survey, guards.compile_guard(new) if is_steady else None
        return Backup(layout, values, survey)


def reachable(call: tuple[Any, ...]) -> list[Any]:
    """Return the objects that the call `(function, args, kwargs)` can reach."""
    return StateWalk(call, ()).values


def relaxed(layout: Layout) -> Layout:
    """Return a copy of `layout` that checks only the types of numbers, strings and arrays."""

    def relax(slot: Slot) -> Slot:
        kind = type(slot.expected) if slot.kind is Kind.VALUE else slot.expected[0]
        return dataclasses.replace(slot, kind=Kind.OBJECT, expected=kind)

    return [relax(slot) if slot.kind in _LEAVES else slot for slot in layout]

"""`Slot` and `Layout`: each place that a step can reach, and what a trace assumes is there."""

from __future__ import annotations

import enum
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

from catenary._src.compiler.capture.discovery.places import NAMESPACE, Place
from catenary._src.compiler.trace.tape import exact


class Kind(enum.Enum):
    """What a guard requires of a slot's value. `Slot.expected` completes each member's phrase."""

    VALUE = "equal to"
    NUMBER = "a number, to be a host scalar, of the type"
    ARRAY = "of the type, shape and dtype"
    BYTES = "an array that cannot be traced, with the exact contents"
    ITEMS = "a set or a long sequence, of the type and with the items"
    IDENTITY = "the object"
    ALIAS = "the same object as the slot numbered"
    # For this kind and the next two, the value's parts have their own slots.
    OBJECT = "of the type"
    SEQUENCE = "of the type and length"
    MAPPING = "of the type, and with the keys"
    CLOSED = "a long container whose items have no slots, except by queries, of the type"
    STATE = "the state of a foreign object, equal to"
    GRAPH = "a Variable's creator, whichever it is"


class ContainerUse(enum.Flag):
    """The ways in which code may use a container."""

    NONE = 0
    LENGTH = enum.auto()
    LOOKUP = enum.auto()
    APPEND = enum.auto()
    STORE = enum.auto()
    ANY = enum.auto()


@dataclass(eq=False, slots=True)
class Slot:
    """One place that a step can reach, and the requirement on its value.

    Attributes:
        number: The slot's index in the layout.
        parent: The slot whose value owns the place, or None for a root.
        path: Identifies the same place in another layout.
        name: The place's name in messages.
        is_data: The slot is inside an argument or a Variable, where arrays are expected to change.
        is_owned: The slot is inside a link, an optimizer or a Variable.
        is_distinct: The value must not be the same object as that of another distinct slot.
        same_as: For a tuple with mutable items, the number of the first slot that holds it.
        is_users_code: The value is a code object, class or module of the user's, and was walked.
        is_foreign: The value is an object whose methods belong to another library.
        is_unreadable: No guard can read the whole value, or the value is impure library code.
        unguarded: The value's attributes that have no slot, since no code mentions them.
        operands: For a query, the numbers of the slots that it reads, the parent's first.
        is_long: The value is a long container, for which a call may put a proxy.
        access: For a long container, what the step's code may do to it.
        hints: For a closed container, the attributes to follow within the items that a call reads.
    """

    number: int
    parent: Slot | None
    place: Place
    key: Any
    path: Hashable
    name: str
    is_data: bool
    is_owned: bool
    kind: Kind = Kind.IDENTITY
    expected: Any = None
    is_distinct: bool = False
    same_as: int | None = None
    is_users_code: bool = False
    is_foreign: bool = False
    is_unreadable: bool = False
    unguarded: tuple[str, ...] = ()
    operands: tuple[int, ...] = ()
    is_long: bool = False
    access: ContainerUse = ContainerUse.NONE
    hints: Collection[str] = ()

    @property
    def holder(self) -> Slot | None:
        """The parent slot; for an entry of a `__dict__`, the slot of the object with that dict."""
        parent = self.parent
        return parent.parent if parent is not None and parent.place is NAMESPACE else parent


#: Slots, each after its parent. The first is the call itself: the function, arguments and keywords.
Layout = list[Slot]


def changed_foreign_state(layout: Layout, values: tuple[Any, ...]) -> Slot | None:
    """Return the first slot whose foreign state has changed, or None. No undo covers that state."""
    for slot in layout:
        if slot.kind is Kind.STATE and slot.parent is not None:
            now = slot.place.read(values[slot.parent.number], slot.key)
            if now != slot.expected:
                return slot
    return None


def changed_bytes(layout: Layout, values: tuple[Any, ...]) -> Slot | None:
    """Return the first slot whose buffer has no stand-in and has been written to, or None."""
    contents = (slot for slot in layout if slot.kind is Kind.BYTES)
    return next((x for x in contents if exact(values[x.number]) != x.expected), None)


def foreign_namespaces(layout: Layout) -> set[Slot]:
    """Return the slots that hold the `__dict__` of another library's object."""
    owners = {slot.parent for slot in layout if slot.kind is Kind.STATE}
    owners |= {slot for slot in layout if slot.is_unreadable}
    return {slot for slot in layout if slot.place is NAMESPACE and slot.parent in owners}

"""Which object is in each place of a layout: finding what a call changed, and restoring it."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy

from catenary._src.base import gpu
from catenary._src.base.object_graph import MUTABLE_CONTAINERS, holds, refill, shallow_copy
from catenary._src.compiler.capture.discovery import places
from catenary._src.compiler.capture.discovery.places import Place
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.capture.effects import substitution

#: The kinds of slot whose container is recorded under another slot, or not at all.
_WITHOUT_CONTENTS = (Kind.ALIAS, Kind.IDENTITY, Kind.BYTES, Kind.CLOSED)


class Change(NamedTuple):
    """One place's old and new value. If `place` is None, a container's old and new contents."""

    owner: Slot
    place: Place | None
    key: Any
    old: Any
    new: Any


class SortedSlots:
    """A layout's slots, sorted by what a snapshot does with them.

    One survey can be reused for every call in which the slots hold values of the same types.

    Attributes:
        containers: The slots whose items are copied.
        assignable: The other places that a call can assign to, each with the slot of its owner.
        arrays: The slots of NumPy's and CuPy's arrays.
        buffers: The slots of bytearrays.
        closed: The slots of closed containers.
    """

    def __init__(self, layout: Layout, values: tuple[Any, ...]) -> None:
        self.containers = [
            slot
            for slot, value in zip(layout, values, strict=True)
            if issubclass(type(value), MUTABLE_CONTAINERS) and slot.kind not in _WITHOUT_CONTENTS
        ]
        copied = set(self.containers)
        self.assignable = [
            (slot.parent, slot.place, slot.key)
            for slot in layout
            if slot.parent and slot.place.assign and slot.parent not in copied
        ]
        kinds, arrays, closed = (
            (Kind.ARRAY, Kind.BYTES),
            (numpy.ndarray, gpu.array_type()),
            Kind.CLOSED,
        )
        with_data = [slot for slot in layout if slot.kind in kinds]
        self.arrays = [x for x in with_data if issubclass(type(values[x.number]), arrays)]
        self.buffers = [x for x in layout if type(values[x.number]) is bytearray]
        self.closed = [slot for slot in layout if slot.kind is closed]


class Bindings:
    """A shallow snapshot of a layout: the object in each place, and each container's items."""

    def __init__(
        self, layout: Layout, values: tuple[Any, ...], survey: SortedSlots | None = None
    ) -> None:
        survey, self._values = survey or SortedSlots(layout, values), values
        self._contents = {slot: shallow_copy(values[slot.number]) for slot in survey.containers}
        self._held = [
            (owner, place, key, place.read(values[owner.number], key))
            for owner, place, key in survey.assignable
        ]

    def changes(self) -> Iterator[Change]:
        """Yield each difference between the snapshot and the present state."""
        for owner, place, key, old in self._held:
            if (new := place.read(self._values[owner.number], key)) is not old:
                yield Change(owner, place, key, old, new)
        for owner, before in self._contents.items():
            now = shallow_copy(self._values[owner.number])
            if owner.place is places.NAMESPACE:
                place, keys = places.ATTRIBUTE, list(before | now)
            elif owner.kind is Kind.MAPPING and list(now) == list(before):
                place, keys = places.DICT_ITEM, list(before)
            elif owner.kind is Kind.SEQUENCE and len(now) == len(before):
                place, keys = places.ITEM, list(range(len(before)))
            else:
                if not holds(now, before):
                    yield Change(owner, None, None, before, now)
                continue
            for key in keys:
                if (new := place.read(now, key)) is not (old := place.read(before, key)):
                    yield Change(owner, place, key, old, new)

    def restore(self, changes: Iterable[Change] | None = None) -> None:
        """Undo the given changes, or by default all changes since the snapshot."""
        for owner, place, key, old, _ in list(self.changes() if changes is None else changes):
            if place is None:
                refill(self._values[owner.number], old)
            elif place.assign is not None:
                place.assign(
                    self._values[owner.number], key, substitution.without_finished_stand_in(old)
                )

    def accept(self, change: Change) -> None:
        """Make a change to an attribute part of the snapshot, as if it had come before."""
        assert change.place is not None and change.place.assign is not None
        change.place.assign(self._contents[change.owner], change.key, change.new)

    def rewrite(self, remove: substitution.StandInRemover) -> None:
        """Remove stand-ins from the places that have changed, and from within their new values."""
        for owner, place, key, _, new in list(self.changes()):
            if place is None:
                remove.within(self._values[owner.number])
            elif place.assign is not None and (real := remove(new)) is not new:
                place.assign(self._values[owner.number], key, real)

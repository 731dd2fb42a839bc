"""Snapshots of a step's state, used to find what a call changed and to undo the call."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base import gpu
from catenary._src.base.object_graph import MUTABLE_CONTAINERS, holds, refill, shallow_copy
from catenary._src.compiler import errors
from catenary._src.compiler.capture import interrupts
from catenary._src.compiler.capture.discovery import places
from catenary._src.compiler.capture.discovery.places import Place
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.capture.effects import substitution
from catenary._src.compiler.capture.trace_lock import try_trace_lock
from catenary._src.compiler.capture.tracebacks import raising_line
from catenary._src.compiler.trace.stand_ins import Type, is_numpys, stand_in_for
from catenary._src.compiler.trace.undo_log import UndoLog, WatchedArray, refuses_to_write, unwatched

#: The limit on copying before a call. It applies to each array in a link, optimizer or Variable,
#: and to the total of all other arrays.
LARGE_BYTES = 1 << 24

_ARRAYS = (Kind.ARRAY, Kind.BYTES)
#: The kinds of slot whose container is recorded under another slot, or not at all.
_WITHOUT_CONTENTS = (Kind.ALIAS, Kind.IDENTITY, Kind.BYTES)
_WATCHABLE = (numpy.ndarray, numpy.memmap, WatchedArray)


class Change(NamedTuple):
    """One place's old and new value. If `place` is None, a container's old and new contents."""

    owner: Slot
    place: Place | None
    key: Any
    old: Any
    new: Any


class Bindings:
    """A shallow snapshot of a layout: the object in each place, and each container's items."""

    def __init__(self, layout: Layout, values: tuple[Any, ...]) -> None:
        self._values = values
        self._contents = {
            slot: shallow_copy(value)
            for slot, value in zip(layout, values, strict=True)
            if issubclass(type(value), MUTABLE_CONTAINERS) and slot.kind not in _WITHOUT_CONTENTS
        }
        self._held = [
            (
                slot.parent,
                slot.place,
                slot.key,
                slot.place.read(values[slot.parent.number], slot.key),
            )
            for slot in layout
            if slot.parent and slot.place.assign and slot.parent not in self._contents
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
                place.assign(self._values[owner.number], key, substitution.unless_stale(old))

    def rewrite(self, remove: substitution.Removal) -> None:
        """Remove stand-ins from the places that have changed, and from within their new values."""
        for owner, place, key, _, new in list(self.changes()):
            if place is None:
                remove.within(self._values[owner.number])
            elif place.assign is not None and (real := remove(new)) is not new:
                place.assign(self._values[owner.number], key, real)


class Backup:
    """A snapshot of a call's bindings and arrays, which can undo the call if it raises.

    Small arrays and trained weights are copied at once. Other arrays are saved just before a write:
    a tracer reports its writes to `arrays`, and an eager call gets a `WatchedArray` view in place
    of each such array.

    Attributes:
        values: The value in each slot.
        bindings: The snapshot of the object in each place.
        arrays: The undo log of the arrays' contents.
    """

    def __init__(self, layout: Layout, values: tuple[Any, ...]) -> None:
        self._layout, self.values = layout, values
        self.bindings = Bindings(layout, values)
        self.arrays = UndoLog(LARGE_BYTES)
        self._buffers = [(x, bytes(x)) for x in values if type(x) is bytearray]
        slots = [slot for slot in layout if slot.kind in _ARRAYS]
        self._uncopied = self._large_arrays([slot for slot in slots if slot.kind is Kind.ARRAY])
        for slot in slots:
            if slot not in self._uncopied and self._is_array(slot):
                self.arrays.save(values[slot.number])

    def _is_array(self, slot: Slot) -> bool:
        value = self.values[slot.number]
        return issubclass(type(value), numpy.ndarray) or type(value) is gpu.array_type()

    def _large_arrays(self, slots: list[Slot]) -> set[Slot]:
        """Select the arrays that are too large to copy in advance, and can take a stand-in."""
        values, large, total = self.values, set(), 0
        for slot in sorted(slots, key=lambda slot: values[slot.number].nbytes):
            size = values[slot.number].nbytes
            total += 0 if slot.is_owned else size
            if (size if slot.is_owned else total) > LARGE_BYTES and not self._is_trained(slot):
                large.add(slot)
        return substitution.replaceable(self._layout, large) if large else large

    def _is_trained(self, slot: Slot | None) -> bool:
        """Whether a slot is in a parameter that an optimizer updates, and so overwrites in full."""
        while slot is not None and not issubclass(type(self.values[slot.number]), Variable):
            slot = slot.parent
        rule = slot and getattr(self.values[slot.number], "update_rule", None)
        return bool(rule and rule.enabled)

    def restore(self) -> None:
        self.bindings.restore()
        self.restore_arrays()

    def restore_arrays(self) -> None:
        self.arrays.undo()
        for buffer, old in self._buffers:
            buffer[:] = old

    def run(self, *more: Any) -> Any:
        """Make the call eagerly, with `more` appended to its arguments, and log its writes."""
        held = list(self.values)
        self._watch(held)
        function, args, kwargs = held[0]
        try:
            return self.without_stand_ins(function(*args, *more, **kwargs), held)
        except BaseException:
            self.without_stand_ins(None, held)
            raise

    def save_large_arrays(self) -> None:
        """Copy the large arrays too, for running code that can no longer be given watched views."""
        for slot in self._uncopied:
            if type(self.values[slot.number]) is not WatchedArray:
                self.arrays.save(self.values[slot.number])

    def attempt(self) -> Any:
        """Make the call eagerly, and undo it if it raises."""
        try:
            with interrupts.allowed():
                return self.run()
        except BaseException as error:
            with try_trace_lock():  # another thread's stand-ins must not count as changes
                self.bindings.restore(self._without_library_internals(self.bindings.changes()))
                self.restore_arrays()
            if self.arrays.watched and refuses_to_write(error):
                names = sorted(slot.name for slot in self._uncopied)
                raise errors.unwatched_write(raising_line(error), names) from error
            raise
        finally:
            self.arrays.close()

    def _without_library_internals(self, changes: Iterable[Change]) -> Iterator[Change]:
        """Drop the changes to foreign objects' existing attributes that no walked code mentions.

        Restoring only the attributes of a queue or a lock would leave the object inconsistent.
        """
        mentioned = {(x.parent, x.key) for x in self._layout if x.place is places.ATTRIBUTE}
        for change in changes:
            owner, _, key, old, _ = change
            is_foreign = (
                owner.place is places.NAMESPACE and owner.parent and owner.parent.is_foreign
            )
            if not is_foreign or old is places.MISSING or (owner, key) in mentioned:
                yield change

    def _watch(self, held: list[Any]) -> None:
        """Install a watched view in place of each uncopied array, in the state and in `held`."""
        for slot in self._uncopied:
            array = held[slot.number]
            if type(array) in _WATCHABLE and not array.dtype.hasobject:
                held[slot.number] = self.arrays.lend(array, array)
            else:  # CuPy has no read-only views, and a subclass has behaviour of its own
                self.arrays.save(array)
        if not self.arrays.watched:
            return
        for slot, value in zip(self._layout, self.values, strict=True):
            if slot.kind in (Kind.IDENTITY, Kind.OBJECT) and is_numpys(value):
                held[slot.number] = stand_in_for(value)  # `numpy.asarray` would drop the watch
            elif substitution.is_builtin_type(slot, value):
                held[slot.number] = Type
        substitution.install(self._layout, self.values, held)

    def without_stand_ins(self, result: Any, held: Sequence[Any] = ()) -> Any:
        """Remove the watched views from the state and from `result`, and return the result."""
        if self.arrays.watched:
            remove = substitution.Removal(unwatched, self.values, held)
            self.bindings.rewrite(remove)
            result = remove(result)
        return result

"""Snapshots of a step's state, which undo a call that raises."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.compiler import errors
from catenary._src.compiler.capture import interrupts
from catenary._src.compiler.capture.discovery import places, proxy
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.capture.effects import substitution
from catenary._src.compiler.capture.effects.bindings import Bindings, Change, SortedSlots
from catenary._src.compiler.capture.effects.items import ItemSaver, SavedItems
from catenary._src.compiler.capture.trace_lock import try_trace_lock
from catenary._src.compiler.capture.tracebacks import raising_line
from catenary._src.compiler.trace.stand_ins import Type, is_numpys, stand_in_for
from catenary._src.compiler.trace.undo_log import UndoLog, WatchedArray, refuses_to_write, unwatched

#: The limit on copying before a call. It applies to each array in a link, optimizer or Variable,
#: and to the total of all other arrays.
LARGE_BYTES = 1 << 24
#: From this size of weights, gradients and optimizer state, a trace copies none of them in advance.
LARGE_STATE_BYTES = 1 << 26

_WATCHABLE = (numpy.ndarray, numpy.memmap, WatchedArray)


class Backup:
    """A snapshot of a call's bindings and arrays, which can undo the call if it raises.

    Small arrays and trained weights are copied at once. Other arrays are saved just before a write:
    a tracer reports its writes to `arrays`, and an eager call gets a `WatchedArray` view in place
    of each such array. The items of a closed container are saved as the call reads them.

    Args:
        layout: The slots that the call can reach.
        values: The value in each slot.
        survey: The sorted slots, if they are known.
        is_for_trace: Whether tracers will stand in for the arrays.

    Attributes:
        has_large_state: Whether the model's arrays are left uncopied, for a trace of a large one.
        values: The value in each slot.
        bindings: The snapshot of the object in each place.
        arrays: The undo log of the arrays' contents.
        items: What has been saved from within closed containers.
    """

    def __init__(
        self,
        layout: Layout,
        values: tuple[Any, ...],
        survey: SortedSlots | None = None,
        is_for_trace: bool = False,
    ) -> None:
        self._layout, self.values = layout, values
        self._survey = survey = survey or SortedSlots(layout, values)
        self.bindings = Bindings(layout, values, survey)
        self.arrays = UndoLog(LARGE_BYTES)
        self.items = SavedItems(self.arrays)
        self._proxies: list[proxy.ContainerProxy] = []
        self._buffers = [(values[x.number], bytes(values[x.number])) for x in survey.buffers]
        self._uncopied = self._large_arrays(survey.arrays)
        owned = [x for x in survey.arrays if is_for_trace and x.is_owned]
        self.has_large_state = sum(values[x.number].nbytes for x in owned) >= LARGE_STATE_BYTES
        if self.has_large_state:
            self._uncopied |= substitution.replaceable(
                layout, {x for x in owned if x.kind is Kind.ARRAY}
            )
        for slot in survey.arrays:
            if slot not in self._uncopied:
                self.arrays.save(values[slot.number])

    def _large_arrays(self, slots: list[Slot]) -> set[Slot]:
        """Select the arrays that are too large to copy in advance, and can take a stand-in."""
        if sum(self.values[slot.number].nbytes for slot in slots) <= LARGE_BYTES:
            return set()
        slots = [slot for slot in slots if slot.kind is Kind.ARRAY]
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

    def proxy(self, slot: Slot, listener: proxy.Listener) -> proxy.ContainerProxy:
        """Make the proxy for a closed container, which stays attached until `close_proxies`."""
        self._proxies.append(proxy.ContainerProxy(self.values[slot.number], listener))
        return self._proxies[-1]

    def close_proxies(self) -> None:
        for each in self._proxies:
            proxy.close(each)

    def restore(self) -> None:
        self.items.restore()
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
        finally:
            self.close_proxies()

    def for_eager_call(self) -> "Backup":
        """Return a backup of the present state, with copies of the trained arrays."""
        return Backup(self._layout, self.values, self._survey) if self.has_large_state else self

    def attempt(self) -> Any:
        """Make the call eagerly, and undo it if it raises."""
        try:
            with interrupts.allowed():
                return self.run()
        except BaseException as error:
            with try_trace_lock():  # another thread's stand-ins must not count as changes
                self.items.restore()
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
        """Install watched views and proxies for what is not saved, in the state and in `held`."""
        for slot in self._survey.closed:
            saver = ItemSaver(self.items, slot, self.values[slot.number])
            if saver.prepare():
                held[slot.number] = self.proxy(slot, saver)
        for slot in self._uncopied:
            array = held[slot.number]
            if type(array) in _WATCHABLE and not array.dtype.hasobject:
                held[slot.number] = self.arrays.lend(array, array)
            else:  # CuPy has no read-only views, and a subclass has behaviour of its own
                self.arrays.save(array)
        for slot in self._layout if self.arrays.watched else ():
            value = self.values[slot.number]
            if slot.kind in (Kind.IDENTITY, Kind.OBJECT) and is_numpys(value):
                held[slot.number] = stand_in_for(value)  # `numpy.asarray` would drop the watch
            elif substitution.is_builtin(slot, value, "type"):  # it would show a stand-in's class
                held[slot.number] = Type
        if self.arrays.watched or self._proxies:
            substitution.install(self._layout, self.values, held)

    def without_stand_ins(self, result: Any, held: Sequence[Any] = ()) -> Any:
        """Remove watched views and proxies from the state and from `result`; return the result."""
        if self.arrays.watched or self._proxies:
            remove = substitution.StandInRemover(unwatched, self.values, held)
            self.bindings.rewrite(remove)
            if self.arrays.watched:
                self.items.rewrite(remove)
            result = remove(result)
        return result

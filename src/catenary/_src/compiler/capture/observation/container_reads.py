"""Answering a trace's reads of the containers that discovery left closed.

Each read is turned into a `Query`. If the layout has a slot for that query, the step gets the
slot's stand-in. Otherwise the trace is abandoned, and the next layout has the slot.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from catenary._src.compiler.capture.discovery import places
from catenary._src.compiler.capture.discovery.discovery import is_immutable
from catenary._src.compiler.capture.discovery.proxy import length_of
from catenary._src.compiler.capture.discovery.queries import OpenContainerHint, Query
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.capture.effects import substitution
from catenary._src.compiler.capture.effects.items import ItemSaver
from catenary._src.compiler.capture.effects.snapshot import Backup
from catenary._src.compiler.ir.call import map_leaves
from catenary._src.compiler.trace.host import HostScalar
from catenary._src.compiler.trace.recording import Recording
from catenary._src.compiler.trace.rules.registry import pinned
from catenary._src.compiler.trace.tape import Tape
from catenary._src.compiler.trace.tracer import Tracer


class ContainerReads:
    """Makes the proxies of one trace, and collects what the step asks of them.

    Args:
        recording: The trace.
        layout: The step's layout.
        backup: The call's backup, which saves the items that have no slot.

    Attributes:
        held: What each slot holds during the trace. Each closed container has its proxy here.
        asked: The hints with which discovery would cover every read so far.
        has_missed: Whether some read had no slot.
    """

    def __init__(self, recording: Recording, layout: Layout, backup: Backup) -> None:
        self.recording, self.layout, self.backup = recording, layout, backup
        self.held = list(backup.values)
        self.asked: set[Query | OpenContainerHint] = set()
        self.has_missed = False
        self.slots = {slot.key: slot for slot in layout if slot.place is places.QUERY}
        has_live_length = any(x.is_length and s.kind is Kind.NUMBER for x, s in self.slots.items())
        for slot, value in zip(layout, backup.values, strict=True):
            if slot.kind is Kind.CLOSED:
                self.held[slot.number] = backup.proxy(slot, _TracedReader(self, slot))
            elif has_live_length and substitution.is_builtin(slot, value, "len"):
                self.held[slot.number] = length_of

    def finish(self) -> set[Any]:
        """Take the trace's stand-ins out of the items. Return the hints, if any are new."""
        if not self.has_missed:
            return set()
        self.backup.items.rewrite(substitution.StandInRemover(_released, self.backup.values))
        return self.asked

    def miss(self, hint: Query | OpenContainerHint, name: str) -> None:
        self.asked.add(hint)
        self.has_missed = True
        reads: Any = self.recording.reads
        if reads is not None:
            reads.miss(name)
        elif not self.recording.is_abandoned:
            self.recording.abandon(f"uses {name}, which has no guard")

    @functools.cached_property
    def _strings(self) -> dict[str, int]:
        """Map each string in the layout to the first slot that holds it."""
        slots = (x for x in reversed(self.layout) if x.kind is Kind.VALUE)
        return {x.expected: x.number for x in slots if type(x.expected) is str}

    @functools.cached_property
    def _stand_ins(self) -> dict[int, tuple[Any, Any]]:
        """Each array and each tuple of arrays that has a stand-in, with that stand-in, by `id`."""
        slots = (x for x in self.layout if x.kind is Kind.ARRAY or x.same_as == x.number)
        values = self.backup.values
        return {id(values[x.number]): (values[x.number], self.held[x.number]) for x in slots}

    def with_stand_ins(self, item: Any) -> Any:
        """Replace the arrays in `item` by the tracers that the abandoned trace has for them."""
        if type(item) is tuple and id(item) not in self._stand_ins:
            parts = tuple(map(self.with_stand_ins, item))
            self._stand_ins[id(item)] = item, item if all(map(operator.is_, parts, item)) else parts
        return self._stand_ins.get(id(item), (item, item))[1]

    def query(self, container: Slot, function: Callable[..., Any], *key: Any) -> Query | None:
        """Express a read in terms of slots, or return None if its key is a mutable object."""
        is_slice = bool(key) and type(key[0]) is slice
        parts = [key[0].start, key[0].stop, key[0].step] if is_slice else key
        parts = [x if self._register(x) is not None else map_leaves(pinned, x) for x in parts]
        sources = [self._register(x) for x in parts]
        if not all(is_immutable(x) for x, n in zip(parts, sources, strict=True) if n is None):
            return None
        host = self.recording.host
        needed = sorted(self._needed([n for n in sources if n is not None]))
        given = [container.number, *(n for n in needed if n < host.given)]
        tape, renumbered = Tape(len(given)), {n: i for i, n in enumerate(given)}
        for n in needed[len(given) - 1 :]:
            step, operands = host.steps[n - host.given]
            if step is None:
                renumbered[n] = tape.constant(operands)
            else:
                renumbered[n] = tape.call(step, *(renumbered[x] for x in operands))
        registers = [
            tape.constant(x) if n is None else renumbered[n]
            for x, n in zip(parts, sources, strict=True)
        ]
        if is_slice:
            registers = [tape.call(slice, *registers)]
        paths: list[Hashable] = [self.layout[n].path for n in given]
        return Query.of(paths, tape, function, *registers)

    def _register(self, value: Any) -> int | None:
        """Return the register of the host tape that holds a part of a key, or None."""
        if type(value) is HostScalar and value._recording is self.recording:
            return value._register
        return self._strings.get(value) if type(value) is str else None

    def _needed(self, registers: list[int]) -> Iterator[int]:
        """Yield the given registers of the host tape, and all those that they are computed from."""
        host, seen = self.recording.host, set()
        while registers:
            if (n := registers.pop()) not in seen:
                seen.add(n)
                yield n
                step, operands = host.steps[n - host.given] if n >= host.given else (None, ())
                registers += operands if step else ()


def _released(value: Any) -> Any:
    return value._release() if type(value) in (Tracer, HostScalar) else value


class _TracedReader(ItemSaver):
    """The listener of one container's proxy in a trace."""

    def __init__(self, reads: ContainerReads, slot: Slot) -> None:
        super().__init__(reads.backup.items, slot, reads.backup.values[slot.number])
        self._reads = reads

    def read(self, function: Callable[..., Any], *key: Any) -> Any:
        reads, name = self._reads, self.slot.name
        query = reads.query(self.slot, function, *key)
        if query is None:
            self.use("")
        elif query not in reads.slots:
            reads.miss(
                query, f"the length of {name}" if function is len else f"a new key of {name}"
            )
        else:
            reads.asked.add(query)
            found = reads.held[reads.slots[query].number]
            if not reads.recording.is_abandoned:
                is_slice = key and type(key[0]) is slice and found is not places.MISSING
                return found[:] if is_slice else found
        return reads.with_stand_ins(super().read(function, *map_leaves(pinned, key)))

    def use(self, method: str) -> None:
        self._reads.miss(OpenContainerHint(self.slot.path), f"the whole of {self.slot.name}")
        super().use(method)

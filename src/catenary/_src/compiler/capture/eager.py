"""Running a step eagerly outside any variant, with a backup that undoes a call that raises.

A cheaper form of discovery finds the state to back up. A *log* is a long container whose length
keeps changing; `effects/logs.py` decides how many of a log's items need a backup.
"""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import numpy

from catenary._src.base import gpu
from catenary._src.compiler.capture.discovery import places
from catenary._src.compiler.capture.discovery.discovery import LONG_SEQUENCE, VALUES, _Walk
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.capture.discovery.walk import REFLECTION
from catenary._src.compiler.capture.effects import logs
from catenary._src.compiler.capture.effects.snapshot import Backup
from catenary._src.compiler.capture.guards import guards
from catenary._src.compiler.capture.observation import references
from catenary._src.compiler.trace.host import HostScalar
from catenary._src.compiler.trace.tracer import Tracer
from catenary._src.nn.initializers.fixed import Constant

#: The slot kinds whose exact value or shape matters to a trace, but not to a backup.
_LEAVES = (Kind.VALUE, Kind.ARRAY, Kind.ITEMS)
#: Types that the walk does not enter. No call writes to a constant initializer's weights, and
#: `nested.py` backs up a trace's stand-ins separately.
_OPAQUE = (Constant, HostScalar, Tracer)


class _Found(NamedTuple):
    """The result of a `_StateWalk`, which later calls reuse.

    Attributes:
        guard: Returns the slot values of a later call with the same structure. None until two walks
            in a row have found the same structure.
        logs: The slots of the logs, whose older items the layout leaves out. Each is paired with
            how many of its newest items a call can reach.
        names: The attributes to follow within those items.
    """

    layout: Layout
    guard: guards.Guard | None
    logs: list[tuple[Slot, int]]
    names: Collection[str]


class EagerCalls:
    """Backs up and runs a step's eager calls. While the last guard holds, no walk is needed."""

    def __init__(self) -> None:
        self._last = _Found([], None, [], ())
        self._lengths: dict[Hashable, int] = {}
        self._growing: set[Hashable] = set()

    def run(self, call: tuple[Any, ...]) -> Any:
        """Run the call `(function, args, kwargs)`, and undo it if it raises."""
        return self.back_up(call).attempt()

    def back_up(self, call: tuple[Any, ...]) -> Backup:
        """Find the state that the call can reach, and return a backup of that state."""
        found = self._last  # read once: nested calls in other threads may replace it
        values = found.guard(call) if found.guard else None
        if values is None:
            found, values = self._discover(call, found.layout)
            self._last = found
        items = _older_items(found, values)
        return _BackupWithLogs(found, values, items) if items else Backup(found.layout, values)

    def _discover(self, call: tuple[Any, ...], last: Layout) -> tuple[_Found, tuple[Any, ...]]:
        walk = _StateWalk(call, self._lengths, self._growing)
        old, new = _relaxed(last), _relaxed(walk.slots)
        is_steady = len(old) == len(new) and not guards.differences(old, new)
        # Compiling a guard costs as much as several walks.
        guard = guards.compile_guard(new) if is_steady else None
        names = [*walk.names, *[REFLECTION] * walk.is_reflective] if walk.logs else ()
        return _Found(walk.slots, guard, _with_reach(walk), names), tuple(walk.values)


def _with_reach(walk: "_StateWalk") -> list[tuple[Slot, int]]:
    """Pair each log with how many of its newest items the call can reach."""
    if walk.is_reflective:  # the step may reach a log by a computed name
        return [(x, logs.ALL) for x in walk.logs]
    return [(x, logs.reach(x, walk.slots, walk.values)) for x in walk.logs]


def _older_items(found: _Found, values: tuple[Any, ...]) -> list[Any]:
    """List the mutable items of logs that the call can reach, and that the layout leaves out."""
    items: list[Any] = []
    for slot, reach in found.logs:
        log = values[slot.number]
        newest = itertools.islice(reversed(log.values() if type(log) is dict else log), reach)
        items += (item for item in newest if not issubclass(type(item), VALUES))
    covered = set(map(id, values)) if items else ()
    return [item for item in items if id(item) not in covered]


class _BackupWithLogs(Backup):
    """A `Backup` that also covers `items`, the older items of logs."""

    def __init__(self, found: _Found, values: tuple[Any, ...], items: list[Any]) -> None:
        super().__init__(found.layout, values)
        walk = _ItemWalk(items, found.names, [values[slot.number] for slot, _ in found.logs])
        self._items = Backup(walk.slots, tuple(walk.values))
        self._items.save_large_arrays()

    def restore_arrays(self) -> None:
        self._items.restore()
        super().restore_arrays()


def reachable(call: tuple[Any, ...]) -> list[Any]:
    """Return the objects that the call `(function, args, kwargs)` can reach."""
    return _StateWalk(call, {}, set()).values


def _relaxed(layout: Layout) -> Layout:
    """Return a copy of `layout` that checks only the types of numbers, strings and arrays."""

    def relax(slot: Slot) -> Slot:
        kind = type(slot.expected) if slot.kind is Kind.VALUE else slot.expected[0]
        return dataclasses.replace(slot, kind=Kind.OBJECT, expected=kind)

    return [relax(slot) if slot.kind in _LEAVES else slot for slot in layout]


class _StateWalk(_Walk):
    """A discovery walk that skips the parts whose cost grows with a data set or with the run.

    Args:
        call: The tuple `(function, args, kwargs)`.
        lengths: The first length seen for each long container, by slot path. The walk adds to it.
        growing: The paths of the containers whose length has changed. The walk adds to it.
        names: Attributes to follow though no code mentions them.

    Attributes:
        logs: The slots of the containers that were not searched in full.
    """

    def __init__(
        self,
        call: tuple[Any, ...],
        lengths: dict[Hashable, int],
        growing: set[Hashable],
        names: Collection[str] = (),
    ) -> None:
        self.lengths, self.growing = lengths, growing
        self.logs: list[Slot] = []
        super().__init__(call, names)

    def classify(self, slot: Slot) -> None:
        if (kind := type(self.values[slot.number])) in _OPAQUE:
            slot.kind, slot.expected = Kind.OBJECT, kind
        else:
            super().classify(slot)

    def add_foreign_state(self) -> None:
        """Skip other libraries' objects, since their state cannot be restored."""

    def classify_mutable(self, slot: Slot, value: Any, kind: type) -> None:
        if issubclass(kind, numpy.ndarray) or gpu.is_gpu_array(value):
            slot.kind, slot.expected = Kind.ARRAY, (kind, value.shape, value.dtype)
        elif kind in (list, collections.deque, dict) and self.is_log(slot, value):
            self.add_log(slot, value, kind)
        else:
            super().classify_mutable(slot, value, kind)

    def add_log(self, slot: Slot, log: Any, kind: type) -> None:
        """Add a log. An undo restores its whole list of items, but only the newest get slots."""
        self.logs.append(slot)
        keys = reversed(log if kind is dict else range(len(log)))
        newest = list(itertools.islice(keys, LONG_SEQUENCE))
        if all(issubclass(type(log[key]), VALUES) for key in newest):
            slot.kind, slot.expected = Kind.ITEMS, (kind, ())
            return
        if kind is dict:
            slot.kind, slot.expected = Kind.MAPPING, (kind, tuple(log))
        else:
            slot.kind, slot.expected = Kind.SEQUENCE, (kind, len(log))
        for key in newest:
            self.add(slot, places.DICT_ITEM if kind is dict else places.ITEM, key)

    def is_log(self, slot: Slot, container: Any) -> bool:
        """Whether a container is long and has changed length, so is too costly to walk in full."""
        if len(container) <= LONG_SEQUENCE or not references.KNOWS_THIS_PYTHON:
            return False
        if self.lengths.setdefault(slot.path, len(container)) != len(container):
            self.growing.add(slot.path)
        return slot.path in self.growing


class _ItemWalk(_StateWalk):
    """A walk that starts from some items of logs, and does not re-enter any of `logs`."""

    def __init__(self, items: list[Any], names: Collection[str], logs: list[Any]) -> None:
        self._stops = set(map(id, logs))
        super().__init__((len, (items,), {}), {}, set(), names)

    def classify_mutable(self, slot: Slot, value: Any, kind: type) -> None:
        if id(value) not in self._stops:
            super().classify_mutable(slot, value, kind)

"""Eager calls that belong to no variant of a step. Like any call, they are undone if they raise."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable
from typing import Any

import numpy

from catenary._backend import gpu
from catenary._compiler.front import guards, places
from catenary._compiler.front.discovery import LONG_SEQUENCE, VALUES, _Walk
from catenary._compiler.front.slots import Kind, Layout, Slot
from catenary._compiler.front.snapshot import Backup
from catenary.initializers._fixed import Constant

#: The kinds whose contents matter to a trace, but not to finding what a call may change.
_LEAVES = (Kind.VALUE, Kind.ARRAY, Kind.ITEMS)


class EagerCalls:
    """Finds the state of each call, by a guard for as long as the state keeps its structure."""

    def __init__(self) -> None:
        self._layout: Layout = []
        self._guard: guards.Guard | None = None
        self._lengths: dict[Hashable, int] = {}
        self._growing: set[Hashable] = set()

    def run(self, call: tuple[Any, ...]) -> Any:
        values = self._guard(call) if self._guard else None
        if values is None:
            values = self._discover(call)
        return Backup(self._layout, values).attempt()

    def _discover(self, call: tuple[Any, ...]) -> tuple[Any, ...]:
        walk = _StateWalk(call, self._lengths, self._growing)
        old, new = _relaxed(self._layout), _relaxed(walk.slots)
        is_steady = len(old) == len(new) and not guards.differences(old, new)
        self._layout = walk.slots
        self._guard = guards.compile_guard(new) if is_steady else None  # it costs several walks
        return tuple(walk.values)


def reachable(call: tuple[Any, ...]) -> list[Any]:
    """The objects that `(function, args, kwargs)` can reach."""
    return _StateWalk(call, {}, set()).values


def _relaxed(layout: Layout) -> Layout:
    """A layout that holds for any numbers, strings and shapes."""

    def relax(slot: Slot) -> Slot:
        kind = type(slot.expected) if slot.kind is Kind.VALUE else slot.expected[0]
        return dataclasses.replace(slot, kind=Kind.OBJECT, expected=kind)

    return [relax(slot) if slot.kind in _LEAVES else slot for slot in layout]


class _StateWalk(_Walk):
    """Discovery, less the parts whose cost would grow with a data set or with the run.

    Args:
        call: The function, its arguments and its keywords.
        lengths: The last length of each long container, by path. It is updated.
        growing: The paths of those whose length has changed. It is updated too.
    """

    def __init__(
        self, call: tuple[Any, ...], lengths: dict[Hashable, int], growing: set[Hashable]
    ) -> None:
        self.lengths, self.growing = lengths, growing
        super().__init__(call, ())

    def classify(self, slot: Slot) -> None:
        if type(slot.key) is str and slot.key in ("_function_hooks", "_link_hooks"):
            slot.kind, slot.expected = Kind.OBJECT, tuple  # active hooks keep what they have seen
        elif type(self.values[slot.number]) is Constant:  # no call writes to initial weights
            slot.kind, slot.expected = Kind.OBJECT, Constant
        else:
            super().classify(slot)

    def add_foreign_state(self) -> None:
        """Other libraries' objects cannot be restored, so they are not read."""

    def classify_mutable(self, slot: Slot, value: Any, kind: type) -> None:
        if issubclass(kind, numpy.ndarray) or gpu.is_gpu_array(value):
            slot.kind, slot.expected = Kind.ARRAY, (kind, value.shape, value.dtype)
        elif kind in (list, collections.deque, dict) and self.is_log(slot, value):
            self.add_log(slot, value, kind)
        else:
            super().classify_mutable(slot, value, kind)

    def add_log(self, slot: Slot, log: Any, kind: type) -> None:
        """All its items are put back, but only the newest are searched for state of their own."""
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
        """Whether it is long and keeps changing in length, and so is too costly to walk in full."""
        if len(container) <= LONG_SEQUENCE:
            return False
        if self.lengths.setdefault(slot.path, len(container)) != len(container):
            self.growing.add(slot.path)
        return slot.path in self.growing

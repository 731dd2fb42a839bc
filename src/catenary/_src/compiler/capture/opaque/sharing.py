"""The state that a step and an opaque function can both reach.

Native code reads the step's state before any opaque call, and writes it after all of them. That
gives the eager answer unless one side changes what the other can see. `Reach` finds such changes by
the step, and `Watch` those by the function. Either makes the call eager. `Reach` lets a changed
gradient pass unless the function names one, so `hiding_gradients` catches any other use of it.
"""

import collections
import contextlib
import functools
import operator
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy

from catenary._src.autograd.internals import swap_gradient
from catenary._src.autograd.variable import Variable
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, is_array
from catenary._src.base.config import config
from catenary._src.base.devices import overwrite
from catenary._src.base.object_graph import refill
from catenary._src.compiler.capture.discovery import code, places
from catenary._src.compiler.capture.discovery.discovery import discover
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.capture.eager import relaxed
from catenary._src.compiler.capture.effects.bindings import Change
from catenary._src.compiler.capture.effects.snapshot import LARGE_BYTES
from catenary._src.compiler.capture.guards import guards
from catenary._src.compiler.capture.opaque.decorator import FUNCTION_ATTRIBUTE

_CONTAINERS = (dict, list, collections.deque, set)
_GRADIENTS = (places.VARIABLE_GRAD, places.LOSS_SCALE)


class Reach:
    """What an opaque function can reach from its code and from the objects that it is given."""

    def __init__(self, layout: Layout, values: tuple[Any, ...]) -> None:
        self._values = values
        pairs = list(zip(layout, self._values, strict=True))
        users = [x for slot, x in pairs if slot.is_users_code and type(x) is types.CodeType]
        self._names = {name for each in users for name in code.mentions(each).names}
        self._places = {(id(self._values[x.parent.number]), x.key) for x in layout if x.parent}
        self._objects = {id(x) for x in self._values} - {id(vars(config))}
        self._memory = {id(_base(x)) for x in self._values if is_array(x)}
        #: Another library's code may read any attribute of that library's objects.
        self._foreign = {id(getattr(x, "__dict__", x)) for slot, x in pairs if slot.is_foreign}

    def _has_place(self, owner: object, key: Any) -> bool:
        is_named = key in self._names or id(owner) in self._foreign
        return id(owner) in self._objects and (is_named or (id(owner), key) in self._places)

    def sees(self, change: Change, values: tuple[Any, ...]) -> bool:
        """Whether the function could tell that the step has made `change`."""
        owner = values[change.owner.number]
        if change.place is None:
            return id(owner) in self._objects
        if change.place in _GRADIENTS and not self._names & {"grad", "grad_var"}:
            return False  # most steps clear the gradients, and few functions read them
        return self._has_place(owner, change.key)

    def stale_gradients(self, changes: Iterable[Change], values: tuple[Any, ...]) -> set[Slot]:
        """Return the slots of the Variables in reach whose gradients are among `changes`."""
        owners = {change.owner for change in changes if change.place is places.VARIABLE_GRAD}
        return {slot for slot in owners if id(values[slot.number]) in self._objects}

    def shared_slots(self, layout: Layout, values: tuple[Any, ...]) -> Iterator[Slot]:
        """Yield the slots of a step whose place or contents the function can reach too."""
        for slot, value in zip(layout, values, strict=True):
            is_reached = slot.parent and self._has_place(values[slot.parent.number], slot.key)
            if (
                (is_reached and slot.place.assign)
                or (_has_items(slot, value) and id(value) in self._objects)
                or (is_array(value) and id(_base(value)) in self._memory)
            ):
                yield slot


class Callee:
    """An opaque function and the objects that it is given, which no guard of the step covers.

    Args:
        function: The function.
        objects: Its arguments that are not data.
        step: The layout of the step that calls it.
    """

    def __init__(self, function: Any, objects: Sequence[Any], step: Layout) -> None:
        # Not as the root, which would make all of SciPy count as the user's code if it is SciPy's.
        self._call: tuple[Any, ...] = len, (function, *objects), {}
        self._step, self._step_arrays = step, _array_numbers(step)
        self._layout: Layout = []
        self._arrays: list[int] = []
        self._guard: guards.Guard | None = None
        #: Which of the step's values were in reach on the last call, and the shared slots.
        self._last: tuple[list[bool], set[Slot]] | None = None

    def reach(self) -> Reach:
        return Reach(*discover(self._call, [FUNCTION_ATTRIBUTE]))

    def shared_slots(self, step_values: tuple[Any, ...]) -> set[Slot]:
        """`Reach.shared_slots`, quick enough for each call. It does not enter long containers."""
        values = self._guard(self._call) if self._guard else None
        if values is None:
            layout, values = discover(self._call, [FUNCTION_ATTRIBUTE], is_lazy=True)
            old, self._layout, self._arrays = self._layout, relaxed(layout), _array_numbers(layout)
            is_steady = len(old) == len(layout) and not guards.differences(old, self._layout)
            self._guard = guards.compile_guard(self._layout) if is_steady else None
            self._last = None
        reached = set(_identities(values, self._arrays))
        overlap = list(map(reached.__contains__, _identities(step_values, self._step_arrays)))
        if self._last is None or self._last[0] != overlap:
            shared = Reach(self._layout, values).shared_slots(self._step, step_values)
            self._last = overlap, set(shared)
        return self._last[1]


def _array_numbers(layout: Layout) -> list[int]:
    return [slot.number for slot in layout if slot.kind is Kind.ARRAY]


def _identities(values: tuple[Any, ...], arrays: list[int]) -> list[int]:
    """Return the `id` of each value, and of the owner of the memory of each of its `arrays`."""
    return [*map(id, values), *(id(_base(values[n])) for n in arrays)]


class _HiddenGradient:
    """Stands for a gradient that is out of date, and calls `refuse` if this thread uses it."""

    def __init__(self, refuse: Callable[[], None]) -> None:
        self.gradient: Variable | None = None
        self._refuse, self._thread = refuse, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        if threading.get_ident() == self._thread:
            self._refuse()
        return getattr(Variable() if self.gradient is None else self.gradient, name)


@contextlib.contextmanager
def hiding_gradients(
    slots: Iterable[Slot], values: tuple[Any, ...], error: Callable[[str], Exception]
) -> Iterator[None]:
    """Raise `error(name)` if the block reads or replaces the gradient of a slot's Variable."""
    used: list[str] = []

    def refuse(name: str) -> None:
        used.append(name)
        raise error(name)

    hidden: dict[Slot, Any] = {x: _HiddenGradient(functools.partial(refuse, x.name)) for x in slots}
    for slot, stand_in in hidden.items():
        stand_in.gradient = swap_gradient(values[slot.number], stand_in)
    try:
        yield
    finally:
        for slot, stand_in in hidden.items():
            if swap_gradient(values[slot.number], stand_in.gradient) is not stand_in:
                used.append(slot.name)
    if used:  # the block may have caught the error
        raise error(used[0])


def _base(array: Array) -> Array:
    while array.base is not None and is_array(array.base):
        array = array.base
    return array


def _has_items(slot: Slot, value: object) -> bool:
    """Whether a slot holds a container that the step uses as one, and not as a namespace."""
    is_namespace = slot.place is places.NAMESPACE or slot.kind is Kind.IDENTITY
    return issubclass(type(value), _CONTAINERS) and not is_namespace


def _items(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _flat(items: Any) -> list[int]:
    return list(map(id, [*items, *items.values()] if isinstance(items, dict) else items))


class Watch:
    """A snapshot of some slots of a step, taken just before an opaque call."""

    def __init__(self, slots: Iterable[Slot], values: tuple[Any, ...]) -> None:
        #: For each place, container or array: its name, how to read it, how to compare two
        #: readings, and how to put one back.
        self._parts: list[
            tuple[str, Callable[[], Any], Callable[..., Any], Callable[..., Any]]
        ] = []
        self._large: list[Array] = []
        for slot in slots:
            self._add(slot, values)
        self._before = [read() for _, read, _, _ in self._parts]

    def _add(self, slot: Slot, values: tuple[Any, ...]) -> None:
        value, place, key, add = values[slot.number], slot.place, slot.key, self._parts.append
        if slot.parent is not None and (assign := place.assign) is not None:
            owner = values[slot.parent.number]
            add(
                (
                    slot.name,
                    lambda: place.read(owner, key),
                    operator.is_,
                    lambda x: assign(owner, key, x),
                )
            )
        if _has_items(slot, value):
            add(
                (
                    slot.name,
                    lambda: _items(value),
                    lambda a, b: _flat(a) == _flat(b),
                    lambda x: refill(value, x),
                )
            )
        elif isinstance(value, numpy.ndarray) and value.nbytes > LARGE_BYTES:
            self._large += [value] if value.flags.writeable else []
        elif is_array(value):
            add(
                (
                    slot.name,
                    lambda: numpy.array(gpu.to_host(value)),
                    _same_bytes,
                    lambda x: overwrite(value, x),
                )
            )

    @contextlib.contextmanager
    def protecting(self) -> Iterator[None]:
        """Make the arrays that are too large to copy read-only for the block."""
        for array in self._large:
            array.flags.writeable = False
        try:
            yield
        finally:
            for array in sorted(self._large, key=lambda x: x.base is not None):  # bases first
                array.flags.writeable = True

    def undo(self) -> tuple[str, Callable[[], None]] | None:
        """Undo any changes. Return the name of one and a function that redoes all, or else None."""
        changes = []
        for (name, read, is_same, put), before in zip(self._parts, self._before, strict=True):
            if not is_same(before, now := read()):
                changes.append((name, put, before, now))
        for _, put, before, _ in changes:
            put(before)

        def redo() -> None:
            for _, put, _, now in changes:
                put(now)

        return (changes[0][0], redo) if changes else None


def _same_bytes(a: Array, b: Array) -> bool:
    return a.tobytes() == b.tobytes()

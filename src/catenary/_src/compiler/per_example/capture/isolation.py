"""Calling a function on one example after another, so that no state passes between them."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, is_array, is_writeable
from catenary._src.compiler.capture.discovery import places
from catenary._src.compiler.capture.discovery.discovery import (
    GRAPH_ATTRIBUTES,
    VALUES,
    discover,
    is_number,
)
from catenary._src.compiler.capture.discovery.generators import has_other_threads
from catenary._src.compiler.capture.discovery.slots import Kind
from catenary._src.compiler.capture.effects.bindings import Bindings, Change
from catenary._src.compiler.capture.effects.snapshot import LARGE_BYTES
from catenary._src.compiler.per_example.capture.tripwires import IsPrivate, Tripwires
from catenary._src.compiler.trace.stand_ins import GENERATORS


class Isolation:
    """Calls a function, undoes its writes, and raises if it reads other examples' data.

    Args:
        function: The function to call.
        is_private: A predicate for the values that the function must not read.
        hints: Extra objects for discovery to follow, although no code mentions them.
        keeps_logs: Whether writes to logs and counters outside links are left in place.

    Attributes:
        tripwires: The private values that the function can reach.
        generators: The random generators that the function can reach.
        log: The name of a log or counter outside links, if a call has changed one.
        lost: The name of a number or an array in a link whose change was undone, for a warning.
            Such a change was presumably meant to last, unlike a Variable that a link keeps between
            layers or time steps.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        is_private: IsPrivate,
        hints: Collection[Any],
        keeps_logs: bool = False,
    ) -> None:
        layout, values = discover((function, (), {}), hints)
        self.tripwires = Tripwires(layout, values, is_private)
        self.generators = [x for x in values if issubclass(type(x), GENERATORS)]
        self._function, self._keeps_logs = function, keeps_logs
        self._bindings = Bindings(layout, values)
        self._arrays: list[tuple[str, Array, Array]] = []
        self._large: list[tuple[str, Array]] = []
        for slot, value in zip(layout, values, strict=True):
            if slot.kind is not Kind.ARRAY or not is_writeable(value):
                continue
            if slot.is_owned or value.nbytes <= LARGE_BYTES:
                self._arrays.append((slot.name, value, value.copy()))
            elif _can_be_locked(value):
                self._large.append((slot.name, value))
        self.log: str | None = None
        self.lost: str | None = None
        self._created: str | None = None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            with _locked(self._large), self.tripwires.armed():
                result = self._function(*args, **kwargs)
        finally:
            self._bindings.restore(filter(self._must_undo, self._bindings.changes()))
            for name, array, original in self._arrays:
                bits = f"u{array.itemsize}"
                if (array.view(bits) != original.view(bits)).any():
                    array[...], self.lost = original, name
        if self._created:
            raise RuntimeError(
                f"{self._created} was initialised by one example, but not by an example of zeros, "
                "so its existence would tell about the data. Initialise it before the first update."
            )
        return result

    def _must_undo(self, change: Change) -> bool:
        owner, place, key, old, new = change
        name = owner.name if place is None else place.spelling.format(owner=owner.name, key=key)
        if place is places.VARIABLE_ARRAY and old is None:
            self._created = owner.name
        if place is places.ATTRIBUTE and key in GRAPH_ATTRIBUTES:
            return True
        if not owner.is_owned and (place is None or isinstance(new, VALUES)):
            self.log = name
            return not self._keeps_logs
        held_array = is_array(old) and place is places.VARIABLE_ARRAY
        if held_array or (is_number(old) and is_number(new) and old != new):
            self.lost = name
        return True


def _can_be_locked(array: Array) -> bool:
    """Whether `array` can safely be made read-only for a while.

    NumPy makes an array writeable again only if it knows the memory's owner, and another thread may
    need to write in the meantime.
    """
    owner = array if array.base is None else array.base
    is_known = isinstance(owner, numpy.ndarray) and owner.flags.owndata and owner.flags.writeable
    return is_known and not has_other_threads()


@contextlib.contextmanager
def _locked(arrays: list[tuple[str, Array]]) -> Iterator[None]:
    """A context in which arrays that are too large to restore are read-only."""
    try:
        for _, array in arrays:
            array.flags.writeable = False
        yield
    except ValueError as error:
        if arrays and "read-only" in str(error):
            names = ", ".join(name for name, _ in arrays)
            error.add_note(f"A write to {names} could carry one example to another: do it outside.")
        raise
    finally:
        for _, array in sorted(arrays, key=lambda pair: pair[1].base is not None):  # owners first
            array.flags.writeable = True


def set_up(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_private: IsPrivate,
) -> None:
    """Call a function to initialize lazy state, and drop the Variables that it leaves behind."""
    layout, values = discover((function, (), {}), ())
    bindings = Bindings(layout, values)
    try:
        with numpy.errstate(all="ignore"), Tripwires(layout, values, is_private).armed():
            function(*args, **kwargs)
    finally:
        bindings.restore(x for x in bindings.changes() if type(x.new) is Variable)

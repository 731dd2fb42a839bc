"""The Python state that a transformed function can reach: watching it, and undoing its changes."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from catenary._src.autograd.variable import Variable, wrap
from catenary._src.base.modes import modes
from catenary._src.base.user_frames import user_line
from catenary._src.compiler.capture.discovery.discovery import discover
from catenary._src.compiler.capture.discovery.foreign import StateReader
from catenary._src.compiler.capture.discovery.slots import (
    Layout,
    Slot,
    changed_bytes,
    changed_foreign_state,
)
from catenary._src.compiler.capture.eager import reachable
from catenary._src.compiler.capture.effects.bindings import Bindings, Change
from catenary._src.compiler.capture.effects.snapshot import Backup
from catenary._src.compiler.capture.tracing import is_graph_link
from catenary._src.compiler.trace.recording import escaped_tracer
from catenary._src.compiler.trace.stand_ins import GENERATORS, StandIn
from catenary._src.compiler.trace.subtrace.loops import LoopTrace
from catenary._src.compiler.trace.tracer import Tracer

#: Assignments to attributes or items, each paired with the object assigned to.
Assignments = list[tuple[Any, Change]]

_GENERATOR_STATE = StateReader((), lambda _: False)


class FunctionState(Backup):
    """A snapshot of all state that `function` can reach. `run(*args)` calls the function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(*_discover(function))

    def undo_assignments(self) -> Assignments:
        """Undo the assignments since the snapshot, and return them."""
        found = [(self.values[change.owner.number], change) for change in self.bindings.changes()]
        self.bindings.restore()
        return found


def _discover(function: Any) -> tuple[Layout, tuple[Any, ...]]:
    layout, values = discover((function, (), {}), ())
    return layout, tuple(
        numpy.empty(0) if type(x) is Tracer and x._as_escaped() else x for x in values
    )


def invalidate(assignments: Assignments) -> None:
    """Replace the values that one example's run has assigned by tracers that raise when used."""
    for holder, (_, place, key, _, new) in assignments:
        is_shared = isinstance(holder, Variable) or type(new) in (bool, int, float, str, type(None))
        if place is not None and place.assign is not None and not is_shared:
            shape, dtype = getattr(new, "shape", ()), getattr(new, "dtype", numpy.dtype(float))
            array = escaped_tracer(shape, dtype, user_line())
            place.assign(holder, key, wrap(array) if isinstance(new, Variable) else array)


@contextlib.contextmanager
def refusing_assignments(loop: LoopTrace, functions: Any) -> Iterator[None]:
    """Give up tracing `loop` if the block changes state that `functions` can reach.

    A traced body runs once, so its changes would not be those of the iterations.
    """
    layout, values = _discover(functions)
    bindings = Bindings(layout, values)
    if iterator := _local_iterator(layout, values):
        loop.refuse(f"uses the iterator {iterator.name}")
    generators = {
        slot: _GENERATOR_STATE.read(x)
        for slot, x in zip(layout, values, strict=True)
        if issubclass(type(x), GENERATORS)
    }
    try:
        yield
    finally:
        changes = [x for x in bindings.changes() if not _is_bookkeeping(x, values)]
        bindings.restore(changes)
    if changes:
        owner, place, key, _, _ = changes[0]
        loop.refuse(f"changes {owner.name if place is None else repr(key)}")
    drawn = (x for x, old in generators.items() if _GENERATOR_STATE.read(values[x.number]) != old)
    hidden = changed_foreign_state(layout, values) or changed_bytes(layout, values)
    if changed := hidden or next(drawn, None):
        loop.refuse(f"changes {changed.name}")


def _local_iterator(layout: Layout, values: tuple[Any, ...]) -> Slot | None:
    """Find an iterator that the step has made, since a loop's body could advance it unnoticed.

    An iterator from before the step needs no test here: the step's trace notices any use of it.
    """
    recording: Any = modes.trace
    older = set(map(id, recording.registers))
    hidden = ((slot, values[slot.number]) for slot in layout if slot.is_unreadable)
    return next(
        (slot for slot, x in hidden if isinstance(x, Iterator) and id(x) not in older), None
    )


def _is_bookkeeping(change: Change, values: tuple[Any, ...]) -> bool:
    """Whether `change` only links a function into the graph, or fills a stand-in's cache."""
    holder = change.owner.parent
    is_cache = holder is not None and issubclass(type(values[holder.number]), StandIn)
    return is_cache or is_graph_link(change, values)


def own_generators(call: tuple[Any, ...]) -> list[Any]:
    """Return the random generators that `call` can reach, unless an outer trace watches them."""
    found = reachable(call) if modes.trace is None else []
    numpys = numpy.random.rand.__self__  # type: ignore[attr-defined]  # `ct.random` draws from it
    found = [x for x in found if x is random or issubclass(type(x), GENERATORS)]
    return [x for x in found if x is not numpys and not isinstance(x, random.SystemRandom)]

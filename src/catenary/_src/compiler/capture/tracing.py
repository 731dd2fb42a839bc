"""Tracing one call: installing stand-ins in the layout, running the step, and removing them."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from catenary._src.autograd.function import Function
from catenary._src.autograd.function_node import FunctionNode
from catenary._src.base import gpu
from catenary._src.base.modes import modes, using_modes
from catenary._src.base.tracing_hooks.exchanges import EndOfDryRun
from catenary._src.base.user_frames import Line
from catenary._src.compiler import errors
from catenary._src.compiler.backends import Placement
from catenary._src.compiler.capture import interrupts
from catenary._src.compiler.capture.discovery import cached, places
from catenary._src.compiler.capture.discovery.discovery import GRAPH_ATTRIBUTES
from catenary._src.compiler.capture.discovery.generators import Generators
from catenary._src.compiler.capture.discovery.slots import (
    Kind,
    Layout,
    Slot,
    changed_bytes,
    changed_foreign_state,
    foreign_namespaces,
)
from catenary._src.compiler.capture.effects import substitution
from catenary._src.compiler.capture.effects.bindings import Bindings, Change
from catenary._src.compiler.capture.effects.effects import CompiledCall, Effects
from catenary._src.compiler.capture.effects.snapshot import Backup
from catenary._src.compiler.capture.guards.value_guards import ValueGuard
from catenary._src.compiler.capture.observation import builtin_stand_ins
from catenary._src.compiler.capture.observation.container_reads import ContainerReads
from catenary._src.compiler.capture.observation.observer import Observer
from catenary._src.compiler.capture.observation.reads import Reads
from catenary._src.compiler.capture.observation.real_numbers import (
    RealNumbers,
    is_host_scalar_error,
    rerun_if_refused,
)
from catenary._src.compiler.capture.opaque.journal import Outcome, replaying
from catenary._src.compiler.capture.opaque.recorder import TraceAttempt
from catenary._src.compiler.capture.tracebacks import raising_line
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.trace.host import HostScalar
from catenary._src.compiler.trace.recording import Origin, Recording
from catenary._src.compiler.trace.scipy_calls import is_sparse
from catenary._src.compiler.trace.stand_ins import stand_in_for
from catenary._src.compiler.trace.storage import Storage
from catenary._src.compiler.trace.tracer import Tracer


@dataclass(frozen=True)
class Trace:
    """The result of tracing a call. Arrays have been written, but effects wait for `commit`.

    Attributes:
        graph: The recorded graph, or None if the trace was abandoned.
        unwatched: The attributes and functions that the step used, but that have no slot.
        value_guards: The guards on the values that the step read outside its layout.
        generators: The state of the global random generators before the call.
        opaque: The trace's calls of opaque functions.
        deferred: The calls postponed until after the step, such as reports. Their arguments may
            hold tracers.
    """

    recording: Recording
    effects: Effects
    backup: Backup
    graph: Graph | None
    unwatched: set[Any]
    value_guards: tuple[ValueGuard, ...]
    generators: Generators
    opaque: TraceAttempt
    deferred: list[tuple[Callable[..., object], tuple[object, ...]]]

    def signature(self) -> list[Hashable]:
        """Return a key that is equal for two traces of one layout that recorded the same work."""
        recording = self.recording
        tapes = (*recording.host.signature(), None, *self.effects.tape.signature())
        return [self.graph, self.placement(), *recording.inputs, *tapes]

    def placement(self) -> Placement | None:
        """Return the GPU and the inputs and outputs left on the host; None for a CPU graph."""
        recording = self.recording
        if recording.gpu is None:
            return None
        on_gpu = {storage.source for storage in recording.storages if storage.gpu is not None}
        on_host = [number for number, x in enumerate(recording.inputs) if x not in on_gpu]
        return Placement(recording.gpu, frozenset(on_host), frozenset(self.effects.on_host))

    def commit(self) -> Any:
        """Finish the traced call by applying its effects, and return the step's result."""
        if self.recording.is_dry_run:
            return self._perform()
        for storage in self.recording.storages:
            is_copy = not storage.original.flags.c_contiguous  # type: ignore[union-attr]
            if is_copy and (storage.is_written or self.recording.is_abandoned):
                _write_back(storage.original, storage.value)
        given = (*self.recording.registers, self.effects.values)
        result = self.backup.without_stand_ins(self.effects.tape.compile()(given)[-1])
        self.backup.arrays.close()
        return result

    def _perform(self) -> Any:
        """Undo a dry run, whose values are placeholders, and repeat the call eagerly."""
        self.backup.restore()
        self.generators.rewind()
        with replaying(self.opaque.outcomes):
            return self.backup.for_eager_call().attempt()


def _write_back(original: Any, copy: Any) -> None:
    if original.flags.writeable:
        original[...] = copy


def trace(
    layout: Layout,
    values: tuple[Any, ...],
    line: Line,
    is_first: bool = False,
    placeholders: Sequence[Outcome] = (),
    outcomes: list[Outcome] | None = None,
) -> Trace:
    """Trace the call in `values[0]`. A call that raises is undone.

    Args:
        layout: The slots that the call can reach.
        values: The value in each slot.
        line: Where the step is defined, for errors.
        is_first: Whether this is a variant's first trace, which `Observer` watches. Later traces
            need no watching, since they must do the same while the guards hold.
        placeholders: For a later trace, the outcomes of the first one's opaque calls.
        outcomes: Receives the outcomes of this trace's opaque calls, even if it raises.
    """
    backup = Backup(layout, values, is_for_trace=True)
    recording = Recording(values, backup.arrays)
    recording.skips_writes = backup.has_large_state
    generators = Generators()
    numbers = RealNumbers(layout, values, backup.bindings)
    recording.on_abandon = numbers.on_abandon
    try:
        containers = ContainerReads(recording, layout, backup)
        stand_ins = _install(layout, values, containers.held, recording)
        start = Bindings(layout, values)
        opaque = TraceAttempt(recording, layout, values, backup.bindings, start, placeholders)
        opaque.outcomes = [] if outcomes is None else outcomes
        repeats = modes.repeated_passes
        reads = Reads(recording, layout, values, stand_ins, line) if is_first else None
        call: Any = (
            stand_ins[0] if reads is None else (Observer(reads, numbers).run, stand_ins[0], {})
        )
        try:
            with using_modes(opaque_attempt=opaque):
                result = _run(recording, *call)
        finally:
            numbers.close()
            backup.close_proxies()
        changes = [change for change in start.changes() if not is_graph_link(change, values)]
        unwatched = _unwatched(layout, changes)
        stores = () if recording.is_abandoned else recording.stores()
        recording.finish()
        if modes.repeated_passes != repeats:
            recording.abandon("has a NaN in a derivative")
        if unwatched:
            recording.abandon(f"assigns the attribute {min(unwatched)!r}")
        opaque.finish()
        may_have_drawn = not (recording.is_abandoned or opaque.has_drawn)
        if may_have_drawn and generators.gave_more_than(len(recording.keys)):
            recording.objection = recording.objection or errors.host_randomness(line)
        _require_unchanged(layout, values, recording, line)
        if recording.is_abandoned and recording.has_numbers:
            result = numbers.put_in_outcome(result)
        known = {
            id(each[slot.number]): slot.number
            for slot in reversed(layout)
            for each in (values, stand_ins)
        }

        def record(whole: Collection[Storage]) -> Effects:
            effects = Effects(recording, known, line, whole)
            for change in changes:
                effects.assign(change)
            for function, args in recording.deferred:
                effects.call(function, args)
            effects.finish(result)
            return effects

        effects = record(())
        if effects.shared:
            effects = record(effects.shared)
        checks = recording.needed_checks([*effects.outputs, *(value for _, value in stores)])
        graph = Graph(tuple(effects.outputs), stores, checks, recording.lines)
        escaped_tracer = next(filter(recording.is_of_one_example, graph.roots()), None)
        if escaped_tracer is not None and not recording.is_abandoned:
            raise errors.escaped_example(recording.lines.get(escaped_tracer, line))
    except BaseException as error:
        recording.finish()
        backup.restore()
        if recording.has_numbers:
            numbers.put_in_outcome(error)
        if isinstance(error, errors.CompileError) or modes.is_repeatable:
            generators.rewind()  # an eager call may follow
        raise
    finally:  # tracers lead back to the recording, and the cycle would keep their arrays alive
        deferred, recording.deferred, recording.on_abandon = recording.deferred, [], None
    unwatched |= containers.finish()
    backup.bindings.restore()
    kept = None if recording.is_abandoned else graph
    value_guards = tuple(reads.value_guards.values()) if reads else ()
    unwatched |= reads.missed if reads else set()
    return Trace(
        recording, effects, backup, kept, unwatched, value_guards, generators, opaque, deferred
    )


def _require_unchanged(
    layout: Layout, values: tuple[Any, ...], recording: Recording, line: Line
) -> None:
    """Abandon the trace if the step has changed something that has no stand-in."""
    foreign = changed_foreign_state(layout, values)
    if foreign is not None and recording.is_dry_run:  # the eager rerun would repeat the change
        raise errors.unsupported(line, f"a change to {foreign.name}")
    changed = foreign or changed_bytes(layout, values)
    if changed is not None:
        recording.abandon(f"changes {changed.name}, which native code cannot", is_lasting=True)


def _run(recording: Recording, function: Any, args: Any, kwargs: Any) -> Any:
    modes.trace = recording
    try:
        with interrupts.allowed():
            result = function(*args, **kwargs)
    except (Exception, EndOfDryRun) as error:
        modes.trace = None
        if recording.meets_gpu and recording.error is None and not recording.is_abandoned:
            # The cause may be code that works only on CuPy arrays, since a trace uses host copies.
            recording.abandon(f"cannot be traced on the host ({error!r})", is_lasting=True)
        rerun_if_refused(recording, error, is_caught=False)
        if recording.error is None and recording.is_dry_run and recording.is_abandoned:
            return None  # placeholder values may be the cause, so the eager run decides
        if recording.error is None and isinstance(error, TypeError):
            # The host scalar was mid-expression when the trace was abandoned.
            if is_host_scalar_error(error):
                raise errors.needs_real_number(raising_line(error)) from error
            if "Tracer" in str(error):  # extension code takes only real arrays
                raise errors.escape(raising_line(error)) from error
            error.add_note(errors.STAND_IN_NOTE)
        if recording.error is None or recording.error is error:
            raise
        raise recording.error from None  # NumPy had replaced the CompileError with its own error
    finally:
        modes.trace = None
    if recording.error is not None:
        raise recording.error
    return result


def _install(
    layout: Layout, values: tuple[Any, ...], held: list[Any], recording: Recording
) -> list[Any]:
    """Put a stand-in in each place that needs one. Add the stand-ins to `held`, and return that."""
    aliased = {layout[slot.expected] for slot in layout if slot.kind is Kind.ALIAS}
    for slot in (slot for slot in layout if held[slot.number] is values[slot.number]):
        # An unreadable foreign object gets no stand-ins, since a step that uses it is eager.
        holder = slot.holder
        if slot in aliased or not (holder and holder.is_foreign and holder.is_unreadable):
            held[slot.number] = _stand_in(slot, values, recording)
    substitution.install(layout, values, held)
    for slot in layout:
        stand_in = held[slot.number]
        is_input = type(stand_in) in (Tracer, HostScalar) and stand_in is not values[slot.number]
        if is_input and not substitution.can_replace(slot):
            recording.pin(slot.number)  # the place is read-only, so the step sees the real value
    return held


def _stand_in(slot: Slot, values: tuple[Any, ...], recording: Recording) -> Any:
    if slot.kind is Kind.ARRAY:
        return recording.stand_in(slot.number, Origin.DATA if slot.is_data else Origin.CAPTURED)
    if slot.kind is Kind.NUMBER:
        return recording.number(slot.number)
    if slot.kind is Kind.GRAPH and slot.parent is not None:
        return CompiledCall().attach(values[slot.parent.number])
    if slot.place is places.GLOBAL and values[slot.number] is places.MISSING:
        return builtin_stand_ins.BUILTINS.get(slot.key, places.MISSING)
    if slot.parent is not None and values[slot.number] is gpu.loaded.get("cupy", gpu):
        return recording.gpu_namespace
    if slot.is_unreadable and is_sparse(values[slot.number]):  # too large to guard
        return values[slot.number]
    if slot.kind in (Kind.IDENTITY, Kind.OBJECT) and slot.parent is not None:
        return cached.stand_in_for(stand_in_for(values[slot.number]))
    return values[slot.number]


def is_graph_link(change: Change, values: tuple[Any, ...]) -> bool:
    """Whether a change merely links a user's reusable function object into this call's graph."""
    holder = change.owner.parent
    return (
        change.place is places.ATTRIBUTE
        and change.key in GRAPH_ATTRIBUTES
        and holder is not None
        and isinstance(values[holder.number], Function | FunctionNode)
    )


def _unwatched(layout: Layout, changes: list[Change]) -> set[str]:
    """Return the names of the existing attributes that the step assigned, but that have no slot."""
    watched = {(slot.parent, slot.key) for slot in layout if slot.place is places.ATTRIBUTE}
    foreign = foreign_namespaces(layout)  # a change there keeps the step eager
    return {
        change.key
        for change in changes
        if change.place is places.ATTRIBUTE
        and change.owner not in foreign
        and change.old is not places.MISSING
        and (change.owner, change.key) not in watched
    }


def unrepeatable(earlier: dict[Any, Line], later: Trace, line: Line) -> errors.CompileError:
    """Build the error for two traces that differ, naming the first line that made a new node."""
    used = set(later.graph.nodes()) if later.graph else set()
    new = (at for node, at in later.recording.lines.items() if node in used and node not in earlier)
    return errors.unrepeatable(next(new, line))

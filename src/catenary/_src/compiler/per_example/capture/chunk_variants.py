"""Tracing a function of one example, and compiling and caching it for chunks of a batch.

Discovery, guards and audits are shared with `compile`. Unlike there, a trace's effects are never
committed: the trace only yields a graph, and every example then takes the same native path. The
function's writes are dropped, which matches the eager loop, where `Isolation` undoes them.
"""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array
from catenary._src.base.random import bits
from catenary._src.base.tracing_hooks import tracing
from catenary._src.base.user_frames import Line, user_line
from catenary._src.compiler.backends import Placement
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.capture.guards import guards
from catenary._src.compiler.capture.opaque.decorator import FUNCTION_ATTRIBUTE
from catenary._src.compiler.capture.trace_lock import try_trace_lock
from catenary._src.compiler.capture.tracing import Trace, trace, unrepeatable
from catenary._src.compiler.capture.variant import Variant
from catenary._src.compiler.capture.variants import Call, Variants
from catenary._src.compiler.errors import (
    TRACING_FAILURES,
    CompileWarning,
    NoNativeCode,
    describe_failure,
    warn_of_no_native_code,
)
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.per_example.capture.chunking import Chunking, chunking_for
from catenary._src.compiler.per_example.capture.fixed_absorption import FixedAbsorption
from catenary._src.compiler.per_example.capture.isolation import Isolation
from catenary._src.compiler.per_example.capture.tripwires import may_hold_data
from catenary._src.compiler.per_example.job import ExampleResult, IsolationPolicy, Job
from catenary._src.compiler.per_example.passes.chunk_graph import ChunkGraphBuilder
from catenary._src.compiler.per_example.passes.plans import ExamplePlan
from catenary._src.compiler.trace.recording import Origin
from catenary._src.compiler.trace.rules.registry import as_node

#: The row of each example that native code left out, and the random keys that were drawn for it.
Leftovers = list[tuple[int, list[int]]]

#: How many examples of a batch to try tracing, since one that takes a rare path gives no graph.
_ATTEMPTS = 3
#: Slots of these kinds can come to hold private data only by failing a guard, or through another
#: slot.
_PINNED = (Kind.VALUE, Kind.ITEMS, Kind.SEQUENCE, Kind.MAPPING, Kind.ALIAS)


class _Untraceable(Exception):
    """The function cannot be compiled for chunks. The argument is the reason."""


class _ChunkVariant(Variant):
    """One cached variant of the function, with a native program for each plan and chunk length.

    Attributes:
        chunkings: How batches are split, for each plan and kind of job.
        programs: The program for a plan and a length.
        unread: The slots that have held private data, but that the function did not read.
        has_branches: Whether the graph has code that a trial on one example may not run.
        reached_private_data: Whether the variant's first trial had any tripwire.
    """

    def __init__(self, layout: Layout, traced: Trace, cause: str, columns: list[Array]) -> None:
        super().__init__(layout, guards.compile_guard(layout, traced.value_guards), traced, cause)
        self.chunkings: dict[tuple[ExamplePlan, bool, bool], Chunking] = {}
        self.programs: dict[tuple[ExamplePlan, int], Any] = {}
        given = traced.recording.registers[: len(layout)]
        self.unread: set[Slot] = set()
        self.has_branches, self.reached_private_data = traced.recording.has_branches, False
        places = {id(column): i for i, column in enumerate(columns)}
        others = (x for x in layout if x.kind not in _PINNED and id(given[x.number]) not in places)
        self._holders = [
            slot
            for slot in others
            if may_hold_data(slot, given[slot.number]) and not _is_setting(slot, given)
        ]
        arrays = [(n, id(traced.recording.registers[r])) for n, r in self._arrays]
        self._columns = [(n, places[array]) for n, array in arrays if array in places]
        sources = enumerate(traced.recording.inputs)
        self._key_inputs = [
            (n, slice(x.register, x.register + x.shape[0]))
            for n, x in sources
            if x.origin is Origin.KEY
        ]
        registers = {id(value): register for register, value in enumerate(given)}
        self._labels = [(registers.get(id(x)), x) for x in _result_of(traced).labels]
        self._labels = [(r, x if r is None else None) for r, x in self._labels]

    def graphs(self, traced: Trace, plan: ExamplePlan) -> ChunkGraphBuilder:
        assert traced.graph is not None
        result, inputs = _result_of(traced), list(traced.recording.inputs.values())
        gradients, scalars = ([*map(as_node, arrays)] for arrays in result[:2])
        own = [inputs[number] for number, _ in [*self._columns, *self._key_inputs]]
        return ChunkGraphBuilder(plan, gradients, scalars, traced.graph, own, len(inputs))

    def private_slots(self, registers: tuple[Any, ...], job: Job) -> set[Slot]:
        """The slots that hold private data now. Guards only test shapes, so each batch asks."""
        is_private = job.policy.is_private
        return {slot for slot in self._holders if is_private(slot.path, registers[slot.number])}

    def missing_lengths(self, job: Job) -> set[int]:
        lengths = self.chunkings[_chunking_key(job)].lengths(job.batch.size)
        return {length for length in lengths if (job.collector.plan, length) not in self.programs}

    def is_ready(self, job: Job) -> bool:
        return _chunking_key(job) in self.chunkings and not self.missing_lengths(job)

    def run_chunks(self, registers: tuple[Any, ...], job: Job) -> Leftovers:
        batch, plan = job.batch, job.collector.plan
        began = time.perf_counter()
        inputs = [*self._inputs, None, numpy.array(job.collector.limit)]
        for number, register in self._arrays:
            inputs[number] = registers[register]
        labels = [x if register is None else registers[register] for register, x in self._labels]
        keys = numpy.empty((batch.size, 0), numpy.uint64)
        if self._keys.size:  # draw the keys in the same order as the eager loop
            with job.policy.seeding():
                keys = bits.draw_keys(batch.size * self._keys.size).reshape(batch.size, -1)
        left_out: list[int] = []
        last = batch.size - 1
        chunking = self.chunkings[_chunking_key(job)]
        for rows in chunking.chunks(batch.size, job.policy.permutation):
            is_wanted = inputs[-2] = rows < batch.size
            is_slice = not chunking.is_shuffled and is_wanted[-1]
            filled = slice(rows[0], rows[-1] + 1) if is_slice else numpy.minimum(rows, last)
            for number, column in self._columns:
                inputs[number] = batch.columns[column][filled]
            for number, columns in self._key_inputs:
                inputs[number] = keys[filled, columns].ravel()
            outputs = self.programs[plan, len(rows)].run(inputs)
            done = numpy.zeros(len(rows), bool) if outputs is None else outputs[0]
            if found := int(numpy.count_nonzero(done)):
                job.collector.add_chunk(rows[0], found, outputs[1:], labels)
            left_out += rows[is_wanted & ~done].tolist()
        self._calls_to_audit -= 1
        self.seconds_per_call = min(self.seconds_per_call, time.perf_counter() - began)
        return [(row, keys[row].tolist()) for row in left_out]


def _is_setting(slot: Slot, values: Sequence[Any]) -> bool:
    """Whether `slot` is inside a parameter's initializer or update rule, which hold no batch."""
    while (holder := slot.holder) is not None:
        if issubclass(type(values[holder.number]), Variable):
            return slot.key in ("initializer", "update_rule")
        slot = holder
    return False


def _chunking_key(job: Job) -> tuple[ExamplePlan, bool, bool]:
    return job.collector.plan, job.policy.has_noise, job.varies


class ChunkVariants(Variants):
    """The cache of compiled variants of a per-example function."""

    is_lazy = False  # any item of a container may be private, and need a tripwire

    def __init__(self, line: Line) -> None:
        super().__init__(line)
        # An opaque function's own state could carry one example to another, so it is found too.
        self._missed.add(FUNCTION_ATTRIBUTE)
        self._built: dict[tuple[Graph, Placement | None], Any] = {}
        self.absorption: FixedAbsorption = FixedAbsorption()

    def isolated(
        self, function: Callable[..., Any], policy: IsolationPolicy, keeps_logs: bool = False
    ) -> Isolation:
        """Prepare `function` for eager calls, also with the objects that only traces have seen."""
        return Isolation(function, policy.is_private, self._missed, keeps_logs)

    def run(self, job: Job) -> Leftovers | None:
        """Run the job's chunks natively. Return the examples left out, or None if all were."""
        if not self._why_no_native_code:
            try:
                return self._run_natively_in_chunks(job)
            except NoNativeCode as error:  # raised before any chunk has run
                self._why_no_native_code = str(error)
        warn_of_no_native_code(self._why_no_native_code)
        return None

    def _run_natively_in_chunks(self, job: Job) -> Leftovers | None:
        with self.lock:
            self._earn_budget()
            self.absorption.learn_once(job, lambda call: self._trial(call, job)[0])
            for row in range(min(job.batch.size, _ATTEMPTS)):
                args, kwargs, columns = job.batch.example(row)
                call = _saving_result(job.function), args, kwargs
                try:
                    variant, registers = self._admit(call, columns, job)
                except _Untraceable as reason:
                    self.warn_of_loop(str(reason))
                    return None
                if variant is not None:
                    private = variant.private_slots(registers, job)
                    if private - variant.unread:
                        self._trial(call, job)
                        variant.unread |= private
                    if variant.has_branches and (private or variant.reached_private_data):
                        self.warn_of_loop(
                            "the loss can reach private data, and a branch may read it"
                        )
                        return None
                    with variant.calling_opaque(registers):
                        return variant.run_chunks(registers, job)
            return None

    def _trial(self, call: Call, job: Job) -> tuple[Any, Isolation]:
        """Run `call` eagerly and undo its effects, so that the user's errors surface unchanged."""
        function, args, kwargs = call
        trial = self.isolated(function, job.policy)
        with _keeping_random_state(), job.policy.seeding(trial.generators):
            return trial(args, kwargs), trial

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn_explicit(message, CompileWarning, *user_line())

    def warn_of_loop(self, reason: str) -> None:
        self._warn("loop", f"the examples go through a slow loop: {reason}")

    def warn_of_writes(self, isolation: Isolation, job: Job) -> None:
        if isolation.log:
            self.warn_of_loop(_changes_log(isolation.log, job))
        if isolation.lost:
            self._warn(
                "lost",
                f"the loss writes to {isolation.lost}, which is undone after each example, since "
                "it could carry one example to another. Change it outside, from public data.",
            )

    def _admit(
        self, call: Call, columns: list[Array], job: Job
    ) -> tuple[_ChunkVariant | None, tuple[Any, ...]]:
        """Find or build a variant with programs for this batch, and return it with its registers.

        The variant is None if none can be built from this example.
        """
        variant: Any
        variant, registers = self._lookup(call)
        if variant is not None and not variant.needs_trace and variant.is_ready(job):
            return variant, registers
        with _keeping_random_state(), try_trace_lock() as is_locked:
            if is_locked:
                variant = self._lookup(call)[0] or self._new_variant(call, columns, job)
            if is_locked and variant is not None:
                self._build(variant, call, job)
        if variant is None or not variant.is_ready(job):
            return None, ()
        return variant, self._admitted(variant, call)

    def _admitted(self, variant: _ChunkVariant, call: Call) -> tuple[Any, ...]:
        registers = variant.admit(call)
        if registers is None:
            raise _Untraceable("the loss changes what its own trace relies on")
        return registers

    def _new_variant(self, call: Call, columns: list[Array], job: Job) -> _ChunkVariant | None:
        layout, values, cause = self._discover(call)
        if self._budget < 1:
            raise _Untraceable(self._fallback_reason or f"the loss keeps recompiling: {cause}")
        self._budget -= 1
        _, trial = self._trial(call, job)
        if trial.log:
            raise _Untraceable(_changes_log(trial.log, job))
        self.warn_of_writes(trial, job)
        traced = self._trace(layout, values, is_first=True)
        if traced is None:
            return None
        _require_traced(columns, traced)
        variant = _ChunkVariant(layout, traced, cause, columns)
        variant.reached_private_data = bool(trial.tripwires)
        self._keep(variant)
        return variant

    def _trace(
        self, layout: Layout, values: tuple[Any, ...], is_first: bool = False
    ) -> Trace | None:
        """Trace the function and undo its effects. Return None if the example took a rare path."""
        try:
            traced = trace(layout, values, self.line, is_first)
        except TRACING_FAILURES as error:
            raise _Untraceable(describe_failure(error)) from None
        traced.backup.restore()
        self._missed |= traced.unwatched
        fallback_reason, objection = traced.recording.fallback_reason, traced.recording.objection
        self._fallback_reason = None if fallback_reason is None else fallback_reason.cause
        if objection is not None or (fallback_reason is not None and fallback_reason.is_lasting):
            raise _Untraceable(objection or self._fallback_reason)
        return None if traced.graph is None else traced

    def _build(self, variant: _ChunkVariant, call: Call, job: Job) -> None:
        """Retrace, check that the trace matches the variant's, and compile any missing programs."""
        if job.policy.has_noise and variant.opaque_sites:
            raise _Untraceable("the loss calls an opaque function, which must be watched each time")
        began = time.perf_counter()
        traced = self._trace(variant.layout, self._admitted(variant, call)[: len(variant.layout)])
        if traced is None:
            return
        if traced.signature() != variant.signature:
            error = unrepeatable(variant.lines, traced, self.line)
            self._variants.remove(variant)
            raise error if variant.programs else _Untraceable(error)
        seconds = time.perf_counter() - began
        if not variant.is_ready(job):
            graphs = variant.graphs(traced, job.collector.plan)
            if _chunking_key(job) not in variant.chunkings:
                variant.chunkings[_chunking_key(job)] = chunking_for(
                    job.usual_size,
                    graphs.bytes_per_example(),
                    job.policy.has_noise,
                    traced.placement() is not None,
                    job.varies,
                )
            for length in variant.missing_lengths(job):
                program = self._shared_program(traced, graphs.of_length(length), variant.cause)
                variant.program = variant.programs[job.collector.plan, length] = program
        variant.schedule_audit(seconds)

    def _shared_program(self, traced: Trace, graph: Graph, cause: str) -> Any:
        used = {id(x) for variant in self._variants for x in variant.programs.values()}  # type: ignore[attr-defined]
        self._built = {key: program for key, program in self._built.items() if id(program) in used}
        traced = dataclasses.replace(traced, graph=graph)
        if (key := (graph, self._placement(traced))) not in self._built:
            self._built[key] = self._program(traced, cause)
        return self._built[key]

    def _placement(self, traced: Trace) -> Placement | None:
        """Place the mask of finished examples and the scalar sums on the host, for one transfer."""
        if (placement := traced.placement()) is None or traced.graph is None:
            return None
        count, gradients = len(traced.recording.inputs), len(_result_of(traced).gradients)
        scalars = [i for i, y in enumerate(traced.graph.outputs) if i > gradients and not y.shape]
        return placement._replace(
            host_inputs=placement.host_inputs | {count, count + 1},
            host_outputs=frozenset([0, *scalars]),
        )


@contextlib.contextmanager
def _keeping_random_state() -> Iterator[None]:
    state = numpy.random.get_state(legacy=False)
    try:
        yield
    finally:
        numpy.random.set_state(state)


def _require_traced(columns: list[Array], traced: Trace) -> None:
    """Raise unless every column was traced, or this example's values would be baked in."""
    recording = traced.recording
    registers = {x.source.register for x in recording.storages if x.source is not None}
    stood_in = {id(recording.registers[x]) for x in registers - recording.pinned.keys()}
    for column in columns:
        if id(column) not in stood_in:
            kind = f"{type(column).__name__} of {getattr(column, 'dtype', 'objects')}"
            raise _Untraceable(f"the batch has a {kind}, which cannot be traced")


def _changes_log(name: str, job: Job) -> str:
    if job.policy.has_noise:
        return (
            f"the loss changes {name}. That is undone after each example, since it could carry "
            "one example to another, and has had no noise."
        )
    return (
        f"the loss changes {name}. Examples are kept apart only if no loss depends on that, and "
        "what it holds has had no noise."
    )


def _saving_result(function: Callable[..., ExampleResult]) -> Callable[..., None]:
    """Wrap `function` to save its traced result in the recording, where `_result_of` finds it."""

    def call(*args: Any, **kwargs: Any) -> None:
        result = function(*args, **kwargs)
        if (recording := tracing.current()) is not None:
            recording.defer(len, result)

    return call


def _result_of(traced: Trace) -> ExampleResult:
    arguments: Sequence[Any] = traced.deferred[-1][1]
    return arguments[0]

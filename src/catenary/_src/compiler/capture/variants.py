"""The cache of one step, and the choice for each call: eager, traced or native."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
import time
import warnings
import weakref
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any

from catenary._src.base.modes import modes
from catenary._src.base.tracing_hooks import exchanges
from catenary._src.base.tracing_hooks.absorption import Absorption
from catenary._src.base.user_frames import Line
from catenary._src.compiler import backends, errors
from catenary._src.compiler.backends import Builder, Placement, Program
from catenary._src.compiler.capture import blas, interrupts, nested
from catenary._src.compiler.capture.discovery.code import mentions_loop
from catenary._src.compiler.capture.discovery.discovery import discover, is_number
from catenary._src.compiler.capture.discovery.queries import merge_hints
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, foreign_namespaces
from catenary._src.compiler.capture.eager import EagerCalls
from catenary._src.compiler.capture.eager_cases import EagerCases
from catenary._src.compiler.capture.effects.snapshot import Backup
from catenary._src.compiler.capture.guards import guards
from catenary._src.compiler.capture.long_graphs import LongGraphs
from catenary._src.compiler.capture.opaque import journal
from catenary._src.compiler.capture.shapes import (
    Choice,
    ShapePolicy,
    is_ragged,
    shapes_of,
    size_arguments,
)
from catenary._src.compiler.capture.trace_lock import try_trace_lock
from catenary._src.compiler.capture.tracing import Trace, trace, unrepeatable
from catenary._src.compiler.capture.variant import CheckFailed, Variant
from catenary._src.compiler.errors import CompileError, CompileWarning, NoNativeCode, UnsafeInputs

MAX_VARIANTS = 32
#: The number of traces that a step may spend on new variants, and the number of calls that add one
#: trace back to that budget.
BUDGET = 16
CALLS_PER_TRACE = 200

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]

_all: weakref.WeakSet[Variants] = weakref.WeakSet()


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Pause garbage collection, which would keep rescanning the long-lived objects of compiling."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Variants:
    """The cached variants of one step, and the dispatch of each call to eager, traced or native.

    Args:
        line: Where the step is defined, for errors and warnings.

    Attributes:
        reasons: Why each native program was built.
        program: The native program that ran last, or None.
    """

    #: Whether discovery may leave long containers closed.
    is_lazy = True

    def __init__(self, line: Line) -> None:
        self.line = line
        self.lock = threading.RLock()
        self.reasons: list[str] = []
        self.program: Program | None = None
        self._variants: list[Variant] = []  # the most recently used first
        self._layout: Layout | None = None  # of the last call that no variant admitted
        self._changing: set[Hashable] = set()  # the paths of numbers that have changed
        self._missed: set[Any] = set()  # what traces used, although discovery had left it out
        self._eager_cases = EagerCases(retry_after=CALLS_PER_TRACE)
        self._budget = float(BUDGET)
        self._opaque_outcomes: list[journal.Outcome] = []  # of the latest `_trace_first`
        self._shapes = ShapePolicy()
        self._sizes: set[int | str] = set()  # the int arguments that count as shapes
        self._paid_for: set[str] = set()  # the chosen shapes that have had their share of budget
        self._long_graphs = LongGraphs(line)
        self._warned: set[str] = set()
        self._fallback_reason: str | None = None  # why the last trace was abandoned, if it was
        self._why_no_native_code = backends.LOAD_FAILURE  # "" if native code works
        self._eager = EagerCalls()
        self.absorption = Absorption()
        _all.add(self)

    def call(self, call: Call) -> Any:
        """Run `(function, args, kwargs)` natively if a variant fits, or else traced or eagerly."""
        with self.lock, self.absorption, interrupts.DeferInterrupts():
            self._earn_budget()
            if not modes.is_repeatable:
                if self._shapes.calls:
                    return self._run_as_chosen(self._shapes, call)
                variant, registers = self._lookup(call)
                if (variant is None or variant.program is None) and self._must_wait(call):
                    return self._run_eagerly(call)
                return self._dispatch(call, variant, registers)
            if (saved := modes.saved_shapes) is None:  # a resumed run would not have the counts
                return self._dispatch(call, *self._lookup(call))
            name = getattr(call[0], "__qualname__", type(call[0]).__qualname__)
            policy = ShapePolicy(**saved[name]).copy()
            result = self._run_as_chosen(policy, call)
            # A call that has raised is not counted. Nor is a private one, whose size is secret.
            if not modes.step_stays_eager:
                saved[name] = vars(policy)
            return result

    def _dispatch(self, call: Call, variant: Variant | None, registers: tuple[Any, ...]) -> Any:
        """Run a call that may be native, given the result of `_lookup`."""
        if self._why_no_native_code and (variant is None or variant.program is None):
            return self._run_without_native_code(call)
        if variant is None and (known := self._eager_cases.find(call)):
            return self._run_layout_eagerly(*known)
        if (variant is None or variant.needs_trace) and self._may_trace(variant):
            with try_trace_lock() as is_locked:
                # Look again: under the lock, no other thread has stand-ins installed.
                variant, registers = self._lookup(call)
                if is_locked and variant is None:
                    return self._begin_variant(call)
                if is_locked and variant is not None and variant.needs_trace:
                    return self._retrace(variant, call, registers)
        if variant is not None and variant.program is not None:
            return self._run_natively(variant, registers)
        return self._run_eagerly(call)

    def _shapes_of(self, call: Call) -> str:
        return shapes_of(*call[1:], self._sizes)

    def _must_wait(self, call: Call) -> bool:
        """Count a call that is not native yet, and say whether it is too early to trace its shapes.

        Shapes that have come only once may never come again. They are traced only if the step has
        compiled, and if no other shapes are waiting too.
        """
        policy, key = self._shapes, self._shapes_of(call)
        if key in policy.native:
            return False
        count = policy.count(key)
        if not policy.calls and count >= (2 if self.reasons else 3):
            policy.make_native(key)
        is_settled = self._layout is None or (bool(self.reasons) and len(policy.counts) == 1)
        return bool(policy.calls) or (count == 1 and not is_settled)

    def _run_as_chosen(self, policy: ShapePolicy, call: Call) -> Any:
        key = self._shapes_of(call)
        choice = policy.choose(key)
        if choice is Choice.NATIVE:
            if key not in self._paid_for:  # the policy has a budget of its own
                self._paid_for = {key, *self._paid_for.intersection(policy.native)}
                self._budget = max(self._budget, 2)
            return self._dispatch(call, *self._lookup(call))
        if choice is Choice.ESTIMATE and not self._why_no_native_code:
            with try_trace_lock() as is_locked:
                if is_locked:
                    with contextlib.suppress(CompileError):
                        return self._estimate_costs(policy, call)
                    return self._redo_eagerly(call)
        if policy.shapes > BUDGET and "shapes" not in self._warned:
            self.warn_once("shapes", errors.MANY_SHAPES.format(self._describe_change(call)))
        return self._run_eagerly(call)

    def _estimate_costs(self, policy: ShapePolicy, call: Call) -> Any:
        """Make a call by tracing it, only to tell `policy` what compiling would cost."""
        traced = self._trace_first(*self._discover(call)[:2])
        if traced.graph is None:
            return self._finish_eagerly(traced)
        policy.estimate(traced.graph)
        return traced.commit()

    def _describe_change(self, call: Call) -> str:
        """Name an argument whose shape differs from an earlier call's, if one is known."""
        cause = self._discover(call)[2]
        return f" ({cause})" if "changed" in cause else ""

    def call_eagerly(self, call: Call) -> Any:
        with self.lock, interrupts.DeferInterrupts():
            return self._run_eagerly(call)

    def _run_eagerly(self, call: Call) -> Any:
        backends.release_working_memory(self.program)
        return self._eager.run(call)

    def _run_layout_eagerly(self, layout: Layout, values: tuple[Any, ...]) -> Any:
        backends.release_working_memory(self.program)
        return Backup(layout, values).attempt()

    def _run_without_native_code(self, call: Call) -> Any:
        errors.warn_of_no_native_code(self._why_no_native_code)
        return self._run_eagerly(call)

    def call_nested(self, call: Call, caller: FrameType) -> Any:
        return nested.run(call, self._eager, caller)

    def _earn_budget(self) -> None:
        self._budget = min(self._budget + 1 / CALLS_PER_TRACE, BUDGET)

    def _may_trace(self, variant: Variant | None) -> bool:
        if self._budget >= 1:
            return True
        return "budget" not in self._warned if variant is None else self._fallback_reason is None

    def _lookup(self, call: Call) -> tuple[Variant | None, tuple[Any, ...]]:
        for position, variant in enumerate(self._variants):
            registers = variant.admit(call)
            if registers is not None:
                if position:
                    self._variants.insert(0, self._variants.pop(position))
                return variant, registers
        return None, ()

    def _run_natively(
        self, variant: Variant, registers: tuple[Any, ...], keys: list[int] | None = None
    ) -> Any:
        self.program = variant.program
        with exchanges.ReuseResults():
            try:
                return variant.run(registers, keys)
            except UnsafeInputs as problem:
                self.warn_once(str(problem), f"runs eagerly while {problem}")
            except CheckFailed:
                pass
            with variant.replaying():
                return self._run_layout_eagerly(variant.layout, registers[: len(variant.layout)])

    def _keep(self, variant: Variant) -> None:
        self._variants = [variant, *self._variants[: MAX_VARIANTS - 1]]

    def _discover(self, call: Call) -> tuple[Layout, tuple[Any, ...], str]:
        """Discover a call that no variant admits.

        Returns:
            The layout, the slot values, and the reason for the miss, which is "" on the first call.
        """
        layout, values = discover(call, self._missed, self.is_lazy)
        previous, self._layout = self._layout, layout
        if previous is None:
            return layout, values, ""
        closest = self._variants[0].layout if self._variants else previous
        self._make_numbers_live(closest, layout, values)
        return layout, values, self._cause(closest, layout)

    def _begin_variant(self, call: Call) -> Any:
        is_first = self._layout is None
        layout, values, cause = self._discover(call)
        if is_first:
            return self._first_call(layout, values)
        if self._budget < 1:
            if self._fallback_reason is None:
                self.warn_once("budget", f"keeps recompiling, so new variants run eagerly: {cause}")
            self._warned.add("budget")
            return self._run_layout_eagerly(layout, values)
        self._budget -= 1
        return self._add_variant(layout, values, cause)

    def _first_call(self, layout: Layout, values: tuple[Any, ...]) -> Any:
        """Run the step's first call eagerly, so that it may set up state by any means.

        Even the first call is traced, if it can be, under `modes.is_repeatable` and in a step that
        seems to have a loop. That loop's eager time and memory would grow with its length.
        """
        if has_loop := mentions_loop(values):  # an int argument may be the loop's length
            arguments = (slot for slot in layout if slot.parent in layout[2:4])
            self._changing |= {slot.path for slot in arguments if type(values[slot.number]) is int}
            self._make_numbers_live(layout, layout, values)
        if modes.is_repeatable or (has_loop and not is_ragged(*values[0][1:])):
            with contextlib.suppress(CompileError):
                return self._add_variant(layout, values, "")
            return self._redo_eagerly(values[0])
        with self._long_graphs.counting(self._shapes_of(values[0])):
            return self._run_layout_eagerly(layout, values)

    def _redo_eagerly(self, call: Call) -> Any:
        """Run a call whose trace was refused, without repeating the opaque calls that it made."""
        made = (x for x in self._opaque_outcomes if not isinstance(x.error, CompileError))
        with journal.replaying(made), self._long_graphs.counting(self._shapes_of(call)):
            return self._run_layout_eagerly(*self._discover(call)[:2])

    def _trace_first(self, layout: Layout, values: tuple[Any, ...]) -> Trace:
        """Trace a call that no variant admits, and keep what the trace has learned."""
        backends.release_working_memory(self.program)
        began = time.perf_counter()
        self._opaque_outcomes = []
        with self._long_graphs.following(self._shapes_of(values[0])):
            traced = trace(layout, values, self.line, True, (), self._opaque_outcomes)
        self._missed = merge_hints(self._missed, traced.unwatched)
        self._sizes |= size_arguments(layout, traced.recording)
        self._fallback_reason = None
        self._long_graphs.add_time(began, traced.graph)
        return traced

    def _add_variant(self, layout: Layout, values: tuple[Any, ...], cause: str) -> Any:
        traced = self._trace_first(layout, values)
        if traced.recording.has_loops and traced.recording.setup is not None:
            traced.backup.restore()
            traced.generators.rewind()
            traced.recording.setup()
            with journal.replaying(traced.opaque.outcomes):
                return self._add_variant(*self._discover(values[0])[:2], cause)
        if traced.graph is None:
            if not cause:  # a first call may do one-time setup, so do not warn or remember it
                return traced.commit()
            result = self._finish_eagerly(traced)
            self._eager_cases.note(layout, traced)
            return result
        try:
            variant = Variant(
                layout, guards.compile_guard(layout, traced.value_guards), traced, cause
            )
        except BaseException:
            traced.backup.restore()
            raise
        self._keep(variant)
        recording = traced.recording
        if not (
            modes.is_repeatable or recording.meets_gpu or recording.has_loops or recording.estimates
        ):
            return traced.commit()
        traced.backup.restore()
        with journal.replaying(traced.opaque.outcomes):
            return self._redo_natively(variant, traced, values[0])

    def _finish_eagerly(self, traced: Trace) -> Any:
        """Commit an abandoned trace, and warn with the reason if later calls will be eager too."""
        result, fallback_reason = traced.commit(), traced.recording.fallback_reason
        assert fallback_reason is not None
        self._fallback_reason = fallback_reason.cause
        if fallback_reason.is_lasting or self._budget < 1:
            self.warn_once("fallback_reason", f"runs eagerly while {fallback_reason.cause}")
        return result

    def _make_numbers_live(self, old: Layout, new: Layout, values: tuple[Any, ...]) -> None:
        """Turn the numbers that have changed, or that the first call created, into host scalars.

        Such a number stays a host scalar in later variants. A number in another library's object is
        left alone until a trace has shown that the step only reads that object.
        """
        foreign = set() if self._variants else foreign_namespaces(new)
        for before, slot in guards.differences(old, new):
            if slot.parent in foreign:
                continue
            if is_number(values[slot.number]) and (before is not None or not self._variants):
                self._changing.add(slot.path)
        for slot, value in zip(new, values, strict=True):
            if slot.path in self._changing and is_number(value):
                slot.kind, slot.expected = Kind.NUMBER, type(value)

    def _cause(self, old: Layout, new: Layout) -> str:
        """Describe why no variant admitted the call whose layout is `new`."""
        causes = [variant.miss for variant in self._variants if variant.miss]
        value_guards = self._variants[0].value_guards if self._variants else ()
        causes += [f"{guard.name} changed" for guard in value_guards if not guard.holds()]
        causes += [guards.describe_change(a, b) for a, b in guards.differences(old, new) if a]
        return causes[0] if causes else "no trace of it has been fit to keep"

    def _retrace(self, variant: Variant, call: Call, registers: tuple[Any, ...]) -> Any:
        """Retrace the call, check that the trace matches `variant`, and then run it natively."""
        is_new, start = variant.program is None, time.perf_counter()
        backends.release_working_memory(self.program)
        self._begin_building(variant)
        with variant.builder.in_background() if variant.builder else contextlib.nullcontext():
            began = time.perf_counter()
            with blas.one_thread_if_short(variant.seconds_per_call):
                values = registers[: len(variant.layout)]
                traced = trace(variant.layout, values, self.line, False, variant.opaque_sites)
            self._fallback_reason = None
            # Commit or undo the call inside this block, since Ctrl-C may interrupt the wait for the
            # compiler at the block's end.
            if traced.graph is None:
                self._budget = max(self._budget - 1, 0)
                return self._finish_eagerly(traced)
            traced.backup.restore()
            if traced.recording.objection is None and traced.signature() != variant.signature:
                traced.recording.objection = unrepeatable(variant.lines, traced, self.line)
            seconds = time.perf_counter() - began
        result = self._redo_natively(variant, traced, call, seconds)
        self._long_graphs.add_time(start, variant.graph if is_new else None)
        return result

    @_without_collections()
    def _begin_building(self, variant: Variant) -> None:
        """Start compiling a step's first program, to overlap with the second trace."""
        if not self.reasons and variant.builder is None:
            # `_redo_natively` meets the same error later, and handles it.
            with interrupts.allowed(), contextlib.suppress(NoNativeCode):
                builder = backends.builder_for(variant.graph, variant.placement)
                builder.begin()
                variant.builder = builder

    def _redo_natively(
        self, variant: Variant, traced: Trace, call: Call, seconds: float | None = None
    ) -> Any:
        """Run natively a call that was traced and undone.

        Traced and native calls may round differently, so results must not depend on which calls
        happen to be traced.
        """
        traced.backup.arrays.close()  # its copies would stay in memory during the native call
        if traced.recording.objection is not None:
            traced.generators.rewind()
            raise traced.recording.objection
        try:
            with interrupts.allowed():
                variant.program = variant.program or self._program(
                    traced, variant.cause, variant.builder
                )
        except NoNativeCode as error:
            self._why_no_native_code = str(error)
        variant.builder = None
        if variant.program is None:
            traced.generators.rewind()
            return self._run_without_native_code(call)
        if seconds is not None:
            variant.schedule_audit(seconds)
        registers = variant.admit(call)
        if registers is None:
            traced.generators.rewind()
            # An import during the trace may have changed a guard.
            if not all(guard.holds() for guard in variant.value_guards):
                return self._run_eagerly(call)
            raise unrepeatable(variant.lines, traced, self.line)
        return self._run_natively(variant, registers, traced.recording.keys)

    @_without_collections()
    def _program(self, traced: Trace, cause: str, builder: Builder | None = None) -> Program:
        """Return a trace's program, reusing another variant's if graph and placement match."""
        assert traced.graph is not None
        placement = self._placement(traced)
        builder = builder or backends.builder_for(traced.graph, placement)
        for other in self._variants:
            program = other.program
            if program and (program.graph, program.placement) == (builder.graph, placement):
                return program
        program = builder.finish()
        self.reasons.append(cause if self.reasons else "the first compilation")
        self.absorption.is_new = False
        return program

    def _placement(self, traced: Trace) -> Placement | None:
        return traced.placement()

    def last_native(self) -> Variant | None:
        """Return the variant that made the last native call, or None."""
        return next((x for x in self._variants if x.program and x.program is self.program), None)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn_explicit(f"this compiled step {message}", CompileWarning, *self.line)


def _renew_locks() -> None:
    """Replace the locks in a forked child, where the threads that held them no longer exist."""
    for variants in _all:
        variants.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)

"""One cached variant of a step: its guard, its native program, and the tapes run around a call."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from catenary._src.base import copy_on_write
from catenary._src.base.arrays import Array
from catenary._src.base.modes import using_modes
from catenary._src.base.random import bits
from catenary._src.base.tracing_hooks import absorption
from catenary._src.compiler.backends import Builder, Program
from catenary._src.compiler.capture.discovery.slots import Layout
from catenary._src.compiler.capture.guards.guards import Guard
from catenary._src.compiler.capture.opaque import journal
from catenary._src.compiler.capture.opaque.attempts import Attempt
from catenary._src.compiler.capture.tracing import Trace
from catenary._src.compiler.trace.recording import Changed, Origin

#: An audit is a retrace that checks that the step still does the same. The first comes after this
#: many native calls. The interval then doubles, until audits take `AUDIT_SHARE` of the time.
FIRST_AUDIT = 16
AUDIT_SHARE = 0.01


class CheckFailed(Exception):
    """A check failed in native code, before any input was written. The call must run eagerly."""


class Variant:
    """One variant in a step's cache, built from the variant's first trace.

    Attributes:
        program: The native program, or None until the first native call.
        builder: The program's build, if that was started during the second trace.
        seconds_per_call: The least time that a native call has taken.
        cause: Why no earlier variant fitted the call that created this one.
        opaque_sites: The outcome of each opaque call in the first trace.
        miss: Why the last `admit` refused a call although the guard held, or None.
    """

    def __init__(self, layout: Layout, guard: Guard, trace: Trace, cause: str) -> None:
        assert trace.graph is not None
        self.layout, self.guard, self.cause, self.graph = layout, guard, cause, trace.graph
        self.signature, self.lines = trace.signature(), trace.recording.lines
        self.placement, self.value_guards = trace.placement(), trace.value_guards
        self.relied_on = tuple(trace.recording.relied_on)
        self.program: Program | None = None
        self.builder: Builder | None = None
        self.miss: str | None = None
        self._absorption_level = absorption.current_level()
        self._prepare = trace.recording.host.compile()
        self._finish = trace.effects.tape.compile()
        self._calls_to_audit = self._audit_interval = 0
        self.seconds_per_call = math.inf

        self._keys = numpy.zeros(len(trace.recording.keys), numpy.uint64)
        self._drawn_from: Callable[[], Any] | None = None
        self._inputs: list[Array] = []
        self._arrays: list[tuple[int, int]] = []
        self._numbers: list[tuple[Array, int]] = []
        for origin, register, shape, dtype in trace.recording.inputs:
            array = None
            if origin is Origin.KEY:
                array = self._keys[register : register + shape[0]]
            elif origin is Origin.NUMBER:
                array = numpy.zeros(shape, dtype)
                self._numbers.append((array, register))
            else:
                self._arrays.append((len(self._inputs), register))
            self._inputs.append(array)
        self.opaque_sites, self._shared = trace.opaque.sites, frozenset(trace.opaque.shared)
        self._callees = trace.opaque.callees
        self._opaque_outcomes: list[journal.Outcome] = []
        self._written = [target.detail for target, _ in self.graph.stores]

    def admit(self, call: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Run the guard and the host tape. Return the registers, or None if the call misses."""
        values = self.guard(call)
        self.miss = None
        if values is None:
            return None
        if self._absorption_level is not absorption.current_level():
            self.miss = "a derivative met infinity or NaN in an element that is discarded"
            return None
        for callee in self._callees:
            if new := callee.shared_slots(values) - self._shared:
                self.miss = f"an opaque function can now reach {min(slot.name for slot in new)}"
                return None
        try:
            registers = values + self._prepare(values)
            for array, register in self._numbers:
                array[()] = registers[register]
        except Changed as changed:
            self.miss = f"a value that {changed.args[0]} relies on changed"
            return None
        except (ArithmeticError, ValueError, TypeError):
            # Running the step will raise the error at the user's line.
            return None
        return registers

    def run(self, registers: tuple[Any, ...], keys: list[int] | None = None) -> Any:
        """Make the native call that `admit` prepared, replay the effects, and return the result.

        `keys` are random keys that a trace of this call has already drawn. None draws new keys.
        """
        assert self.program is not None
        began = time.perf_counter()
        inputs = self._inputs.copy()
        for number, register in self._arrays:
            inputs[number] = registers[register]
        if self._keys.size:
            self._drawn_from = bits.marked_position() if keys is None else None
            self._keys[...] = bits.draw_keys(self._keys.size) if keys is None else keys
        if copy_on_write.is_anything_watched():
            for number in self._written:
                copy_on_write.before_write(inputs[number])
        if self.opaque_sites:
            with self.calling_opaque(registers):
                outputs = self.program.run(inputs)
        else:
            outputs = self.program.run(inputs)
        if outputs is None:
            raise CheckFailed
        result = self._finish((*registers, outputs))[-1]
        self._calls_to_audit -= 1
        self.seconds_per_call = min(self.seconds_per_call, time.perf_counter() - began)
        return result

    def calling_opaque(self, registers: tuple[Any, ...]) -> contextlib.AbstractContextManager[None]:
        """Return a context for a native call, which keeps the outcomes of its opaque calls."""
        attempt = Attempt(self._shared, registers)
        self._opaque_outcomes = attempt.outcomes
        return using_modes(opaque_attempt=attempt)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Give an eager rerun the last native call's random keys and opaque outcomes.

        The rerun may use fewer of them, for example if it skips an update.
        """
        with (
            bits.replaying(self._keys.tolist(), self._drawn_from),
            journal.replaying(self._opaque_outcomes),
        ):
            yield

    @property
    def needs_trace(self) -> bool:
        return self.program is None or self._calls_to_audit <= 0

    def schedule_audit(self, seconds: float) -> None:
        """Schedule the next audit, given that the retrace just made took `seconds`."""
        longest = int(seconds / (AUDIT_SHARE * self.seconds_per_call))
        # A GPU variant skips the doubling, since a host trace is far slower than its step.
        if self.placement is None:
            longest = min(2 * self._audit_interval, longest)
        self._audit_interval = max(FIRST_AUDIT, longest)
        self._calls_to_audit = self._audit_interval

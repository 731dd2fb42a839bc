"""A cache of the calls whose traces were abandoned, so that similar calls skip the trace."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from catenary._src.compiler.capture.discovery.slots import Layout
from catenary._src.compiler.capture.guards import guards
from catenary._src.compiler.capture.tracing import Trace
from catenary._src.compiler.trace.recording import Changed

MAX_CASES = 8


@dataclass
class _Case:
    """The conditions under which a trace of the step was abandoned.

    Attributes:
        branches: Takes the slot values, and raises `Changed` unless the step would take the
            branches that the abandoned trace took.
        calls_left: How many more calls may match before the step is traced again.
    """

    layout: Layout
    guard: guards.Guard
    branches: Callable[[tuple[Any, ...]], object]
    calls_left: int


class EagerCases:
    """One step's eager cases. Each expires after `retry_after` calls, as its cause may go away."""

    def __init__(self, retry_after: int) -> None:
        self._retry_after = retry_after
        self._cases: list[_Case] = []

    def note(self, layout: Layout, traced: Trace) -> None:
        """Remember an abandoned trace, if a retrace would be abandoned for the same reason."""
        recording = traced.recording
        if recording.fallback_reason is not None and recording.fallback_reason.is_lasting:
            guard = guards.compile_guard(layout, traced.value_guards)
            case = _Case(layout, guard, recording.host.compile(), self._retry_after)
            self._cases = [case, *self._cases[: MAX_CASES - 1]]

    def find(self, call: tuple[Any, ...]) -> tuple[Layout, tuple[Any, ...]] | None:
        """Return the layout and slot values of a call that is known to stay eager, or None."""
        for case in self._cases:
            values = case.guard(call) if case.calls_left else None
            if values is not None:
                with contextlib.suppress(Changed, ArithmeticError, ValueError, TypeError):
                    case.branches(values)
                    case.calls_left -= 1
                    return case.layout, values
        return None

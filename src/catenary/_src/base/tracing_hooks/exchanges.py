"""Exchanges with other processes, each made exactly once however a compiled step runs its call.

The processes do not run a call in the same way: one traces while another is native, and a third
fails a check and starts again eagerly. These rules give them all one sequence of exchanges:

- A trace never communicates. One that meets an exchange is a *dry run*: it goes on with made-up
  results, is undone, and the call is then made natively or eagerly.
- Native code makes an exchange only if all earlier checks hold, so it sends nothing that the eager
  step would not.
- If a later check fails, the eager run is handed the outcomes that native code had.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from catenary._src.base.arrays import Array
from catenary._src.base.modes import modes
from catenary._src.base.tracing_hooks import tracing

Exchange: TypeAlias = Callable[..., tuple[Array, ...]]


class EndOfDryRun(BaseException):
    """Stops a dry run that cannot go on without communicating. The step must not catch it."""


def exchange(function: Exchange, *arrays: Array) -> tuple[Array, ...]:
    """`function(*arrays)`, which communicates, and gives new arrays of the same shapes and dtypes.

    `function` is hashable, and equal for each call that does the same. It only reads `arrays`.
    """
    trace = tracing.current()
    if trace is not None:
        if (results := trace.exchange(_FromNativeCode(function), arrays)) is not None:
            return results
        leave_trace()
        arrays = tuple(map(_released, arrays))
    if not (outcomes := modes.exchange_outcomes):
        return function(*arrays)
    (made, outcome), modes.exchange_outcomes = outcomes[0], outcomes[1:]
    if made != function:
        raise RuntimeError(f"this step ran {made} natively, and then {function} in its place")
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _released(array: Any) -> Array:
    return array._release() if isinstance(array, tracing.Traced) else array


def leave_trace() -> None:
    """Make this call eager, because it is about to communicate in a way that has no native form."""
    trace = tracing.current()
    if trace is not None:
        trace.abandon("sends something other than an array to other processes")
        if trace.is_dry_run:
            raise EndOfDryRun


@dataclass(frozen=True)
class _FromNativeCode:
    """Makes an exchange if the checks so far hold, and keeps its outcome for an eager run."""

    function: Exchange
    __name__ = "exchange"

    def __call__(self, arrays: list[Array], checks_hold: bool) -> tuple[Array, ...]:
        if not checks_hold:
            raise ValueError("a check has failed, so the eager run makes this exchange")
        try:
            results = self.function(*arrays)
        except Exception as error:
            modes.exchange_outcomes += ((self.function, error),)
            raise
        modes.exchange_outcomes += ((self.function, results),)
        return results


class ReuseResults:
    """A context around a native call and its eager fallback, which share exchanged results."""

    def __enter__(self) -> None:
        self._outer, modes.exchange_outcomes = modes.exchange_outcomes, ()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        modes.exchange_outcomes = self._outer


def after_step(function: Callable[..., object], *args: object) -> None:
    """Call `function(*args)` once the compiled step's state is written; outside one, at once."""
    trace = tracing.current()
    if trace is not None:
        trace.defer(after_step, function, *args)
    elif modes.step_depth:
        modes.after_step_tasks += ((function, args),)
    else:
        function(*args)


class StepScope:
    """A context around any call of a compiled step. The outermost runs the `after_step` tasks."""

    def __enter__(self) -> None:
        modes.step_depth += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        modes.step_depth -= 1
        if modes.after_step_tasks and not modes.step_depth:
            tasks, modes.after_step_tasks = modes.after_step_tasks, ()
            for function, args in tasks if kind is None else ():
                function(*args)

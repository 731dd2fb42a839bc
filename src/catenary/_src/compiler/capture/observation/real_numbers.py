"""Replacing host scalars with plain numbers, for code that would reject or keep a host scalar.

Until a trace is abandoned, the step has run only pure code. So when the step reaches impure code,
or pure code rejects a host scalar, the call can be undone and rerun eagerly.

If unwinding the step would run the user's exception handlers, and so run them twice, the call
continues instead. Each host scalar is then replaced by its number, in the running frames too. A
host scalar on the interpreter's value stack cannot be reached, so it is replaced once it arrives in
a variable or in the arguments of a Python function.
"""

import ctypes
import inspect
import itertools
import re
import sys
import traceback
from types import CodeType, FrameType
from typing import Any

from catenary._src.base.provenance import Role, role_of
from catenary._src.base.tracing_hooks import tracing
from catenary._src.base.tracing_hooks.exchanges import EndOfDryRun
from catenary._src.base.user_frames import Line
from catenary._src.compiler import errors
from catenary._src.compiler.capture.discovery.code import package_of, with_nested
from catenary._src.compiler.capture.discovery.slots import Layout, changed_foreign_state
from catenary._src.compiler.capture.effects.bindings import Bindings
from catenary._src.compiler.capture.effects.substitution import StandInRemover
from catenary._src.compiler.capture.observation.references import has_try
from catenary._src.compiler.capture.tracebacks import raising_line
from catenary._src.compiler.trace.host import HostScalar
from catenary._src.compiler.trace.recording import Recording

#: Matches the TypeErrors that a plain number would cause too, when code probes an argument's type.
_PROBES = re.compile(r"len\(\)|itera|subscriptable|callable|hashable|keyword argument")
_REFUSALS = re.compile(r"HostScalar|type (int|float) is not JSON serializable")


class RealNumbers:
    """Replaces the host scalars of one trace. Construct it in the frame that runs the trace."""

    def __init__(self, layout: Layout, values: tuple[Any, ...], bindings: Bindings) -> None:
        self._layout, self._values, self._bindings = layout, values, bindings
        self._outermost = id(sys._getframe(1))
        self._remove = StandInRemover(_real, ())  # `on_abandon` replaces this if the call continues

    def on_abandon(self, recording: Recording) -> None:
        """End the trace for an eager rerun, or else give the running step its real numbers."""
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        frames = list(itertools.takewhile(lambda frame: id(frame) != self._outermost, frames))
        if (
            recording.fallback_reason
            and recording.fallback_reason.is_lasting
            and self._can_unwind_without_handlers(frames)
        ):
            recording.is_dry_run = True
            raise EndOfDryRun
        self._remove = StandInRemover(_real, self._values)
        self._bindings.rewrite(self._remove)
        # Do not displace a debugger's trace function.
        may_watch = recording.reads is not None or sys.gettrace() is None
        for frame in frames:
            if role_of(str(frame.f_globals.get("__name__"))) is not Role.COMPILER:
                _rewrite_locals(frame, self._remove)
            if may_watch and not _is_catenarys(frame):
                frame.f_trace = self._on_event
        if may_watch:
            sys.settrace(self.on_call)

    def on_call(self, frame: FrameType, _: str, __: object) -> None:
        """Replace host scalars in a call's arguments. Installed by `on_abandon` with `settrace`."""
        if frame.f_back and frame.f_back.f_trace == self._on_event and not _is_catenarys(frame):
            _rewrite_locals(frame, StandInRemover(_real, self._values))

    def _on_event(self, frame: FrameType, event: str, detail: Any) -> Any:
        recording: Any = tracing.current()
        if event == "line":
            _rewrite_locals(frame, self._remove)
        elif event == "exception" and recording is not None and is_host_scalar_error(detail[1]):
            refusal = errors.needs_real_number(Line(frame.f_code.co_filename, frame.f_lineno))
            recording.error = recording.error or refusal  # the step may catch the TypeError
        return self._on_event

    def close(self) -> None:
        if sys.gettrace() == self.on_call:
            sys.settrace(None)

    def _can_unwind_without_handlers(self, frames: list[FrameType]) -> bool:
        """Whether an exception could leave the step without running any of the user's code."""
        if changed_foreign_state(self._layout, self._values):  # a rerun would repeat the change
            return False
        running = {frame.f_code for frame in frames}
        users = [self._values[slot.number] for slot in self._layout if slot.is_users_code]
        for part in (x for whole in users if type(whole) is CodeType for x in with_nested(whole)):
            may_be_open = part in running or part.co_flags & inspect.CO_GENERATOR
            if part.co_name == "__exit__" or (may_be_open and has_try(part)):
                return False
        return True

    def put_in_outcome(self, outcome: Any) -> Any:
        """Replace host scalars in foreign objects and in a result or error; return the latter."""
        remove = StandInRemover(_real, self._values)
        for slot in self._layout:
            if slot.is_foreign:
                remove.within(self._values[slot.number])
        return remove(outcome)


def _is_catenarys(frame: FrameType) -> bool:
    return package_of(frame.f_globals.get("__name__")) == "catenary"


def _real(value: Any) -> Any:
    return value._value if type(value) is HostScalar else value


def _rewrite_locals(frame: FrameType, remove: StandInRemover) -> None:
    if frame.f_locals is frame.f_globals:
        return
    variables = frame.f_locals
    for name, value in list(variables.items()):
        if (real := remove(value)) is not value:
            variables[name] = real
    if sys.version_info < (3, 13):  # since then, `f_locals` writes through
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def is_host_scalar_error(error: BaseException) -> bool:
    """Whether `error` is the TypeError with which extension code rejects a host scalar."""
    text = str(error) if type(error) is TypeError else ""
    return bool(_REFUSALS.search(text)) and not _PROBES.search(text)


def rerun_if_refused(recording: Recording, error: BaseException, is_caught: bool) -> None:
    """Have the call run again eagerly, if a host scalar may have caused an error.

    Args:
        recording: The trace.
        error: The exception raised in the step.
        is_caught: Whether the step may still catch the error, and so take a different path from
            that of an eager call.
    """
    if not recording.has_numbers or recording.is_abandoned or recording.error is not None:
        return
    if is_caught and not (type(error) is TypeError and not _PROBES.search(str(error))):
        return
    if isinstance(error, TypeError | ValueError):
        recording.is_dry_run = True
        recording.abandon(errors.NEEDS_REAL_NUMBER, is_lasting=True, line=raising_line(error))

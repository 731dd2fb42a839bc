"""Calling a compiled step from another step or from `vmap`, which inlines the inner step.

The inner step has no native program of its own. If it raises, the outer call is undone as a whole.
The inner call needs its own backup only where the caller might catch the error and continue.
"""

import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy

from catenary._src.base.tracing_hooks import tracing
from catenary._src.compiler.capture.discovery import code
from catenary._src.compiler.capture.eager import EagerCalls
from catenary._src.compiler.capture.effects.snapshot import Backup
from catenary._src.compiler.capture.observation import references
from catenary._src.compiler.trace.recording import Recording
from catenary._src.compiler.trace.storage import Storage
from catenary._src.compiler.trace.tracer import Tracer
from catenary._src.compiler.trace.unobserved import unobserved

#: The modules that undo a call when an exception propagates out of it.
_UNDOING = ("catenary._src.compiler.capture.step", "catenary._src.compiler.per_example.capture")


def run(call: tuple[Any, ...], eager: EagerCalls, caller: FrameType) -> Any:
    """Make the call `(function, args, kwargs)`, which the frame `caller` asked for."""
    function, args, kwargs = call
    if not _may_be_caught(caller):
        return function(*args, **kwargs)
    recording: Any = tracing.current()
    if recording is None:
        return eager.run(call)
    backup, restore_tracers = _back_up(recording, call, eager)
    try:
        return backup.attempt()
    except BaseException:
        restore_tracers()
        raise


def _may_be_caught(caller: FrameType) -> bool:
    """Whether user code between the frame `caller` and the outer step has a `try` or `with`."""
    for frame, _ in traceback.walk_stack(caller):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_UNDOING):
            return False
        if code.package_of(module) != "catenary" and references.has_handler(frame.f_code):
            return True
    return False


@unobserved
def _back_up(
    recording: Recording, call: tuple[Any, ...], eager: EagerCalls
) -> tuple[Backup, Callable[[], None]]:
    """Return a backup of a traced call, and a function that restores its tracers' contents."""
    backup, log = eager.back_up(call), recording.undo_log
    storages = {x._storage for x in backup.values if type(x) is Tracer}
    start = len(log)

    def copy(storage: Storage) -> Any:
        """Copy a storage's value; return None if it is read-only or the undo log covers it."""
        value, original = storage.value, storage.original
        is_logged = original is not None and storage.gpu is None and original.flags.c_contiguous
        is_writeable = isinstance(value, numpy.ndarray) and value.flags.writeable
        needs_copy = is_writeable and (not is_logged or id(original) in log.copies)
        return value.copy() if needs_copy else None

    saved = [(x, x.current, x.is_written, copy(x)) for x in storages]

    def restore() -> None:
        log.undo(start)
        for storage, node, is_written, value in saved:
            storage.current, storage.is_written = node, is_written
            if value is not None:
                storage.value[...] = value

    return backup, restore

"""Holding Ctrl-C back while a trainer does something that can be neither undone nor repeated."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, Self


def never() -> bool:
    return False


def _is_switching_context(frame: FrameType | None) -> bool:
    """Whether a `with` block is being entered or left, so that a setting could stay switched."""
    stack = () if frame is None else traceback.walk_stack(frame)
    return any(each.f_code.co_name in ("__enter__", "__exit__") for each, _ in stack)


class Interrupts:
    """A context in which Ctrl-C waits for `deliver`, unless it is safe now or is the second.

    Attributes:
        is_safe: Says whether the run could be resumed if it were interrupted at this moment.
    """

    def __init__(self) -> None:
        self.is_safe: Callable[[], bool] = never
        self._is_pending = False
        self._handler: Any = None

    def __enter__(self) -> Self:
        self._handler = signal.getsignal(signal.SIGINT)
        if callable(self._handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self)
        return self

    def __exit__(self, *exception: object) -> None:
        current: object = signal.getsignal(signal.SIGINT)
        if current is self:  # unless an extension has set its own
            signal.signal(signal.SIGINT, self._handler)
        self.deliver()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_pending or (self.is_safe() and not _is_switching_context(frame)):
            self._is_pending = False
            self._handler(number, frame)
        else:
            self._is_pending = True
            # `print` may be what was interrupted, and cannot be entered twice.
            with contextlib.suppress(OSError):
                os.write(2, b"\nStopping where the run can be resumed. Ctrl-C again stops now.\n")

    def deliver(self) -> None:
        """Let a Ctrl-C that is waiting take effect."""
        if self._is_pending:
            self(signal.SIGINT, None)

"""Deferring Ctrl-C while a step is half applied.

Python raises KeyboardInterrupt at the first instruction after a native call. By then the arrays are
written, but effects such as the optimizer's step count `t` are not. So SIGINT is deferred until the
state is consistent again.
"""

import _signal  # type: ignore[import-not-found]  # `signal` adds 5 us of conversions to a call
import contextlib
from collections.abc import Iterator
from types import FrameType
from typing import Any

from catenary._src.base.modes import modes


class DeferInterrupts:
    """A context that defers Ctrl-C until it exits, or until an `allowed` block inside it starts."""

    __slots__ = ("_handler", "_is_open", "_is_pending")

    def __enter__(self) -> None:
        self._is_open = self._is_pending = False
        self._handler: Any = _signal.getsignal(_signal.SIGINT)
        if callable(self._handler):
            try:
                _signal.signal(_signal.SIGINT, self)
            except ValueError:  # only the main thread is interrupted
                return
            modes.interrupt_hold = self

    def __exit__(self, *_: object) -> None:
        if modes.interrupt_hold is self:
            modes.interrupt_hold = None
            if _signal.getsignal(_signal.SIGINT) is self:  # the step may have set a handler
                _signal.signal(_signal.SIGINT, self._handler)
            self._open()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self._is_open:
            self._is_pending = True
            return
        self._is_open = False  # a second Ctrl-C must not interrupt the undo
        self._handler(number, frame)
        self._is_open = True

    def _open(self) -> None:
        self._is_open = True
        if self._is_pending:
            self._is_pending = False
            self(_signal.SIGINT, None)


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Let Ctrl-C through inside a `DeferInterrupts`, around slow work that the caller can undo."""
    hold = modes.interrupt_hold
    if hold is None:
        yield
        return
    was_open = hold._is_open
    hold._open()
    try:
        yield
    finally:
        hold._is_open = was_open

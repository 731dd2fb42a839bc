"""Skipping an update from a 'pre' hook, and rolling back what earlier hooks have recorded."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from catenary._src.base.modes import modes, using_modes


class SkipStep(Exception):
    """Raised by a 'pre' hook to make `update` return, with parameters and state unchanged."""


@contextlib.contextmanager
def rollback_on_error() -> Iterator[contextlib.ExitStack]:
    """Return a context for the part of an update that can be rolled back.

    The context yields a stack of rollback callbacks, which run only if the block raises.
    """
    with contextlib.ExitStack() as undo, using_modes(update_rollback=undo):
        yield undo
        undo.pop_all()


def on_rollback(undo: Callable[..., object], *args: Any) -> None:
    """Arrange to call `undo(*args)` if a later 'pre' hook skips this step or raises."""
    if modes.update_rollback is not None:
        modes.update_rollback.callback(undo, *args)

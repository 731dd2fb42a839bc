"""The lock that lets only one thread trace at a time.

A trace puts stand-ins into objects that steps in other threads may share.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

#: How long a call waits for another thread's trace before it runs eagerly. The timeout avoids a
#: deadlock, since that trace may be waiting for this call.
TIMEOUT_SECONDS = 2.0

_lock = threading.RLock()


@contextlib.contextmanager
def try_trace_lock() -> Iterator[bool]:
    """Try to hold the trace lock for the block, and yield whether it was acquired in time."""
    lock = _lock
    is_locked = lock.acquire(timeout=TIMEOUT_SECONDS)
    try:
        yield is_locked
    finally:
        if is_locked:
            lock.release()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # A fork waits for any trace to end, so that the child inherits no stand-ins.
    os.register_at_fork(
        before=lambda: _lock.acquire(),
        after_in_parent=lambda: _lock.release(),
        after_in_child=_renew_lock,
    )

"""The large arenas, which programs borrow for one call at a time.

No value in an arena outlives a call. So all large programs use the same memory, and it can be freed
for a trace or an eager call, which keeps the same activations in arrays of its own.
"""

import contextlib
import ctypes
import sys
import weakref

import numpy

from catenary._src.base.arrays import Array
from catenary._src.compiler.cpu.runtime.binding import address_of
from catenary._src.compiler.schedule.memory import ALIGNMENT

#: A program whose arena is smaller than this keeps one of its own.
LARGE_BYTES = 1 << 25


class SharedArenas:
    """The large arenas that no call is using. They are freed with the last large program."""

    def __init__(self) -> None:
        self.idle: list[Array] = []

    def take(self, size: int) -> Array:
        """Return an arena of at least `size` bytes. Append it to `idle` after the call."""
        with contextlib.suppress(IndexError):
            if (arena := self.idle.pop()).size >= size:
                return arena
            del arena
        _trim_heap()
        return allocate(size)


_shared: weakref.WeakValueDictionary[None, SharedArenas] = weakref.WeakValueDictionary()


def shared() -> SharedArenas:
    return _shared.setdefault(None, SharedArenas())


def release() -> None:
    """Free the large arenas that no call is using."""
    shared().idle.clear()


def allocate(size: int) -> Array:
    """Return at least `size` bytes that start on a cache line."""
    memory = numpy.empty(size + ALIGNMENT, numpy.uint8)
    return memory[-address_of(memory) % ALIGNMENT :]


def _trim_heap() -> None:
    """Have glibc give back the memory of freed arrays, which it would not reuse for an arena."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))

"""Arenas: the blocks of memory that hold a native call's temporary arrays.

No value in an arena outlives a call. So programs that need a large one borrow it from a shared
pool, for one call at a time. `release` empties the pool to make room for a trace or an eager call,
which allocates the same activations as NumPy arrays.
"""

import contextlib
import ctypes
import mmap
import sys
import weakref

import numpy

from catenary._src.base.arrays import Array
from catenary._src.compiler.cpu.runtime.binding import address_of
from catenary._src.compiler.schedule.memory import ALIGNMENT

#: A program whose arena is smaller than this keeps one of its own.
LARGE_BYTES = 1 << 25
#: Linux's flag for memory that counts only once it is touched. Python names it from 3.13 on.
_MAP_NORESERVE = 0x4000


class SharedArenas:
    """The large arenas that no call is using. They are freed with the last large program."""

    def __init__(self) -> None:
        self.idle: list[Array] = []

    def take(self, size: int, is_sparse: bool = False) -> Array:
        """Return an arena of at least `size` bytes. Append it to `idle` after the call.

        If `is_sparse`, most of it may never be touched, so it may exceed the machine's memory.
        """
        with contextlib.suppress(IndexError):
            if (arena := self.idle.pop()).size >= size:
                return arena
            del arena
        _trim_heap()
        try:
            return allocate(size)
        except MemoryError:
            if not is_sparse:
                raise
        return _reserve(size)


_shared: weakref.WeakValueDictionary[None, SharedArenas] = weakref.WeakValueDictionary()


def shared() -> SharedArenas:
    """Return the one pool. It is held weakly here, and so lives as long as a program holds it."""
    return _shared.setdefault(None, SharedArenas())


def release() -> None:
    """Free the large arenas that no call is using."""
    if idle := shared().idle:
        idle.clear()
        _trim_heap()


def allocate(size: int) -> Array:
    """Return at least `size` bytes that start on a cache line."""
    memory = numpy.empty(size + ALIGNMENT, numpy.uint8)
    return memory[-address_of(memory) % ALIGNMENT :]


def _reserve(size: int) -> Array:
    """Map `size` bytes that take memory only once touched, so `size` may exceed the RAM."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, OverflowError):
            space = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            return numpy.frombuffer(space, numpy.uint8)
    raise MemoryError(
        f"the compiled step needs {size / 1e9:,.0f} GB of address space, with room for `max_steps` "
        "states of each while_loop or odeint that it differentiates. Lower max_steps."
    )


def _trim_heap() -> None:
    """Have glibc give back freed memory, which it may not reuse between arenas and arrays."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))

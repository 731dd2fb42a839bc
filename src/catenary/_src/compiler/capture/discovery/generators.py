"""Detecting and undoing a trace's draws from the global random generators of NumPy and Python.

A step may reach these generators through a local import or a library, where no stand-in sees it.
"""

import random
import re
import threading

import numpy

from catenary._src.base.random import bits


def has_other_threads() -> bool:
    """Whether another thread may run Python. Catenary's pool and LLVM threads do not count."""
    names = [thread.name for thread in threading.enumerate()]
    return sum(not re.fullmatch(r"catenary-(\d+|compiler)", name) for name in names) > 1


class Generators:
    """The state of the global random generators at the start of a trace."""

    def __init__(self) -> None:
        self._numpys = bits.position()
        self._pythons = random.getstate()

    def rewind(self) -> None:
        """Restore the generators, so that an eager rerun draws the same numbers as the trace."""
        numpy.random.set_state(self._numpys)
        random.setstate(self._pythons)

    def have_moved(self) -> bool:
        """Whether anything has drawn from a generator, in any thread."""
        return self._gave_more_than(0)

    def gave_more_than(self, keys: int) -> bool:
        """Whether the step drew more than its `keys` random keys. False if other threads exist."""
        return not has_other_threads() and self._gave_more_than(keys)

    def _gave_more_than(self, keys: int) -> bool:
        return not bits.has_drawn_only(keys, self._numpys) or random.getstate() != self._pythons

"""Giving each example that a worker process reads its own random numbers.

Workers start with equal copies of every generator, so they would all draw the same numbers.
"""

import gc
import hashlib
import pickle
import random
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import numpy

from catenary._src.io.protocol.random_state import global_generators

Seed = tuple[int, ...]
_T = TypeVar("_T")

#: Checking a generator costs microseconds per example. With more than this, all are seeded once.
_MOST_FOR_EACH_EXAMPLE = 64


class GeneratorSeeder:
    """Seeds all of NumPy's and Python's random generators in this process.

    Generators are found in the garbage collector's list of objects, since a data set may reach one
    through an attribute, a closure, a global variable or another library. A generator is left alone
    until an example draws from it, because a data set may derive fixed data from a generator's
    state, as with `jumped(index)`.
    """

    def __init__(self) -> None:
        #: Each generator, with the state that it started with.
        self._unused = [(each, _state_of(each)) for each in _own_generators()]
        self._used: list[tuple[Any, Seed]] = []

    def call_seeded(self, read: Callable[[], _T], seed: Seed) -> _T:
        """Call `read` with the generators seeded. Call it again if it drew from an unseeded one."""
        if len(self._unused) > _MOST_FOR_EACH_EXAMPLE:
            _seed_all(_fingerprinted(self._unused), seed)
            self._unused = []
        while True:
            numpy.random.seed(seed)
            random.seed(str(seed))
            _seed_all(self._used, seed)
            result = read()
            drawn = [(each, first) for each, first in self._unused if _state_of(each) != first]
            if not drawn:
                return result
            self._used += _fingerprinted(drawn)
            self._unused = [entry for entry in self._unused if entry not in drawn]


def _seed_all(generators: list[tuple[Any, Seed]], seed: Seed) -> None:
    for generator, fingerprint in generators:
        _seed_in_place(generator, (*seed, *fingerprint))


def _own_generators() -> list[Any]:
    """List all but the global generators. A `Generator` counts as its bit generator."""
    gc.unfreeze()  # frozen objects are not listed
    kinds = numpy.random.BitGenerator, numpy.random.RandomState, random.Random
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    gc.freeze()  # collecting the parent's objects would only copy their memory
    wrapped = [each._bit_generator for each in found if isinstance(each, numpy.random.RandomState)]
    left_out = set(map(id, [*wrapped, *global_generators()]))
    return [
        each
        for each in found
        if id(each) not in left_out and not isinstance(each, random.SystemRandom)
    ]


def _fingerprinted(generators: list[tuple[Any, bytes]]) -> list[tuple[Any, Seed]]:
    """Hash each state, so that generators draw alike exactly if the user seeded them alike."""
    digests = ((each, hashlib.sha256(state).digest()) for each, state in generators)
    return [(each, struct.unpack_from("<4I", digest)) for each, digest in digests]


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        state: Any = generator.getstate()
    elif isinstance(generator, numpy.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        state = generator.state, getattr(generator.seed_seq, "n_children_spawned", 0)
    return pickle.dumps(state)


def _seed_in_place(generator: Any, seed: Seed) -> None:
    if isinstance(generator, random.Random):
        generator.seed(str(seed))
    elif isinstance(generator, numpy.random.BitGenerator):
        type(generator).__init__(generator, seed)  # unlike a new state, this also covers `spawn`
    elif isinstance(generator._bit_generator, numpy.random.MT19937):
        generator.seed(seed)
    else:  # `RandomState.seed` takes no other kind
        fresh = numpy.random.RandomState(type(generator._bit_generator)(seed))
        generator.set_state(fresh.get_state(legacy=False))

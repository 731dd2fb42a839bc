"""Giving each example that a worker process reads its own random numbers.

Workers start with equal copies of every generator, so they would all draw the same numbers.
"""

import gc
import hashlib
import pickle
import random
from typing import Any

import numpy

Seed = tuple[int, ...]

#: Seeding takes some microseconds, so more generators than this are seeded only once in a worker.
_MOST_FOR_EACH_EXAMPLE = 64


class Generators:
    """All of NumPy's and Python's generators in this process.

    They come from the garbage collector's list of objects, since a data set may reach one through
    an attribute, a closure, a global variable or another library.
    """

    def __init__(self) -> None:
        self._own = [(each, _fingerprint(each)) for each in _own_generators()]

    def seed(self, seed: Seed) -> None:
        """Seed the global generators from `seed`, and each other from that and its first state."""
        numpy.random.seed(seed)
        random.seed(str(seed))
        for generator, fingerprint in self._own:
            _seed_in_place(generator, (*seed, *fingerprint))
        if len(self._own) > _MOST_FOR_EACH_EXAMPLE:
            self._own = []


def _own_generators() -> list[Any]:
    """The generators apart from the global ones. A `Generator` counts as its bit generator."""
    gc.unfreeze()  # frozen objects are not listed
    kinds = numpy.random.BitGenerator, numpy.random.RandomState, random.Random
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    gc.freeze()  # collecting the parent's objects would only copy their memory
    wrapped = [each._bit_generator for each in found if isinstance(each, numpy.random.RandomState)]
    draws = numpy.random.rand, random.random
    global_generators = [getattr(draw, "__self__", None) for draw in draws]
    left_out = set(map(id, [*wrapped, *global_generators]))
    return [
        each
        for each in found
        if id(each) not in left_out and not isinstance(each, random.SystemRandom)
    ]


def _fingerprint(generator: Any) -> Seed:
    """A hash of the state, so that generators draw alike exactly if the user seeded them alike."""
    if isinstance(generator, random.Random):
        state: Any = generator.getstate()
    else:
        state = getattr(generator, "_bit_generator", generator).state
    digest = hashlib.sha256(pickle.dumps(state)).digest()
    return tuple(numpy.frombuffer(digest, numpy.uint32, 4).tolist())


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

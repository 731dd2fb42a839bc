"""Counter-based random bits, which are the same eagerly and in native code.

Each draw takes one key from NumPy's global generator, so `numpy.random.seed` repeats a run. Element
`i` is then output `i + 1` of SplitMix64 (Steele, Lea and Flood 2014) seeded with that key.
"""

import contextlib
import copy
import ctypes
import functools
import itertools
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy

from catenary._src.base.arrays import Array, Shape
from catenary._src.base.devices import CPU, Device
from catenary._src.base.modes import modes, using_modes
from catenary._src.base.tracing_hooks import tracing


def draw_keys(count: int) -> Array:
    """Draw `count` uint64 keys from NumPy's global generator."""
    return numpy.random.randint(0, 2**64, count, dtype=numpy.uint64)


def next_keys(count: int = 1) -> Array:
    """Return the next keys, replayed or new. Even one is a vector, so overflow wraps silently."""
    replayed = list(itertools.islice(modes.replayed_keys, count))
    if not replayed:
        return draw_keys(count)
    return numpy.array(replayed + draw_keys(count - len(replayed)).tolist(), numpy.uint64)


def position() -> Any:
    """Return the state of NumPy's global generator."""
    return numpy.random.get_state(legacy=False)


def marked_position() -> Callable[[], Any]:
    """Snapshot the generator cheaply, and return a function that gives that `position` later.

    Calling `position` itself on every step would be too slow.
    """
    generator = numpy.random.mtrand.get_bit_generator()
    if type(generator) is not numpy.random.MT19937:
        return functools.partial(copy.copy, position())
    memory = ctypes.string_at(generator.ctypes.state_address, 4 * 625)  # 624 words and an index

    def as_position() -> Any:
        words = numpy.frombuffer(memory, numpy.uint32)
        return position() | {"state": {"key": words[:-1], "pos": int(words[-1])}}

    return as_position


@contextlib.contextmanager
def replaying(keys: Sequence[int], drawn_from: Callable[[], Any] | None = None) -> Iterator[None]:
    """Make `next_keys` return `keys` before it draws new ones.

    Args:
        keys: The keys that were drawn for a native call that did not finish.
        drawn_from: The `marked_position` from before `keys` were drawn. If given, the generator is
            rewound on exit to undo the unused keys, unless something else has drawn from it.
    """
    modes.replayed_keys = iter(keys)
    try:
        yield
    finally:
        used = len(keys) - len(list(modes.replayed_keys))
        del modes.replayed_keys
        if drawn_from and used < len(keys) and has_drawn_only(len(keys), start := drawn_from()):
            numpy.random.set_state(start)
            draw_keys(used)


def has_drawn_only(count: int, since: Any) -> bool:
    """Whether the global generator has produced just `count` keys since the `position` `since`."""
    twin = numpy.random.RandomState(type(numpy.random.mtrand.get_bit_generator())(0))
    twin.set_state(since)
    twin.randint(0, 2**64, count, dtype=numpy.uint64)
    return pickle.dumps(twin.get_state(legacy=False)) == pickle.dumps(position())


def replay_point() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Save the random state, and return a factory of contexts that replay draws from this point.

    Each context rewinds NumPy's whole global generator and the replayed keys. On exit it restores
    both, so later draws are unaffected.
    """
    keys, state = list(modes.replayed_keys), position()
    modes.replayed_keys = iter(keys)

    @contextlib.contextmanager
    def rewound() -> Iterator[None]:
        later_state = position()
        numpy.random.set_state(state)
        try:
            with using_modes(replayed_keys=iter(keys)):
                yield
        finally:
            numpy.random.set_state(later_state)

    return rewound


def random_bits(shape: Shape, device: Device = CPU) -> Array:
    """A uint64 array of uniform random bits."""
    trace = tracing.current()
    key = device.send_array(next_keys() if trace is None else trace.draw_key())
    z = numpy.arange(1, math.prod(shape) + 1, dtype=numpy.uint64, like=key)
    z *= 0x9E3779B97F4A7C15
    z += key
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        z ^= z >> shift
        z *= multiplier
    z ^= z >> 31
    return z.reshape(shape)

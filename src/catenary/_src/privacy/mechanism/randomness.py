"""Sources of random bits, secure or seeded, and exact Poisson sampling from them."""

import decimal
import enum
import itertools
import math
import ssl
from collections.abc import Callable, Iterator
from decimal import Decimal

import numpy

from catenary._src.base.arrays import Array

#: A function that returns the requested number of random bytes.
Source = Callable[[int], bytes]
#: OpenSSL takes the number of bytes as a C `int`.
_LARGEST_REQUEST = 1 << 30


class Purpose(enum.IntEnum):
    """The purposes of random bits. With a seed, each purpose gets an independent stream."""

    SAMPLE = 0
    NOISE = 1
    DROPOUT = 2
    AUGMENTATION = 3
    PLACES = 4
    CONVERSION = 5


def source_for(seed: int | None, use: Purpose, number: int) -> Source:
    """The source for one use in one batch or step.

    Without a seed it is secure. With a seed, each `use` and `number` gets a stream of its own.
    """
    return secure_bytes if seed is None else numpy.random.default_rng([use, number, seed]).bytes


def secure_bytes(count: int) -> bytes:
    """Draw from OpenSSL's generator, which the system seeds per thread and again after `fork`."""
    starts = range(0, count, _LARGEST_REQUEST)
    return b"".join(ssl.RAND_bytes(min(count - start, _LARGEST_REQUEST)) for start in starts)


def words(source: Source, count: int, size: int) -> Array:
    """`count` random unsigned integers of `size` bytes each."""
    return numpy.frombuffer(source(count * size), f"<u{size}")


def finer_uniforms(prefixes: list[int], source: Source) -> Iterator[tuple[list[int], int]]:
    """Extend 64-bit prefixes of uniform numbers by 64 bits at a time. Yield them and the width."""
    for width in itertools.count(128, 64):
        prefixes = [prefix << 64 | int(words(source, 1, 8)[0]) for prefix in prefixes]
        yield prefixes, width


def poisson_sample(source: Source, size: int, rate: float) -> Array:
    """Select each index below `size` with probability exactly `rate`, by sampling the gaps."""
    if rate == 1:
        return numpy.arange(size)
    parts, last = [], -1.0
    while last < size:
        count = int(size * rate + 3 * math.sqrt(size * rate)) + 8
        parts.append(last + numpy.cumsum(_gaps(source, count, rate) + 1))
        last = parts[-1][-1]
    positions = numpy.concatenate(parts)
    return positions[positions < size].astype(numpy.int64)


def permutation(source: Source, count: int) -> Array:
    """`range(count)` in a uniformly random order."""
    while True:
        keys = words(source, count, 8)
        order = keys.argsort()
        ordered = keys[order]
        if (ordered[1:] != ordered[:-1]).all():  # a tie would favour one order
            return order


def _gaps(source: Source, count: int, rate: float) -> Array:
    """Geometric samples, `floor(log(u) / log(1 - rate))` for real uniform numbers `u`."""
    prefixes, slope = words(source, count, 8), -1 / math.log1p(-rate)
    gaps = -slope * numpy.log((prefixes + 0.5) * 2.0**-64)
    with numpy.errstate(divide="ignore"):
        error = 2.0**-48 * (gaps + slope) + slope / prefixes  # twice the worst case
    lowest = numpy.floor(numpy.maximum(gaps - error, 0))
    for place in numpy.flatnonzero(gaps + error >= lowest + 1):
        lowest[place] = _exact_gap(int(prefixes[place]), rate, source)
    return lowest


def _exact_gap(prefix: int, rate: float, source: Source) -> int:
    """Draws more bits until both ends of the uniform number's interval give the same gap."""
    finer = finer_uniforms([prefix], source)
    while True:
        (prefix,), width = next(finer)
        with decimal.localcontext(decimal.Context(prec=width)):  # far more digits than bits
            base = (1 - Decimal(rate)).ln()
            low, high = ((Decimal(end) / 2**width).ln() / base for end in (prefix + 1, prefix))
            if high < int(low) + 1:
                return int(low)

"""A bound on the sensitivity of the clipped sum, rounding included. See docs/privacy.md."""

import functools
import math

from catenary._src.compiler.per_example.capture.chunking import LONGEST_CHUNK
from catenary._src.compiler.per_example.passes.bounded_sums import BLOCK
from catenary._src.compiler.per_example.passes.norms import MOST_POSITIONS
from catenary._src.compiler.per_example.passes.plans import CANCELLATION

#: The largest `batch_size` whose sum is rounded to float32 before it gets noise.
_LARGEST_SINGLE_BATCH = 4096
#: A sum for a `max_norm` outside this range could overflow or underflow in float32.
_SINGLE_NORMS = 2.0**-60, 2.0**60
_SINGLE, _DOUBLE = 2.0**-24, 2.0**-53
#: Covers products of errors, underflow, and the errors of the norms, which are in float64.
_SMALL_TERMS = 2.0**-16


def needs_float64(batch_size: int, max_norm: float) -> bool:
    """Whether the bound holds only if a batch's sum stays in float64."""
    return batch_size > _LARGEST_SINGLE_BATCH or not _SINGLE_NORMS[0] < max_norm < _SINGLE_NORMS[1]


@functools.lru_cache(maxsize=64)
def sensitivity(batch_size: int) -> float:
    """The most that one example moves the computed sum, in units of `max_norm`."""
    batch = 2 * batch_size + 1000  # a longer batch has probability below exp(-1000)
    chunk = LONGEST_CHUNK
    in_block = _SINGLE * (BLOCK + 2) ** 2 / math.sqrt(3)
    in_chunk = _SINGLE * chunk + _DOUBLE * chunk**2 * MOST_POSITIONS * CANCELLATION
    in_total = _DOUBLE * batch**2 + _SINGLE * batch * (batch_size <= _LARGEST_SINGLE_BATCH)
    # Two neighbouring batches differ in two chunks each, and in their totals.
    return 1 + 4 * (in_block + in_chunk) + 2 * in_total + _SMALL_TERMS

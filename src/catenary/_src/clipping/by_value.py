"""Rounding the bounds of elementwise clipping inwards, so that they hold in the array's dtype."""

import functools
import math
from typing import Any

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array
from catenary._src.base.modes import using_modes
from catenary._src.base.tracing_hooks import tracing
from catenary._src.clipping.arithmetic import Arithmetic, is_foreign


def inward_bounds(lower: Any, upper: Any, dtype: Any, owner: str) -> tuple[Array, Array]:
    """Return the least and the greatest value of `dtype` in `[lower, upper]`, as arrays.

    Raises:
        ValueError: The interval has no such value. The message starts with `owner`.
    """
    if issubclass(type(lower), float) and issubclass(type(upper), float):  # not traced scalars
        return _cached_bounds(lower, upper, dtype, owner)
    return _bounds(lower, upper, dtype, owner)


def _bounds(lower: Any, upper: Any, dtype: Any, owner: str) -> tuple[Array, Array]:
    arithmetic = Arithmetic(lower if gpu.number_of(lower) is not None else upper)
    least = arithmetic.cast(-round_down(-arithmetic.widen(lower), dtype), dtype)
    greatest = round_down(arithmetic.widen(upper), dtype)
    if not tracing.expect(arithmetic.xp.all(least <= greatest)):
        raise ValueError(f"{owner}: no {dtype} lies between the bounds {lower} and {upper}")
    return least, greatest


@functools.lru_cache(maxsize=256)
def _cached_bounds(lower: float, upper: float, dtype: Any, owner: str) -> tuple[Array, Array]:
    with using_modes(trace=None):  # the cache must not hold tracers
        return _bounds(lower, upper, dtype, owner)


def round_down(value: Any, dtype: Any) -> Array:
    """Return the greatest value of a NumPy `dtype` that is at most `value`, as an array."""
    arithmetic = Arithmetic(None if is_foreign(value) else value)
    xp, own = arithmetic.xp, arithmetic.format(dtype)
    value = arithmetic.widen(value)
    if own == arithmetic.limits:
        return value
    with numpy.errstate(all="ignore"):
        capped = xp.where(value < math.inf, xp.minimum(value, own.largest), value)
        nearest = arithmetic.widen(arithmetic.cast(capped, dtype))
        # `step` is 0.6 to 1.25 times the gap to the next lower float, so `nearest - step` rounds to
        # that float.
        step = xp.maximum(xp.abs(nearest) * (1.25 * own.roundoff), own.smallest_subnormal)
        return arithmetic.cast(xp.where(nearest > value, nearest - step, nearest), dtype)

"""Clipping by a p-norm, by the root mean square, and unit-wise relative to the weights.

Each function returns a `Rescaling` with a custom norm, and with an exact comparison for a norm that
is within rounding error of its limit.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.clipping.arithmetic import Arithmetic
from catenary._src.clipping.by_norm import Rescaling, clipping, load_exact
from catenary._src.clipping.norms import p_norm, quick_norm, row_norms


def p_norm_clipping(
    arithmetic: Arithmetic, arrays: Sequence[Array], threshold: Any, order: float
) -> Rescaling:
    """Return the `Rescaling` that clips the `order`-norm of `arrays` to `threshold`."""
    if order == 2:
        return clipping(arithmetic, arrays, threshold)
    norm, target = p_norm(arithmetic, arrays, order), arithmetic.widen(threshold)
    # Double the margin, so that the result is within the threshold as `p_norm` measures it too.
    norm = norm._replace(above=1.0 if order == math.inf else 2 * norm.above - 1)

    def exceeds() -> bool:
        return load_exact().p_norm_exceeds(arrays, float(target), order)

    return Rescaling(arithmetic, arrays, target, norm=norm, exceeds=exceeds)


def rms_clipping(arithmetic: Arithmetic, x: Array, threshold: Any) -> Rescaling:
    """Return the `Rescaling` that clips the root mean square of `x` to `threshold`."""
    norm, target, size = quick_norm(arithmetic, [x]), arithmetic.widen(threshold), max(x.size, 1)
    error = 2 * arithmetic.limits.roundoff
    norm = norm._replace(
        root=norm.root / math.sqrt(size), above=norm.above + error, below=norm.below - error
    )

    def exceeds() -> bool:
        return load_exact().norm_exceeds([x], float(target), size)

    return Rescaling(arithmetic, [x], target, norm=norm, exceeds=exceeds)


def unitwise_clipping(
    arithmetic: Arithmetic, rows: Array, weights: Array, ratio: Any, floor: Any
) -> Rescaling:
    """Return the `Rescaling` that clips each row's norm to `ratio * max(floor, weight norm)`.

    The weight norm is that of the same row of `weights`. A row whose weights are not finite is not
    clipped.
    """
    xp, limits = arithmetic.xp, arithmetic.limits
    norm, size = row_norms(arithmetic, rows), row_norms(arithmetic, weights)
    with numpy.errstate(all="ignore"):
        # The limit has rounding errors, so aim at a lower bound, and lower `below` to match.
        shortfall = 1 - size.below + 4 * limits.roundoff
        direct, rescaled = ratio * (size.root / size.scale), ratio * size.root / size.scale
        is_normal = _is_normal(arithmetic, size.root / size.scale)
        limit = xp.maximum(xp.where(is_normal, direct, rescaled), ratio * floor)
        target = xp.minimum(limit, limits.largest) * (1 - shortfall)
        # A target must be positive. Scaling to the smallest float gives zeros.
        target = xp.maximum(target - limits.smallest_subnormal, limits.smallest_subnormal)
        target = xp.where(size.root < math.inf, target, math.inf)
        below = xp.where(_is_normal(arithmetic, limit), norm.below - 2 * shortfall, 0)

    def exceeds() -> Array:
        return load_exact().rows_exceed(rows, weights, float(ratio), float(floor))

    return Rescaling(arithmetic, [rows], target, norm=norm._replace(below=below), exceeds=exceeds)


def _is_normal(arithmetic: Arithmetic, x: Array) -> Array:
    """Test where `x` is finite and far enough above the subnormals for errors to be relative."""
    limits = arithmetic.limits
    return (x > limits.smallest_normal / limits.roundoff) & (x < math.inf)

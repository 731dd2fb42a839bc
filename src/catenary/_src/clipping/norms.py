"""Compute norms with error bounds, without overflow or underflow anywhere in a dtype's range."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.primitives.sums import sum_along
from catenary._src.base.tracing_hooks import native, tracing
from catenary._src.clipping import on_gpu
from catenary._src.clipping.arithmetic import Arithmetic

#: With NumPy, sums process this many elements at a time, so that temporaries stay in the cache.
_CHUNK = 8192


class Norm(NamedTuple):
    """A norm stored as `root / scale`, since the norm itself may not be representable.

    Attributes:
        root: The norm of the arrays after multiplying them by `scale`. It is finite if and only if
            all their elements are.
        scale: A power of two.
        above: The upper error factor. The exact root is less than `above` times the next float
            after `root`.
        below: The lower error factor. The exact root is at least `below * root`.
    """

    root: Array
    scale: Array | float = 1.0
    above: float = 1.0
    below: float = 1.0

    def value(self, arithmetic: Arithmetic) -> Array:
        """The norm as one number: infinite where it overflows, rounded up where it is subnormal."""
        if isinstance(self.scale, float) and self.scale == 1:
            return self.root
        with numpy.errstate(all="ignore"):
            value = self.root / self.scale
            step = arithmetic.limits.smallest_subnormal
            return arithmetic.xp.where(value * self.scale < self.root, value + step, value)


def quick_norm(arithmetic: Arithmetic, arrays: Sequence[Array]) -> Norm:
    """Return the 2-norm of `arrays`, with an error far below one rounding of any of their dtypes.

    This takes one pass if the widest dtype holds their squares exactly and the sum is short enough
    for that error. Otherwise, and for other libraries' arrays, it calls `tight_norm`.
    """
    xp = arithmetic.xp
    error = (sum(math.prod(x.shape) for x in arrays) + 8) * arithmetic.limits.roundoff
    dtypes = {x.dtype for x in arrays}
    if arithmetic.foreign or not all(
        arithmetic.squares_exactly(dtype) and error < arithmetic.format(dtype).roundoff / 2
        for dtype in dtypes
    ):
        return tight_norm(arithmetic, arrays)
    return Norm(xp.sqrt(_sum_of_squares(list(arrays))), 1.0, 1 + error / 2, 1 - error / 2)


@native.reordering_kernel
def _sum_of_squares(arrays: list[Array]) -> Array:
    arithmetic = Arithmetic(*arrays[:1])
    xp, total = arithmetic.xp, arithmetic.number(0.0)
    for x in arrays:
        if on_gpu.is_eager([x]):
            total = total + on_gpu.sum_of_squares(x, tuple(range(x.ndim))).reshape(())
        elif tracing.current() is None:  # einsum needs no temporary array
            flat = x.reshape(-1)
            total = total + xp.einsum("i,i", flat, flat, dtype=arithmetic.wide)
        else:  # the compiler fuses this into one loop
            wide = arithmetic.widen(x)
            total = total + xp.sum(wide * wide)
    return total


def tight_norm(arithmetic: Arithmetic, arrays: Sequence[Array]) -> Norm:
    """Return the 2-norm of `arrays`, rounded up, so that comparing it with a number is exact.

    The sum of squares has 1.5 times the precision of the widest dtype. A norm that exceeds a float
    by less than this precision can resolve is rounded down to that float, so that exact norms stay
    exact.
    """
    xp, limits = arithmetic.xp, arithmetic.limits
    with numpy.errstate(all="ignore"):
        vectors = _vectors(arithmetic, arrays)
        magnitude = _largest(arithmetic, vectors())
        scale: Array = 1.0
        if all(arithmetic.squares_exactly(array.dtype) for array in arrays):
            high, low, error = _sum(arithmetic, vectors(), lambda x: (x * x, xp.zeros_like(x)))
        else:
            scale = _scale_for(arithmetic, magnitude)
            high, low, error = _sum(arithmetic, vectors(), lambda x: _square(arithmetic, x * scale))

        regular = (magnitude > 0) & (magnitude < math.inf)
        root = xp.sqrt(xp.where(regular, high + low, xp.ones_like(high)))
        # The root has two roundings in it, so one Newton step may still move it by an ulp.
        root = root + _excess(arithmetic, high, low, root) / (2 * root)
        too_low = _excess(arithmetic, high, low, root) > error * high
        root = xp.where(too_low, root + root * (1.25 * limits.roundoff), root)
        root = xp.where(regular, root, magnitude * magnitude)  # zero, infinity or NaN
    return Norm(root, scale, 1.0, 1 - 4 * limits.roundoff)


def p_norm(arithmetic: Arithmetic, arrays: Sequence[Array], order: float) -> Norm:
    """The norm `sum(abs(x) ** order) ** (1 / order)` of `arrays`, to a few ulp."""
    if order == 2:
        return tight_norm(arithmetic, arrays)
    xp = arithmetic.xp
    with numpy.errstate(all="ignore"):
        vectors = _vectors(arithmetic, arrays)
        largest = _largest(arithmetic, vectors())
        scale = _scale_for(arithmetic, largest)
        root = peak = largest * scale

        def terms(x: Array) -> tuple[Array, Array]:
            z = xp.abs(x) * scale
            return z if order == 1 else (z / peak) ** order, xp.zeros_like(z)

        if order != math.inf:
            high, low, _ = _sum(arithmetic, vectors(), terms)
            total = high + low if order == 1 else peak * (high + low) ** (1 / order)
            root = xp.where((peak > 0) & (peak < math.inf), total, peak)
    # The rounding of `1 / order` is magnified by the logarithm of the sum.
    size = max(sum(math.prod(x.shape) for x in arrays), 1)
    magnified = 0 if order == 1 else math.log(size) / order
    error = (8 + magnified) * arithmetic.limits.roundoff
    return Norm(root, scale, 1 + error, 1 - error)


def norms_along(arithmetic: Arithmetic, x: Array, axes: tuple[int, ...]) -> Norm:
    """The 2-norms of `x` over `axes`, which are kept with length 1."""
    xp = arithmetic.xp
    count = math.prod(x.shape[axis] for axis in axes)
    is_scaled = count and not arithmetic.squares_exactly(x.dtype)
    scale: Array = 1.0
    with numpy.errstate(all="ignore"):
        if on_gpu.is_eager([x]):
            if is_scaled:
                high, low = x.max(axes, keepdims=True), x.min(axes, keepdims=True)
                scale = _scale_for(arithmetic, xp.maximum(high, -low))
            root = xp.sqrt(on_gpu.sum_of_squares(x, axes, scale))
        else:
            z = arithmetic.widen(x)
            if is_scaled:
                scale = _scale_for(arithmetic, xp.max(xp.abs(z), axis=axes, keepdims=True))
                z = z * scale
            root = xp.sqrt(_sum_along(arithmetic, z * z, axes))
    error = (count + 8) * arithmetic.limits.roundoff / 2
    return Norm(root, scale, 1 + error, 1 - error)


def row_norms(arithmetic: Arithmetic, x: Array) -> Norm:
    """The 2-norm of each row of a matrix, as a column, to an ulp of its dtype."""
    xp, roundoff, count = arithmetic.xp, arithmetic.limits.roundoff, x.shape[1]
    if not count or arithmetic.squares_exactly(x.dtype):
        return norms_along(arithmetic, x, (1,))
    if on_gpu.is_eager([x]) and len(x) > (rows := max(on_gpu.CHUNK // count, 1)):
        parts = [row_norms(arithmetic, x[i : i + rows]) for i in range(0, len(x), rows)]
        roots, scales, *_ = zip(*parts, strict=True)
        return parts[0]._replace(root=xp.concat(roots), scale=xp.concat(scales))
    with numpy.errstate(all="ignore"):
        scale = _scale_for(arithmetic, xp.max(xp.abs(x), axis=1, keepdims=True))
        high, low = _square(arithmetic, xp.reshape(x * scale, (-1,)))
        high, low = _sum_blocks(xp, high, low, count)
        root = xp.sqrt(high + low)[:, None]
    error = roundoff * (2 + count * (2.0**-24 + 2 * count * roundoff))
    return Norm(root, scale, 1 + error, 1 - error)


def _sum_along(arithmetic: Arithmetic, x: Array, axes: tuple[int, ...]) -> Array:
    if arithmetic.foreign:
        return arithmetic.xp.sum(x, axis=axes, keepdims=True)
    return sum_along(x, axes)


def _vectors(arithmetic: Arithmetic, arrays: Sequence[Array]) -> Callable[[], Iterable[Array]]:
    """Return a function that iterates over all the elements, as vectors of the widest dtype.

    There is a single vector, except that large GPU arrays are converted lazily, chunk by chunk.
    """
    if on_gpu.is_eager(arrays) and sum(x.size for x in arrays) > on_gpu.CHUNK:
        return lambda: (_joined(arithmetic, chunk) for chunk in on_gpu.chunks(arrays))
    vector = _joined(arithmetic, arrays)
    return lambda: [vector]


def _joined(arithmetic: Arithmetic, arrays: Sequence[Array]) -> Array:
    """Concatenate all elements into one vector of the widest dtype; `[0]` if there are none."""
    xp = arithmetic.xp
    parts = [xp.reshape(arithmetic.widen(x), (-1,)) for x in arrays if math.prod(x.shape)]
    if not parts:
        return xp.reshape(arithmetic.number(0.0), (1,))
    return parts[0] if len(parts) == 1 else xp.concat(parts)


def _largest(arithmetic: Arithmetic, vectors: Iterable[Array]) -> Array:
    """The largest magnitude, without a temporary array."""
    xp = arithmetic.xp
    peaks = [xp.maximum(xp.max(x), -xp.min(x)) for x in vectors]
    return xp.abs(functools.reduce(xp.maximum, peaks))


def _scale_for(arithmetic: Arithmetic, largest: Array) -> Array:
    """Return a power of two that scales `largest` so that its square is safely within range.

    The scale is chosen by comparisons, because `exp2` and `log2` are not exact in every library.
    """
    xp = arithmetic.xp
    bound = 2.0 ** round(0.225 * math.log2(arithmetic.limits.largest))
    scale = xp.ones_like(largest)
    for _ in range(2):
        scaled = largest * scale
        raised = xp.where(scaled < 1 / bound, scale * bound**2, scale)
        scale = xp.where(scaled > bound, scale / bound**2, raised)
    return scale


def _square(arithmetic: Arithmetic, x: Array) -> tuple[Array, Array]:
    """Return `x * x` as a pair: the exact square of the high half of `x`, and a small remainder."""
    # Unlike in Veltkamp's splitting, this product is exact, so fusing it into an FMA is harmless.
    shifted = x * 2.0 ** (arithmetic.limits.digits // 2 + 1)
    head = (shifted + x) - shifted
    return head * head, (x - head) * (x + head)


def _excess(arithmetic: Arithmetic, high: Array, low: Array, root: Array) -> Array:
    """Compute `high + low - root**2` accurately, when the terms nearly cancel."""
    square, remainder = _square(arithmetic, root)
    return (high - square) + (low - remainder)


def _sum(
    arithmetic: Arithmetic, vectors: Iterable[Array], terms: Callable[[Array], tuple[Array, Array]]
) -> tuple[Array, Array, float]:
    """Sum `terms(x)` over all `vectors`. Return the sum's high and low parts, and its error bound.

    `terms` returns a (high, low) pair for each element: a non-negative number and a much smaller
    correction. The bound is relative.
    """
    xp, limits = arithmetic.xp, arithmetic.limits
    size, width, parts = 0, 2 ** (limits.digits // 5), []
    for x in vectors:
        length = x.shape[0]
        size += length
        is_whole = length <= _CHUNK or xp is not numpy
        pieces = [x] if is_whole else [x[i : i + _CHUNK] for i in range(0, length, _CHUNK)]
        parts += [_sum_blocks(xp, *terms(piece), width) for piece in pieces]
    high, low = parts[0] if len(parts) == 1 else map(xp.concat, zip(*parts, strict=True))
    roundings = 8 + min(size, width)
    while (size := high.shape[0]) > 1:
        high, low = _sum_blocks(xp, high, low, width)
        roundings += min(size, width)
    return high[0], low[0], roundings * limits.roundoff * 2.0 ** (1 - (limits.digits - 1) // 2)


def _sum_blocks(xp: Any, high: Array, low: Array, width: int) -> tuple[Array, Array]:
    """Sum each block of `width` (high, low) pairs into one pair.

    Adding and subtracting a bound on the sum rounds each term to a grid on which every partial sum
    is exact, in any order (Rump, Ogita and Oishi 2008). The rounding residues are added to `low`.
    Short blocks keep `low` small for any number of terms.
    """
    size = high.shape[0]
    width = min(size, width)
    if size % width:
        padding = xp.zeros_like(high[: -size % width])
        high, low = xp.concat([high, padding]), xp.concat([low, padding])
    high, low = xp.reshape(high, (-1, width)), xp.reshape(low, (-1, width))
    bound = 2 * xp.sum(high, axis=1, keepdims=True)
    rounded = (high + bound) - bound
    return xp.sum(rounded, axis=1), xp.sum(low + (high - rounded), axis=1)

"""Exact Gaussian noise, whose floating-point result leaks no more than real arithmetic would.

The result is `round((sum + deviation * z) / grid) * grid`, for a *real* standard normal `z` and a
grid that depends only on the deviation. `z` is the Box-Muller transform of two real uniform
numbers, whose binary digits are drawn on demand. Each of three stages computes with the digits
drawn so far and bounds its own error. A pair of values is *doubtful* if that error could change its
grid point, and then goes to the next, more precise stage. So the distribution is exact, tails
included. docs/privacy.md derives the bound.
"""

import decimal
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy

from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.devices import CPU, get_device_from_array
from catenary._src.base.modes import modes, using_modes
from catenary._src.base.tracing_hooks import native
from catenary._src.compiler.api import CompiledStep
from catenary._src.privacy.mechanism.randomness import Source, finer_uniforms, words

#: The deviation is between `2**(GRID_BITS - 1)` and `2**GRID_BITS` steps of the grid.
GRID_BITS = 10
#: For fewer numbers than this, a native first stage would not repay its compilation.
_FEWEST_FOR_NATIVE = 4096
#: The number of pairs per call of the native second stage.
_REFINED_AT_ONCE = 2048
_NO_PAIRS = numpy.zeros(_REFINED_AT_ONCE, numpy.intp)
#: A sum with at least this many elements gets a loop of its own, which is cheaper than copying it.
_LARGE = 1 << 15
_UNROUNDED = decimal.Context(prec=decimal.MAX_PREC)
_SINE_SERIES = tuple(
    (-1) ** (n // 2) * (math.pi / 2) ** n / math.factorial(n) for n in range(1, 22, 2)
)


def add_noise(sums: Sequence[Array], deviation: float, source: Source) -> list[Array]:
    """Each of `sums` plus independent Gaussian noise, rounded to the grid."""
    if not sums:
        return []
    mantissa, exponent = math.frexp(deviation)
    scale, grid = math.ldexp(mantissa, GRID_BITS), math.ldexp(1, exponent - GRID_BITS)
    is_single = abs(exponent) < 100 and all(x.dtype == numpy.float32 for x in sums)
    pairing = _pairing(tuple([x.size for x in sums]))
    segments = pairing.segments(sums, numpy.float32 if is_single else numpy.float64)
    bits = words(source, pairing.size, 4).reshape(2, -1)
    with numpy.errstate(all="ignore"):
        noisy = _run_stages(segments, pairing, bits, scale, grid, source)
    return [noisy[span].reshape(x.shape) for x, span in zip(sums, pairing.spans, strict=True)]


class _Pairing:
    """The places of the sums in one flat array, and which of its elements form pairs.

    The array is a row of *segments*, each of whose first half is paired with its second. A large
    sum of even size is a segment of its own, so that it is read in place. The other sums are copied
    into the last segment, with a zero if that makes its size even.

    Attributes:
        size: The length of the flat array.
        spans: The slice of it that each sum takes.
    """

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self._large = [i for i, size in enumerate(sizes) if size >= _LARGE and size % 2 == 0]
        self._small = sorted({*range(len(sizes))} - {*self._large})
        order = self._large + self._small
        ends = dict(zip(order, itertools.accumulate(sizes[i] for i in order), strict=True))
        self.spans = [slice(ends[i] - size, ends[i]) for i, size in enumerate(sizes)]
        self._padding = sum(sizes) % 2
        self.size = sum(sizes) + self._padding
        # The first pair of each segment, and then the number of pairs.
        bounds = numpy.array([0, *(ends[i] for i in self._large), self.size]) // 2
        self._ends, self._offsets = bounds[1:], numpy.stack([bounds[:-1], bounds[1:]])

    def segments(self, sums: Sequence[Array], dtype: type) -> list[Array]:
        xp, segments = get_array_module(sums[0]), [sums[i].ravel() for i in self._large]
        if small := [sums[i].ravel() for i in self._small]:
            segments.append(xp.concatenate([*small, xp.zeros(self._padding, dtype)]))
        return [x.astype(dtype, copy=False) for x in segments]

    def places(self, pairs: Array) -> Array:
        """The indices in the flat array of the numbered pairs, with shape `(2, len(pairs))`."""
        return self._offsets.take(self._ends.searchsorted(pairs, "right"), 1) + pairs


_pairing = functools.lru_cache(maxsize=64)(_Pairing)


def _run_stages(
    segments: list[Array], pairing: _Pairing, bits: Array, scale: float, grid: float, source: Source
) -> Array:
    """Return the flat array of noisy sums. Each stage redoes the pairs still in doubt."""
    device = get_device_from_array(segments[0])
    if pairing.size < _FEWEST_FOR_NATIVE:  # there is one segment
        pairs = CPU.send(segments[0]).reshape(2, -1)
        exact = _refined(_second_stage, pairs, bits, pairs.shape[1], scale, grid, source)
        return device.send(exact.astype(pairs.dtype).ravel())
    if device == CPU:
        noisy, is_doubtful = _native_first_stage(segments, bits, scale, grid)
    else:
        with using_modes(is_repeatable=True):
            has_hooks = modes.function_hooks or modes.link_hooks
            stage = _first_stage if has_hooks else _compiled(device, pairing, segments[0].dtype)
            noisy, is_doubtful = stage(segments, device.send(bits), scale, grid)
    (doubtful,) = CPU.send(is_doubtful).nonzero()
    for start in range(0, doubtful.size, _REFINED_AT_ONCE):
        numbers = doubtful[start : start + _REFINED_AT_ONCE]
        padded = numpy.concatenate([numbers, _NO_PAIRS[numbers.size :]])
        places = device.send(pairing.places(padded))
        given = CPU.send(noisy.take(places)), bits.take(padded, 1), numbers.size
        exact = _refined(_native_second_stage, *given, scale, grid, source)
        noisy[places[:, : numbers.size]] = device.send(exact.astype(noisy.dtype))
    return noisy


def _first_stage(segments: list[Array], bits: Array, scale: float, grid: float) -> list[Array]:
    """Add noise from 32 bits of each uniform number, on the sums' device and in their dtype.

    Returns:
        The flat array, in which doubtful pairs still hold their sums, and a mask of those pairs.
    """
    xp, halves, masks, start = get_array_module(bits), [], [], 0
    for segment in segments:
        pairs = segment.reshape(2, -1)
        rows, is_doubtful = rounded(pairs, bits[:, start : start + pairs.shape[1]], scale, grid)
        halves += [xp.where(is_doubtful, old, new) for old, new in zip(pairs, rows, strict=True)]
        masks.append(is_doubtful)
        start += pairs.shape[1]
    # The spare element makes even one mask a concatenation, which fuses into the halves' loop.
    return [xp.concatenate(halves), xp.concatenate([*masks, xp.zeros(1, bool)])]


def _second_stage(pairs: Array, high: Array, low: Array, scale: float, grid: float) -> list[Array]:
    """Add noise from 64 bits of each uniform number, in float64 on the host."""
    bits = high.astype(numpy.uint64) << 32 | low.astype(numpy.uint64)
    rows, is_doubtful = rounded(pairs.astype(numpy.float64), bits, scale, grid)
    return [numpy.stack(rows), is_doubtful]


_native_first_stage = native.reordering_kernel(_first_stage, 1)
_native_second_stage = native.reordering_kernel(_second_stage, 1)


@functools.lru_cache(maxsize=8)
def _compiled(*signature: Hashable) -> Callable[..., Any]:
    """The compiled first stage for a GPU, shared by all optimizers with the same signature."""
    return CompiledStep(_first_stage)


def _refined(
    second_stage: Callable[..., list[Array]],
    pairs: Array,
    high: Array,
    count: int,
    scale: float,
    grid: float,
    source: Source,
) -> Array:
    """Run the second and last stages on the first `count` pairs. The others are padding."""
    low = words(source, high.size, 4).reshape(high.shape)
    if not numpy.isfinite(pairs).all():
        pairs = numpy.nan_to_num(pairs)  # a sum that overflowed is clamped
    noisy, is_doubtful = second_stage(pairs, high, low, scale, grid)
    for column in is_doubtful[:count].nonzero()[0]:
        prefixes = [int(high[row, column]) << 32 | int(low[row, column]) for row in (0, 1)]
        noisy[:, column] = _exactly(pairs[:, column].tolist(), prefixes, scale, grid, source)
    return noisy[:, :count]


def rounded(pairs: Array, bits: Array, scale: float, grid: float) -> tuple[list[Array], Array]:
    """Add noise in floating point. Return two rows on the grid, and a mask of doubtful columns.

    Args:
        pairs: The sums, in two rows.
        bits: The leading bits of the uniform numbers. Row 0 gives radii, and row 1 angles.
        scale: The deviation, in steps of the grid.
        grid: A power of two.
    """
    xp = get_array_module(pairs)
    normals, error = box_muller(bits, pairs.dtype)
    rows, is_sure = [], []
    for sums, normal in zip(pairs, normals, strict=True):
        # Splitting off the whole steps is exact, so a large sum costs the noise no accuracy.
        position = sums * (1 / grid)
        whole = xp.rint(position)
        shifted = (position - whole) + scale * normal
        steps = xp.rint(shifted)
        is_sure.append(abs(shifted - steps) + scale * error < 0.5)
        rows.append((whole + steps) * grid + 0.0)  # + 0.0 clears -0.0, which leaks a sign
    return rows, ~(is_sure[0] & is_sure[1])


def box_muller(bits: Array, dtype: numpy.dtype[Any]) -> tuple[tuple[Array, Array], Array]:
    """Return two rows of normal samples, and twice the error bound of each column.

    The error is the distance from the exact transform of any uniform numbers that start with
    `bits`.
    """
    xp, width = get_array_module(bits), 8 * bits.dtype.itemsize
    digits = min(int(numpy.finfo(dtype).nmant) + 1, width)
    prefix = bits[0].astype(dtype)
    radius = xp.sqrt(abs(2 * xp.log((prefix + 0.5) * 2.0**-width)))
    # The angle is in quarter turns, between -2 and 2, so folding it into one quadrant is exact.
    angle = (bits[1] >> (width - digits)).astype(dtype)
    angle = (angle - (2.0 ** (digits - 1) - 0.5)) * 2.0 ** (2 - digits)
    complement = 1 - abs(angle)
    cosine, sine = _sine(complement), _sine(xp.copysign(1 - abs(complement), angle))
    return (radius * cosine, radius * sine), _error(radius, prefix, 2.0**-digits)


def _error(radius: Any, prefix: Any, roundoff: Any) -> Any:
    """The error bound of `box_muller`. `prefix` is the radius's random bits, as an integer."""
    return 32 * roundoff * radius + (8 * roundoff * prefix + 2) / (prefix * radius)


def _sine(x: Array) -> Array:
    """`sin(x * pi / 2)` for `x` in [-1, 1], by a Taylor series that needs no range reduction."""
    top, *lower = _SINE_SERIES[6 if x.dtype == numpy.float32 else 10 :: -1]  # to 0.1 ulp
    square = x * x
    total = top * square
    for term in lower[:-1]:
        total += term
        total *= square
    return x * (total + lower[-1])


def _exactly(
    sums: list[float], prefixes: list[int], scale: float, grid: float, source: Source
) -> list[float]:
    """The last stage, for one pair: add random bits and precision until the rounding is certain."""
    positions = [Fraction(x) / Fraction(grid) for x in sums]
    finer = finer_uniforms(prefixes, source)
    while True:
        (prefix, angle_prefix), width = next(finer)
        with decimal.localcontext(decimal.Context(prec=width)):  # far more digits than bits
            unit, pi = Decimal(2) ** -width, _decimal_pi()
            radius = (-2 * ((prefix + Decimal("0.5")) * unit).ln()).sqrt()
            angle = (2 * angle_prefix + 1) * unit * pi - pi
            normals = radius * _decimal_sine(angle + pi / 2), radius * _decimal_sine(angle)
            error = Fraction(_error(radius, prefix, unit)) * Fraction(scale) if prefix else 1
        noisy = [x + Fraction(scale) * Fraction(z) for x, z in zip(positions, normals, strict=True)]
        if all(abs(x - round(x)) + error < 0.5 for x in noisy):
            return [float(_UNROUNDED.multiply(round(x), Decimal(grid))) for x in noisy]


def _decimal_sine(x: Decimal) -> Decimal:
    term, total, power = x, Decimal(0), 1
    while total + term != total:
        total, power = total + term, power + 2
        term *= -x * x / (power * (power - 1))
    return total


def _decimal_pi() -> Decimal:
    """Pi to the context's precision. Each step of `x + sin(x)` triples the correct digits."""
    pi, digits = Decimal(math.pi), 15
    while digits < decimal.getcontext().prec:
        pi, digits = pi + _decimal_sine(pi), 3 * digits
    return pi

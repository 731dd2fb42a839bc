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
from catenary._src.base.devices import CPU, Device, get_device_from_array
from catenary._src.base.modes import modes, using_modes
from catenary._src.base.tracing_hooks import native
from catenary._src.compiler.capture.step import CompiledStep
from catenary._src.privacy.mechanism.randomness import Source, finer_uniforms, words

#: The deviation is between `2**(GRID_BITS - 1)` and `2**GRID_BITS` steps of the grid.
GRID_BITS = 10
#: For fewer numbers than this, a native first stage would not repay its compilation.
_FEWEST_FOR_NATIVE = 4096
#: The number of pairs per call of the native second stage.
_REFINED_AT_ONCE = 2048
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
    is_single = numpy.result_type(*sums) == numpy.float32 and abs(exponent) < 100
    dtype = numpy.dtype(numpy.float32 if is_single else numpy.float64)
    parts = [x.reshape(-1).astype(dtype, copy=False) for x in sums]
    ends = list(itertools.accumulate(x.size for x in sums))
    bits = words(source, ends[-1] + ends[-1] % 2, 4).reshape(2, -1)
    with numpy.errstate(all="ignore"):
        noisy = _noisy_pairs(parts, bits, scale, grid, source).reshape(-1)
    return [noisy[end - x.size : end].reshape(x.shape) for x, end in zip(sums, ends, strict=True)]


def _noisy_pairs(
    parts: list[Array], bits: Array, scale: float, grid: float, source: Source
) -> Array:
    """Run all the stages on the sums, and return the noisy values with shape `(2, pairs)`."""
    device = get_device_from_array(*parts)
    if bits.size < _FEWEST_FOR_NATIVE:
        return device.send(_refined(CPU.send(_paired(parts)), bits, scale, grid, source, None))
    with using_modes(is_repeatable=True):
        stage = _first_stage_on(device, tuple(x.size for x in parts), parts[0].dtype)
        pairs, noisy, is_doubtful = stage(parts, device.send(bits), scale, grid)
    columns = numpy.flatnonzero(CPU.send(is_doubtful))
    for start in range(0, columns.size, _REFINED_AT_ONCE):
        there = device.send(here := columns[start : start + _REFINED_AT_ONCE])
        doubtful = CPU.send(pairs.take(there, 1)), bits.take(here, 1)
        exact = _refined(*doubtful, scale, grid, source, _REFINED_AT_ONCE)
        for row, values in zip(noisy, device.send(exact), strict=True):
            row[there] = values
    return noisy


def _paired(parts: list[Array]) -> Array:
    xp, count = get_array_module(*parts), sum(x.size for x in parts)
    return xp.concatenate([*parts, xp.zeros(count % 2, parts[0].dtype)]).reshape(2, -1)


def _first_stage(parts: list[Array], bits: Array, scale: float, grid: float) -> list[Array]:
    """Add noise from 32 bits of each uniform number, on the sums' device and in their dtype."""
    pairs = _paired(parts)
    return [pairs, *rounded(pairs, bits, scale, grid)]


def _second_stage(pairs: Array, high: Array, low: Array, scale: float, grid: float) -> list[Array]:
    """Add noise from 64 bits of each uniform number, in float64 on the host."""
    bits = high.astype(numpy.uint64) << 32 | low.astype(numpy.uint64)
    return [*rounded(pairs.astype(numpy.float64), bits, scale, grid)]


_first_stage_on_cpu = native.reordering_kernel(_first_stage, 1)
_padded_second_stage = native.reordering_kernel(_second_stage, 1)


def _first_stage_on(device: Device, *signature: Hashable) -> Callable[..., list[Array]]:
    if device == CPU:
        return _first_stage_on_cpu
    has_hooks = modes.function_hooks or modes.link_hooks
    return _first_stage if has_hooks else _compiled(device, signature)


@functools.lru_cache(maxsize=8)
def _compiled(device: Device, signature: Hashable) -> Callable[..., Any]:
    """The compiled first stage for a GPU, shared by all optimizers with the same signature."""
    return CompiledStep(_first_stage)


def _refined(
    pairs: Array, high: Array, scale: float, grid: float, source: Source, width: int | None
) -> Array:
    """Run the second and last stages. With a `width`, pad to it and use the native kernel."""
    count, low = high.shape[1], words(source, high.size, 4).reshape(high.shape)
    if not numpy.isfinite(pairs).all():
        pairs = numpy.nan_to_num(pairs)  # a sum that overflowed is clamped
    if width is None:
        noisy, is_doubtful = _second_stage(pairs, high, low, scale, grid)
    else:
        noisy, is_doubtful = _padded_second_stage(
            _padded(pairs, width), _padded(high, width), _padded(low, width), scale, grid
        )
    for column in numpy.flatnonzero(is_doubtful[:count]):
        prefixes = [int(high[row, column]) << 32 | int(low[row, column]) for row in (0, 1)]
        noisy[:, column] = _exactly(pairs[:, column].tolist(), prefixes, scale, grid, source)
    return noisy[:, :count].astype(pairs.dtype)


def _padded(rows: Array, width: int) -> Array:
    padded = numpy.zeros((2, width), rows.dtype)
    padded[:, : rows.shape[1]] = rows
    return padded


def rounded(pairs: Array, bits: Array, scale: float, grid: float) -> tuple[Array, Array]:
    """Add noise in floating point. Return the sums on the grid, and a mask of doubtful columns.

    Args:
        pairs: The sums, in two rows.
        bits: The leading bits of the uniform numbers. Row 0 gives radii, and row 1 angles.
        scale: The deviation, in steps of the grid.
        grid: A power of two.
    """
    xp = get_array_module(pairs)
    normals, error = box_muller(bits, pairs.dtype)
    rows, is_sure = [], True
    for sums, normal in zip(pairs, normals, strict=True):
        # Splitting off the whole steps is exact, so a large sum costs the noise no accuracy.
        position = sums * (1 / grid)
        whole = xp.rint(position)
        shifted = (position - whole) + scale * normal
        steps = xp.rint(shifted)
        is_sure = is_sure & (abs(shifted - steps) + scale * error < 0.5)
        rows.append((whole + steps) * grid + 0.0)  # + 0.0 clears -0.0, which leaks a sign
    return xp.stack(rows), xp.logical_not(is_sure)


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

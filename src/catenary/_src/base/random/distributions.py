"""Distributions, drawn from the counter-based bits of `bits.py`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy
from numpy.typing import DTypeLike

from catenary._src.base.arrays import Array, Shape, force_array, get_array_module
from catenary._src.base.config import get_dtype
from catenary._src.base.devices import Device, get_device, get_device_from_array
from catenary._src.base.dtypes import at_least_single, is_floating, is_integral
from catenary._src.base.random.bits import random_bits
from catenary._src.base.tracing_hooks import tracing

_Size = int | Sequence[int] | None


def uniform(
    low: Array = 0.0,
    high: Array = 1.0,
    size: _Size = None,
    dtype: DTypeLike | None = None,
    *,
    device: Any = None,
) -> Array:
    """Samples that are uniform on `[low, high)`, with both bounds taken in `dtype`.

    Args:
        low: The lower bound: a number, or an array that broadcasts to `size`.
        high: The upper bound, which is never returned unless it equals `low`.
        size: The shape. By default it is that of the bounds.
        dtype: A floating-point dtype. By default it is `config.dtype`.
        device: Where to draw them; see `get_device`. By default it is where the bounds are.

    Returns:
        An array, not a Variable, of shape `size`.

    >>> uniform(-1, 1, (100, 2)).shape
    (100, 2)
    """
    dtype, wide = _float_dtypes("uniform", dtype)
    with numpy.errstate(over="ignore"):
        start, stop = force_array(low, dtype, high), force_array(high, dtype, low)
    shape = _shape("uniform", size, start, stop)
    if not tracing.expect((numpy.isfinite(start) & numpy.isfinite(stop) & (start <= stop)).all()):
        raise ValueError(f"uniform: needs low <= high, both finite in {dtype}: {low} and {high}")
    device, start, stop = _placed(device, start, stop)
    u = _fraction(random_bits(shape, device), wide)
    y = force_array(start * (1 - u) + stop * u, dtype)  # high - low could overflow
    # Map a sample that rounds up to `high` to `low`, which rounding gives only half its share.
    return force_array(get_array_module(y).where((y >= stop) | (y < start), start, y))


def normal(
    loc: Array = 0.0,
    scale: Array = 1.0,
    size: _Size = None,
    dtype: DTypeLike | None = None,
    *,
    device: Any = None,
) -> Array:
    """Samples of a normal distribution, by the Box-Muller transform.

    Args:
        loc: The mean: a number, or an array that broadcasts to `size`.
        scale: The standard deviation, likewise.
        size: The shape. By default it is that of `loc` and `scale`.
        dtype: A floating-point dtype. By default it is `config.dtype`.
        device: Where to draw them; see `get_device`. By default it is where the parameters are.

    Returns:
        An array, not a Variable, of shape `size`.
    """
    dtype, wide = _float_dtypes("normal", dtype)
    mean, deviation = force_array(loc, wide, scale), force_array(scale, wide, loc)
    shape = _shape("normal", size, mean, deviation)
    if not tracing.expect((deviation >= 0).all()):
        raise ValueError(f"normal: scale must not be negative or NaN: {scale}")
    device, mean, deviation = _placed(device, mean, deviation)
    bits = random_bits((2, math.prod(shape)), device)
    # A uniform in (0, 1] from 63 bits, so that the tails pass 9 standard deviations in float32 too.
    level = ((bits[0] >> 1).astype(numpy.int64).astype(wide) + 0.5) * 2.0**-63
    z = numpy.sqrt(-2 * numpy.log(level)) * numpy.cos(_fraction(bits[1], wide) * math.tau)
    return force_array(mean + deviation * z.reshape(shape), dtype)


def randint(
    low: Array,
    high: Array | None = None,
    size: _Size = None,
    dtype: DTypeLike = numpy.int32,
    *,
    device: Any = None,
) -> Array:
    """Integers that are uniform on `[low, high)`, or on `[0, low)` without `high`.

    A sample is a random 128-bit fraction scaled to the range, so its bias is below 1 in 2**64.

    Args:
        low: The lowest value: an integer, or an array that broadcasts to `size`.
        high: One above the highest value, likewise. It must fit int64.
        size: The shape. By default it is that of the bounds.
        dtype: An integer dtype.
        device: Where to draw them; see `get_device`. By default it is where the bounds are.

    Returns:
        An array of shape `size`.
    """
    dtype = numpy.dtype(dtype)
    if not is_integral(dtype):
        raise TypeError(f"randint: dtype must be an integer type, not {dtype}")
    if high is None:
        low, high = 0, low
    start, stop = _integer_bound(low, high), _integer_bound(high, low)
    shape = _shape("randint", size, start, stop)
    limits = numpy.iinfo(dtype.name)
    fits = (start >= limits.min) & (stop - 1 <= min(limits.max, 2**63 - 1))
    if not tracing.expect((fits & (start < stop)).all()):
        raise ValueError(f"randint: needs low < high, in the range of {dtype}: {low} and {high}")
    device, start, stop = _placed(device, start, stop)
    width = numpy.subtract(stop, start).astype(numpy.uint64)
    bits = random_bits((2, 1, *shape), device)  # never 0-d, where NumPy would warn of overflow
    middle = bits[0] * width
    carry = middle + _high_product(bits[1], width) < middle
    offsets = (_high_product(bits[0], width) + carry).astype(numpy.int64)
    return (start + offsets).astype(dtype).reshape(shape)


def _high_product(a: Array, b: Array) -> Array:
    """The upper 64 bits of the product of two uint64 arrays."""
    a1, a0, b1, b0 = a >> 32, a & 0xFFFFFFFF, b >> 32, b & 0xFFFFFFFF
    cross = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (cross >> 32) + (a0 * b1 + (cross & 0xFFFFFFFF) >> 32)


def _placed(device: Any, a: Array, b: Array) -> tuple[Device, Array, Array]:
    """Choose the device to draw on, and send two parameters there.

    Callers check the parameters before this, since a check on a GPU would wait for the device.
    """
    found = get_device_from_array(a) if device is None else get_device(device)
    return found, found.send_array(a), found.send_array(b)


def _integer_bound(bound: Array, other: Array) -> Array:
    array = force_array(bound, like=other)
    if not is_integral(array.dtype):
        raise TypeError(f"randint: the bounds must be integers that fit int64, not {bound}")
    return array.astype(numpy.int64)


def _float_dtypes(name: str, dtype: DTypeLike | None) -> tuple[numpy.dtype[Any], numpy.dtype[Any]]:
    """Return the dtype of the result, and the dtype to compute in."""
    dtype = get_dtype(dtype)
    if not is_floating(dtype):
        raise TypeError(f"{name}: dtype must be a floating-point type, not {dtype}")
    return dtype, at_least_single(dtype)


def _shape(name: str, size: _Size, *parameters: Array) -> Shape:
    own = numpy.broadcast_shapes(*[parameter.shape for parameter in parameters])
    if size is None:
        return own
    shape = numpy.broadcast_shapes(size)
    if numpy.broadcast_shapes(own, shape) != shape:
        raise ValueError(f"{name}: parameters of shape {own} do not fit the size {shape}")
    return shape


def _fraction(bits: Array, dtype: numpy.dtype[Any]) -> Array:
    """Uniform on [0, 1), from as many of the top bits as `dtype` holds exactly."""
    digits, integer = (24, numpy.int32) if dtype.itemsize == 4 else (53, numpy.int64)
    return (bits >> (64 - digits)).astype(integer).astype(dtype) * 2.0**-digits

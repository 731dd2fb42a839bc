"""The array namespace in which norms are computed, and the limits of its floating-point dtypes."""

import functools
from typing import Any, NamedTuple

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.tracing_hooks import tracing


class Format(NamedTuple):
    """The limits of a floating-point dtype, as Python numbers."""

    #: The bits of the significand.
    digits: int
    #: The largest relative error of one rounding: half the machine epsilon.
    roundoff: float
    smallest_subnormal: float
    smallest_normal: float
    largest: float


@functools.cache
def _format(epsilon: float, smallest_normal: float, largest: float) -> Format:
    digits = round(1 / epsilon).bit_length()
    return Format(digits, epsilon / 2, smallest_normal * epsilon, smallest_normal, largest)


def _format_from(info: Any) -> Format:
    return _format(float(info.eps), float(info.smallest_normal), float(info.max))


_NUMPY_FORMATS = {numpy.dtype(code): _format_from(numpy.finfo(code)) for code in "efd"}


def is_foreign(value: object) -> bool:
    """Whether `value` is an array of an Array API library other than NumPy and CuPy."""
    ours = isinstance(value, numpy.ndarray | numpy.generic | tracing.Traced)
    return not ours and hasattr(value, "__array_namespace__") and not gpu.is_gpu_array(value)


class Arithmetic:
    """An array namespace, and the widest floating-point dtype that it offers.

    Args:
        like: An array whose namespace and device to use. The default is NumPy.

    Attributes:
        xp: The namespace.
        foreign: Whether `xp` is a library other than NumPy and CuPy. Its values may be unreadable,
            as inside `jax.jit`.
        wide: The dtype that norms are computed in.
        limits: The `Format` of `wide`.
        deferred: None, or a list to which `expect` appends each condition instead of testing it.
            The caller tests them together later.
    """

    def __init__(self, like: Array = None) -> None:
        self.foreign = like is not None and is_foreign(like)
        self.xp: Any = like.__array_namespace__() if self.foreign else get_array_module(like)
        self.wide: Any = numpy.dtype(numpy.float64)
        self.deferred: list[Array] | None = None
        self._placement: dict[str, Any] = {}
        if self.foreign:
            device = getattr(like, "device", None)
            library = self.xp.__array_namespace_info__()
            if device is not None and device in library.devices():  # JAX may give a sharding
                self._placement = {"device": device}
            offered = library.dtypes(kind="real floating", **self._placement)
            self.wide = offered.get("float64", offered["float32"])
        self.limits = self.format(self.wide)

    def format(self, dtype: Any) -> Format:
        """Return the limits of `dtype`."""
        if self.foreign:
            return _format_from(self.xp.finfo(dtype))
        if dtype not in _NUMPY_FORMATS:
            raise TypeError(f"clipping needs float16, float32 or float64, not {dtype}")
        return _NUMPY_FORMATS[dtype]

    def cast(self, x: Array, dtype: Any) -> Array:
        """Round `x` to `dtype`. The result may share memory with `x`."""
        return self.xp.asarray(x, dtype=dtype)

    def widen(self, x: Array) -> Array:
        """Convert `x` to the widest dtype. The result may share memory with `x`."""
        return self.cast(x, self.wide)

    def number(self, value: float) -> Array:
        """Convert a Python number to a 0-d array of the widest dtype."""
        return self.xp.asarray(value, dtype=self.wide, **self._placement)

    def squares_exactly(self, dtype: Any) -> bool:
        """Whether `wide` holds every square of a `dtype` exactly, with range left to sum them."""
        narrow = self.format(dtype)
        return (
            2 * narrow.digits < self.limits.digits
            and narrow.largest < self.limits.largest**0.25
            and narrow.smallest_subnormal > self.limits.smallest_normal**0.25
        )

    def expect(self, condition: Array) -> bool:
        """Test a condition that is nearly always true, like `tracing.expect`, in any library.

        Return True if the test is deferred, or if the value is unknown, as inside `jax.jit`.
        """
        if self.deferred is not None:
            self.deferred.append(condition)
            return True
        if not self.foreign:
            return tracing.expect(condition)
        try:
            return bool(condition)
        except (TypeError, ValueError):  # TypeError from JAX, ValueError from the standard
            return True

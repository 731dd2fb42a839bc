"""The `Initializer` base class, and helpers that create an array from an initializer."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy
from numpy.typing import DTypeLike

from catenary._src.base import gpu
from catenary._src.base.arrays import Array, force_array
from catenary._src.base.config import get_dtype
from catenary._src.base.devices import using_device
from catenary._src.base.provenance import pickled_as


class Initializer:
    """The base class of initializers. Calling an initializer on an array fills it in place.

    A subclass defines `__call__(array)`.

    Args:
        dtype: Dtype of the parameters that this initializer creates. The default is `config.dtype`.
            If a dtype is given, filling an array of another dtype raises a `TypeError`.

    Example:
        >>> class Ramp(ct.Initializer):
        ...     def __call__(self, array):
        ...         array[...] = numpy.arange(array.size).reshape(array.shape)
        >>> ct.Parameter(Ramp(), (3,)).array
        array([0., 1., 2.], dtype=float32)
    """

    dtype: DTypeLike | None = None

    def __init__(self, dtype: DTypeLike | None = None) -> None:
        self.dtype = dtype

    def __call__(self, array: Array) -> None:
        if self.dtype is not None and array.dtype != self.dtype:
            raise TypeError(
                f"{type(self).__name__} is for {get_dtype(self.dtype)}, "
                f"but the array is {array.dtype}"
            )
        values = gpu.to_host(self._values(array.shape))
        array[...] = force_array(values, like=array) if gpu.is_gpu_array(array) else values

    def _values(self, shape: tuple[int, ...]) -> Any:
        """Return the initial values, as a number or an array that broadcasts to `shape`."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(array)")


def get_fans(shape: Sequence[int]) -> tuple[int, int]:
    """Compute the fan-in and fan-out of a weight.

    Args:
        shape: Shape of the weight, `(outputs, inputs, *kernel)`.

    Returns:
        `(inputs * prod(kernel), outputs * prod(kernel))`.

    Raises:
        ValueError: The shape has fewer than two axes.

    Example:
        >>> ct.initializer.get_fans((8, 3, 5, 5))
        (75, 200)
    """
    if len(shape) < 2:
        raise ValueError(f"a weight needs at least 2 axes to have fans, but its shape is {shape}")
    kernel = math.prod(shape[2:])
    return shape[1] * kernel, shape[0] * kernel


def generate_array(
    initializer: Any,
    shape: int | Sequence[int],
    xp: Any,
    dtype: DTypeLike | None = None,
    device: Any = None,
) -> Array:
    """Create an array and fill it with an initializer.

    Args:
        initializer: An initializer, or any callable that fills an array in place.
        shape: Shape of the array.
        xp: Array module to allocate with: `numpy` or `cupy`.
        dtype: Dtype of the array. The default is the initializer's dtype if it has one, and
            otherwise `config.dtype`.
        device: Device to make current while allocating and filling. By default the current device
            is used.

    Returns:
        The new array.

    Raises:
        ValueError: `dtype` differs from the initializer's dtype.

    Example:
        >>> ct.initializers.generate_array(ct.initializers.One(), 2, numpy)
        array([1., 1.], dtype=float32)
    """
    own = initializer_dtype(initializer, dtype)
    if dtype is not None and own != get_dtype(dtype):
        raise ValueError(f"{get_dtype(dtype)} was asked of an initializer for {own}")
    with contextlib.nullcontext() if device is None else using_device(device):
        array = xp.empty(shape, own)
        initializer(array)
    return array


@pickled_as("Typed")
class CastingInitializer(Initializer):
    """Wraps another initializer, and casts its values to the given dtype."""

    def __init__(self, inner: Any, dtype: DTypeLike) -> None:
        super().__init__(dtype)
        self.inner = inner

    @property
    def rng(self) -> Any:
        return getattr(self.inner, "rng", None)

    def _values(self, shape: tuple[int, ...]) -> Array:
        return generate_array(self.inner, shape, numpy, initializer_dtype(self.inner, self.dtype))


def initializer_dtype(initializer: Any, default: DTypeLike | None) -> numpy.dtype[Any]:
    """Return the dtype of `initializer` if it has one, or else `default` or `config.dtype`."""
    own = getattr(initializer, "dtype", None)
    return get_dtype(default if own is None else own)

"""What counts as an array, and the namespace that goes with it."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy
from numpy.typing import DTypeLike

from catenary._src.base import gpu
from catenary._src.base.modes import modes

#: A `numpy.ndarray` or a `cupy.ndarray`, or the tracer that stands in for one.
Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]


def get_array_module(*args: object) -> Any:
    """Find the module whose functions make and transform arrays like `args`.

    Args:
        args: Arrays, Variables or any other values.

    Returns:
        `cupy` if any of `args` is on a GPU, and otherwise `numpy`. While a step is being traced,
        the result is a proxy for that module, whose new arrays the step can write to.
    """
    trace = modes.trace
    if "cupy" in gpu.loaded and gpu.number_of(*args) is not None:
        return gpu.namespace()
    return numpy if trace is None else trace.namespace


def is_array(x: object) -> bool:
    """Whether `x` is an array, on any device. A NumPy scalar is not."""
    return isinstance(x, numpy.ndarray) or gpu.is_gpu_array(x)


def is_writeable(array: Array) -> bool:
    """Whether `array` may be written to. CuPy's arrays always may."""
    return getattr(array.flags, "writeable", True)


def as_strided(array: Array, shape: Shape, strides: Sequence[int]) -> Array:
    """A view of a real array, with strides in bytes."""
    xp = gpu.loaded["cupy"] if gpu.is_gpu_array(array) else numpy
    return xp.lib.stride_tricks.as_strided(array, shape, strides)


def force_array(x: Any, dtype: DTypeLike | None = None, like: Any = None) -> Array:
    """Convert a value to an array, such as the scalar that NumPy returns from a 0-d operation.

    Args:
        x: An array, a number or a nested list.
        dtype: The dtype of the result. The default is that of `x`.
        like: An array or a Variable. If it is on a GPU, the result is too.

    Returns:
        An array, which is `x` itself if no conversion is needed.
    """
    return get_array_module(x, like).asarray(x, dtype)


def size_of_shape(shape: Sequence[int]) -> int:
    """Return the number of elements of an array with `shape`."""
    return math.prod(shape)


def same_elements(a: Array, b: Array) -> Array:
    """`a == b`, except that a NaN equals a NaN."""
    return (a == b) | ((a != a) & (b != b))

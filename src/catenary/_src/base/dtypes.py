"""The rules about dtypes. Other code asks here, and does not test `dtype.kind` itself.

Each predicate is named for what its caller means, so that a new type changes only the answers. For
example, bfloat16 would be `is_floating` and `is_half`, and complex numbers `is_differentiable`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy
from numpy.typing import DTypeLike

DType: TypeAlias = numpy.dtype[Any]

SINGLE = numpy.dtype(numpy.float32)


class _Answers(dict[DType, bool]):
    def __init__(self, predicate: Callable[[DType], bool]) -> None:
        self._predicate = predicate

    def __missing__(self, dtype: DType) -> bool:
        return self.setdefault(dtype, self._predicate(dtype))


def _memoized(predicate: Callable[[DType], bool]) -> Callable[[DType], bool]:
    """Make a predicate of the hot path a dict lookup, at half the cost of `functools.cache`."""
    return _Answers(predicate).__getitem__


def is_boolean(dtype: DType) -> bool:
    return dtype.kind == "b"


def is_integral(dtype: DType) -> bool:
    """Whether `dtype` is a signed or an unsigned integer. A boolean is neither."""
    return dtype.kind in "iu"


@_memoized
def is_floating(dtype: DType) -> bool:
    """Whether `dtype` is a real floating-point type."""
    return dtype.kind == "f"


def is_inexact(dtype: DType) -> bool:
    """Whether `dtype` is a real or a complex floating-point type."""
    return dtype.kind in "fc"


@_memoized
def is_arithmetic(dtype: DType) -> bool:
    """Whether `dtype` is an integer or a real floating-point type."""
    return dtype.kind in "fiu"


def is_real(dtype: DType) -> bool:
    """Whether `dtype` holds real numbers: booleans, integers or floats."""
    return dtype.kind in "biuf"


def is_machine_number(dtype: DType) -> bool:
    """Whether `dtype` is real and fits 64 bits, as a long double does not."""
    return is_real(dtype) and dtype.itemsize <= 8


def is_text(dtype: DType) -> bool:
    """Whether `dtype` holds strings or bytes."""
    return dtype.kind in "SU"


@_memoized
def is_differentiable(dtype: DType) -> bool:
    """Whether the derivative rules hold for `dtype`."""
    return dtype.kind == "f"


@_memoized
def carries_gradient(dtype: DType) -> bool:
    """Whether a gradient would flow through values of `dtype`, as it does not through integers.

    That includes complex numbers and other libraries' types, such as bfloat16. They are not
    `is_differentiable`, so a pass that reaches one raises, and does not take it for a constant.
    """
    return dtype.kind in "fcV"


@_memoized
def is_half(dtype: DType) -> bool:
    """Whether `dtype` is a 16-bit float, whose sums and intermediate values need `SINGLE`."""
    return dtype.itemsize == 2 and dtype.kind == "f"


def keeps_value(source: DType, target: DType) -> bool:
    """Whether a constant of dtype `source` may take the dtype `target` of the other operand."""
    return source.kind in "biu" or source.kind == target.kind


def at_least_single(dtype: DTypeLike) -> DType:
    """The dtype to accumulate in: `dtype`, or float32 for a half, whose range is too small."""
    return numpy.promote_types(dtype, SINGLE)

"""The operators and array methods of `Variable`, which `install` attaches to the class."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base.tracing_hooks import tracing
from catenary._src.functions.array.indexing import get_item
from catenary._src.functions.array.joining import separate
from catenary._src.functions.array.shape import reshape, transpose
from catenary._src.functions.linalg.products import matmul
from catenary._src.functions.math import arithmetic, kinks
from catenary._src.functions.math.casting import as_dtype
from catenary._src.functions.math.power import power
from catenary._src.functions.numpy_protocol.numpy_dispatch import MEMBERS
from catenary._src.functions.operands import Axes, Operand
from catenary._src.functions.reductions.reduction import mean, sum

_NORMAL_RANGES = {
    info.dtype: (float(info.tiny), float(info.max))
    for info in (numpy.finfo(numpy.float16), numpy.finfo(numpy.float32))
}


def _is_out_of_range(number: Any, x: Variable) -> bool:
    """Return whether the Python `number` would overflow or underflow in the dtype of `x`."""
    if not isinstance(number, (float, int)) or x.node.dtype not in _NORMAL_RANGES:
        return False
    (least, most), size = _NORMAL_RANGES[x.node.dtype], abs(number)
    # Test `0 < size < least` in one comparison, so that zero and an in-range number take the same
    # branch in a compiled step.
    is_beyond = (size * (least - size) > 0) | ((most < size) & (size < math.inf))
    if type(is_beyond) is bool:
        return is_beyond
    return not tracing.expect(numpy.logical_not(is_beyond))


def _binary(name: str, function: Callable[[Any, Any], Variable]) -> dict[str, object]:
    def method(self: Variable, other: Any) -> Any:
        if type(other) is Variable:
            return function(self, other)
        if _is_out_of_range(other, self):
            return as_dtype(function(as_dtype(self, numpy.float64), other), self.dtype)
        return function(self, other) if arithmetic.is_operand(other) else NotImplemented

    def reflected(self: Variable, other: Any) -> Any:
        if _is_out_of_range(other, self):
            return as_dtype(function(other, as_dtype(self, numpy.float64)), self.dtype)
        return function(other, self) if arithmetic.is_operand(other) else NotImplemented

    return {f"__{name}__": method, f"__r{name}__": reflected}


def _matmul(a: Any, b: Any) -> Variable:
    return matmul(*arithmetic.matched("matmul", a, b))


def _iterate(self: Variable) -> Iterator[Variable]:
    if not self.ndim:
        raise TypeError("a 0-d Variable cannot be iterated over")
    return iter(separate(self))


def _reshape(self: Variable, *shape: Any) -> Variable:
    """Return this Variable with a new shape, as `F.reshape` does.

    Args:
        shape: The new shape, as one tuple or as separate integers. One length may be -1.
    """
    return reshape(self, shape[0] if len(shape) == 1 else shape)


def _transpose(self: Variable, *axes: Any) -> Variable:
    """Return this Variable with its axes permuted, as `F.transpose` does.

    Args:
        axes: The new order of the axes, as one tuple or as separate integers. By default the axes
            are reversed.
    """
    return transpose(self, axes[0] if len(axes) == 1 else axes or None)


def _sum(
    self: Variable, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False
) -> Variable:
    """Return the sum of the elements, as `F.sum` does.

    Args:
        axis: Axis or axes to reduce. The default, None, is all axes.
        dtype: Optional dtype to cast to first.
        keepdims: Keep the reduced axes, with length 1.
    """
    return sum(self if dtype is None else as_dtype(self, dtype), axis, keepdims)


def _mean(
    self: Variable,
    axis: Axes = None,
    dtype: Any = None,
    *,
    weights: Operand | None = None,
    keepdims: bool = False,
) -> Variable:
    """Return the mean of the elements, as `F.mean` does.

    Args:
        axis: Axis or axes to reduce. The default, None, is all axes.
        dtype: Optional dtype to cast to first.
        weights: Optional weights, of shape `(self.shape[axis],)`, or `self.shape` if `axis` is
            None.
        keepdims: Keep the reduced axes, with length 1.
    """
    return mean(self if dtype is None else as_dtype(self, dtype), axis, weights, keepdims)


def install() -> None:
    """Attach the operators and methods to `Variable`. None is in-place, so `+=` rebinds."""
    members = {
        **_binary("add", arithmetic.plus),
        **_binary("sub", arithmetic.subtract),
        **_binary("mul", arithmetic.multiply),
        **_binary("truediv", arithmetic.divide),
        **_binary("floordiv", arithmetic.floor_divide),
        **_binary("pow", power),
        **_binary("matmul", _matmul),
        "__neg__": arithmetic.negative,
        "__abs__": kinks.absolute,
        "__getitem__": get_item,
        "__iter__": _iterate,
        "T": property(transpose, doc="The Variable with its axes reversed."),
        "reshape": _reshape,
        "transpose": _transpose,
        "mean": _mean,
        "sum": _sum,
        **MEMBERS,
    }
    for name, member in members.items():
        setattr(Variable, name, member)

"""Cumulative sums, cumulative products and the product reduction.

A product is computed as a tree of multiplications in float64. Every derivative is then a
polynomial, so zeros need no special case. The cost is linear in the number of elements, and the
number of graph nodes is logarithmic.
"""

import math
from typing import Any

import numpy
from numpy.typing import DTypeLike

from catenary._src.autograd.families import BackwardOnly, Bilinear, Fixed, Linear
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.config import config
from catenary._src.base.primitives.sums import running_sum
from catenary._src.base.tracing_hooks import tracing
from catenary._src.functions.array.joining import concat, stack
from catenary._src.functions.array.shape import flatten, reshaped, swapaxes, transpose
from catenary._src.functions.math.casting import as_dtype
from catenary._src.functions.math.selection import keep
from catenary._src.functions.operands import Axes, Operand, one_axis, some_axes, typed
from catenary._src.functions.reductions.reduction import reduced_shape, summed

#: The exponent range and mantissa bits of float64. A derivative within `_DIGITS` bits of underflow
#: is allowed to lose digits.
_MAX_EXPONENT, _DIGITS = 1022, 52
#: The largest binary exponent by which one factor is rescaled. Each order of derivative multiplies
#: by the scale once more, so a larger one would soon overflow.
_MAX_STEP = 100


class CumSum(Linear):
    def __init__(self, axis: int, backwards: bool) -> None:
        self.axis, self.backwards = axis, backwards

    def compute(self, x: Array) -> Array:
        order = (*[slice(None)] * self.axis, slice(None, None, -1 if self.backwards else 1))
        return running_sum(x[order], self.axis)[order]

    def transpose(self, gy: Variable) -> Variable:
        return CumSum(self.axis, not self.backwards)(gy)


class AbsorbingProduct(Bilinear):
    """A product that treats infinity as a finite number that overflowed, so `0 * inf` is 0."""

    label = "product"

    def compute(self, a: Array, b: Array) -> Array:
        with numpy.errstate(invalid="ignore", over="ignore"):
            y = a * b
        return get_array_module(y).where((y != y) & (a == a) & (b == b), 0, y)

    def transpose_left(self, gy: Variable, b: Variable) -> Variable:
        return AbsorbingProduct()(gy, b)

    def transpose_right(self, gy: Variable, a: Variable) -> Variable:
        return AbsorbingProduct()(gy, a)


def _suffix_extreme(extreme: numpy.ufunc, x: Array) -> Array:
    """Return the suffix minimum or maximum: row `i` is the extreme of `x[i:]`."""
    if not gpu.is_gpu_array(x):
        return extreme.accumulate(x[::-1], 0)[::-1]
    for reach in (2**power for power in range((len(x) - 1).bit_length())):  # CuPy has no such scan
        x = numpy.concatenate([extreme(x[:-reach], x[reach:]), x[-reach:]])
    return x


def _find_exponents(x: Array) -> Array:
    """Return `log2(abs(cumprod(x, 0)))`, skipping factors that are zero or infinite."""
    xp, size = get_array_module(x), abs(x)
    return numpy.log2(xp.where((size > 0) & (size < math.inf), size, 1)).cumsum(0)


def _find_excursions(exponents: Array) -> Array:
    """Return the part of each running product's exponent that later factors undo.

    With these excursions removed, the running products only grow or only shrink, and end at the
    same value. No run of consecutive factors then overflows or underflows unless the whole product
    does.
    """
    lowest = _suffix_extreme(numpy.minimum, exponents)
    highest = _suffix_extreme(numpy.maximum, exponents)
    return numpy.rint(exponents - numpy.maximum(lowest, numpy.minimum(highest, 0)))


def _ldexp(x: Variable, exponents: Variable) -> Variable:
    """Compute `x * 2**exponents` in two steps, because the power alone may be out of range."""
    first = Fixed(lambda e: numpy.exp2(numpy.floor(e / 2).clip(-1022, 1023)))(exponents)
    second = Fixed(lambda e: numpy.exp2(numpy.ceil(e / 2).clip(-1022, 1023)))(exponents)
    return AbsorbingProduct()(AbsorbingProduct()(x, first), second)


def _rescaled(x: Variable, dtype: DTypeLike, rows: slice) -> tuple[Variable, Variable] | None:
    """Rescale the factors by powers of two, so that their running products are monotonic in size.

    Return the new factors, whose total product is unchanged, and the binary exponents that restore
    each running product. Return None if, for the products in `rows`, derivatives with respect to
    the new factors could overflow or underflow where those with respect to `x` do not. Only float64
    needs that test, since such derivatives would not fit a narrower `dtype` anyway.
    """
    exponents = Fixed(_find_exponents)(x)
    excursions = Fixed(_find_excursions)(exponents)
    steps = Fixed(lambda e: numpy.concatenate([-e[:1], e[:-1] - e[1:]]))(excursions)
    if dtype == numpy.float64 and x.requires_grad and config.enable_backprop:
        size, turn = exponents.array[rows], abs(excursions.array).max(0)
        overflows = (size.max(0) > _MAX_EXPONENT) & (turn > 0)
        underflows = (size.min(0) < -_MAX_EXPONENT) & (turn > _DIGITS)
        jumps = abs(steps.array).max(0) > _MAX_STEP
        if not tracing.expect(~(overflows | underflows | jumps).any()):
            return None
    return _ldexp(x, steps), excursions


def _pairs(x: Variable) -> tuple[Variable, Variable]:
    """Split `x` into its even and odd rows, appending a row of ones if its length is odd."""
    if len(x) % 2:
        x = concat([x, wrap(x.xp.ones((1, *x.shape[1:]), x.dtype))], 0)
    return x[::2], x[1::2]


def _running_products(x: Variable) -> Variable:
    if len(x) == 1:
        return x
    even, odd = _pairs(x)
    odd = _running_products(AbsorbingProduct()(even, odd))
    if len(even) > 1:
        even = concat([even[:1], AbsorbingProduct()(odd[:-1], even[1:])], 0)
    return reshaped(stack([even, odd], 1), (2 * len(even), *x.shape[1:]))[: len(x)]


def _find_undefined(x: Array) -> Array:
    """Return NaN from the row where a column has held both zero and infinity, and -0.0 before."""
    both = ((x == 0).cumsum(0) > 0) & ((abs(x) == math.inf).cumsum(0) > 0)
    return get_array_module(x).where(both, math.nan, -0.0)


class UndefinedTangents(BackwardOnly):
    """An identity whose infinite tangents become NaN where another factor in the column is zero.

    Without this node, `AbsorbingProduct` would treat the infinity as an overflow and give 0.
    """

    _input_indexes = (0,)

    def transform(self, gy: Variable) -> Variable:
        return gy

    def jvp(self, tangents: tuple[Any, ...]) -> list[Variable]:
        (x,), (t,) = self.get_retained_inputs(), tangents
        beside_zero = Fixed(lambda x: (x == 0).sum(0, keepdims=True) > (x == 0))(x)
        return [t + keep(beside_zero, t) * 0.0]


def _in_decimal(columns: Variable) -> Variable:
    """The running products, by a fallback that is rarely needed and so loads on first use."""
    from catenary._src.functions.reductions.decimal_products import RunningProducts

    return RunningProducts()(columns)


def _along(name: str, x: Operand, axis: int | None) -> tuple[Variable, int]:
    x = typed(name, x)
    return (flatten(x), 0) if axis is None else (x, one_axis(name, axis, x.ndim))


def cumsum(x: Operand, axis: int | None = None) -> Variable:
    """Compute the cumulative sum along an axis. Accuracy does not fall with the length.

    Args:
        x: Input of any shape.
        axis: Axis to accumulate along. The default, None, flattens `x` first.

    Returns:
        A Variable with the shape of `x`, or `(x.size,)` if `axis` is None.

    Example:
        >>> F.cumsum(numpy.array([1.0, 2.0, 3.0]))
        variable([1., 3., 6.])
    """
    x, axis = _along("cumsum", x, axis)
    return CumSum(axis, False)(x)


def cumprod(x: Operand, axis: int | None = None) -> Variable:
    """Compute the cumulative product along an axis.

    A partial product that overflows or underflows does not affect the later ones.

    Args:
        x: Input of any shape.
        axis: Axis to accumulate along. The default, None, flattens `x` first.

    Returns:
        A Variable with the shape of `x`, or `(x.size,)` if `axis` is None.

    Example:
        >>> F.cumprod(numpy.array([2.0**-600, 2.0**-600, 2.0**600, 2.0**600])).array[1::2]
        array([0., 1.])
    """
    x, axis = _along("cumprod", x, axis)
    if not x.size:
        return CumSum(axis, False)(x)
    columns = UndefinedTangents()(as_dtype(swapaxes(x, 0, axis), numpy.float64))
    if (rescaled := _rescaled(columns, x.dtype, slice(None))) is None:
        return swapaxes(_in_decimal(columns), 0, axis)
    factors, excursions = rescaled
    y = _ldexp(_running_products(factors), excursions) + Fixed(_find_undefined)(columns)
    return swapaxes(as_dtype(y, x.dtype), 0, axis)


def prod(x: Operand, axis: Axes = None, keepdims: bool = False) -> Variable:
    """Multiply the elements along some axes. Derivatives are exact even where elements are zero.

    Args:
        x: Input of any shape.
        axis: Axis or axes to reduce. The default, None, is all axes.
        keepdims: Keep the reduced axes, with length 1.

    Returns:
        The products, with the shape of `x` reduced over `axis`.

    Example:
        >>> x = ct.Variable(numpy.array([2.0, 0.0, 5.0]))
        >>> ct.grad([F.prod(x)], [x])
        [variable([ 0., 10.,  0.])]
    """
    x = typed("prod", x)
    axes = some_axes("prod", axis, x.ndim)
    if not x.size:
        return summed(x, axes, keepdims) + 1
    shape = reduced_shape(x.shape, axes, keepdims)
    moved = transpose(x, [*axes, *[i for i in range(x.ndim) if i not in axes]])
    columns = as_dtype(reshaped(moved, (x.size // math.prod(shape), *shape)), numpy.float64)
    columns = UndefinedTangents()(columns)
    if (rescaled := _rescaled(columns, x.dtype, slice(-1, None))) is None:
        return reshaped(_in_decimal(columns)[-1:], shape)
    y, _ = rescaled
    while len(y) > 1:
        y = AbsorbingProduct()(*_pairs(y))
    y = y + Fixed(lambda x: _find_undefined(x)[-1:])(columns)
    return as_dtype(reshaped(y, shape), x.dtype)

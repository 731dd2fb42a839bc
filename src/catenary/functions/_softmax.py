"""The softmax and its logarithm.

Both start by subtracting the largest score of each row, and differentiate through that subtraction.
The largest score then gets minus the sum of the other gradients, in place of a difference such as
`1 - p`, so the derivatives of a confident prediction keep their relative accuracy at every order.

That sum is right only to a rounding of the row's whole gradient, which is too coarse for one of
very many small probabilities. So a long row with no confident prediction subtracts a constant.
"""

import numpy

from catenary._autograd.families import Fixed, Linear
from catenary._autograd.variable import Variable
from catenary._backend.arrays import Array, get_array_module
from catenary._backend.sums import sum_along
from catenary.functions._casting import as_dtype, widened
from catenary.functions._elementary import exp, log1p
from catenary.functions._operands import Operand, one_axis, typed
from catenary.functions._reduction import summed
from catenary.functions._selection import drop, keep, where

#: Rows with more scores than this are worth the pass that finds whether they are confident.
_LONG_ROW = 2**14
#: That pass reads one score in this many: enough to show a top probability far below a half.
_SAMPLE_STEP = 61


class Anchored(Linear):
    """A linear map along `axis`, given a mask that marks at most one element of each row."""

    _input_indexes = (1,)

    def __init__(self, axis: int) -> None:
        self.axis = axis


class Lead(Anchored):
    """Each element less the marked one, and less a constant for its row if that is given."""

    def compute(self, x: Array, marked: Array, constant: Array | None = None) -> Array:
        top = get_array_module(x).where(marked, x, 0).sum(self.axis, keepdims=True)
        with numpy.errstate(over="ignore"):  # a score that far behind is as good as masked
            return x - (top if constant is None else top + constant)

    def transpose(self, gy: Variable) -> Variable:
        return Balance(self.axis)(gy, *self.get_retained_inputs())


class Balance(Anchored):
    """The row, with the marked element replaced so that the sum is zero."""

    def compute(self, x: Array, marked: Array) -> Array:
        xp = get_array_module(x)
        return xp.where(marked, -sum_along(xp.where(marked, 0, x), (self.axis,)), x)

    def transpose(self, gy: Variable) -> Variable:
        return Lead(self.axis)(gy, *self.get_retained_inputs())


def one_hot(indices: Array, axis: int, count: int) -> Array:
    """A mask of length `count` along `axis`, where `indices` has length 1."""
    positions = numpy.arange(count, like=indices)
    return indices == positions.reshape((count,) + (1,) * (indices.ndim - 1 - axis))


def _below_top(x: Variable, axis: int) -> tuple[Variable, Variable]:
    """`x` less the largest element along `axis`, and the mask of that element.

    The mask is empty for a row of `-inf` or with a NaN, and for one that had a constant subtracted.
    """

    def find_top(x: Array, unconfident: Array | None = None) -> Array:
        place = x.argmax(axis, keepdims=True)
        if unconfident is not None:
            place = get_array_module(x).where(unconfident, -1, place)
        return one_hot(place, axis, x.shape[axis]) & (x > -numpy.inf)

    def find_unconfident(x: Array, largest: Array) -> Array:
        sample = x[(*[slice(None)] * axis, slice(None, None, _SAMPLE_STEP))]
        return sum_along(numpy.exp(sample - largest), (axis,)) >= 2

    if x.shape[axis] <= _LONG_ROW:
        top = Fixed(find_top)(x)
        return Lead(axis)(x, top), top
    with numpy.errstate(all="ignore"):  # a row with an infinite top counts as confident
        largest = Fixed(lambda x: x.max(axis, keepdims=True))(x)
        unconfident = Fixed(find_unconfident)(x, largest)
    top = Fixed(find_top)(x, unconfident)
    return Lead(axis)(x, top, keep(unconfident, largest)), top


def log_softmax_terms(x: Variable, axis: int) -> tuple[Variable, Variable]:
    """Shifted scores, and the logarithm of the sum of their exponentials along `axis`."""
    shifted, top = _below_top(x, axis)
    excess = summed(drop(top, exp(shifted)), (axis,), keepdims=True)
    if x.shape[axis] > _LONG_ROW:  # a row with no marked top has that term in its sum
        counts_top = Fixed(lambda top, excess: ~top.any(axis, keepdims=True) & (excess > 1))
        excess = where(counts_top(top, excess), excess - 1, excess)
    return shifted, log1p(excess)


def softmax(x: Operand, axis: int = 1) -> Variable:
    """`exp(x) / sum(exp(x))` along an axis. A score of `-inf` gets 0, even if all are."""
    x = typed("softmax", x)
    axis = one_axis("softmax", axis, x.ndim)
    if not x.size:
        return exp(x)
    weights = exp(_below_top(widened(x), axis)[0])
    total = summed(weights, (axis,), keepdims=True)
    return as_dtype(weights / where(Fixed(lambda total: total == 0)(total), 1, total), x.dtype)


def log_softmax(x: Operand, axis: int = 1) -> Variable:
    """`log(softmax(x))`, accurate for probabilities near 0 and near 1."""
    x = typed("log_softmax", x)
    axis = one_axis("log_softmax", axis, x.ndim)
    if not x.size:
        return exp(x)
    shifted, log_total = log_softmax_terms(widened(x), axis)
    return as_dtype(shifted - log_total, x.dtype)

"""`softmax` and `log_softmax`.

Both subtract the largest score of each row, and differentiate through that subtraction. The
gradient of the largest score is then minus the sum of the other gradients, instead of a difference
such as `1 - p`. So the derivatives of a confident prediction keep their relative accuracy at every
order.

That sum has a rounding error relative to the row's whole gradient, which is too large when the top
probability is one of very many small ones. So a long row with no confident prediction subtracts its
maximum as a constant instead.
"""

import numpy

from catenary._src.autograd.families import Fixed, Linear
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.primitives.sums import sum_along
from catenary._src.functions.math.casting import as_dtype, widened
from catenary._src.functions.math.elementary import exp, log1p
from catenary._src.functions.math.selection import drop, keep, where
from catenary._src.functions.operands import Operand, one_axis, typed
from catenary._src.functions.reductions.reduction import summed

#: Rows longer than this get an extra pass, which tests whether their prediction is confident.
_LONG_ROW = 2**14
#: The stride at which that pass samples a row. It is enough to detect a top probability far below
#: 0.5.
_SAMPLE_STEP = 61


class MarkedRowMap(Linear):
    """A linear map along `axis`, given a mask that marks at most one element of each row."""

    _input_indexes = (1,)

    def __init__(self, axis: int) -> None:
        self.axis = axis


class SubtractMarked(MarkedRowMap):
    """Subtract the marked element from each element of its row, and an optional constant too."""

    def compute(self, x: Array, marked: Array, constant: Array | None = None) -> Array:
        top = get_array_module(x).where(marked, x, 0).sum(self.axis, keepdims=True)
        with numpy.errstate(over="ignore"):  # overflow to -inf just masks the score
            return x - (top if constant is None else top + constant)

    def transpose(self, gy: Variable) -> Variable:
        return CancelAtMarked(self.axis)(gy, *self.get_retained_inputs())


class CancelAtMarked(MarkedRowMap):
    """The transpose of `SubtractMarked`: set the marked element so that its row sums to zero."""

    def compute(self, x: Array, marked: Array) -> Array:
        xp = get_array_module(x)
        return xp.where(marked, -sum_along(xp.where(marked, 0, x), (self.axis,)), x)

    def transpose(self, gy: Variable) -> Variable:
        return SubtractMarked(self.axis)(gy, *self.get_retained_inputs())


def one_hot(indices: Array, axis: int, count: int) -> Array:
    """Return a boolean one-hot mask with `count` classes along `axis`.

    `indices` must have length 1 along that axis.
    """
    positions = numpy.arange(count, like=indices)
    return indices == positions.reshape((count,) + (1,) * (indices.ndim - 1 - axis))


def _subtract_max(x: Variable, axis: int) -> tuple[Variable, Variable]:
    """Return `x` minus its maximum along `axis`, and a one-hot mask of the maximum.

    The mask is all false for a row that is all `-inf`, that contains a NaN, or whose maximum was
    subtracted as a constant.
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
        return SubtractMarked(axis)(x, top), top
    with numpy.errstate(all="ignore"):  # a row with an infinite top counts as confident
        largest = Fixed(lambda x: x.max(axis, keepdims=True))(x)
        unconfident = Fixed(find_unconfident)(x, largest)
    top = Fixed(find_top)(x, unconfident)
    return SubtractMarked(axis)(x, top, keep(unconfident, largest)), top


def log_softmax_terms(x: Variable, axis: int) -> tuple[Variable, Variable]:
    """Return `shifted` and `log(sum(exp(shifted)))`, whose difference is the log-softmax."""
    shifted, top = _subtract_max(x, axis)
    excess = summed(drop(top, exp(shifted)), (axis,), keepdims=True)
    if x.shape[axis] > _LONG_ROW:  # where no maximum is marked, `excess` includes its term of 1
        counts_top = Fixed(lambda top, excess: ~top.any(axis, keepdims=True) & (excess > 1))
        excess = where(counts_top(top, excess), excess - 1, excess)
    return shifted, log1p(excess)


def softmax(x: Operand, axis: int = 1) -> Variable:
    """Convert logits to probabilities along an axis: `exp(x) / sum(exp(x))`.

    A logit of `-inf` gets the probability 0, even if all logits of its row are `-inf`.

    Args:
        x: Logits, usually of shape `(batch, classes, ...)`.
        axis: Axis of the classes. The default is 1, not the last axis.

    Returns:
        Probabilities, with the shape and dtype of `x`.

    Example:
        >>> F.softmax(numpy.array([[1.0, 1.0, -numpy.inf]]))
        variable([[0.5, 0.5, 0. ]])
    """
    x = typed("softmax", x)
    axis = one_axis("softmax", axis, x.ndim)
    if not x.size:
        return exp(x)
    weights = exp(_subtract_max(widened(x), axis)[0])
    total = summed(weights, (axis,), keepdims=True)
    return as_dtype(weights / where(Fixed(lambda total: total == 0)(total), 1, total), x.dtype)


def log_softmax(x: Operand, axis: int = 1) -> Variable:
    """Compute `log(softmax(x))`, accurately for probabilities near 0 and near 1.

    Args:
        x: Logits, usually of shape `(batch, classes, ...)`.
        axis: Axis of the classes. The default is 1, not the last axis.

    Returns:
        Log-probabilities, with the shape and dtype of `x`.
    """
    x = typed("log_softmax", x)
    axis = one_axis("log_softmax", axis, x.ndim)
    if not x.size:
        return exp(x)
    shifted, log_total = log_softmax_terms(widened(x), axis)
    return as_dtype(shifted - log_total, x.dtype)

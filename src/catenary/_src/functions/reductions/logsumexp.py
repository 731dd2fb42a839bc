"""`logaddexp` and `logsumexp`: sums of numbers in log space. A term of `-inf` is masked out."""

import math

import numpy

from catenary._src.autograd.families import Fixed, elementwise
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.primitives.sums import sum_along
from catenary._src.functions.array.shape import broadcast_pair, reshaped, transpose
from catenary._src.functions.differential import differential, needs_grad
from catenary._src.functions.math.casting import as_dtype, widened
from catenary._src.functions.math.selection import Clip, drop, same_dtype_pair
from catenary._src.functions.nn.activation import sigmoid
from catenary._src.functions.nn.softmax import softmax
from catenary._src.functions.operands import Axes, Operand, some_axes, typed
from catenary._src.functions.reductions.reduction import reduced_shape, summed

# 0 for a term of -inf, and 1 otherwise. Unlike a boolean mask, this factor does not hide the
# infinite derivative of a `log(0)` that produced the term.
_unmasked = elementwise(
    "unmasked", lambda x: (x != -math.inf).astype(x.dtype), None, vanishes_at_infinity=True
)


def _share(a: Variable, b: Variable) -> Variable:
    """Compute `exp(a) / (exp(a) + exp(b))`, the derivative of `logaddexp` by `a`."""
    level = Fixed(lambda a, b: (a == b) & (abs(a) == math.inf))(a, b)
    with numpy.errstate(over="ignore"):  # if the difference overflows, the share is 0 or 1
        share = sigmoid(drop(level, a) - drop(level, b))
    return share * _unmasked(a)


def _compute_logaddexp(a: Array, b: Array) -> Array:
    with numpy.errstate(over="ignore", invalid="ignore"):  # NumPy warns of a huge a - b, and of NaN
        return numpy.logaddexp(a, b)


_logaddexp = elementwise(
    "logaddexp",
    _compute_logaddexp,
    lambda a, b, y: _share(a, b),
    lambda a, b, y: _share(b, a),
    discards=True,
)


def logaddexp(x1: Operand, x2: Operand) -> Variable:
    """Compute `log(exp(x1) + exp(x2))` elementwise, without overflow.

    Where both inputs are `-inf`, the result is `-inf` and the gradient is 0.

    Args:
        x1: First term.
        x2: Second term, with the dtype of `x1`. One of the two may be a Python number.

    Returns:
        A Variable with the broadcast shape of the inputs.
    """
    x1, x2 = same_dtype_pair("logaddexp", x1, x2)
    return as_dtype(_logaddexp(*broadcast_pair("logaddexp", widened(x1), widened(x2))), x1.dtype)


def _compute_logsumexp(x: Array) -> Array:
    xp, top = get_array_module(x), x.max(-1, keepdims=True)
    tied, last = x == top, (x.ndim - 1,)
    with numpy.errstate(all="ignore"):  # an infinite maximum is masked, and NaN propagates
        rest = sum_along(xp.where(tied, 0, numpy.exp(x - top)), last)
        return (top + numpy.log1p(rest + (sum_along(tied, last, x.dtype) - 1)))[..., 0]


def logsumexp(x: Operand, axis: Axes = None) -> Variable:
    """Compute `log(sum(exp(x)))` along some axes, without overflow.

    Where every term is `-inf`, or there are no terms, the result is `-inf` and the gradient is 0.

    Args:
        x: Input of any shape.
        axis: Axis or axes to reduce. The default, None, is all axes.

    Returns:
        A Variable with the shape of `x` without the reduced axes.

    Example:
        >>> x = ct.Variable(numpy.array([1000.0, 1000.0, -numpy.inf]))
        >>> ct.grad([F.logsumexp(x)], [x])
        [variable([0.5, 0.5, 0. ])]
    """
    x = typed("logsumexp", x)
    axes = some_axes("logsumexp", axis, x.ndim)
    if not x.size:
        return summed(x, axes) - math.inf
    shape = reduced_shape(x.shape, axes, False)
    moved = transpose(widened(x), [*[i for i in range(x.ndim) if i not in axes], *axes])
    rows = reshaped(moved, (*shape, x.size // math.prod(shape)))
    y = Fixed(_compute_logsumexp)(rows)
    if needs_grad([x]):
        # Terms of +inf share the gradient, as ties do.
        shares = softmax(Clip(None, float(numpy.finfo(rows.dtype).max))(rows), -1)
        change = differential(shares, rows) * _unmasked(rows)
        y = y + summed(change, (len(shape),))
    return as_dtype(y, x.dtype)

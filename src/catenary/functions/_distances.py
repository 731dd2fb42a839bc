"""Losses that measure a distance, or hold one to a margin."""

import numpy

from catenary._autograd.families import Fixed
from catenary._autograd.type_check import invalid
from catenary._autograd.variable import Variable
from catenary._backend.arrays import Array
from catenary._backend.checks import check_choice
from catenary.functions._activation import ReLU
from catenary.functions._casting import as_dtype, widened
from catenary.functions._clipping import norm
from catenary.functions._kinks import square
from catenary.functions._operands import Operand, alike, plain_number, typed, with_ndim
from catenary.functions._reduction import mean, summed
from catenary.functions._selection import Absolute, Clip


def _difference(a: Variable, b: Variable) -> Variable:
    """`a - b` in float64, for a result that may be in range when its terms are not."""
    return as_dtype(a, numpy.float64) - as_dtype(b, numpy.float64)


def absolute_error(x0: Operand, x1: Operand) -> Variable:
    """`abs(x0 - x1)`, for two arrays of one shape and dtype."""
    x0, x1 = alike("absolute_error", x0=x0, x1=x1)
    return Absolute()(x0 - x1)


def mean_absolute_error(x0: Operand, x1: Operand) -> Variable:
    """The mean of `absolute_error`."""
    x0, x1 = alike("mean_absolute_error", x0=x0, x1=x1)
    return as_dtype(mean(Absolute()(_difference(x0, x1))), x0.dtype)


def squared_error(x0: Operand, x1: Operand) -> Variable:
    """`(x0 - x1)**2`, for two arrays of one shape and dtype."""
    x0, x1 = alike("squared_error", x0=x0, x1=x1)
    return square(x0 - x1)


def mean_squared_error(x0: Operand, x1: Operand) -> Variable:
    """The mean of `(x0 - x1)**2`, for two arrays of one shape and dtype."""
    x0, x1 = alike("mean_squared_error", x0=x0, x1=x1)
    # One square may be out of range when the mean is not.
    if x0.dtype == numpy.float64:
        scale = 0.5 ** (x0.size.bit_length() // 2 + 1)
        return mean(square(x0 * scale - x1 * scale)) / scale**2
    wide = numpy.float32 if x0.dtype == numpy.float16 else numpy.float64
    return as_dtype(mean(square(as_dtype(x0, wide) - as_dtype(x1, wide))), x0.dtype)


def squared_difference(x1: Operand, x2: Operand) -> Variable:
    """Another name for `squared_error`."""
    x1, x2 = alike("squared_difference", x1=x1, x2=x2)
    return square(x1 - x2)


def huber_loss(
    x: Operand, t: Operand, delta: float, reduce: str = "sum_along_second_axis"
) -> Variable:
    """`d**2 / 2` for a difference `d` within `delta`, and `delta * (abs(d) - delta / 2)` beyond.

    Args:
        x: The predictions.
        t: The targets, of the same shape and dtype.
        delta: Where the loss turns from a parabola into a line.
        reduce: "sum_along_second_axis", or "no" for the loss of each element.
    """
    check_choice("huber_loss: reduce", reduce, "sum_along_second_axis", "no")
    if not delta >= 0:
        raise ValueError(f"huber_loss: delta must not be negative or NaN: {delta}")
    (x, t), delta = alike("huber_loss", x=x, t=t), plain_number(delta)
    d = widened(x) - widened(t)
    slope = Clip(-delta, delta)(d)
    losses = slope * (d - slope * 0.5)
    if reduce != "no":
        losses = summed(with_ndim("huber_loss", losses, 2), (1,))
    return as_dtype(losses, x.dtype)


def _labels(name: str, x: Variable, labels: Operand) -> Variable:
    labels = typed(name, labels, "iu", "the labels")
    if x.ndim != 2 or labels.shape != x.shape[:1]:
        problem = f"needs a matrix and a label for each row, not {x.shape} and {labels.shape}"
        raise invalid(name, problem)
    return labels


def hinge(x: Operand, t: Operand, norm: str = "L1", reduce: str = "mean") -> Variable:
    """The one-against-all hinge loss: `relu(1 - x)` for the right class, `relu(1 + x)` for others.

    Args:
        x: Scores, of shape (batch, classes).
        t: Integer labels, of shape (batch,). A negative one counts from the last class.
        norm: "L1", or "L2" to square each loss.
        reduce: "mean" for the sum over the batch size, or "no" for the loss of each score.

    Raises:
        IndexError: A label is out of range.
    """
    check_choice("hinge: norm", norm, "L1", "L2")
    check_choice("hinge: reduce", reduce, "mean", "no")
    x = typed("hinge", x)
    t, scores = _labels("hinge", x, t), widened(x)
    count, dtype, xp = x.shape[1], scores.dtype, x.xp

    def find_signs(t: Array) -> Array:
        classes = xp.arange(count)
        return 1 - 2 * (classes[t][:, None] == classes).astype(dtype)

    losses = ReLU()(scores * Fixed(find_signs)(t) + 1)
    losses = square(losses) if norm == "L2" else losses
    return as_dtype(losses if reduce == "no" else mean(summed(losses, (1,))), x.dtype)


def _check_margin(name: str, margin: float, reduce: str) -> None:
    check_choice(f"{name}: reduce", reduce, "mean", "no")
    if not margin > 0:
        raise ValueError(f"{name}: margin must be positive, not {margin}")


def contrastive(
    x0: Operand, x1: Operand, y: Operand, margin: float = 1, reduce: str = "mean"
) -> Variable:
    """`(y * d**2 + (1 - y) * relu(margin - d)**2) / 2`, for the distance `d` within each pair.

    This is the loss of Hadsell, Chopra and LeCun (2006).

    Args:
        x0: Vectors, of shape (batch, features).
        x1: The vectors that they are paired with.
        y: An integer for each pair: 1 if it should be close, and 0 if it should be apart.
        margin: How far apart is far enough.
        reduce: "mean" for one number, or "no" for the loss of each pair.
    """
    _check_margin("contrastive", margin, reduce)
    x0, x1 = alike("contrastive", x0=x0, x1=x1)
    close = as_dtype(_labels("contrastive", x0, y), numpy.float64)
    if not len(x0):
        raise invalid("contrastive", "the batch is empty")
    d = _difference(x0, x1)
    shortfall = ReLU()(plain_number(margin) - norm(d, 1))
    losses = (close * summed(square(d), (1,)) + (1 - close) * square(shortfall)) * 0.5
    return as_dtype(losses if reduce == "no" else mean(losses), x0.dtype)


def triplet(
    anchor: Operand, positive: Operand, negative: Operand, margin: float = 0.2, reduce: str = "mean"
) -> Variable:
    """`relu(|anchor - positive|**2 - |anchor - negative|**2 + margin)`, with norms along axis 1.

    This is the loss of Schroff, Kalenichenko and Philbin (2015). `reduce` is "mean" for one
    number, or "no" for the loss of each triplet.
    """
    _check_margin("triplet", margin, reduce)
    a, p, n = alike("triplet", anchor=anchor, positive=positive, negative=negative)
    excess = square(_difference(with_ndim("triplet", a, 2), p)) - square(_difference(a, n))
    losses = ReLU()(summed(excess, (1,)) + plain_number(margin))
    if reduce != "no":
        losses = summed(mean(losses, 0), tuple(range(losses.ndim - 1)))
    return as_dtype(losses, a.dtype)

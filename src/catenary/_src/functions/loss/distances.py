"""Regression losses and margin losses."""

import numpy

from catenary._src.autograd.families import Fixed
from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array
from catenary._src.base.checks import check_choice
from catenary._src.base.dtypes import is_half, is_integral
from catenary._src.functions.math.casting import as_dtype, widened
from catenary._src.functions.math.kinks import absolute
from catenary._src.functions.math.power import square
from catenary._src.functions.math.selection import Clip
from catenary._src.functions.nn.activation import ReLU
from catenary._src.functions.operands import (
    Operand,
    matching_floats,
    plain_number,
    typed,
    with_ndim,
)
from catenary._src.functions.reductions.l2_norm import norm
from catenary._src.functions.reductions.reduction import mean, summed


def _difference(a: Variable, b: Variable) -> Variable:
    """Compute `a - b` in float64, for a loss that fits the input dtype when its terms do not."""
    return as_dtype(a, numpy.float64) - as_dtype(b, numpy.float64)


def absolute_error(x0: Operand, x1: Operand) -> Variable:
    """Compute the absolute error of each element.

    Args:
        x0: Input of any shape, such as predictions.
        x1: Input with the shape and dtype of `x0`, such as targets.

    Returns:
        `abs(x0 - x1)`, with the shape of the inputs.
    """
    x0, x1 = matching_floats("absolute_error", x0=x0, x1=x1)
    return absolute(x0 - x1)


def mean_absolute_error(x0: Operand, x1: Operand) -> Variable:
    """Compute the mean absolute error (the L1 loss).

    Args:
        x0: Input of any shape, such as predictions.
        x1: Input with the shape and dtype of `x0`, such as targets.

    Returns:
        The scalar `mean(abs(x0 - x1))`.
    """
    x0, x1 = matching_floats("mean_absolute_error", x0=x0, x1=x1)
    return as_dtype(mean(absolute(_difference(x0, x1))), x0.dtype)


def squared_error(x0: Operand, x1: Operand) -> Variable:
    """Compute the squared error of each element.

    Args:
        x0: Input of any shape, such as predictions.
        x1: Input with the shape and dtype of `x0`, such as targets.

    Returns:
        `(x0 - x1)**2`, with the shape of the inputs.
    """
    x0, x1 = matching_floats("squared_error", x0=x0, x1=x1)
    return square(x0 - x1)


def mean_squared_error(x0: Operand, x1: Operand) -> Variable:
    """Compute the mean squared error over all elements.

    Args:
        x0: Input of any shape, such as predictions.
        x1: Input with the shape and dtype of `x0`, such as targets.

    Returns:
        The scalar `mean((x0 - x1)**2)`.

    Example:
        >>> F.mean_squared_error(numpy.array([1.0, 2.0]), numpy.array([0.0, 4.0]))
        variable(2.5)
    """
    x0, x1 = matching_floats("mean_squared_error", x0=x0, x1=x1)
    # Scale or widen first: a single square may overflow when the mean does not.
    if x0.dtype == numpy.float64:
        scale = 0.5 ** (x0.size.bit_length() // 2 + 1)
        return mean(square(x0 * scale - x1 * scale)) / scale**2
    wide = numpy.float32 if is_half(x0.dtype) else numpy.float64
    return as_dtype(mean(square(as_dtype(x0, wide) - as_dtype(x1, wide))), x0.dtype)


def squared_difference(x1: Operand, x2: Operand) -> Variable:
    """Compute the squared difference of each element. This is an alias of `F.squared_error`.

    Args:
        x1: Input of any shape.
        x2: Input with the shape and dtype of `x1`.

    Returns:
        `(x1 - x2)**2`, with the shape of the inputs.
    """
    x1, x2 = matching_floats("squared_difference", x1=x1, x2=x2)
    return square(x1 - x2)


def huber_loss(
    x: Operand, t: Operand, delta: float, reduce: str = "sum_along_second_axis"
) -> Variable:
    """Compute the Huber loss, which is quadratic for small errors and linear for large ones.

    With `d = x - t`, the loss is `d**2 / 2` where `abs(d) <= delta`, and
    `delta * (abs(d) - delta / 2)` elsewhere.

    Args:
        x: Predictions, of shape `(batch, features, ...)`, or of any shape with `reduce="no"`.
        t: Targets, with the shape and dtype of `x`.
        delta: Size of the error at which the loss becomes linear. It must not be negative.
        reduce: "sum_along_second_axis" (the default), or "no" for the loss of each element.

    Returns:
        Losses of shape `(batch, ...)`, or with the shape of `x` with `reduce="no"`.

    Example:
        >>> F.huber_loss(numpy.array([1.0, 3.0]), numpy.zeros(2), delta=1, reduce="no")
        variable([0.5, 2.5])
    """
    check_choice("huber_loss: reduce", reduce, "sum_along_second_axis", "no")
    if not delta >= 0:
        raise ValueError(f"huber_loss: delta must not be negative or NaN: {delta}")
    (x, t), delta = matching_floats("huber_loss", x=x, t=t), plain_number(delta)
    d = widened(x) - widened(t)
    slope = Clip(-delta, delta)(d)
    losses = slope * (d - slope * 0.5)
    if reduce != "no":
        losses = summed(with_ndim("huber_loss", losses, 2), (1,))
    return as_dtype(losses, x.dtype)


def _labels(name: str, x: Variable, labels: Operand) -> Variable:
    labels = typed(name, labels, is_integral, "the labels")
    if x.ndim != 2 or labels.shape != x.shape[:1]:
        problem = f"needs a matrix and a label for each row, not {x.shape} and {labels.shape}"
        raise invalid(name, problem)
    return labels


def hinge(x: Operand, t: Operand, norm: str = "L1", reduce: str = "mean") -> Variable:
    """Compute the one-versus-rest hinge loss.

    The loss of a score is `relu(1 - x)` for the labelled class, and `relu(1 + x)` for the others.

    Args:
        x: Scores of shape `(batch, classes)`.
        t: Integer labels of shape `(batch,)`. A negative label counts from the last class.
        norm: "L1" (the default), or "L2" to square each loss.
        reduce: "mean" (the default) for the sum of all losses divided by the batch size, or "no"
            for the loss of each score.

    Returns:
        A scalar, or losses with the shape of `x` with `reduce="no"`.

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
    """Compute the contrastive loss of Hadsell, Chopra and LeCun (2006) on pairs of vectors.

    For a pair at Euclidean distance `d`, the loss is
    `(y * d**2 + (1 - y) * relu(margin - d)**2) / 2`.

    Args:
        x0: First vector of each pair, of shape `(batch, features)`.
        x1: Second vector of each pair, with the shape and dtype of `x0`.
        y: Integer labels of shape `(batch,)`: 1 for a similar pair, and 0 for a dissimilar one.
        margin: Positive distance beyond which a dissimilar pair has no loss.
        reduce: "mean" (the default) for a scalar, or "no" for the loss of each pair.

    Returns:
        A scalar, or losses of shape `(batch,)` with `reduce="no"`.
    """
    _check_margin("contrastive", margin, reduce)
    x0, x1 = matching_floats("contrastive", x0=x0, x1=x1)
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
    """Compute the triplet loss of Schroff, Kalenichenko and Philbin (2015).

    The loss is `relu(|anchor - positive|**2 - |anchor - negative|**2 + margin)`, with 2-norms along
    axis 1.

    Args:
        anchor: Embeddings of shape `(batch, features)`.
        positive: Embeddings that should be near the anchors, with the same shape and dtype.
        negative: Embeddings that should be far from the anchors, with the same shape and dtype.
        margin: Positive gap required between the two squared distances.
        reduce: "mean" (the default) for the mean over the batch, or "no" for the loss of each
            triplet.

    Returns:
        A scalar, or losses of shape `(batch,)` with `reduce="no"`.
    """
    _check_margin("triplet", margin, reduce)
    a, p, n = matching_floats("triplet", anchor=anchor, positive=positive, negative=negative)
    excess = square(_difference(with_ndim("triplet", a, 2), p)) - square(_difference(a, n))
    losses = ReLU()(summed(excess, (1,)) + plain_number(margin))
    if reduce != "no":
        losses = summed(mean(losses, 0), tuple(range(losses.ndim - 1)))
    return as_dtype(losses, a.dtype)

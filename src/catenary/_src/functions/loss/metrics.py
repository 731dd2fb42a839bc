"""Evaluation metrics, `argmax` and `argmin`. None of these functions has a gradient."""

from typing import Any

import numpy

from catenary._src.autograd.families import Fixed
from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.checks import check_choice
from catenary._src.base.dtypes import is_arithmetic, is_integral
from catenary._src.base.primitives.sums import sum_along
from catenary._src.base.tracing_hooks import tracing
from catenary._src.functions.operands import Operand, check_same_shape, one_axis, typed
from catenary._src.functions.reductions.safe_scaling import binary_scale


def _position(name: str, x: Operand, axis: int | None) -> Variable:
    x = typed(name, x)
    axis = None if axis is None else one_axis(name, axis, x.ndim)
    if not (x.size if axis is None else x.shape[axis]):
        raise ValueError(f"{name}: there are no elements along axis {axis} of the shape {x.shape}")
    return Fixed(lambda x: getattr(x, name)(axis).astype(numpy.int32))(x)


def argmax(x: Operand, axis: int | None = None) -> Variable:
    """Find the index of the largest element along an axis.

    Args:
        x: Input of any shape.
        axis: Axis to search. The default, None, searches the flattened array.

    Returns:
        int32 indices, with the shape of `x` without `axis`. A tie gives the first index.
    """
    return _position("argmax", x, axis)


def argmin(x: Operand, axis: int | None = None) -> Variable:
    """Find the index of the smallest element along an axis.

    Args:
        x: Input of any shape.
        axis: Axis to search. The default, None, searches the flattened array.

    Returns:
        int32 indices, with the shape of `x` without `axis`. A tie gives the first index.
    """
    return _position("argmin", x, axis)


def _scores_and_labels(name: str, y: Operand, t: Operand) -> tuple[Variable, Variable]:
    y, t = typed(name, y, role="y"), typed(name, t, is_integral, "t")
    shape = y.shape[:1] + y.shape[2:]
    if y.ndim < 2 or not t.ndim or shape != t.shape + (1,) * (len(shape) - t.ndim):
        raise invalid(name, f"scores of shape {y.shape} do not fit labels of {t.shape}")
    return y, t


def not_ignored(t: Array, ignore_label: int | None) -> Array:
    """Return the mask of the labels that differ from `ignore_label`."""
    return t == t if ignore_label is None else t != ignore_label


def accuracy(y: Operand, t: Operand, ignore_label: int | None = None) -> Variable:
    """Compute the fraction of examples that are classified correctly. The result has no gradient.

    Args:
        y: Scores of shape `(batch, classes, ...)`. The class with the largest score is the
            prediction.
        t: Integer labels of shape `(batch, ...)`.
        ignore_label: A label whose examples are left out. By default all examples count.

    Returns:
        A scalar with the dtype of `y`. It is 0 if every example is left out.

    Example:
        >>> F.accuracy(numpy.array([[0.1, 0.9], [0.8, 0.2]]), numpy.array([1, 1]))
        variable(0.5)
    """
    y, t = _scores_and_labels("accuracy", y, t)

    def compute(y: Array, t: Array) -> Array:
        counted = not_ignored(t, ignore_label)
        hits = (y.argmax(1).reshape(t.shape) == t) & counted
        return (hits.sum() / numpy.maximum(counted.sum(), 1)).astype(y.dtype)

    return Fixed(compute)(y, t)


def binary_accuracy(y: Operand, t: Operand) -> Variable:
    """Compute the fraction of binary labels that are predicted correctly.

    Args:
        y: Logits of any shape. The prediction is 1 where `y >= 0`, and 0 elsewhere.
        t: Integer labels with the shape of `y`: 0, 1, or -1 for an element to leave out.

    Returns:
        A scalar with the dtype of `y`. It is 0 if every element is left out.
    """
    y, t = typed("binary_accuracy", y, role="y"), typed("binary_accuracy", t, is_integral, "t")
    check_same_shape("binary_accuracy", y, t)

    def compute(y: Array, t: Array) -> Array:
        count = (t.astype(numpy.int64) != -1).sum()
        return (((y >= 0) == t).sum() / numpy.maximum(count, 1)).astype(y.dtype)

    return Fixed(compute)(y, t)


def _count(name: str, y: Operand, t: Operand, classes: int | None, ignored: int) -> list[Variable]:
    """Count, for each class, the true positives, the predictions and the labels."""
    y, t = _scores_and_labels(name, y, t)
    if classes is None:
        if not t.size:
            raise ValueError(f"{name}: there are no labels to take label_num from")
        classes = int(t.array.max()) + 1

    def compute(y: Array, t: Array) -> Array:
        xp, t = get_array_module(t), t.reshape(-1).astype(numpy.int64)
        predicted, counted = y.argmax(1).reshape(-1), t != ignored
        if not tracing.expect(((t >= 0) | ~counted).all()):
            raise ValueError(f"{name}: the label {t[counted].min()} is negative")
        # The last column collects uncounted examples.
        counts = xp.zeros((3, classes + 1), numpy.int64)
        for row, bins in enumerate([xp.where(predicted == t, t, classes), predicted, t]):
            xp.add.at(counts[row], xp.where(counted, xp.minimum(bins, classes), classes), 1)
        return counts[:, :classes]

    return list(Fixed(compute)(y, t))


def _ratio(hits: Array, count: Array) -> Array:
    with numpy.errstate(invalid="ignore"):
        return hits / count


def precision(
    y: Operand, t: Operand, label_num: int | None = None, ignore_label: int = -1
) -> tuple[Variable, Variable]:
    """Compute the precision of each class: true positives divided by predictions of the class.

    Args:
        y: Scores of shape `(batch, classes, ...)`. The class with the largest score is the
            prediction.
        t: Integer labels of shape `(batch, ...)`.
        label_num: Number of classes. The default is `t.max() + 1`, which a compiled step cannot
            read, so pass the number there.
        ignore_label: A label whose examples are left out, -1 by default.

    Returns:
        `(precision, support)`, both of shape `(label_num,)`. The support is the number of labels of
        each class. A class that is never predicted has a precision of NaN.
    """
    hits, predicted, support = _count("precision", y, t, label_num, ignore_label)
    return Fixed(_ratio)(hits, predicted), support


def recall(
    y: Operand, t: Operand, label_num: int | None = None, ignore_label: int = -1
) -> tuple[Variable, Variable]:
    """Compute the recall of each class: true positives divided by labels of the class.

    Args:
        y: Scores of shape `(batch, classes, ...)`. The class with the largest score is the
            prediction.
        t: Integer labels of shape `(batch, ...)`.
        label_num: Number of classes. The default is `t.max() + 1`, which a compiled step cannot
            read, so pass the number there.
        ignore_label: A label whose examples are left out, -1 by default.

    Returns:
        `(recall, support)`, both of shape `(label_num,)`. The support is the number of labels of
        each class. A class with no labels has a recall of NaN.
    """
    hits, _, support = _count("recall", y, t, label_num, ignore_label)
    return Fixed(_ratio)(hits, support), support


def f1_score(
    y: Operand, t: Operand, label_num: int | None = None, ignore_label: int = -1
) -> tuple[Variable, Variable]:
    """Compute the F1 score of each class: the harmonic mean of `F.precision` and `F.recall`.

    Args:
        y: Scores of shape `(batch, classes, ...)`. The class with the largest score is the
            prediction.
        t: Integer labels of shape `(batch, ...)`.
        label_num: Number of classes. The default is `t.max() + 1`, which a compiled step cannot
            read, so pass the number there.
        ignore_label: A label whose examples are left out, -1 by default.

    Returns:
        `(score, support)`, both of shape `(label_num,)`. The support is the number of labels of
        each class. A class with no true positive has a score of NaN.
    """
    hits, predicted, support = _count("f1_score", y, t, label_num, ignore_label)
    score = Fixed(lambda hits, total: _ratio(2 * hits, total * (hits > 0)))
    return score(hits, predicted + support), support


def r2_score(
    pred: Operand, true: Operand, sample_weight: Any = None, multioutput: str = "uniform_average"
) -> Variable:
    """Compute the coefficient of determination of a regression.

    The score of each output is `1 - sum((pred - true)**2) / sum((true - mean(true))**2)`, with the
    sums and the mean over the examples.

    Args:
        pred: Predictions of shape `(batch, ...)`.
        true: Targets with the shape of `pred`. An output whose targets are all equal scores 0.
        sample_weight: Optional weights of shape `(batch,)`, for the sums and the mean.
        multioutput: "uniform_average" (the default) for the mean of the scores, or "raw_values" for
            the score of each output.

    Returns:
        A scalar, or with "raw_values" the scores, in the shape of `pred` without its batch axis.
    """
    check_choice("r2_score: multioutput", multioutput, "uniform_average", "raw_values")
    pred, true = typed("r2_score", pred, role="pred"), typed("r2_score", true, role="true")
    check_same_shape("r2_score", pred, true)
    if not pred.ndim or not len(pred):
        raise invalid("r2_score", f"the shape {pred.shape} holds no examples")
    given = pred.xp.ones(len(pred)) if sample_weight is None else sample_weight
    weights = typed("r2_score", given, is_arithmetic, "sample_weight")
    if weights.shape != pred.shape[:1]:
        raise invalid("r2_score", f"{len(pred)} examples have weights of shape {weights.shape}")

    def compute(pred: Array, true: Array, weights: Array) -> Array:
        w = weights.astype(numpy.float64).reshape((-1,) + (1,) * (pred.ndim - 1))
        w = w / binary_scale(w, (0,), 1022)
        true = true.astype(numpy.float64)
        scale = binary_scale(true, (0,), 1022)  # avoids overflow; the score is scale-invariant
        true = true / scale
        shifted = true - true[0]  # equal targets then have exactly zero variation
        centre = sum_along(w * shifted, (0,)) / w.sum()
        variation = sum_along(w * (shifted - centre) ** 2, (0,))[0]
        # If the error overflows, so does the score, unless the targets are all equal.
        with numpy.errstate(over="ignore"):
            error = sum_along(w * (pred / scale - true) ** 2, (0,))[0]
        flat = variation == 0
        scores = numpy.where(flat, 0, 1 - error / numpy.where(flat, 1, variation))
        return (scores if multioutput == "raw_values" else scores.mean()).astype(pred.dtype)

    return Fixed(compute)(pred, true, weights)

"""Measures of a prediction, and the positions of extremes. None of them has a gradient."""

from typing import Any

import numpy

from catenary._autograd.families import Fixed
from catenary._autograd.type_check import invalid
from catenary._autograd.variable import Variable
from catenary._backend import tracing
from catenary._backend.arrays import Array, get_array_module
from catenary._backend.checks import check_choice
from catenary._backend.sums import sum_along
from catenary.functions._operands import Operand, check_same_shape, one_axis, typed
from catenary.functions._scales import binary_scale


def _position(name: str, x: Operand, axis: int | None) -> Variable:
    x = typed(name, x)
    axis = None if axis is None else one_axis(name, axis, x.ndim)
    if not (x.size if axis is None else x.shape[axis]):
        raise ValueError(f"{name}: there are no elements along axis {axis} of the shape {x.shape}")
    return Fixed(lambda x: getattr(x, name)(axis).astype(numpy.int32))(x)


def argmax(x: Operand, axis: int | None = None) -> Variable:
    """The first position of the largest element along an axis, or in flattened `x`, as int32."""
    return _position("argmax", x, axis)


def argmin(x: Operand, axis: int | None = None) -> Variable:
    """The first position of the smallest element along an axis, or in flattened `x`, as int32."""
    return _position("argmin", x, axis)


def _scores_and_labels(name: str, y: Operand, t: Operand) -> tuple[Variable, Variable]:
    y, t = typed(name, y, role="y"), typed(name, t, "iu", "t")
    shape = y.shape[:1] + y.shape[2:]
    if y.ndim < 2 or not t.ndim or shape != t.shape + (1,) * (len(shape) - t.ndim):
        raise invalid(name, f"scores of shape {y.shape} do not fit labels of {t.shape}")
    return y, t


def not_ignored(t: Array, ignore_label: int | None) -> Array:
    """Which labels count."""
    return t == t if ignore_label is None else t != ignore_label


def accuracy(y: Operand, t: Operand, ignore_label: int | None = None) -> Variable:
    """The fraction of examples whose largest score is at their label. It has no gradient.

    Args:
        y: Scores, of shape (batch, classes, ...).
        t: Integer labels, of shape (batch, ...).
        ignore_label: A label whose examples are left out. With none left, the result is 0.
    """
    y, t = _scores_and_labels("accuracy", y, t)

    def compute(y: Array, t: Array) -> Array:
        counted = not_ignored(t, ignore_label)
        hits = (y.argmax(1).reshape(t.shape) == t) & counted
        return (hits.sum() / numpy.maximum(counted.sum(), 1)).astype(y.dtype)

    return Fixed(compute)(y, t)


def binary_accuracy(y: Operand, t: Operand) -> Variable:
    """The fraction of labels `t` that are 1 where the score `y` is at least 0, and 0 elsewhere.

    A label of -1 is left out. With none left, the result is 0.
    """
    y, t = typed("binary_accuracy", y, role="y"), typed("binary_accuracy", t, "iu", "t")
    check_same_shape("binary_accuracy", y, t)

    def compute(y: Array, t: Array) -> Array:
        count = (t.astype(numpy.int64) != -1).sum()
        return (((y >= 0) == t).sum() / numpy.maximum(count, 1)).astype(y.dtype)

    return Fixed(compute)(y, t)


def _tally(name: str, y: Operand, t: Operand, classes: int | None, ignored: int) -> list[Variable]:
    """For each class: its hits, how often it was predicted, and how often it was the label."""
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
        counts = xp.zeros((3, classes + 1), numpy.int64)  # the last column takes the rest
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
    """For each class, the fraction of its predictions that are right, and how many labels it has.

    A class that is never predicted gets NaN.

    Args:
        y: Scores, of shape (batch, classes, ...).
        t: Integer labels, of shape (batch, ...).
        label_num: The number of classes. By default it is one more than the largest label, which a
            compiled step cannot look at.
        ignore_label: A label whose examples are left out.
    """
    hits, predicted, support = _tally("precision", y, t, label_num, ignore_label)
    return Fixed(_ratio)(hits, predicted), support


def recall(
    y: Operand, t: Operand, label_num: int | None = None, ignore_label: int = -1
) -> tuple[Variable, Variable]:
    """For each class, the fraction of its labels that are predicted, and how many labels it has.

    A class with no labels gets NaN. The arguments are those of `precision`.
    """
    hits, _, support = _tally("recall", y, t, label_num, ignore_label)
    return Fixed(_ratio)(hits, support), support


def f1_score(
    y: Operand, t: Operand, label_num: int | None = None, ignore_label: int = -1
) -> tuple[Variable, Variable]:
    """For each class, the harmonic mean of `precision` and `recall`, and how many labels it has.

    A class with no right prediction gets NaN. The arguments are those of `precision`.
    """
    hits, predicted, support = _tally("f1_score", y, t, label_num, ignore_label)
    score = Fixed(lambda hits, total: _ratio(2 * hits, total * (hits > 0)))
    return score(hits, predicted + support), support


def r2_score(
    pred: Operand, true: Operand, sample_weight: Any = None, multioutput: str = "uniform_average"
) -> Variable:
    """The coefficient of determination: 1 less the squared error over the targets' variation.

    Args:
        pred: The predictions, with the examples along axis 0.
        true: The targets, of the same shape. An output whose targets are all equal scores 0.
        sample_weight: A weight for each example, or None.
        multioutput: "raw_values" for the score of each output, or "uniform_average" for the mean.
    """
    check_choice("r2_score: multioutput", multioutput, "uniform_average", "raw_values")
    pred, true = typed("r2_score", pred, role="pred"), typed("r2_score", true, role="true")
    check_same_shape("r2_score", pred, true)
    if not pred.ndim or not len(pred):
        raise invalid("r2_score", f"the shape {pred.shape} holds no examples")
    given = pred.xp.ones(len(pred)) if sample_weight is None else sample_weight
    weights = typed("r2_score", given, "fiu", "sample_weight")
    if weights.shape != pred.shape[:1]:
        raise invalid("r2_score", f"{len(pred)} examples have weights of shape {weights.shape}")

    def compute(pred: Array, true: Array, weights: Array) -> Array:
        w = weights.astype(numpy.float64).reshape((-1,) + (1,) * (pred.ndim - 1))
        w = w / binary_scale(w, (0,), 1022)
        true = true.astype(numpy.float64)
        scale = binary_scale(true, (0,), 1022)  # the score is the same, and no square overflows
        true = true / scale
        shifted = true - true[0]  # so that equal targets have no variation, even after rounding
        centre = sum_along(w * shifted, (0,)) / w.sum()
        variation = sum_along(w * (shifted - centre) ** 2, (0,))[0]
        with numpy.errstate(over="ignore"):  # then so does the score, unless the targets are equal
            error = sum_along(w * (pred / scale - true) ** 2, (0,))[0]
        flat = variation == 0
        scores = numpy.where(flat, 0, 1 - error / numpy.where(flat, 1, variation))
        return (scores if multioutput == "raw_values" else scores.mean()).astype(pred.dtype)

    return Fixed(compute)(pred, true, weights)

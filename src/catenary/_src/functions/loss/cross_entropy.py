"""Cross-entropy losses between labels and the logits of a classifier."""

import numpy
from numpy.typing import DTypeLike

from catenary._src.autograd.families import Fixed
from catenary._src.autograd.internals import raw_array
from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array
from catenary._src.base.checks import check_choice
from catenary._src.base.dtypes import is_floating, is_integral
from catenary._src.base.tracing_hooks import tracing
from catenary._src.functions.array.shape import SumTo, expand_dims, reshaped
from catenary._src.functions.loss.metrics import not_ignored
from catenary._src.functions.math.casting import as_dtype, widened
from catenary._src.functions.math.elementary import log
from catenary._src.functions.math.selection import drop, keep, where
from catenary._src.functions.nn.activation import softplus
from catenary._src.functions.nn.softmax import log_softmax, log_softmax_terms, one_hot
from catenary._src.functions.operands import (
    Operand,
    check_same_dtype,
    check_same_shape,
    typed,
    variable,
)
from catenary._src.functions.reductions.reduction import mean, summed

_NAME = "softmax_cross_entropy"


def softmax_cross_entropy(
    x: Operand,
    t: Operand,
    normalize: bool = True,
    cache_score: bool = True,
    class_weight: Operand | None = None,
    ignore_label: int | None = -1,
    reduce: str = "mean",
    enable_double_backprop: bool = False,
    soft_target_loss: str = "cross-entropy",
) -> Variable:
    """Compute the cross entropy between targets and `softmax(x)`.

    The loss of example `i` is `-log_softmax(x)[i, t[i]]` for integer labels, and
    `-sum(t[i] * log_softmax(x)[i])` for probabilities.

    Args:
        x: Logits of shape `(batch, classes, ...)`. A logit of `-inf` masks its class out.
        t: Integer labels of shape `(batch, ...)`, or probabilities with the shape and dtype of `x`.
        normalize: Divide by the number of labels that are not ignored. If false, divide by the
            batch size. With probabilities, the mean is always over every position.
        cache_score: Has no effect: the exponentials are always kept for the backward pass.
        class_weight: Optional factor for the loss of each class, of shape `(classes,)`. It needs
            integer labels, and does not change the divisor of the mean.
        ignore_label: A label whose examples have no loss and no gradient, -1 by default.
        reduce: "mean" (the default) for a scalar, or "no" for the loss of each label.
        enable_double_backprop: Has no effect: derivatives of every order are always available.
        soft_target_loss: The loss for probabilities: "cross-entropy" (the default), or
            "kl-divergence", which subtracts the entropy of `t`.

    Returns:
        A scalar, or losses of shape `(batch, ...)` with `reduce="no"`, in the dtype of `x`.

    Raises:
        IndexError: A label is neither a class nor `ignore_label`.

    Example:
        >>> F.softmax_cross_entropy(numpy.array([[0.0, 0.0], [9.0, 1.0]]), numpy.array([1, -1]))
        variable(0.69314718)
    """
    check_choice(f"{_NAME}: reduce", reduce, "mean", "no")
    check_choice(f"{_NAME}: soft_target_loss", soft_target_loss, "cross-entropy", "kl-divergence")
    x, t = typed(_NAME, x), variable(_NAME, t)
    if x.ndim < 2 or not x.shape[1]:
        raise invalid(_NAME, f"x must have the shape (batch, classes, ...), not {x.shape}")
    scores, shape = widened(x), (x.shape[0], *x.shape[2:])
    weights = None if class_weight is None else _class_weights(class_weight, scores)

    divisor: Variable | int
    if is_floating(t.dtype) and t.shape == x.shape:
        check_same_dtype(_NAME, x, t)
        if weights is not None:
            raise ValueError(f"{_NAME}: class_weight needs integer labels")
        losses = _soft_losses(scores, widened(t), soft_target_loss == "kl-divergence")
        divisor = max(losses.size, 1)
    else:
        t = typed(_NAME, t, is_integral, "t, unless it has the shape of x,")
        if t.shape != shape:
            raise invalid(_NAME, f"x of shape {x.shape} needs labels of shape {shape}: {t.shape}")
        losses, count = _label_losses(scores, expand_dims(t, 1), weights, ignore_label)
        divisor = count if normalize else max(len(x), 1)
    if reduce == "no":
        return as_dtype(reshaped(losses, shape), x.dtype)
    return as_dtype(_averaged(losses, divisor), x.dtype)


def sigmoid_cross_entropy(
    x: Operand, t: Operand, normalize: bool = True, reduce: str = "mean"
) -> Variable:
    """Compute the binary cross entropy between labels and `sigmoid(x)`.

    The loss is `softplus(-x)` where the label is 1 and `softplus(x)` where it is 0, which is
    accurate for logits of any size.

    Args:
        x: Logits of any shape.
        t: Integer labels with the shape of `x`: 0, 1, or -1 for an element that has no loss and no
            gradient.
        normalize: Divide by the number of labels that are not -1. If false, divide by the batch
            size.
        reduce: "mean" (the default) for a scalar, or "no" for the loss of each label.

    Returns:
        A scalar, or losses with the shape of `x` with `reduce="no"`.

    Raises:
        ValueError: A label is not 0, 1 or -1.

    Example:
        >>> F.sigmoid_cross_entropy(numpy.array([0.0, 9.0]), numpy.array([1, -1]))
        variable(0.69314718)
    """
    name = "sigmoid_cross_entropy"
    check_choice(f"{name}: reduce", reduce, "mean", "no")
    x, t = typed(name, x), typed(name, t, is_integral, "t")
    check_same_shape(name, x, t)
    scores = widened(x)
    dtype = scores.dtype

    def find_counted(t: Array) -> Array:
        counted = (t == 0) | (t == 1)
        wrong = ~counted & (t.astype(numpy.int64) != -1)
        if not tracing.expect(~wrong.any()):
            raise ValueError(f"{name}: a label must be 0, 1 or -1, not {t[wrong][0]}")
        return counted

    counted = Fixed(find_counted)(t)
    signs = Fixed(lambda t: 1 - 2 * t.astype(dtype))(t)
    losses = keep(counted, softplus(keep(counted, scores) * signs))
    if reduce == "no":
        return as_dtype(losses, x.dtype)
    divisor = _count(counted, dtype) if normalize else max(len(x) if x.ndim else 1, 1)
    return as_dtype(_averaged(losses, divisor), x.dtype)


def _count(counted: Variable, dtype: DTypeLike) -> Variable:
    """Count the true elements of a mask. Return at least 1, for use as a divisor."""
    return Fixed(lambda counted: numpy.maximum(counted.sum(), 1).astype(dtype))(counted)


def _averaged(losses: Variable, divisor: Variable | int) -> Variable:
    """Compute `sum(losses) / divisor`, even where the sum itself would overflow."""
    return mean(losses) * (losses.size / divisor) if losses.size else SumTo(())(losses)


def _class_weights(class_weight: Operand, scores: Variable) -> Variable:
    weights, classes = variable(_NAME, class_weight), scores.shape[1]
    if weights.shape != (classes,) or not is_floating(weights.dtype):
        raise ValueError(
            f"{_NAME}: class_weight must hold one float for each of {classes} classes, "
            f"but is {weights.dtype} of shape {weights.shape}"
        )
    return reshaped(as_dtype(weights, scores.dtype), (classes,) + (1,) * (scores.ndim - 2))


def _label_losses(
    scores: Variable, labels: Variable, weights: Variable | None, ignore_label: int | None
) -> tuple[Variable, Variable]:
    """Return the loss of each label, and the number of labels not ignored (at least 1).

    `labels` has the shape of `scores`, with length 1 along the class axis.
    """
    classes = scores.shape[1]

    def find_counted(t: Array) -> Array:
        counted = not_ignored(t, ignore_label)
        wrong = counted & ((t < 0) | (t >= classes))
        if not tracing.expect(~wrong.any()):
            raise IndexError(f"{_NAME}: label {t[wrong][0]} is out of range for {classes} classes")
        return counted

    counted = Fixed(find_counted)(labels)
    chosen = Fixed(lambda t: one_hot(t, 1, classes))(labels)
    # Mask the scores of ignored examples first: they may be NaN, and zero times NaN is NaN.
    all_count = type(raw_array(counted)) is numpy.ndarray and raw_array(counted).all()
    shifted, log_total = log_softmax_terms(scores if all_count else keep(counted, scores), 1)
    losses = log_total - summed(keep(chosen, shifted), (1,), keepdims=True)
    if weights is not None:
        losses = losses * summed(where(chosen, weights, 0), (1,), keepdims=True)
    return losses if all_count else keep(counted, losses), _count(counted, scores.dtype)


def _soft_losses(scores: Variable, t: Variable, kl: bool) -> Variable:
    surprise = -log_softmax(scores)
    # A class of probability zero adds nothing, even if a logarithm is infinite there.
    surprise = drop(Fixed(lambda t, s: (t == 0) & (s == numpy.inf))(t, surprise), surprise)
    if kl:
        surprise = surprise + log(where(Fixed(lambda t: t == 0)(t), 1, t))
    return summed(t * surprise, (1,), keepdims=True)

"""Identity functions that clip the gradient in the backward pass."""

from typing import Any

import numpy

from catenary._src.autograd.families import BackwardOnly
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import force_array
from catenary._src.base.modes import modes
from catenary._src.clipping.arithmetic import Arithmetic
from catenary._src.clipping.by_norm import clipping
from catenary._src.clipping.by_value import inward_bounds
from catenary._src.clipping.checks import checked_bound, checked_threshold
from catenary._src.functions.math.selection import Clip
from catenary._src.functions.operands import Operand, typed
from catenary._src.functions.reductions.norms import rescaled


def _at_loss_scale(limit: Any) -> Any:
    """Multiply a limit on the true gradient by the loss scale of the running backward pass."""
    scale = modes.loss_scale
    return limit if scale is None else Arithmetic(limit).widen(limit) * scale


class GradientClip(BackwardOnly):
    def __init__(self, lower: Any, upper: Any) -> None:
        self.lower, self.upper = lower, upper

    def transform(self, gy: Variable) -> Variable:
        lower, upper = _at_loss_scale(self.lower), _at_loss_scale(self.upper)
        return Clip(*inward_bounds(lower, upper, gy.dtype, "gradient_clip"))(gy)


class GradientClipNorm(BackwardOnly):
    def __init__(self, max_norm: Any) -> None:
        self.max_norm = max_norm

    def transform(self, gy: Variable) -> Variable:
        threshold = _at_loss_scale(self.max_norm)
        return rescaled([gy], clipping(Arithmetic(gy.array), [gy.array], threshold))[0]


def gradient_clip(x: Operand, a: float, b: float | None = None) -> Variable:
    """Return `x` unchanged, and clip each element of its gradient in the backward pass.

    The bounds are rounded inwards to the dtype of `x`. An infinite gradient is clipped like any
    other value, and NaN stays NaN.

    Args:
        x: Input of any shape.
        a: One bound of the interval.
        b: The other bound, which may be above or below `a`. The default is `-a`.

    Returns:
        A Variable with the values of `x`.

    Example:
        >>> x = ct.Variable(numpy.zeros(3))
        >>> ct.grad([F.gradient_clip(x, -1, 2) * numpy.array([0.5, 3, -3])], [x])
        [variable([ 0.5,  2. , -1. ])]
    """
    x = typed("gradient_clip", x)
    a = checked_bound(a, "gradient_clip: a")
    b = -a if b is None else checked_bound(b, "gradient_clip: b")
    if isinstance(a, float) and isinstance(b, float):
        lower, upper = (a, b) if a <= b else (b, a)
    else:
        a, b = force_array(a, like=b), force_array(b, like=a)
        lower, upper = numpy.minimum(a, b), numpy.maximum(a, b)
    # Raise for bad bounds now, not in the backward pass.
    inward_bounds(lower, upper, x.dtype, "gradient_clip")
    return GradientClip(lower, upper)(x)


def gradient_clip_norm(x: Operand, max_norm: float) -> Variable:
    """Return `x` unchanged, and limit the 2-norm of its gradient in the backward pass.

    The gradient `g` becomes `g * min(1, max_norm / norm(g))`, with the norm over all elements. A
    gradient that contains infinity or NaN passes unchanged, so that the `GradientClipping` hook can
    name the affected parameter or skip the step.

    Args:
        x: Input of any shape.
        max_norm: Positive upper bound on the gradient's norm.

    Returns:
        A Variable with the values of `x`.

    Example:
        >>> x = ct.Variable(numpy.zeros(2))
        >>> ct.grad([F.gradient_clip_norm(x, 1) * numpy.array([30.0, 40.0])], [x])
        [variable([0.6, 0.8])]
    """
    max_norm = checked_threshold(max_norm, "gradient_clip_norm: max_norm")
    return GradientClipNorm(max_norm)(typed("gradient_clip_norm", x))

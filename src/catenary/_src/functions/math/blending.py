"""Small composite functions: bias, scale, interpolation, remainders, L2 normalisation, bilinear."""

import math

import numpy

from catenary._src.autograd.families import Fixed, elementwise
from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array
from catenary._src.base.dtypes import is_arithmetic
from catenary._src.functions.array.shape import reshaped
from catenary._src.functions.clipping.in_graph import norm
from catenary._src.functions.linalg.products import matmul
from catenary._src.functions.math.arithmetic import operands
from catenary._src.functions.math.casting import as_dtype, widened
from catenary._src.functions.math.power import square
from catenary._src.functions.operands import (
    Axes,
    Operand,
    alike,
    check_same_dtype,
    plain_number,
    some_axes,
    typed,
    variable,
    with_ndim,
)
from catenary._src.functions.reductions.reduction import mean, summed
from catenary._src.functions.reductions.safe_scaling import binary_scale


def _quotient(x: Array, divisor: Array, remainder: Array) -> Array:
    """Return the integer quotient that matches `remainder`. `x / divisor` may round up past it."""
    return numpy.rint((x - remainder) / divisor)


_fix = elementwise("fix", numpy.trunc, None)
_fmod = elementwise("fmod", numpy.fmod, lambda *_: 1, lambda *values: -Fixed(_quotient)(*values))


def fix(x: Operand) -> Variable:
    """Round floating-point or integer `x` towards zero. The derivative is zero."""
    return _fix(typed("fix", x, is_arithmetic))


def fmod(x: Operand, divisor: Operand) -> Variable:
    """Compute the remainder of `x / divisor` elementwise, as `numpy.fmod` does.

    Args:
        x: Dividend.
        divisor: Divisor, with the dtype of `x`.

    Returns:
        The remainder, with the sign of `x` and the broadcast shape of the two inputs.
    """
    return _fmod(*operands("fmod", typed("fmod", x), typed("fmod", divisor, role="divisor")))


def average(
    x: Operand, axis: Axes = None, weights: Operand | None = None, keepdims: bool = False
) -> Variable:
    """Compute the mean or the weighted mean. This is an alias of `F.mean`.

    Args:
        x: Input of any shape.
        axis: Axis or axes to average over. The default, None, is all axes.
        weights: Optional weights, of shape `(x.shape[axis],)`, or `x.shape` if `axis` is None.
        keepdims: Keep the reduced axes, with length 1.

    Returns:
        The mean, with the shape of `x` reduced over `axis`.
    """
    return mean(x, axis, weights, keepdims)


def linear_interpolate(p: Operand, x: Operand, y: Operand) -> Variable:
    """Interpolate elementwise between `x` and `y`.

    Args:
        p: Weight of `x`, usually in [0, 1].
        x: Values at `p = 1`, with the shape and dtype of `p`.
        y: Values at `p = 0`, with the shape and dtype of `p`.

    Returns:
        `p * x + (1 - p) * y`.
    """
    p, x, y = alike("linear_interpolate", p=p, x=x, y=y)
    return p * x + (1 - p) * y


def _from_axis(name: str, x: Operand, y: Operand, axis: int) -> Variable:
    """Reshape `y` so that it broadcasts against the axes of `x` that start at `axis`."""
    target, y = variable(name, x).shape, variable(name, y)
    after = len(target) - axis - y.ndim
    pairs = zip(y.shape, target[axis:], strict=False)
    if min(axis, after) < 0 or any(m not in (1, n) for m, n in pairs):
        raise invalid(name, f"y, of shape {y.shape}, does not fit {target} from axis {axis} on")
    return reshaped(y, y.shape + (1,) * after)


def bias(x: Operand, y: Operand, axis: int = 1) -> Variable:
    """Add `y` to `x`, aligning the axes of `y` with those of `x` from `axis` on.

    Args:
        x: Input of any shape.
        y: Offsets, of shape `x.shape[axis : axis + y.ndim]`. Axes of length 1 broadcast.
        axis: The axis of `x` that the first axis of `y` is aligned with. The default, 1, is the
            channel axis. It must not be negative.

    Returns:
        The sum, with the shape of `x`.

    Example:
        >>> F.bias(numpy.zeros((1, 2, 2)), numpy.array([1.0, 2.0]))
        variable([[[1., 1.],
                   [2., 2.]]])
    """
    return x + _from_axis("bias", x, y, axis)


def scale(x: Operand, y: Operand, axis: int = 1) -> Variable:
    """Multiply `x` by `y`, aligning the axes of `y` with those of `x` from `axis` on.

    Args:
        x: Input of any shape.
        y: Factors, of shape `x.shape[axis : axis + y.ndim]`. Axes of length 1 broadcast.
        axis: The axis of `x` that the first axis of `y` is aligned with. The default, 1, is the
            channel axis. It must not be negative.

    Returns:
        The product, with the shape of `x`.
    """
    return x * _from_axis("scale", x, y, axis)


def normalize(x: Operand, eps: float = 1e-05, axis: Axes = 1) -> Variable:
    """Scale vectors to unit 2-norm: `x / (norm(x) + eps)`.

    Args:
        x: Input of any shape.
        eps: Added to the norm to avoid division by zero.
        axis: Axis or axes to take the norm over, 1 by default. None is all axes.

    Returns:
        The normalised vectors, with the shape and dtype of `x`.

    Example:
        >>> F.normalize(numpy.array([[3.0, 4.0]]), eps=0)
        variable([[0.6, 0.8]])
    """
    x = typed("normalize", x)
    wide = as_dtype(x, numpy.float64)  # the norm may overflow the dtype of x
    floor = plain_number(eps)
    if x.dtype == numpy.float64:  # no wider dtype exists, so rescale first
        axes = some_axes("normalize", axis, x.ndim)
        scale = Fixed(lambda x: binary_scale(x, axes))(wide)
        wide, floor = wide / scale, floor / scale
    return as_dtype(wide / (norm(wide, axis, keepdims=True) + floor), x.dtype)


def batch_l2_norm_squared(x: Operand) -> Variable:
    """Compute the squared 2-norm of each example in a batch.

    Args:
        x: Input of shape `(batch, ...)`, with at least two axes.

    Returns:
        The sum of squares over all axes but the first, of shape `(batch,)`.
    """
    x = with_ndim("batch_l2_norm_squared", typed("batch_l2_norm_squared", x), 2)
    return as_dtype(summed(square(widened(x)), tuple(range(1, x.ndim))), x.dtype)


def bilinear(
    e1: Operand,
    e2: Operand,
    W: Operand,
    V1: Operand | None = None,
    V2: Operand | None = None,
    b: Operand | None = None,
) -> Variable:
    """Compute `einsum("ij,ik,jkl->il", e1, e2, W) + e1 @ V1 + e2 @ V2 + b`.

    Pass all of `V1`, `V2` and `b`, or none of them. All inputs must have one dtype.

    Args:
        e1: Left input, of shape `(batch, left)`. Further axes are flattened into the second.
        e2: Right input, of shape `(batch, right)`, flattened in the same way.
        W: Bilinear weights, of shape `(left, right, outputs)`.
        V1: Linear weights for `e1`, of shape `(left, outputs)`.
        V2: Linear weights for `e2`, of shape `(right, outputs)`.
        b: Bias, of shape `(outputs,)`.

    Returns:
        A Variable of shape `(batch, outputs)`.
    """
    name = "bilinear"
    if len({V1 is None, V2 is None, b is None}) > 1:
        raise ValueError(f"{name}: give all of V1, V2 and b, or none of them")
    given = {"e1": e1, "e2": e2, "W": W} | ({} if b is None else {"V1": V1, "V2": V2, "b": b})
    xs = {role: typed(name, x, role=role) for role, x in given.items()}
    e1, e2 = (with_ndim(name, xs[role], 2) for role in ("e1", "e2"))
    batch, left, right = len(e1), math.prod(e1.shape[1:]), math.prod(e2.shape[1:])
    outputs = with_ndim(name, xs["W"], 3, 3).shape[2]
    shapes = [(batch, left), (batch, right), (left, right, outputs)]
    shapes += [(left, outputs), (right, outputs), (outputs,)]
    xs |= {"e1": reshaped(e1, shapes[0]), "e2": reshaped(e2, (len(e2), right))}
    for (role, x), shape in zip(xs.items(), shapes, strict=False):
        check_same_dtype(name, e1, x)
        if x.shape != shape:
            raise invalid(name, f"{role} must have the shape {shape}, not {x.shape}")
    u, v, W, *linear = map(widened, xs.values())
    partial = reshaped(matmul(u, reshaped(W, (left, right * outputs))), (batch, right, outputs))
    y = summed(partial * reshaped(v, (batch, right, 1)), (1,))
    if linear:
        y = y + matmul(u, linear[0]) + matmul(v, linear[1]) + linear[2]
    return as_dtype(y, e1.dtype)

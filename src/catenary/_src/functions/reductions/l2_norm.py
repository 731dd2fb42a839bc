"""The 2-norm along axes, its square, and scaling to a norm of 1."""

import numpy

from catenary._src.autograd.families import Fixed
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import force_array
from catenary._src.clipping.arithmetic import Arithmetic
from catenary._src.clipping.norms import norms_along
from catenary._src.functions.array.shape import reshaped
from catenary._src.functions.math.casting import as_dtype, widened
from catenary._src.functions.math.power import square
from catenary._src.functions.operands import (
    Axes,
    Operand,
    plain_number,
    some_axes,
    typed,
    with_ndim,
)
from catenary._src.functions.reductions.norms import attach_norm_grad
from catenary._src.functions.reductions.reduction import reduced_shape, summed
from catenary._src.functions.reductions.safe_scaling import binary_scale


def norm(x: Operand, axis: Axes = None, keepdims: bool = False) -> Variable:
    """Compute the 2-norm, `sqrt(sum(x**2))`, which overflows only if the result does.

    Where the norm is zero, its derivatives of every order are defined as 0. Even powers of the
    norm, such as `norm(x)**2`, still get their exact derivatives there.

    Args:
        x: Input of any shape.
        axis: Axis or axes to reduce. The default, None, is all axes.
        keepdims: Keep the reduced axes, with length 1.

    Returns:
        The norms, with the shape of `x` reduced over `axis`.

    Example:
        >>> x = ct.Variable(numpy.array([[3e30, 4e30], [0, 0]], numpy.float32))
        >>> ct.grad([F.norm(x, axis=1)], [x])[0].array.round(6)
        array([[0.6, 0.8],
               [0. , 0. ]], dtype=float32)
    """
    x = typed("norm", x)
    axes = some_axes("norm", axis, x.ndim)
    arithmetic = Arithmetic(x.array)
    norms = norms_along(arithmetic, x.array, axes)
    with numpy.errstate(under="ignore"):
        value = force_array(norms.root / norms.scale, x.dtype)
    y = attach_norm_grad([x], norms, value, axes=axes)
    return y if keepdims else reshaped(y, reduced_shape(x.shape, axes, False))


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

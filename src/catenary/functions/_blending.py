"""Arithmetic that combines a few arrays: offsets, factors, interpolation and remainders."""

import math

import numpy

from catenary._autograd.families import Fixed, elementwise
from catenary._autograd.type_check import invalid
from catenary._autograd.variable import Variable
from catenary._backend.arrays import Array
from catenary.functions._arithmetic import operands
from catenary.functions._casting import as_dtype, widened
from catenary.functions._clipping import norm
from catenary.functions._kinks import square
from catenary.functions._operands import (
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
from catenary.functions._products import matmul
from catenary.functions._reduction import mean, summed
from catenary.functions._scales import binary_scale
from catenary.functions._shape import reshaped


def _quotient(x: Array, divisor: Array, remainder: Array) -> Array:
    """The whole number that goes with the remainder. `x / divisor` may round up to the next."""
    return numpy.rint((x - remainder) / divisor)


_fix = elementwise("fix", numpy.trunc, None)
_fmod = elementwise("fmod", numpy.fmod, lambda *_: 1, lambda *values: -Fixed(_quotient)(*values))


def fix(x: Operand) -> Variable:
    """`x` rounded towards zero. Its derivative is zero."""
    return _fix(typed("fix", x, "fiu"))


def fmod(x: Operand, divisor: Operand) -> Variable:
    """The remainder of `x / divisor`, with the sign of `x`. The two broadcast."""
    return _fmod(*operands("fmod", typed("fmod", x), typed("fmod", divisor, role="divisor")))


def average(
    x: Operand, axis: Axes = None, weights: Operand | None = None, keepdims: bool = False
) -> Variable:
    """Another name for `mean`."""
    return mean(x, axis, weights, keepdims)


def linear_interpolate(p: Operand, x: Operand, y: Operand) -> Variable:
    """`p * x + (1 - p) * y`, for three arrays of one shape and dtype."""
    p, x, y = alike("linear_interpolate", p=p, x=x, y=y)
    return p * x + (1 - p) * y


def _from_axis(name: str, x: Operand, y: Operand, axis: int) -> Variable:
    """`y`, whose axes are those of `x` from `axis` on, ready to broadcast."""
    target, y = variable(name, x).shape, variable(name, y)
    after = len(target) - axis - y.ndim
    pairs = zip(y.shape, target[axis:], strict=False)
    if min(axis, after) < 0 or any(m not in (1, n) for m, n in pairs):
        raise invalid(name, f"y, of shape {y.shape}, does not fit {target} from axis {axis} on")
    return reshaped(y, y.shape + (1,) * after)


def bias(x: Operand, y: Operand, axis: int = 1) -> Variable:
    """`x + y`, where the axes of `y` are those of `x` from `axis` on."""
    return x + _from_axis("bias", x, y, axis)


def scale(x: Operand, y: Operand, axis: int = 1) -> Variable:
    """`x * y`, where the axes of `y` are those of `x` from `axis` on."""
    return x * _from_axis("scale", x, y, axis)


def normalize(x: Operand, eps: float = 1e-05, axis: Axes = 1) -> Variable:
    """`x / (norm(x) + eps)`, with the 2-norm over an axis, several, or all of them."""
    x = typed("normalize", x)
    wide = as_dtype(x, numpy.float64)  # the norm may be out of range
    floor = plain_number(eps)
    if x.dtype == numpy.float64:  # even that of float64
        axes = some_axes("normalize", axis, x.ndim)
        scale = Fixed(lambda x: binary_scale(x, axes))(wide)
        wide, floor = wide / scale, floor / scale
    return as_dtype(wide / (norm(wide, axis, keepdims=True) + floor), x.dtype)


def batch_l2_norm_squared(x: Operand) -> Variable:
    """The sum of the squares of each example in a batch."""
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
    """`einsum("ij,ik,jkl->il", e1, e2, W) + e1 @ V1 + e2 @ V2 + b`.

    All that follows the batch axis of `e1` or `e2` is flattened into its features. Give all of
    `V1`, `V2` and `b`, or none.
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

"""Layers that are linear in each input: `bias`, `scale` and `bilinear`."""

import math

from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.functions.array.shape import reshaped
from catenary._src.functions.linalg.products import matmul
from catenary._src.functions.math.casting import as_dtype, widened
from catenary._src.functions.operands import Operand, check_same_dtype, typed, variable, with_ndim
from catenary._src.functions.reductions.reduction import summed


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

"""Relatives of the ReLU: clipped, doubled, learnt and random ones."""

from typing import Any

from catenary import random
from catenary._autograd.families import Fixed
from catenary._autograd.type_check import invalid
from catenary._autograd.variable import Variable, wrap
from catenary._backend.arrays import Array
from catenary._backend.checks import checked_count
from catenary._backend.config import config
from catenary.functions import _reduction
from catenary.functions._activation import ReLU, elu, sigmoid
from catenary.functions._casting import as_dtype, widened
from catenary.functions._joining import Concat
from catenary.functions._operands import (
    Operand,
    check_same_dtype,
    check_same_shape,
    one_axis,
    plain_number,
    typed,
)
from catenary.functions._selection import Clip, Where, keep
from catenary.functions._shape import reshaped


class OpenClip(Clip):
    """A clip whose derivative at either bound is 0."""

    def gate(self, index: int, v: Variable) -> Variable:
        low, high = self.low, self.high
        return keep(Fixed(lambda x: ~((x <= low) | (high <= x)))(*self.get_retained_inputs()), v)


def clipped_relu(x: Operand, z: float = 20.0) -> Variable:
    """`x` limited to `[0, z]`. Its derivative at either bound is 0."""
    if not z > 0:
        raise ValueError(f"clipped_relu: z must be positive, not {z}")
    return OpenClip(0, plain_number(z))(typed("clipped_relu", x))


def relu6(x: Operand) -> Variable:
    """`clipped_relu` with the bound 6."""
    return OpenClip(0, 6)(typed("relu6", x))


def hard_sigmoid(x: Operand) -> Variable:
    """`0.2 * x + 0.5`, limited to `[0, 1]`. Its derivative at either bound is 0."""
    return (OpenClip(-2.5, 2.5)(typed("hard_sigmoid", x)) + 2.5) / 5


def crelu(x: Operand, axis: int = 1) -> Variable:
    """`relu(x)` and `relu(-x)`, joined along an axis (Shang et al. 2016)."""
    x = typed("crelu", x)
    return ReLU()(Concat(one_axis("crelu", axis, x.ndim))(x, -x))


def selu(
    x: Operand, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805
) -> Variable:
    """`scale * elu(x, alpha)` (Klambauer et al. 2017). Zero belongs to the curved side."""
    x = typed("selu", x)
    return as_dtype(elu(widened(x), alpha) * plain_number(scale), x.dtype)


def maxout(x: Operand, pool_size: int, axis: int = 1) -> Variable:
    """The largest of each `pool_size` neighbours along an axis (Goodfellow et al. 2013).

    Ties share the gradient equally.
    """
    x = typed("maxout", x)
    pool_size = checked_count("maxout: pool_size", pool_size)
    axis = one_axis("maxout", axis, x.ndim)
    pools, rest = divmod(x.shape[axis], pool_size)
    if rest:
        raise invalid("maxout", f"a length of {x.shape[axis]} makes no pools of {pool_size}")
    shape = (*x.shape[:axis], pools, pool_size, *x.shape[axis + 1 :])
    return _reduction.max(reshaped(x, shape), axis + 1)


def _per_channel(name: str, x: Variable, value: Operand, role: str) -> Variable:
    """`value`, whose axes are those of `x` from the second on, ready to broadcast."""
    value = typed(name, value, role=role)
    check_same_dtype(name, x, value)
    if not x.ndim or value.shape != x.shape[1 : 1 + value.ndim]:
        problem = f"{role}, of shape {value.shape}, does not fit after the batch axis of {x.shape}"
        raise invalid(name, problem)
    return reshaped(value, value.shape + (1,) * (x.ndim - 1 - value.ndim))


def _leaky(x: Variable, slopes: Variable) -> Variable:
    negative = Fixed(lambda x: x < 0)(x)
    return Where()(negative, keep(negative, x) * slopes, x)


def prelu(x: Operand, W: Operand) -> Variable:
    """`W * x` where `x` is negative, and `x` elsewhere, zero included (He et al. 2015).

    The axes of `W`, which may be none, are those of `x` from the second on.
    """
    x = typed("prelu", x)
    return _leaky(x, _per_channel("prelu", x, W, "W"))


def swish(x: Operand, beta: Operand) -> Variable:
    """`x * sigmoid(beta * x)` (Ramachandran, Zoph and Le 2017).

    The axes of `beta`, which may be none, are those of `x` from the second on.
    """
    x = typed("swish", x)
    wide, beta = widened(x), widened(_per_channel("swish", x, beta, "beta"))
    return as_dtype(wide * sigmoid(wide * beta), x.dtype)


def rrelu(
    x: Operand,
    l: float = 0.125,  # noqa: E741
    u: float = 1 / 3,
    *,
    r: Array | None = None,
    return_r: bool = False,
) -> Any:
    """A leaky ReLU with a random slope for each element (Xu et al. 2015).

    Where `config.train` is false, each slope is `(l + u) / 2`.

    Args:
        x: The values.
        l: The lowest slope.
        u: The bound on the slopes, with `0 <= l < u < 1`.
        r: The slopes to train with, from an earlier call, in place of new ones.
        return_r: Return the result and the array of slopes.
    """
    x = typed("rrelu", x)
    if not 0 <= l < u < 1:
        raise ValueError(f"rrelu: needs 0 <= l < u < 1, but l is {l} and u is {u}")
    if not config.train:
        slopes = wrap(x.xp.full(x.shape, (l + u) / 2, x.dtype))
    elif r is None:
        slopes = wrap(random.uniform(l, u, x.shape, x.dtype, device=x.device))
    else:
        slopes = typed("rrelu", r, role="r")
        check_same_dtype("rrelu", x, slopes)
        check_same_shape("rrelu", x, slopes)
    y = _leaky(x, slopes)
    return (y, slopes.array) if return_r else y

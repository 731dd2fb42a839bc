"""Dropout, which zeroes random elements during training."""

from typing import Any

from catenary._src.autograd.families import SameZeros
from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import as_array, wrap
from catenary._src.autograd.variable_node import Writer
from catenary._src.base.config import config
from catenary._src.base.random.bits import random_bits
from catenary._src.functions.array.shape import Identity
from catenary._src.functions.math.arithmetic import Multiply
from catenary._src.functions.operands import Operand, constant, plain_number, typed


class Dropout(Multiply):
    """Multiplication by a dropout mask, whose zeros count as discarding their elements."""

    _discards = True


def dropout(
    x: Operand, ratio: float = 0.5, *, mask: Operand | None = None, return_mask: bool = False
) -> Any:
    """Zero each element with probability `ratio`, and divide the rest by `1 - ratio`.

    The method is from Srivastava et al. (2014). When `config.train` is false, the values of `x`
    pass unchanged.

    Args:
        x: Input of any shape.
        ratio: Probability of dropping an element, in [0, 1). The default is 0.5.
        mask: Factors to multiply by, with the shape of `x`, as returned by an earlier call. By
            default a new mask is drawn.
        return_mask: Also return the array of factors.

    Returns:
        A Variable with the shape and dtype of `x`, or the pair `(y, mask)` with `return_mask`. When
        `config.train` is false, the returned mask is the `mask` argument.

    Example:
        >>> with ct.using_config("train", False):
        ...     F.dropout(numpy.ones(3))
        variable([1., 1., 1.])
    """
    x, ratio = typed("dropout", x), plain_number(ratio)
    if not 0 <= ratio < 1:
        raise ValueError(f"dropout: ratio must be at least 0 and below 1, not {ratio}")
    if config.train:
        if mask is None:
            xp = x.xp
            threshold = xp.asarray(ratio * 2**31, "float64").astype("int32")
            kept = (random_bits(x.shape, x.device) >> 33).astype("int32") >= threshold
            factors = wrap(xp.where(kept, xp.asarray(1 / (1 - ratio), x.dtype), 0))
            factors.node.writer = Writer.USER if return_mask else None
        else:
            factors = constant(as_array(mask), x)
            if factors.shape != x.shape:
                raise invalid("dropout", f"x has the shape {x.shape} but mask {factors.shape}")
        x, mask = Dropout()(x, SameZeros()(factors)), factors.array
    else:
        x = Identity()(x)
    return (x, mask) if return_mask else x

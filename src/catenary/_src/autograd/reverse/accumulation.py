"""Adding up the gradients of one value. Those in float16 add up in float32."""

import math
import weakref
from typing import TypeAlias

from catenary._src.autograd.casting import Cast
from catenary._src.autograd.families import Linear, is_unobserved, wrap_result
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.base.arrays import Array, force_array, get_array_module
from catenary._src.base.dtypes import SINGLE, at_least_single, is_half

#: The attribute in which a stored float16 gradient keeps the float32 sum that it was rounded from.
_UNROUNDED = "_unrounded_sum"
#: The running totals whose memory a pass allocated itself, and so may add to in place.
OwnedTotals: TypeAlias = dict[VariableNode, weakref.ref[Variable]]


def add_use(total: Variable | None, gradient: Variable | None) -> Variable | None:
    """Add the gradient from one more use of a value. Pass the last total through `rounded`."""
    if total is None or gradient is None:
        return gradient if total is None else total
    if not is_half(gradient._array.dtype):
        return wrap_result(total._array + gradient._array) if is_unobserved() else total + gradient
    return (Cast(SINGLE)(total) if is_half(total.dtype) else total) + Cast(SINGLE)(gradient)


class PartialRead(Linear):
    """A node that reads a part of its first input, whose gradient is therefore mostly zero."""

    def add_transpose(self, total: Array, gy: Array) -> None:
        """Add the transpose of `gy` to `total` in place, in time proportional to `gy`."""
        raise NotImplementedError


def add_partial_use(
    total: Variable, function: PartialRead, gy: Variable, owned: OwnedTotals
) -> Variable:
    """Like `add_use` for the gradient from `function`, in a pass that `is_unobserved`.

    All the reads of one array add into one buffer, so each costs only as much as it read.
    """
    node, dtype = function.inputs[0], at_least_single(total.dtype)
    if node not in owned or owned[node]() is not total:
        array = get_array_module(gy._array).zeros(node.shape, dtype)
        array[...] = total._array
        total = wrap_result(array)
        owned[node] = weakref.ref(total)
    function.add_transpose(total._array, gy._array.astype(dtype, copy=False))
    return total


def rounded(node: VariableNode, total: Variable | None) -> Variable | None:
    """A finished sum of `add_use`, in the dtype of its value."""
    return total if total is None or total._array.dtype == node.dtype else Cast(node.dtype)(total)


def resumed_sum(stored: Variable) -> Variable:
    """A stored gradient as the start of a sum, with the digits that `keep_unrounded` kept.

    Elements that have been written to since then, as by a hook, start from their new value.
    """
    unrounded = vars(stored).get(_UNROUNDED) if is_half(stored._array.dtype) else None
    if unrounded is None:
        return stored
    array, where = stored._array, stored.xp.where
    is_unchanged = (unrounded.astype(array.dtype) == array) & (abs(array) < math.inf)
    remainder = where(is_unchanged, unrounded, 0) - where(is_unchanged, array, 0)
    return Cast(SINGLE)(stored) + wrap(force_array(remainder, SINGLE))


def keep_unrounded(stored: Variable, total: Variable | None) -> None:
    """Note the sum of `add_use` that `stored` was rounded from, for a later pass to go on with."""
    if total is not None and total._array.dtype != stored._array.dtype:
        vars(stored)[_UNROUNDED] = total._array

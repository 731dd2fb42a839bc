"""Joining arrays along an axis, and splitting them again."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy

from catenary._autograd.families import Linear
from catenary._autograd.structural_zeros import zeros
from catenary._autograd.type_check import invalid
from catenary._autograd.variable import Variable, as_array
from catenary._backend.arrays import Array, Shape, get_array_module
from catenary.functions._operands import (
    Operand,
    check_same_dtype,
    check_same_shape,
    integers,
    one_axis,
    variable,
)
from catenary.functions._shape import Reshape, expand_dims


class Concat(Linear):
    _keeps_kinks = True

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def compute(self, *xs: Array) -> Array:
        return get_array_module(*xs).concatenate(xs, self.axis)

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> Sequence[Variable]:
        return Split(self.axis, [x.shape[self.axis] for x in self.inputs]).apply(grads)


class Split(Linear):
    _keeps_kinks = True

    def __init__(self, axis: int, lengths: Sequence[int]) -> None:
        self.axis, self.lengths = axis, lengths

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        before = (slice(None),) * self.axis
        bounds = itertools.pairwise(itertools.accumulate(self.lengths, initial=0))
        return tuple([inputs[0][(*before, slice(start, stop))] for start, stop in bounds])

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> Sequence[Variable]:
        x, xp = self.inputs[0], get_array_module(*grads)
        pieces = [
            zeros(_with_length(x.shape, self.axis, n), x.dtype, xp) if g is None else g
            for g, n in zip(grads, self.lengths, strict=True)
        ]
        return (Concat(self.axis)(*pieces),)


def _with_length(shape: Shape, axis: int, *length: int) -> Shape:
    return (*shape[:axis], *length, *shape[axis + 1 :])


def joinable(name: str, xs: Iterable[Operand]) -> list[Variable]:
    """One input or more, of one dtype."""
    variables = [variable(name, x) for x in xs]
    if not variables:
        raise invalid(name, "there is nothing to join")
    for x in variables:
        check_same_dtype(name, variables[0], x)
    return variables


def concat(xs: Iterable[Operand], axis: int = 1) -> Variable:
    """The arrays joined along an axis that they have."""
    first, *rest = joinable("concat", xs)
    axis = one_axis("concat", axis, first.ndim)
    others = _with_length(first.shape, axis)
    for x in rest:
        if x.ndim != first.ndim or _with_length(x.shape, axis) != others:
            problem = f"the shapes {first.shape} and {x.shape} differ outside axis {axis}"
            raise invalid("concat", problem)
    return Concat(axis)(first, *rest)


def stack(xs: Iterable[Operand], axis: int = 0) -> Variable:
    """Arrays of one shape, joined along a new axis."""
    variables = joinable("stack", xs)
    axis = one_axis("stack", axis, variables[0].ndim + 1)
    for x in variables:
        check_same_shape("stack", variables[0], x)
    return Concat(axis)(*[expand_dims(x, axis) for x in variables])


def split_axis(
    x: Operand,
    indices_or_sections: int | Sequence[int] | Array,
    axis: int,
    force_tuple: bool = True,
) -> Any:
    """`x` cut along an axis, as a tuple of views.

    Args:
        x: The array to cut.
        indices_or_sections: The number of equal pieces, or the rising positions to cut at.
        axis: The axis to cut.
        force_tuple: If false, a single piece is returned as itself.
    """
    x = variable("split_axis", x)
    axis = one_axis("split_axis", axis, x.ndim)
    size, cuts = x.shape[axis], as_array(indices_or_sections)
    if isinstance(cuts, int) or numpy.ndim(cuts) == 0:
        (count,) = integers(cuts)
        if count <= 0:
            raise ValueError(f"split_axis: the number of pieces must be positive, not {count}")
        if size % count:
            raise invalid("split_axis", f"a length of {size} does not make {count} equal pieces")
        lengths = [size // count] * count
    else:
        cuts = integers(cuts)
        if max(cuts, default=0) > size:
            raise invalid("split_axis", f"the positions {cuts} go beyond the length {size}")
        bounds = [0, *[slice(cut).indices(size)[1] for cut in cuts], size]
        lengths = [stop - start for start, stop in itertools.pairwise(bounds)]
        if min(lengths) < 0:
            raise ValueError(f"split_axis: the positions {cuts} are not in rising order")
    pieces = Split(axis, lengths).apply((x,))
    return pieces if force_tuple or len(pieces) > 1 else pieces[0]


def separate(x: Operand, axis: int = 0) -> tuple[Variable, ...]:
    """The slices of `x` along an axis, which they lose: the inverse of `stack`."""
    x = variable("separate", x)
    axis = one_axis("separate", axis, x.ndim)
    shape = _with_length(x.shape, axis)
    return tuple([Reshape(shape)(piece) for piece in Split(axis, [1] * x.shape[axis]).apply((x,))])

"""Joining arrays along an axis, and splitting them again."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy

from catenary._src.autograd.analysis.structural_zeros import zeros
from catenary._src.autograd.families import Linear
from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable, as_array
from catenary._src.base.arrays import Array, Shape, get_array_module
from catenary._src.functions.array.shape import Reshape, expand_dims
from catenary._src.functions.operands import (
    Operand,
    check_same_dtype,
    check_same_shape,
    integers,
    one_axis,
    variable,
)


class Concat(Linear):
    moves_elements = True

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def compute(self, *xs: Array) -> Array:
        return get_array_module(*xs).concatenate(xs, self.axis)

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> Sequence[Variable]:
        return Split(self.axis, [x.shape[self.axis] for x in self.inputs]).apply(grads)


class Split(Linear):
    moves_elements = True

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
    """Return `xs` as Variables, checking that there is at least one and that the dtypes match."""
    variables = [variable(name, x) for x in xs]
    if not variables:
        raise invalid(name, "there is nothing to join")
    for x in variables:
        check_same_dtype(name, variables[0], x)
    return variables


def concat(xs: Iterable[Operand], axis: int = 1) -> Variable:
    """Join arrays along an existing axis.

    Args:
        xs: One or more arrays of one dtype, whose shapes differ only along `axis`.
        axis: Axis to join along. The default is 1, unlike NumPy's 0.

    Returns:
        A Variable whose length along `axis` is the sum of the inputs' lengths.

    Example:
        >>> F.concat([numpy.ones((2, 3)), numpy.ones((2, 1))]).shape
        (2, 4)
    """
    first, *rest = joinable("concat", xs)
    axis = one_axis("concat", axis, first.ndim)
    others = _with_length(first.shape, axis)
    for x in rest:
        if x.ndim != first.ndim or _with_length(x.shape, axis) != others:
            problem = f"the shapes {first.shape} and {x.shape} differ outside axis {axis}"
            raise invalid("concat", problem)
    return Concat(axis)(first, *rest)


def stack(xs: Iterable[Operand], axis: int = 0) -> Variable:
    """Join arrays along a new axis.

    Args:
        xs: One or more arrays of one shape and dtype.
        axis: Position of the new axis in the result, 0 by default.

    Returns:
        A Variable with one more axis than each input, of length `len(xs)`.

    Example:
        >>> F.stack([numpy.ones(3), numpy.zeros(3)], axis=1).shape
        (3, 2)
    """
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
    """Split an array into pieces along an axis, as `numpy.split` does.

    Args:
        x: Input of any dtype.
        indices_or_sections: The number of equal pieces, or the ascending positions to split at.
        axis: Axis to split.
        force_tuple: Return a tuple even for a single piece (the default).

    Returns:
        A tuple of views of `x`, or the only piece if there is one and `force_tuple` is false.

    Example:
        >>> F.split_axis(numpy.arange(4.0), [1], 0)
        (variable([0.]), variable([1., 2., 3.]))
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
    """Split an array into its slices along an axis: the inverse of `F.stack`.

    Args:
        x: Input of any dtype.
        axis: Axis to remove, 0 by default.

    Returns:
        A tuple of `x.shape[axis]` Variables, each with the shape of `x` without `axis`.
    """
    x = variable("separate", x)
    axis = one_axis("separate", axis, x.ndim)
    shape = _with_length(x.shape, axis)
    return tuple([Reshape(shape)(piece) for piece in Split(axis, [1] * x.shape[axis]).apply((x,))])

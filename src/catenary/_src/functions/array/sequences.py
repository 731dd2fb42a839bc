"""Functions on lists of arrays: `hstack` and its relatives, and batching of sequences."""

from collections.abc import Iterable

import numpy

from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.functions.array.joining import Concat, Split, joinable
from catenary._src.functions.array.shape import Reshape, broadcast_to, reshaped
from catenary._src.functions.operands import Operand, constant


def _of_one_rank(name: str, xs: Iterable[Operand]) -> list[Variable]:
    variables = joinable(name, xs)
    for x in variables:
        if x.ndim != variables[0].ndim:
            problem = f"the shapes {variables[0].shape} and {x.shape} differ in length"
            raise invalid(name, problem)
    return variables


def _check_rest(name: str, xs: list[Variable], axis: int) -> None:
    if len({x.shape[:axis] + x.shape[axis + 1 :] for x in xs}) > 1:
        raise invalid(name, f"the shapes {[x.shape for x in xs]} differ outside axis {axis}")


def _joined(name: str, xs: list[Variable], axis: int) -> Variable:
    _check_rest(name, xs, axis)
    return Concat(axis)(*xs)


def _matrix(x: Variable) -> Variable:
    return reshaped(x, (1,) * (2 - x.ndim) + x.shape)


def hstack(xs: Iterable[Operand]) -> Variable:
    """Join arrays horizontally: along axis 1, or end to end for vectors and scalars.

    Args:
        xs: One or more arrays of one dtype and rank, whose shapes differ only along the joined
            axis.

    Returns:
        The joined Variable, with at least one axis.
    """
    variables = [reshaped(x, x.shape or (1,)) for x in _of_one_rank("hstack", xs)]
    return _joined("hstack", variables, min(variables[0].ndim - 1, 1))


def vstack(xs: Iterable[Operand]) -> Variable:
    """Join arrays vertically, along axis 0. A scalar or a vector counts as one row.

    Args:
        xs: One or more arrays of one dtype and rank, whose shapes differ only along the joined
            axis.

    Returns:
        The joined Variable, with at least two axes.
    """
    return _joined("vstack", [_matrix(x) for x in _of_one_rank("vstack", xs)], 0)


def dstack(xs: Iterable[Operand]) -> Variable:
    """Join arrays along axis 2. The shapes `(n,)` and `(m, n)` become `(1, n, 1)`, `(m, n, 1)`.

    Args:
        xs: One or more arrays of one dtype and rank, whose shapes differ only along the joined
            axis.

    Returns:
        The joined Variable, with at least three axes.
    """
    matrices = map(_matrix, _of_one_rank("dstack", xs))
    return _joined("dstack", [reshaped(x, x.shape + (1,) * (3 - x.ndim)) for x in matrices], 2)


def _sequences(name: str, xs: Iterable[Operand]) -> list[Variable]:
    variables = _of_one_rank(name, xs)
    if not variables[0].ndim:
        raise invalid(name, "a sequence must have at least 1 dimension, but its shape is ()")
    _check_rest(name, variables, 0)
    return variables


def pad_sequence(xs: Iterable[Operand], length: int | None = None, padding: float = 0) -> Variable:
    """Pad sequences at the end to a common length, and stack them into a batch.

    Args:
        xs: One or more arrays of one dtype, with the shapes `(length_i, ...)`.
        length: Length to pad to. The default is that of the longest sequence.
        padding: Value to pad with, 0 by default.

    Returns:
        A Variable of shape `(len(xs), length, ...)`.

    Example:
        >>> F.pad_sequence([numpy.array([1, 2]), numpy.array([3])], padding=-1)
        variable([[ 1,  2],
                  [ 3, -1]])
    """
    variables = _sequences("pad_sequence", xs)
    longest, item = max(map(len, variables)), variables[0].shape[1:]
    length = longest if length is None else length
    if length < longest:
        raise invalid("pad_sequence", f"a sequence has {longest} items, but length is {length}")
    fill = constant(padding, variables[0])
    pieces = [p for x in variables for p in (x, broadcast_to(fill, (length - len(x), *item)))]
    return Reshape((len(variables), length, *item))(Concat(0)(*pieces))


def transpose_sequence(xs: Iterable[Operand]) -> tuple[Variable, ...]:
    """Convert a list of sequences to a list of batches, one for each time step, or back.

    Args:
        xs: Arrays of one dtype with the shapes `(length_i, ...)`, sorted by decreasing length.

    Returns:
        A tuple `ys` with `ys[t][i] = xs[i][t]`. Entry `t` has a row for each sequence that is
        longer than `t`.

    Example:
        >>> F.transpose_sequence([numpy.array([1, 2]), numpy.array([3])])
        (variable([1, 3]), variable([2]))
    """
    xs = list(xs)
    if not xs:
        return ()
    variables = _sequences("transpose_sequence", xs)
    lengths = [len(x) for x in variables]
    if lengths != sorted(lengths, reverse=True):
        raise invalid("transpose_sequence", f"the lengths {lengths} are not in falling order")
    steps = numpy.concatenate([numpy.arange(n) for n in lengths])
    by_step = Concat(0)(*variables)[numpy.argsort(steps, kind="stable")]
    return Split(0, numpy.bincount(steps).tolist()).apply((by_step,))

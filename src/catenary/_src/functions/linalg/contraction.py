"""`einsum`, `tensordot` and `batch_matmul`, built from transposes, sums and matrix products."""

import collections
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy

from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Shape
from catenary._src.base.dtypes import at_least_single
from catenary._src.base.primitives.contraction import (
    Label,
    Operations,
    Tensor,
    contract,
    split_subscripts,
    tensordot_labels,
    term_labels,
)
from catenary._src.functions.array.indexing import get_item
from catenary._src.functions.array.shape import Transpose, broadcast_to, distinct_from, reshaped
from catenary._src.functions.linalg.products import MatMul, matmul
from catenary._src.functions.math.casting import as_dtype
from catenary._src.functions.operands import Axes, Operand, common_shape, integers, some_axes, typed
from catenary._src.functions.reductions.reduction import summed

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


def _permuted(x: Variable, axes: tuple[int, ...]) -> Variable:
    return x if list(axes) == sorted(axes) else Transpose(axes)(x)


_ON_VARIABLES = Operations(_permuted, reshaped, summed, lambda a, b: MatMul(False, False)(a, b))


def _contract(tensors: list[Tensor], output: Sequence[Label]) -> Variable:
    """Contract labelled Variables in at least float32, and cast to the widest of their dtypes."""
    dtype = numpy.result_type(*[x.dtype for x, _ in tensors])
    wide = at_least_single(dtype)
    tensors = [_diagonal(Tensor(as_dtype(x, wide), labels)) for x, labels in tensors]
    return as_dtype(contract(_ON_VARIABLES, tensors, output), dtype)


def _diagonal(tensor: Tensor) -> Tensor:
    """Take the diagonal over each label that occurs more than once in `tensor`."""
    for label, repeats in collections.Counter(tensor.labels).items():
        if repeats > 1:
            (n,) = tensor.lengths([label])
            others = [other for other in tensor.labels if other != label]
            order = sorted(range(tensor.x.ndim), key=lambda axis: tensor.labels[axis] == label)
            x = _permuted(tensor.x, tuple(order))
            flat = reshaped(x, (*x.shape[:-repeats], n**repeats))
            step = sum([n**power for power in range(repeats)])
            tensor = Tensor(get_item(flat, (..., slice(None, None, step))), [*others, label])
    return tensor


def _subscripts(arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """Return the subscript string and the operands, for either calling convention of `einsum`."""
    if arguments and isinstance(arguments[0], str):
        return arguments[0], arguments[1:]
    if len(arguments) < 2:
        raise ValueError("einsum needs subscripts and at least one operand")

    def letter(label: Any) -> str:
        if label is ...:
            return "..."
        if not 0 <= operator.index(label) < len(_LETTERS):
            raise ValueError(f"einsum: a label must be from 0 to {len(_LETTERS) - 1}, not {label}")
        return _LETTERS[label]

    terms = ["".join(map(letter, labels)) for labels in arguments[1::2]]
    arrow = "->" + "".join(map(letter, arguments[-1])) if len(arguments) % 2 else ""
    return ",".join(terms) + arrow, arguments[: 2 * len(terms) : 2]


def _labelled(terms: list[str], xs: list[Variable]) -> tuple[list[Tensor], int]:
    """Label the operands and broadcast their ellipses. Also return the ellipsis's rank."""
    length: dict[str, int] = {}
    common: Shape = ()
    parts = []
    for term, x in zip(terms, xs, strict=True):
        before, dots, after = term.partition("...")
        start, stop = len(before), x.ndim - len(after)
        if stop < start or (stop > start and not dots):
            raise invalid("einsum", f"the subscripts {term!r} do not fit the shape {x.shape}")
        for label, n in zip(before + after, x.shape[:start] + x.shape[stop:], strict=True):
            if length.setdefault(label, n) != n:
                raise invalid("einsum", f"{label!r} has the lengths {length[label]} and {n}")
        common = common_shape("einsum", common, x.shape[start:stop])
        parts.append((x, term_labels(term, x.ndim)))
    tensors = []
    for x, labels in parts:
        shape = [length[label] if isinstance(label, str) else common[label] for label in labels]
        tensors.append(Tensor(x if x.shape == tuple(shape) else broadcast_to(x, shape), labels))
    return tensors, len(common)


def einsum(*operands: Any) -> Variable:
    """Compute a sum of products, in the notation of `numpy.einsum`.

    If the output is omitted, it is the ellipsis followed by the labels that occur once, in sorted
    order. A label that is repeated within one operand takes a diagonal. The axes of an ellipsis
    broadcast, but all axes with the same label must have the same length.

    Args:
        operands: A subscript string and the arrays, as in `einsum("ij,jk->ik", a, b)`; or each
            array followed by its integer labels, as in `einsum(a, [0, 1], b, [1, 2], [0, 2])`.

    Returns:
        A Variable with one axis for each output label, in the widest dtype of the operands.

    Example:
        >>> F.einsum("ii", numpy.eye(3))
        variable(3.)
        >>> F.einsum("...i,ij,...j", numpy.ones((5, 2)), numpy.ones((2, 3)), numpy.ones(3)).shape
        (5,)
    """
    subscripts, operands = _subscripts(operands)
    terms, output = split_subscripts(subscripts)
    inputs = ",".join(terms)
    for term in (*terms, output):
        if not _TERM.fullmatch(term):
            raise ValueError(f"einsum: {term!r} is not letters with at most one '...' among them")
    if len(terms) != len(operands):
        raise ValueError(f"einsum: {inputs!r} is for {len(terms)} operands, not {len(operands)}")
    for label in filter(str.isalpha, output):
        if label not in inputs or output.count(label) > 1:
            raise ValueError(f"einsum: the output's {label!r} is repeated, or is in no operand")
    tensors, unnamed = _labelled(terms, [typed("einsum", x, role="an operand") for x in operands])
    before, dots, after = output.partition("...")
    if unnamed and not dots:
        raise ValueError(f"einsum: the output {output!r} has no '...' for {unnamed} unnamed axes")
    return distinct_from(_contract(tensors, [*before, *range(-unnamed, 0), *after]), *operands)


def tensordot(a: Operand, b: Operand, axes: int | Sequence[Axes] = 2) -> Variable:
    """Sum the products of `a` and `b` over pairs of axes, as `numpy.tensordot` does.

    Args:
        a: Left factor.
        b: Right factor.
        axes: A pair `(axes of a, axes of b)` to contract, whose lengths must match. An integer n, 2
            by default, stands for the last n axes of `a` and the first n of `b`.

    Returns:
        A Variable with the remaining axes of `a`, followed by those of `b`.

    Example:
        >>> F.tensordot(numpy.ones((2, 3, 4)), numpy.ones((4, 5, 2)), ([0, 2], [2, 0])).shape
        (3, 5)
    """
    name = "tensordot"
    a, b = typed(name, a, role="a"), typed(name, b, role="b")
    if not isinstance(axes, Sequence):
        count = operator.index(axes)
        if count < 0:
            raise ValueError(f"tensordot: the number of axes must not be negative, but is {count}")
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ValueError(f"tensordot: axes must be a number or a pair, not {axes!r}")
    of_a, of_b = [
        some_axes(name, integers(some), x.ndim)  # type: ignore[arg-type]
        for some, x in zip(axes, (a, b), strict=True)
    ]
    if [a.shape[i] for i in of_a] != [b.shape[i] for i in of_b]:
        raise ValueError(f"tensordot: axes {of_a} of {a.shape} do not match {of_b} of {b.shape}")
    first, second, output = tensordot_labels((a.ndim, b.ndim), of_a, of_b)
    return _contract([Tensor(a, first), Tensor(b, second)], output)


def batch_matmul(a: Operand, b: Operand, transa: bool = False, transb: bool = False) -> Variable:
    """Multiply two batches of matrices, as `F.matmul` does.

    An input of shape `(batch, n)` is treated as column vectors, of shape `(batch, n, 1)`.

    Args:
        a: Left factors, of shape `(batch, m, k)` after any transposition.
        b: Right factors, of shape `(batch, k, n)` after any transposition.
        transa: Transpose each matrix of `a` first.
        transb: Transpose each matrix of `b` first.

    Returns:
        The products, of shape `(batch, m, n)`.

    Example:
        >>> F.batch_matmul(numpy.ones((5, 2)), numpy.ones((5, 3)), transb=True).shape
        (5, 2, 3)
    """
    stacks = []
    for role, x in ("a", a), ("b", b):
        x = typed("batch_matmul", x, role=role)
        if x.ndim not in (2, 3):
            raise invalid("batch_matmul", f"{role}, of shape {x.shape}, must have 2 or 3 axes")
        stacks.append(reshaped(x, (*x.shape, 1)[:3]))
    return matmul(stacks[0], stacks[1], transa, transb)

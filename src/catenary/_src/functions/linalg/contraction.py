"""`einsum`, `tensordot` and `batch_matmul`, built from transposes, sums and matrix products."""

import collections
import itertools
import math
import operator
import re
import string
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy

from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Shape
from catenary._src.base.dtypes import at_least_single
from catenary._src.functions.array.indexing import get_item
from catenary._src.functions.array.shape import Transpose, broadcast_to, own_node, reshaped
from catenary._src.functions.linalg.products import MatMul, matmul
from catenary._src.functions.math.casting import as_dtype
from catenary._src.functions.operands import Axes, Operand, common_shape, integers, some_axes, typed
from catenary._src.functions.reductions.reduction import summed

#: The label of an axis: a subscript letter, or an integer for an axis that has no letter.
_Label: TypeAlias = str | int

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_LETTERS = string.ascii_uppercase + string.ascii_lowercase


class _Tensor(NamedTuple):
    """A Variable with a label for each axis."""

    x: Variable
    labels: list[_Label]

    def lengths(self, labels: Sequence[_Label]) -> Shape:
        return tuple([self.x.shape[self.labels.index(label)] for label in labels])

    def permuted(self, axes: Sequence[int]) -> Variable:
        return self.x if list(axes) == sorted(axes) else Transpose(tuple(axes))(self.x)

    def arranged(self, labels: Sequence[_Label]) -> Variable:
        return self.permuted([self.labels.index(label) for label in labels])


def _contract(tensors: list[_Tensor], output: Sequence[_Label]) -> Variable:
    """Multiply all `tensors`, and sum over the labels that are not in `output`."""
    dtype = numpy.result_type(*[x.dtype for x, _ in tensors])
    wide = at_least_single(dtype)
    tensors = [_diagonal(_Tensor(as_dtype(x, wide), labels)) for x, labels in tensors]
    length = {label: n for x, labels in tensors for label, n in zip(labels, x.shape, strict=True)}

    def surviving(pair: tuple[int, int]) -> set[_Label]:
        others = [labels for i, (_, labels) in enumerate(tensors) if i not in pair]
        return {*output}.union(*others) & {label for i in pair for label in tensors[i].labels}

    while len(tensors) > 1:  # greedily contract the pair with the smallest result
        pairs = itertools.combinations(range(len(tensors)), 2)
        i, j = min(pairs, key=lambda pair: math.prod([length[k] for k in surviving(pair)]))
        tensors[i] = _product(tensors[i], tensors[j], surviving((i, j)))
        del tensors[j]
    return as_dtype(_summed(tensors[0], output).arranged(output), dtype)


def _diagonal(tensor: _Tensor) -> _Tensor:
    """Take the diagonal over each label that occurs more than once in `tensor`."""
    for label, repeats in collections.Counter(tensor.labels).items():
        if repeats > 1:
            (n,) = tensor.lengths([label])
            others = [other for other in tensor.labels if other != label]
            order = sorted(range(tensor.x.ndim), key=lambda axis: tensor.labels[axis] == label)
            x = tensor.permuted(order)
            flat = reshaped(x, (*x.shape[:-repeats], n**repeats))
            step = sum([n**power for power in range(repeats)])
            tensor = _Tensor(get_item(flat, (..., slice(None, None, step))), [*others, label])
    return tensor


def _summed(tensor: _Tensor, kept: Collection[_Label]) -> _Tensor:
    axes = tuple([i for i, label in enumerate(tensor.labels) if label not in kept])
    labels = [label for label in tensor.labels if label in kept]
    return _Tensor(summed(tensor.x, axes), labels) if axes else tensor


def _product(a: _Tensor, b: _Tensor, kept: set[_Label]) -> _Tensor:
    a, b = _summed(a, kept | {*b.labels}), _summed(b, kept | {*a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    left = [label for label in a.labels if label not in b.labels]
    right = [label for label in b.labels if label not in a.labels]

    def matrices(tensor: _Tensor, rows: list[_Label], columns: list[_Label]) -> Variable:
        sides = math.prod(tensor.lengths(rows)), math.prod(tensor.lengths(columns))
        return reshaped(tensor.arranged(batch + rows + columns), tensor.lengths(batch) + sides)

    y = MatMul(False, False)(matrices(a, left, inner), matrices(b, inner, right))
    return _Tensor(reshaped(y, a.lengths(batch + left) + b.lengths(right)), batch + left + right)


def _subscripts(arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """Return the subscript string and the operands, for either calling convention of `einsum`."""
    if arguments and isinstance(arguments[0], str):
        return arguments[0].replace(" ", ""), arguments[1:]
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


def _labelled(terms: list[str], xs: list[Variable]) -> tuple[list[_Tensor], int]:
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
        parts.append((x, [*before, *range(start - stop, 0), *after]))
    tensors = []
    for x, labels in parts:
        shape = [length[label] if isinstance(label, str) else common[label] for label in labels]
        tensors.append(_Tensor(x if x.shape == tuple(shape) else broadcast_to(x, shape), labels))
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
    inputs, arrow, output = subscripts.partition("->")
    terms = inputs.split(",")
    for term in (*terms, output):
        if not _TERM.fullmatch(term):
            raise ValueError(f"einsum: {term!r} is not letters with at most one '...' among them")
    if len(terms) != len(operands):
        raise ValueError(f"einsum: {inputs!r} is for {len(terms)} operands, not {len(operands)}")
    counts = collections.Counter(filter(str.isalpha, inputs))
    if not arrow:
        output = "..." + "".join(sorted([label for label, n in counts.items() if n == 1]))
    for label in filter(str.isalpha, output):
        if label not in counts or output.count(label) > 1:
            raise ValueError(f"einsum: the output's {label!r} is repeated, or is in no operand")
    tensors, unnamed = _labelled(terms, [typed("einsum", x, role="an operand") for x in operands])
    before, dots, after = output.partition("...")
    if unnamed and not dots:
        raise ValueError(f"einsum: the output {output!r} has no '...' for {unnamed} unnamed axes")
    return own_node(_contract(tensors, [*before, *range(-unnamed, 0), *after]), *operands)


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
    partner = dict(zip(of_b, of_a, strict=True))
    first: list[_Label] = list(range(a.ndim))
    second: list[_Label] = [partner.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    output = [label for label in first + second if label not in of_a]
    return _contract([_Tensor(a, first), _Tensor(b, second)], output)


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

"""The planner that reduces `einsum` and `tensordot` to transposes, sums and matrix products.

It works on any values that have a `shape`, through the `Operations` that its caller supplies: on
Variables for `F.einsum`, and on the compiler's nodes for a traced `numpy.einsum`.
"""

import collections
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from catenary._src.base.arrays import Shape

#: The label of an axis: a subscript letter, or an integer for an axis that has no letter.
Label: TypeAlias = str | int


class Operations(NamedTuple):
    """The steps of a plan. `sum` removes its axes, and `matmul` takes stacks of matrices."""

    transpose: Callable[[Any, tuple[int, ...]], Any]
    reshape: Callable[[Any, Shape], Any]
    sum: Callable[[Any, tuple[int, ...]], Any]
    matmul: Callable[[Any, Any], Any]


class Tensor(NamedTuple):
    """A value with a label for each axis."""

    x: Any
    labels: list[Label]

    def lengths(self, labels: Sequence[Label]) -> Shape:
        return tuple([self.x.shape[self.labels.index(label)] for label in labels])


def contract(operations: Operations, tensors: Sequence[Tensor], output: Sequence[Label]) -> Any:
    """Multiply all `tensors`, and sum over the labels that are not in `output`.

    No tensor may repeat a label, and all axes with one label must have one length.
    """
    tensors = list(tensors)
    length = {label: n for x, labels in tensors for label, n in zip(labels, x.shape, strict=True)}

    def surviving(pair: tuple[int, int]) -> set[Label]:
        others = [labels for i, (_, labels) in enumerate(tensors) if i not in pair]
        return {*output}.union(*others) & {label for i in pair for label in tensors[i].labels}

    while len(tensors) > 1:  # greedily contract the pair with the smallest result
        pairs = itertools.combinations(range(len(tensors)), 2)
        i, j = min(pairs, key=lambda pair: math.prod([length[k] for k in surviving(pair)]))
        tensors[i] = _product(operations, tensors[i], tensors[j], surviving((i, j)))
        del tensors[j]
    return _arranged(operations, _summed(operations, tensors[0], output), output)


def _arranged(operations: Operations, tensor: Tensor, labels: Sequence[Label]) -> Any:
    return operations.transpose(tensor.x, tuple(map(tensor.labels.index, labels)))


def _summed(operations: Operations, tensor: Tensor, kept: Collection[Label]) -> Tensor:
    axes = tuple([i for i, label in enumerate(tensor.labels) if label not in kept])
    labels = [label for label in tensor.labels if label in kept]
    return Tensor(operations.sum(tensor.x, axes), labels) if axes else tensor


def _product(operations: Operations, a: Tensor, b: Tensor, kept: set[Label]) -> Tensor:
    a, b = _summed(operations, a, kept | {*b.labels}), _summed(operations, b, kept | {*a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    left = [label for label in a.labels if label not in b.labels]
    right = [label for label in b.labels if label not in a.labels]

    def matrices(tensor: Tensor, rows: list[Label], columns: list[Label]) -> Any:
        sides = math.prod(tensor.lengths(rows)), math.prod(tensor.lengths(columns))
        arranged = _arranged(operations, tensor, batch + rows + columns)
        return operations.reshape(arranged, tensor.lengths(batch) + sides)

    y = operations.matmul(matrices(a, left, inner), matrices(b, inner, right))
    shape = a.lengths(batch + left) + b.lengths(right)
    return Tensor(operations.reshape(y, shape), batch + left + right)


def split_subscripts(subscripts: str) -> tuple[list[str], str]:
    """Return the term of each operand and that of the output, by NumPy's rule if it is omitted."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        counts = collections.Counter(filter(str.isalpha, inputs))
        output = "..." + "".join(sorted([label for label, n in counts.items() if n == 1]))
    return inputs.split(","), output


def term_labels(term: str, rank: int) -> list[Label]:
    """Label `rank` axes by a term. The axes of its ellipsis are numbered up to -1."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def tensordot_labels(
    ranks: tuple[int, int], of_a: Sequence[int], of_b: Sequence[int]
) -> tuple[list[Label], list[Label], list[Label]]:
    """Label both factors and the result of a `tensordot` over the axes `of_a` and `of_b`."""
    partner = dict(zip(of_b, of_a, strict=True))
    first: list[Label] = list(range(ranks[0]))
    second: list[Label] = [partner.get(axis, ranks[0] + axis) for axis in range(ranks[1])]
    return first, second, [label for label in first + second if label not in of_a]

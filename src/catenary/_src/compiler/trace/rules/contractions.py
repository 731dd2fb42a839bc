"""Lowering rules for matrix products and tensor contractions, which all become MATMUL."""

import collections
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy

from catenary._src.base.dtypes import is_boolean
from catenary._src.base.primitives.sums import long_product
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.trace.rules.registry import Fixed, as_node, axes_of, lowers


class _Tensor(NamedTuple):
    """A node with an einsum label for each axis. Axes that share a label are aligned."""

    node: Node
    labels: tuple[Hashable, ...]

    def lengths(self, labels: Sequence[Hashable]) -> list[int]:
        return [self.node.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Sequence[Hashable]) -> Node:
        return build.permute(self.node, [self.labels.index(label) for label in labels])


def _contract(
    operands: Sequence[tuple[Node, Sequence[Hashable]]], kept: Sequence[Hashable]
) -> Node:
    """Contract the operands left to right, summing out each label after its last use."""
    tensors = [_labelled(node, labels) for node, labels in operands]
    result = tensors[0]
    for i, tensor in enumerate(tensors[1:], start=2):
        result = _pair(result, tensor, {*kept}.union(*(later.labels for later in tensors[i:])))
    result = _summed(result, {*kept})
    return result.arranged([label for label in kept if label in result.labels])


def _labelled(node: Node, labels: Sequence[Hashable]) -> _Tensor:
    """Label the axes of `node`, taking diagonals for repeated labels and dropping length-1 axes."""
    axes: dict[Hashable, tuple[int, int]] = {}
    for label, n, stride in zip(labels, node.shape, View.dense(node.shape).strides, strict=True):
        if n != 1:
            axes[label] = (n, stride + axes.get(label, (n, 0))[1])
    view = View.of([n for n, _ in axes.values()], [stride for _, stride in axes.values()])
    return _Tensor(build.view(node, view), tuple(axes))


def _summed(x: _Tensor, kept: set[Hashable]) -> _Tensor:
    total = build.reduce(
        Op.ADD, x.node, [i for i, label in enumerate(x.labels) if label not in kept]
    )
    labels = tuple(label for label in x.labels if label in kept)
    return _Tensor(build.reshape(total, x.lengths(labels)), labels)


def _pair(a: _Tensor, b: _Tensor, kept: set[Hashable]) -> _Tensor:
    a, b = _summed(a, kept | {*b.labels}), _summed(b, kept | {*a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label in b.labels and label not in kept]
    left = [label for label in a.labels if label not in b.labels]
    right = [label for label in b.labels if label not in a.labels]

    def matrices(x: _Tensor, rows: list[Hashable], columns: list[Hashable]) -> Node:
        shape = (*x.lengths(batch), math.prod(x.lengths(rows)), math.prod(x.lengths(columns)))
        return build.reshape(x.arranged(batch + rows + columns), shape)

    product = build.matmul(matrices(a, left, inner), matrices(b, inner, right))
    shape = a.lengths(batch + left) + b.lengths(right)
    return _Tensor(build.reshape(product, shape), (*batch, *left, *right))


@lowers(numpy.matmul, long_product)
def _matmul(y: Any, a: Any, b: Any, /, *, dtype: Fixed = None) -> Node | None:
    a, b = as_node(a, y.dtype), as_node(b, y.dtype)
    a = build.reshape(a, (1, a.size)) if len(a.shape) == 1 else a
    b = build.reshape(b, (b.size, 1)) if len(b.shape) == 1 else b
    return None if is_boolean(y.dtype) else build.matmul(a, b)


@lowers(numpy.tensordot)
def _tensordot(y: Any, a: Any, b: Any, axes: Fixed = 2) -> Node | None:
    a, b = as_node(a, y.dtype), as_node(b, y.dtype)
    if is_boolean(y.dtype) or not a.size or not b.size:
        return None
    if not numpy.iterable(axes):
        axes = range(-axes, 0), range(axes)
    first = list(range(len(a.shape)))
    joined = dict(zip(axes_of(axes[1], b), axes_of(axes[0], a), strict=True))
    second = [joined.get(axis, ~axis) for axis in range(len(b.shape))]
    kept = [label for label in first + second if label not in joined.values()]
    return _contract([(a, first), (b, second)], kept)


@lowers(numpy.dot)
def _dot(y: Any, a: Any, b: Any) -> Node | None:
    ranks = numpy.ndim(a), numpy.ndim(b)
    return _tensordot(y, a, b, (-1, max(ranks[1] - 2, 0)) if all(ranks) else 0)


@lowers(numpy.inner)
def _inner(y: Any, a: Any, b: Any, /) -> Node | None:
    return _tensordot(y, a, b, (-1, -1) if numpy.ndim(a) and numpy.ndim(b) else 0)


@lowers(numpy.outer)
def _outer(y: Any, a: Any, b: Any) -> Node | None:
    return _tensordot(y, a, b, 0)


@lowers(numpy.vdot)
def _vdot(y: Any, a: Any, b: Any, /) -> Node | None:
    return _tensordot(y, numpy.ravel(a), numpy.ravel(b), 1)


@lowers(numpy.einsum)
def _einsum(
    y: Any, subscripts: Any, *operands: Any, optimize: Fixed = False, dtype: Fixed = None
) -> Node | None:
    if not isinstance(subscripts, str) or is_boolean(y.dtype):
        return None
    nodes = [as_node(x, y.dtype) for x in operands]
    if not all(node.size for node in nodes):
        return None
    terms, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        counts = collections.Counter(filter(str.isalpha, terms))
        output = "..." + "".join(sorted(label for label, n in counts.items() if n == 1))

    def labels(term: str, rank: int) -> list[Hashable]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - rank, 0), *after]

    pairs = [
        (x, labels(term, len(x.shape))) for x, term in zip(nodes, terms.split(","), strict=True)
    ]
    return _contract(pairs, labels(output, y.ndim))

"""Lowering rules for matrix products and tensor contractions, which all become MATMUL."""

from collections.abc import Sequence
from typing import Any

import numpy

from catenary._src.base.dtypes import is_boolean
from catenary._src.base.primitives.contraction import (
    Label,
    Operations,
    Tensor,
    contract,
    split_subscripts,
    tensordot_labels,
    term_labels,
)
from catenary._src.base.primitives.sums import long_product
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.trace.rules.registry import Fixed, as_node, axes_of, lowers


def _sum(x: Node, axes: tuple[int, ...]) -> Node:
    shape = [n for axis, n in enumerate(x.shape) if axis not in axes]
    return build.reshape(build.reduce(Op.ADD, x, axes), shape)


_ON_NODES = Operations(build.permute, build.reshape, _sum, build.matmul)


def _contract(operands: Sequence[tuple[Node, list[Label]]], output: list[Label]) -> Node:
    """Contract labelled nodes. The result has no axes of length 1."""
    tensors = [_squeezed_diagonal(node, labels) for node, labels in operands]
    present = {label for tensor in tensors for label in tensor.labels}
    return contract(_ON_NODES, tensors, [label for label in output if label in present])


def _squeezed_diagonal(node: Node, labels: list[Label]) -> Tensor:
    """Take the diagonal over each repeated label, and drop length-1 axes, which broadcast."""
    axes: dict[Label, tuple[int, int]] = {}
    for label, n, stride in zip(labels, node.shape, View.dense(node.shape).strides, strict=True):
        if n != 1:
            axes[label] = (n, stride + axes.get(label, (n, 0))[1])
    view = View.of([n for n, _ in axes.values()], [stride for _, stride in axes.values()])
    return Tensor(build.view(node, view), list(axes))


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
    ranks = len(a.shape), len(b.shape)
    first, second, output = tensordot_labels(ranks, axes_of(axes[0], a), axes_of(axes[1], b))
    return _contract([(a, first), (b, second)], output)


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
    terms, output = split_subscripts(subscripts)
    pairs = [(x, term_labels(term, len(x.shape))) for x, term in zip(nodes, terms, strict=True)]
    return _contract(pairs, term_labels(output, y.ndim))

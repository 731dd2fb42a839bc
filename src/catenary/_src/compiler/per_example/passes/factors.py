"""Factoring one example's weight gradient into outer products, without materializing it.

A linear layer contributes one outer product, a convolution one per position, and an embedding one
per token. All uses of a shared weight are concatenated along that axis of positions, so that a norm
computed from the factors includes their cross terms.
"""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from catenary._src.base.dtypes import is_floating
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import DType, Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.passes.batch import clamped


class OuterProducts(NamedTuple):
    """The matrix `left.T @ right`, where each factor has a row for each position.

    One factor may be a vector of indices, which stands for a matrix of one-hot rows.
    """

    left: Node
    right: Node

    @property
    def positions(self) -> int:
        return self.left.shape[0]

    def flipped(self) -> "OuterProducts":
        return OuterProducts(self.right, self.left)


def is_one_hot(factor: Node) -> bool:
    return len(factor.shape) == 1


class Factored(NamedTuple):
    """A gradient as the view `layout` of the matrix `sum(terms) + rest`.

    Attributes:
        terms: At most one term of each kind: one-hot on the left, one-hot on the right, and dense.
        rest: The part of the gradient that could not be factored, or None.
    """

    shape: tuple[int, int]
    terms: list[OuterProducts]
    rest: Node | None
    layout: View


class _Summand(NamedTuple):
    """The view `layout` of `node`, times a scalar."""

    node: Node
    layout: View
    scale: Node


def factorise(gradient: Node) -> Factored | None:
    """Factor `gradient` into outer products.

    Return None if it has none, or if they disagree on how its axes split into rows and columns.
    """
    dtype = gradient.dtype
    frames: dict[tuple[tuple[int, int], View], list[OuterProducts]] = {}
    others: list[Node] = []
    for node, layout, scale in _summands(gradient):
        found = _term(node, layout, dtype)
        if found is None:
            others.append(_scaled(build.view(build.cast(node, dtype), layout), scale))
            continue
        (left, right), (rows, columns), layout = found
        term = OuterProducts(left, _scaled(right, scale))
        flipped = (columns, rows), layout.through(View.of((rows, columns), (1, rows)))
        if flipped in frames:
            frames[flipped].append(term.flipped())
        else:
            frames.setdefault(((rows, columns), layout), []).append(term)
    if len(frames) != 1:
        return None
    (((shape, layout), terms),) = frames.items()
    zeros = build.full(shape, 0, dtype)
    rest = build.update(zeros, layout, build.total(others)) if others else None
    return Factored(shape, _joined(terms), rest, layout)


def _scaled(node: Node, scale: Node) -> Node:
    return node if scale.uniform_value == 1 else build.apply(Op.MULTIPLY, node, scale)


def _summands(gradient: Node) -> Iterator[_Summand]:
    """Split `gradient` into nonzero summands. A SCATTER is split from the table it adds to."""
    dtype = gradient.dtype
    uses: collections.Counter[Node] = collections.Counter()
    stack = [_Summand(gradient, View.dense(gradient.shape), build.constant(1, dtype))]
    while stack:
        summand = stack.pop()
        uses[summand.node] += 1
        # Limit the splitting: nested sums with shared operands would expand exponentially.
        inner = _split(summand, dtype) if uses[summand.node] <= 16 else None
        if inner is not None:
            stack += reversed(inner)
        elif summand.node.op is Op.SCATTER and summand.node.detail:
            table, rows, values = summand.node.inputs
            stack.append(summand._replace(node=table))
            zeros = build.full(table.shape, 0, table.dtype)
            yield summand._replace(node=summand.node.with_inputs([zeros, rows, values]))
        elif summand.node.uniform_value != 0:
            yield summand


def _split(summand: _Summand, dtype: DType) -> list[_Summand] | None:
    """Split `summand` into simpler ones with the same sum, or return None for a nonlinear op."""
    node, layout, scale = summand

    def times(x: Node, op: Op, scalar: Node | float) -> _Summand:
        factor = build.cast(scalar, dtype) if isinstance(scalar, Node) else scalar
        return _Summand(x, layout, build.apply(op, scale, factor))

    match node:
        case Node(Op.VIEW, (x,)) if not node.detail.may_overlap:
            inner = layout.through(node.detail)
            return None if inner is None else [_Summand(x, inner, scale)]
        case Node(Op.CAST, (x,)) if is_floating(x.dtype):
            return [_Summand(x, layout, scale)]
        case Node(Op.ADD, (x, y)):
            return [_Summand(x, layout, scale), _Summand(y, layout, scale)]
        case Node(Op.SUBTRACT, (x, y)):
            return [_Summand(x, layout, scale), times(y, Op.MULTIPLY, -1)]
        case Node(Op.NEGATIVE, (x,)):
            return [times(x, Op.MULTIPLY, -1)]
        case Node(Op.MULTIPLY | Op.DIVIDE, (x, y)) if (scalar := _scalar(y)) is not None:
            return [times(x, node.op, scalar)]
        case Node(Op.MULTIPLY, (x, y)) if (scalar := _scalar(x)) is not None:
            return [times(y, Op.MULTIPLY, scalar)]
    return None


def _scalar(node: Node) -> Node | None:
    """The scalar that `node` broadcasts, or None if it is not a broadcast scalar."""
    if node.op is not Op.VIEW or any(node.detail.strides):
        return None
    return build.view(node.inputs[0], View.of((), (), node.detail.offset))


def _term(
    node: Node, layout: View, dtype: DType
) -> tuple[OuterProducts, tuple[int, int], View] | None:
    """Factor the block of a product that `layout` covers. Return its term, shape and layout."""
    whole = _factors(node)
    if whole is None:
        return None
    shape = node.shape[-2], node.shape[-1]
    if layout.size != node.size:
        down, across = (layout.through(View.of(shape, along)) for along in [(1, 0), (0, 1)])
        if down is None or across is None or is_one_hot(whole.left):
            return None
        (left, down), (right, across) = _columns(whole.left, down), _columns(whole.right, across)
        whole, shape = OuterProducts(left, right), (left.shape[1], right.shape[1])
        if math.prod(shape) != layout.size:
            return None
        strides = [shape[1] * a + b for a, b in zip(down.strides, across.strides, strict=True)]
        layout = View.of(layout.shape, strides, shape[1] * down.offset + across.offset)
    return (
        OuterProducts(*(x if is_one_hot(x) else build.cast(x, dtype) for x in whole)),
        shape,
        layout,
    )


def _columns(factor: Node, numbers: View) -> tuple[Node, View]:
    """Select evenly spaced columns that cover `numbers`, and renumber `numbers` to match."""
    (low, high), step = numbers.bounds(), math.gcd(*numbers.strides) or 1
    positions, width = factor.shape
    picked = View.of((positions, (high - low) // step + 1), (width, step), low)
    strides = [stride // step for stride in numbers.strides]
    return build.view(factor, picked), View.of(
        numbers.shape, strides, (numbers.offset - low) // step
    )


def _factors(node: Node) -> OuterProducts | None:
    match node:
        case Node(Op.SCATTER, (table, rows, values)) if node.detail:
            return OuterProducts(clamped(rows, table), values)
        case Node(Op.MATMUL, (a, b)) if node.size == node.shape[-2] * node.shape[-1]:
            return _stacked(a, b)
        case Node(Op.REDUCE, (Node(Op.MATMUL, (a, b)) as stack,)) if (
            node.detail[0] is Op.ADD
            and node.shape[-2:] == stack.shape[-2:]
            and node.size == node.shape[-2] * node.shape[-1]
        ):
            return _stacked(a, b)
    return None


def _stacked(a: Node, b: Node) -> OuterProducts:
    """The sum of the matrices in the stack `a @ b`."""
    left = build.transpose(a)
    return OuterProducts(
        *(build.reshape(x, (x.size // x.shape[-1], x.shape[-1])) for x in (left, b))
    )


def _joined(terms: list[OuterProducts]) -> list[OuterProducts]:
    kinds: dict[tuple[bool, ...], list[OuterProducts]] = collections.defaultdict(list)
    for term in terms:
        kinds[tuple(map(is_one_hot, term))].append(term)
    return [
        OuterProducts(*(build.concatenate(factors, 0) for factors in zip(*alike, strict=True)))
        for alike in kinds.values()
    ]

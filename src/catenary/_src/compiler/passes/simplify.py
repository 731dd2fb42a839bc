"""Peephole simplification: local rewrite rules, applied to a fixed point.

A rule must preserve every element to within rounding, including NaN, infinity and the sign of zero.
So there is no rule for `x * 0`, `x - x` or `x + 0`.
"""

import bisect
import collections
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy

from catenary._src.base.dtypes import is_floating
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Graph, Node, in_order
from catenary._src.compiler.ir.interpreter import evaluate
from catenary._src.compiler.ir.ops import ELEMENTWISE, Op
from catenary._src.compiler.ir.view import View

Rule = Callable[[Node], Node | None]
_RULES: dict[Op, list[Rule]] = collections.defaultdict(list)
#: Where each piece of a concatenation ends. A long one may have as many views as pieces.
_piece_ends: weakref.WeakKeyDictionary[Node, list[int]] = weakref.WeakKeyDictionary()


def simplify(graph: Graph) -> Graph:
    """Apply the rules until none applies, and drop checks and stores that do nothing."""
    simplest: dict[Node, Node] = {}

    def settle(node: Node) -> Node:
        if node not in simplest:
            # Recurses only into a rule's result.
            current = node.with_inputs(map(settle, node.inputs))
            results = (rule(current) for rule in _RULES[node.op])
            rewritten = next((x for x in results if x is not None and x is not current), current)
            simplest[node] = simplest[current] = (
                current if rewritten is current else settle(rewritten)
            )
        return simplest[node]

    graph = graph.rebuild(lambda node, _: settle(node))
    return Graph(
        graph.outputs,
        tuple((target, value) for target, value in graph.stores if value is not target),
        tuple(check for check in graph.checks if not check.uniform_value),
        graph.lines,
    )


def rewrites(*ops: Op) -> Callable[[Rule], Rule]:
    """Register a rule, which returns a simpler node or None."""

    def register(rule: Rule) -> Rule:
        for op in ops:
            _RULES[op].append(rule)
        return rule

    return register


@rewrites(Op.VIEW)
def join_views(node: Node) -> Node | None:
    return build.view(node.inputs[0], node.detail)


@rewrites(Op.VIEW)
def read_one_piece(node: Node) -> Node | None:
    """A view that stays within one piece of a concatenation needs only that piece."""
    (whole,) = node.inputs
    if whole.op is not Op.CONCATENATE:
        return None
    axis = whole.detail
    if whole not in _piece_ends:
        _piece_ends[whole] = list(itertools.accumulate(x.shape[axis] for x in whole.inputs))
    low, high = node.detail.reach(whole.shape, axis)
    number = bisect.bisect(_piece_ends[whole], low)
    piece, end = whole.inputs[number], _piece_ends[whole][number]
    if high >= end:
        return None
    layout = node.detail.within(whole.shape, axis, end - piece.shape[axis], piece.shape[axis])
    return layout and build.view(piece, layout)


@rewrites(Op.UPDATE)
def add_to_zeros(node: Node) -> Node | None:
    """Turn an add into zeros into a store, if it covers each element once, as pooling may."""
    (zeros, x), (layout, adds) = node.inputs, node.detail
    if not adds or layout.size < node.size or layout.may_overlap or zeros.uniform_value != 0:
        return None
    total = build.apply(Op.ADD, x, zeros.uniform_value)
    if layout.is_dense:
        return build.reshape(total, node.shape)
    return Node(Op.UPDATE, (zeros, total), node.shape, node.dtype, (layout, False))


@rewrites(*ELEMENTWISE)
def compute_before_broadcasting(node: Node) -> Node | None:
    if any(x.op is not Op.VIEW for x in node.inputs):
        return None
    moves = [any(x.detail.strides[axis] for x in node.inputs) for axis in range(len(node.shape))]
    kept = tuple(n if moving else 1 for n, moving in zip(node.shape, moves, strict=True))
    shape = kept if any(moves) else ()
    if shape == node.shape:
        return None
    operands = [
        build.view(x.inputs[0], View.of(shape, x.detail.strides[: len(shape)], x.detail.offset))
        for x in node.inputs
    ]
    return build.broadcast(Node(node.op, operands, shape, node.dtype), node.shape)


@rewrites(*ELEMENTWISE, Op.REDUCE, Op.VIEW)
def fold_constant_scalar(node: Node) -> Node | None:
    if node.varies or node.size > 1 or (node.op is Op.VIEW and node.shape):
        return None
    values: dict[Node, Any] = {}
    for x in in_order([node]):
        values[x] = evaluate(x, [values[operand] for operand in x.inputs])
    return build.constant(values[node])


@rewrites(Op.MULTIPLY, Op.DIVIDE)
def unit_factor(node: Node) -> Node | None:
    a, b = node.inputs
    if b.uniform_value == 1:
        return a
    return b if node.op is Op.MULTIPLY and a.uniform_value == 1 else None


@rewrites(Op.NEGATIVE, Op.INVERT)
def double_negation(node: Node) -> Node | None:
    (x,) = node.inputs
    return x.inputs[0] if x.op is node.op else None


@rewrites(Op.CAST)
def cast_there_and_back(node: Node) -> Node | None:
    match node:
        case Node(inputs=(Node(Op.CAST, (x,)) as wide,)) if (
            x.dtype == node.dtype
            and wide.dtype.kind == x.dtype.kind
            and wide.dtype.itemsize > x.dtype.itemsize
        ):
            return x
    return None


@rewrites(Op.WHERE)
def known_choice(node: Node) -> Node | None:
    condition, a, b = node.inputs
    known = condition.uniform_value
    return a if known or a is b else None if known is None else b


@rewrites(Op.POWER)
def small_power(node: Node) -> Node | None:
    x, exponent = node.inputs[0], node.inputs[1].uniform_value
    if exponent == -1:
        return build.apply(Op.DIVIDE, 1, x)
    if exponent == 0:
        return build.full(node.shape, 1, node.dtype)
    if exponent in (1, 2):  # any more products would round twice, where NumPy rounds once
        return build.fold(Op.MULTIPLY, [x] * int(exponent))
    return None


@rewrites(Op.POWER)
def power_by_squaring(node: Node) -> Node | None:
    """Expand an integer or half-integer power of float32 into products.

    The products are in float64, which hides their intermediate rounding.
    """
    x, exponent = node.inputs[0], node.inputs[1].uniform_value
    if node.dtype != numpy.float32 or not exponent or not abs(exponent) <= 64 or exponent % 0.5:
        return None
    base = build.cast(x, numpy.float64)
    if exponent % 1:  # a fractional power of -0 or -inf equals that of its absolute value
        size = build.apply(Op.ABSOLUTE, base)
        is_edge = build.apply(Op.EQUAL, size, build.apply(Op.ADD, size, size))
        base, exponent = (
            build.apply(Op.SQRT, build.apply(Op.WHERE, is_edge, size, base)),
            2 * exponent,
        )
    power = base
    for bit in f"{int(abs(exponent)):b}"[1:]:
        power = build.fold(Op.MULTIPLY, [power, power, *[base] * int(bit)])
    return build.cast(power if exponent > 0 else build.apply(Op.DIVIDE, 1, power), node.dtype)


@rewrites(Op.MATMUL)
def thin_product(node: Node) -> Node | None:
    """Lower outer, matrix-vector and integer products to loops, which can be fused."""
    if len(node.inputs) > 2:
        return None
    a, b = node.inputs
    *batch, m, k = a.shape
    n = b.shape[-1]
    if min(m, k, n) > 1 and is_floating(node.dtype):
        return None
    if k == 1:
        return build.apply(Op.MULTIPLY, a, b)
    if math.prod(batch) == 1 and 1 in (m, n):  # keep the operands' own shapes
        matrix, vector = (a, b) if n == 1 else (b, a)
        along = (*batch, 1, k) if n == 1 else (*batch, k, 1)
        terms = build.apply(Op.MULTIPLY, matrix, build.reshape(vector, along))
        return build.reduce(Op.ADD, terms, [len(batch) + (n == 1)])
    a, b = build.reshape(a, (*batch, m, k, 1)), build.reshape(b, (*batch, 1, k, n))
    total = build.reduce(Op.ADD, build.apply(Op.MULTIPLY, a, b), [len(batch) + 1])
    return build.reshape(total, node.shape)

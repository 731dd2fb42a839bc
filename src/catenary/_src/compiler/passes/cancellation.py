"""An analysis that finds the sums which must cancel exactly, as they do in eager code.

NumPy sums equal arrays in the same order, so `sum(a) - sum(b)` is exactly zero when `a` equals `b`.
In native code the order also depends on what a sum is fused, tiled or joined with. Later passes
therefore keep these *cancelling* sums apart from other work.
"""

import collections
import math
from collections.abc import Hashable, Iterator

from catenary._src.base.dtypes import is_floating
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.ops import ELEMENTWISE, Op
from catenary._src.compiler.ir.order import postorder

#: Ops that compare or cancel their two operands.
_OPPOSING = {Op.SUBTRACT, Op.DIVIDE, Op.EQUAL, Op.NOT_EQUAL, Op.LESS, Op.LESS_EQUAL}
_ADDITIVE = {Op.ADD, Op.SUBTRACT}

#: A term of a sum, and whether it is subtracted.
Term = tuple[Node, bool]


def cancelling_sums(graph: Graph) -> set[Node]:
    """Find the reductions and products that are subtracted from, or compared with, a like one.

    Two sums are alike if they have the same op, dtype and sizes. Both may first pass through the
    same elementwise formula, as two norms pass through a square root.
    """
    formulas, uses = _formulas(graph), graph.uses()
    inner: set[Node] = set()  # additions already covered by a longer sum
    cancelling: list[Node] = []

    def terms_of(node: Node) -> Iterator[Term]:
        stack = [(node.inputs[0], False), (node.inputs[1], node.op in _OPPOSING)]
        while stack:
            x, is_minus = stack.pop()
            if x not in formulas:
                continue
            if scaled := _exactly_scaled(x):
                stack.append((scaled[0], is_minus != scaled[1]))
            elif x.op in _ADDITIVE and uses[x] == 1 and x not in inner:
                inner.add(x)
                stack += (x.inputs[0], is_minus), (x.inputs[1], is_minus != (x.op is Op.SUBTRACT))
            else:
                yield x, is_minus != (_is_sum(x) and sum(map(_is_negated, x.inputs)) == 1)

    for node in reversed(graph.nodes()):
        if (node.op is Op.ADD or node.op in _OPPOSING) and node not in inner:
            sides: dict[int, tuple[set[Node], ...]] = collections.defaultdict(
                lambda: (set(), set())
            )
            for x, is_minus in terms_of(node):
                sides[formulas[x]][is_minus].add(x)
            cancelling += (x for a, b in sides.values() if a - b and b - a for x in a | b)
    below = postorder(cancelling, lambda x: x.inputs if x in formulas and not _is_sum(x) else ())
    return set(filter(_is_sum, below))


def skeletons(graph: Graph) -> dict[Node, int]:
    """Number the nodes by structure, ignoring which data they read and any exact scaling."""
    numbers: dict[Hashable, int] = {}
    found: dict[Node, int] = {}
    for node in graph.nodes():
        if node.op is not Op.VIEW and (scaled := _exactly_scaled(node)):
            found[node] = found[scaled[0]]
            continue
        operands = [found[x] for x in node.inputs if node.varies]
        key = node.shape, node.dtype, *((node.op, *operands) if operands else ())
        found[node] = numbers.setdefault(key, len(numbers))
    return found


def _formulas(graph: Graph) -> dict[Node, int]:
    """Number the sums, and elementwise formulas of sums, so that like ones share a number."""
    numbers: dict[Hashable, int] = {}
    found: dict[Node, int] = {}
    for node in graph.nodes():
        key: Hashable
        if _is_sum(node):
            key = node.op, node.dtype, node.size, node.inputs[0].size
        elif not any(x in found for x in node.inputs):
            continue
        elif scaled := _exactly_scaled(node):
            found[node] = found[scaled[0]]
            continue
        elif node.op in ELEMENTWISE:
            key = node.op, *(found.get(x) or (x.uniform_value,) for x in node.inputs)
        else:
            continue
        found[node] = numbers.setdefault(key, len(numbers) + 1)
    return found


def _is_sum(node: Node) -> bool:
    is_reduction = node.op is Op.REDUCE and node.detail[0] in (Op.ADD, Op.MULTIPLY)
    return (is_reduction or node.op is Op.MATMUL) and is_floating(node.dtype)


def _is_negated(node: Node) -> bool:
    is_minus = False
    while scaled := _exactly_scaled(node):
        node, is_minus = scaled[0], is_minus != scaled[1]
    return is_minus


def _exactly_scaled(node: Node) -> Term | None:
    """If `node` only rearranges, negates or scales by a power of two: its operand and sign."""
    if node.op is Op.NEGATIVE or (node.op is Op.VIEW and node.size <= node.inputs[0].size):
        return node.inputs[0], node.op is Op.NEGATIVE
    if node.op is Op.MULTIPLY:
        for x, other in node.inputs, node.inputs[::-1]:
            if (factor := other.uniform_value) and abs(math.frexp(factor)[0]) == 0.5:
                return x, factor < 0
    return None

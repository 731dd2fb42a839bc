"""Summing the examples of a chunk with a rounding error that is bounded in any order.

No back end promises an order of summation. So a float32 sum never has more than `BLOCK` terms, and
everything else is added in float64 and rounded once. docs/privacy.md derives the bound.
"""

import numpy

from catenary._src.base.dtypes import is_floating
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.passes.batch import BatchGraph
from catenary._src.compiler.passes.long_sums import accurate_scatter

WIDE = numpy.dtype(numpy.float64)
#: The most examples in a float32 product. The error bound grows with the square of this number.
BLOCK = 144
#: The ops that the bound lets a sum over examples move through. Any other result, such as that of a
#: call or a loop, is formed for each example, and those are added in float64.
_TRANSPARENT = {
    *(Op.VIEW, Op.UPDATE, Op.CONCATENATE, Op.TAKE, Op.SCATTER, Op.REDUCE, Op.MATMUL),
    *(Op.ADD, Op.SUBTRACT, Op.NEGATIVE, Op.WHERE, Op.MULTIPLY, Op.DIVIDE),
}


class BoundedSums(BatchGraph):
    """A `BatchGraph` whose sums over examples obey the error bound.

    The bound assumes that each float32 product has only one term per example.
    """

    def _summands(self, node: Node) -> list[Node]:
        if node.op is Op.CAST and node.inputs[0].dtype == WIDE and is_floating(node.dtype):
            return list(node.inputs)
        return super()._summands(node) if node.op in _TRANSPARENT else []

    def _sum(self, node: Node) -> Node:
        total = super()._sum(node)
        if node.dtype == WIDE:
            return total
        if node.op is Op.SCATTER and self._summands(node):
            return accurate_scatter(*total.inputs)
        if self._summands(node):
            return total
        if node.op is Op.MATMUL and total.op is Op.MATMUL:
            return _in_blocks(*total.inputs)
        return build.cast(super()._sum(build.cast(node, WIDE)), node.dtype)


def _in_blocks(a: Node, b: Node) -> Node:
    terms, last = a.shape[-1], len(a.shape) - 1
    depth = -(-terms // -(-terms // BLOCK))
    spans = [(start, min(depth, terms - start)) for start in range(0, terms, depth)]
    blocks = (build.matmul(build.narrow(a, last, *x), build.narrow(b, last - 1, *x)) for x in spans)
    return build.cast(build.total(build.cast(block, WIDE) for block in blocks), a.dtype)

"""Testing whether native code for a graph matches NumPy bit for bit."""

from catenary._src.base.dtypes import is_floating
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.ops import ELEMENTWISE, TRANSCENDENTAL, Op

_MOVES = {Op.INPUT, Op.CONSTANT, Op.VIEW, Op.CONCATENATE, Op.TAKE, Op.RESULT}
#: An op that is not listed counts as inexact.
_EXACT = _MOVES | (ELEMENTWISE - TRANSCENDENTAL - {Op.HYPOT})


def rounds_as_numpy(graph: Graph) -> bool:
    """Whether every float op has one correct result, whatever the implementation or order."""
    return all(not is_floating(node.dtype) or _is_exact(node) for node in graph.nested_nodes())


def _is_exact(node: Node) -> bool:
    if node.op is Op.REDUCE:
        return node.detail[0] in (Op.MAXIMUM, Op.MINIMUM)
    if node.op is Op.UPDATE:
        return not node.detail[0].may_overlap
    return node.op in _EXACT

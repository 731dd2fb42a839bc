"""A pass that collects a sum of sparse terms in one buffer.

The gradient of an array that is indexed many times, such as an embedding that is read at each time
step, is a sum of arrays that are mostly zero. As written, each term takes the memory of the whole
array, and the time to clear it.
"""

import collections
import math

from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.passes.additions import Additions

#: A sum with fewer sparse terms is left to fuse with its users.
FEWEST_TERMS = 3


def join_scatters(graph: Graph) -> Graph:
    """Join the scatters in a sum into one, and its updates into a chain of in-place adds."""
    sums = Additions(graph)
    new: dict[Node, Node] = {}

    def join(node: Node, inputs: tuple[Node, ...]) -> Node:
        new[node] = node.with_inputs(inputs)
        terms = sums.terms.get(node, ())
        sparse = [x for x in terms if _is_sparse(x) and sums.uses[x] == sums.uses[_written(x)] == 1]
        if len(sparse) >= FEWEST_TERMS and _is_never_negative_zero(sparse):
            joined = set(sparse)
            rest = sums.total(node.inputs, lambda x: None if x in joined else new[x])
            new[node] = _total(rest, [new[x] for x in sparse])
        return new[node]

    return graph.rebuild(join)


def _written(term: Node) -> Node:
    """The scatter that `term` is a view of, or else `term` itself."""
    return term.inputs[0] if term.op is Op.VIEW and term.inputs[0].op is Op.SCATTER else term


def _is_sparse(term: Node) -> bool:
    """Whether `term` is an update of zeros, or a view of a scatter-add into zeros."""
    node = _written(term)
    if node.op is Op.UPDATE or (node.op is Op.SCATTER and node.detail):
        start = node.inputs[0].uniform_value
        return start == 0 and math.copysign(1, start) > 0
    return False


def _is_never_negative_zero(terms: list[Node]) -> bool:
    """Whether each element is other than -0.0 in some term, so that their sum may start at +0.0."""
    if any(x.op is not Op.UPDATE or x.detail[1] for x in terms):
        return True
    for axis in range(len(shape := terms[0].shape)):
        lows, highs = zip(*(x.detail[0].reach(shape, axis) for x in terms), strict=True)
        if max(lows) > min(highs):  # two of the stores are disjoint
            return True
    return False


def _total(rest: Node | None, sparse: list[Node]) -> Node:
    scatters: dict[tuple[View | None, tuple[int, ...]], list[Node]] = collections.defaultdict(list)
    for x in sparse:
        if x.op is not Op.UPDATE:
            scatters[x.detail if x.op is Op.VIEW else None, _written(x).shape].append(_written(x))
    dense = [] if rest is None else [rest]
    for (layout, _), alike in scatters.items():
        # One scatter of all the rows, rather than a chain, lets `widen_scatters` see their number.
        rows, values = (build.concatenate([x.inputs[i] for x in alike], 0) for i in (1, 2))
        scatter = alike[0].with_inputs([alike[0].inputs[0], rows, values])
        dense.append(scatter if layout is None else build.view(scatter, layout))
    if not scatters:
        dense.append(sparse[0].inputs[0])  # zeros
    total = build.total(dense)
    for x in sparse:
        if x.op is Op.UPDATE:
            total = build.update(total, x.detail[0], x.inputs[1], add=True)
    return total

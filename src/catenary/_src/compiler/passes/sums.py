"""A pass that factors a shared linear map out of a sum: `f(a) + f(b)` becomes `f(a + b)`.

Two calls of a network on the same data share their forward pass, since nodes are interned. Their
backward passes differ, but their results are added in the end. This happens in a loss that takes
derivatives in several directions. The pass merges those backward passes, layer by layer.
"""

import collections
from collections.abc import Hashable, Iterator, Sequence

from catenary._src.base.dtypes import is_floating
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.passes.additions import Additions
from catenary._src.compiler.passes.cancellation import cancelling_sums

#: The most rounds to run. Each round walks the whole graph and merges one layer.
_ROUNDS = 64
#: The most operations that may lie between a sum and the existing sum that it reuses.
_REACH = 4


def reuse_sums(graph: Graph) -> Graph:
    """Turn `f(a) + f(b)` into `f(a + b)` for a linear `f`, where the graph has `a + b` anyway.

    The first op of `f` must be a matrix product or a reduction, so the pass only reassociates sums.
    It leaves alone code such as `a * 0.5 + b * 0.5`, which is written to avoid overflow, and sums
    that may cancel.
    """
    for _ in range(_ROUNDS):
        before, graph = graph, _Round(graph).result()
        if graph == before:
            break
    return graph


class _Round:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.additions = graph, Additions(graph)
        self.uses, self.cancelling = self.additions.uses, cancelling_sums(graph)
        self.terms = {x: terms for x, terms in self.additions.terms.items() if is_floating(x.dtype)}
        self.sums = {_multiset(terms): x for x, terms in self.terms.items()}

    def result(self) -> Graph:
        shorter = {x: y for x in self.terms if (y := self.shortened(x.inputs, _REACH))}
        if not shorter:
            return self.graph
        new: dict[Node, Node] = {}

        def renewed(node: Node) -> Node:
            return new[node] if node in new else node.with_inputs(map(renewed, node.inputs))

        def replace(node: Node, inputs: tuple[Node, ...]) -> Node:
            new[node] = renewed(shorter.get(node, node))
            return new[node]

        return self.graph.rebuild(replace)

    def shortened(self, operands: Sequence[Node], reach: int) -> Node | None:
        """The sum of `operands` with some of its terms merged, if any can be."""
        groups: dict[tuple[int, Hashable], list[Node]] = collections.defaultdict(list)
        for x in self.additions.flattened(*operands):
            if reach and self.uses[x] == 1 and x not in self.cancelling:
                for index, key in _linear_maps(x):
                    groups[index, key].append(x)
        merged: dict[Node, Node | None] = {}
        for (index, _), group in groups.items():
            if len(group) > 1 and merged.keys().isdisjoint(group):
                one = self.merged(group, index, reach)
                if one is not None:
                    merged |= dict.fromkeys(group) | {group[0]: one}
        if not merged:
            return None
        return self.additions.total(operands, lambda x: merged.get(x, x))

    def merged(self, group: list[Node], index: int, reach: int) -> Node | None:
        """One node for the sum of `group`, which differ only in the input at `index`."""
        first, operands = group[0], [x.inputs[index] for x in group]
        total = self.sums.get(_multiset(operands)) if first.op in (Op.MATMUL, Op.REDUCE) else None
        if total is None:
            total = self.shortened(operands, reach - 1)
        if total is None:
            return None
        return first.with_inputs(total if i == index else x for i, x in enumerate(first.inputs))


def _multiset(terms: list[Node]) -> Hashable:
    return frozenset(collections.Counter(terms).items())


def _linear_maps(node: Node) -> Iterator[tuple[int, Hashable]]:
    """Each input that `node` is linear in, and a key for the map that it applies to that input."""
    if node.op in (Op.MULTIPLY, Op.MATMUL) and len(node.inputs) == 2:
        for index in 0, 1:
            yield index, (node.op, node.inputs[index].shape, node.inputs[1 - index])
    elif (node.op is Op.REDUCE and node.detail[0] is Op.ADD) or (
        node.op is Op.VIEW and node.size >= node.inputs[0].size
    ):
        yield 0, (node.op, node.inputs[0].shape, node.detail)

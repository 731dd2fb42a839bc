"""An analysis that flattens trees of ADD nodes into sums of many terms."""

from collections.abc import Callable, Sequence

from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.order import postorder


class Additions:
    """The maximal sums of a graph. An ADD used only by another ADD belongs to its user's sum.

    Attributes:
        uses: How often each node of the graph is an operand or a root.
        terms: The terms of each sum, keyed by the ADD at its root.
    """

    def __init__(self, graph: Graph) -> None:
        self.uses = graph.uses()
        additions = [node for node in graph.nodes() if node.op is Op.ADD]
        parts = {x for node in additions for x in node.inputs if self._is_part(x)}
        self.terms = {x: self.flattened(*x.inputs) for x in additions if x not in parts}

    def flattened(self, *operands: Node) -> list[Node]:
        """The terms of the sum of `operands`, from left to right."""
        terms, stack = [], list(reversed(operands))
        while stack:
            node = stack.pop()
            if self._is_part(node):
                stack += reversed(node.inputs)
            else:
                terms.append(node)
        return terms

    def total(
        self, operands: Sequence[Node], replace: Callable[[Node], Node | None]
    ) -> Node | None:
        """Rebuild the sum of `operands` with `replace` applied to each term.

        Terms for which `replace` returns None are dropped. The order of association is kept.
        """

        def added(nodes: Sequence[Node]) -> Node | None:
            kept = [y for x in nodes if (y := new[x]) is not None]
            return build.total(kept) if kept else None

        new: dict[Node, Node | None] = {}
        for node in postorder(operands, lambda x: x.inputs if self._is_part(x) else ()):
            new[node] = added(node.inputs) if self._is_part(node) else replace(node)
        return added(operands)

    def _is_part(self, operand: Node) -> bool:
        return operand.op is Op.ADD and self.uses[operand] == 1

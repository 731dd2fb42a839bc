"""Building the graph that runs a per-example plan on a whole chunk."""

from collections.abc import Sequence

from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Graph, Node, in_order
from catenary._src.compiler.ir.ops import ELEMENTWISE, Op
from catenary._src.compiler.per_example.passes.bounded_sums import BLOCK, WIDE, BoundedSums
from catenary._src.compiler.per_example.passes.plans import ExampleNodes, ExamplePlan


class ChunkGraphBuilder:
    """Builds a plan's graph for any chunk length.

    The outputs are the mask of ordinary examples (see `plans.py`), then the plan's stacked results,
    then its summed results.

    Args:
        plan: What to compute.
        gradients: The gradient nodes of one example.
        scalars: The example's other values, such as its loss.
        graph: The example's graph, which supplies the checks and source lines.
        own: The inputs that differ between examples. The chunk's graph takes each concatenated
            over the examples.
        count: The number of inputs. Two are appended: the mask of rows that are not padding, and
            the clipping limit.
    """

    def __init__(
        self,
        plan: ExamplePlan,
        gradients: Sequence[Node],
        scalars: Sequence[Node],
        graph: Graph,
        own: Sequence[Node],
        count: int,
    ) -> None:
        is_wanted = Node(Op.INPUT, (), (1,), build.BOOL, count)
        limit = Node(Op.INPUT, (), (), WIDE, count + 1)
        self._own, self._lines = [*own, is_wanted], graph.lines
        differs = dict.fromkeys(self._own, True)

        def is_own(root: Node) -> bool:
            for node in in_order([root], differs):
                differs[node] = any(differs[x] for x in node.inputs)
            return differs[root]

        is_valid = build.all_of([build.reshape(is_wanted, ()), *graph.checks])
        self._results = plan(ExampleNodes(gradients, scalars, is_valid, limit), is_own)

    def of_length(self, length: int) -> Graph:
        batch, results = BoundedSums(length), self._results
        for x in self._own:
            rows = Node(Op.INPUT, (), (length * x.shape[0], *x.shape[1:]), x.dtype, x.detail)
            batch.assign(x, build.reshape(rows, (length, *x.shape)))
        stacked = map(batch.stacked, (results.is_ordinary, *results.stacked))
        outputs = (*stacked, *map(batch.total, results.summed))
        return Graph(outputs, lines=batch.carried(self._lines))

    def bytes_per_example(self) -> int:
        """Estimate one example's memory, assuming that most elementwise values are fused away."""
        fewer, more = (
            sum(
                node.size * node.dtype.itemsize // (4 if node.op in ELEMENTWISE else 1)
                for node in self.of_length(length).nodes()
                if node.op is not Op.VIEW
            )
            for length in (2, 2 + BLOCK)
        )
        return max((more - fewer) // BLOCK, 1)

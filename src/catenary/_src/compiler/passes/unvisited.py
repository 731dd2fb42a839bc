"""An analysis that finds the stacks whose unvisited rows nothing reads.

A while loop stacks its states for the backward pass, in a buffer with `max_steps` rows. Unvisited
rows must read as zero. If nothing reads them, the back end need not clear them, so time and
resident memory grow with the steps taken instead of with `max_steps`.
"""

from catenary._src.compiler.ir.call import results_of
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.loop import parameter
from catenary._src.compiler.ir.ops import Op


def stacks_read_in_lockstep(graph: Graph) -> set[Node]:
    """The stacks that are read only by loops which visit the same rows as the stack's own loop."""
    stacks = {x for x in graph.nodes() if x.op is Op.RESULT and x.inputs[0].op is Op.LOOP}
    stacks.difference_update(graph.roots())
    for node in graph.nodes():
        others = node.inputs
        if node.op is Op.LOOP:
            trips, carries, sequences, constants = node.detail.split(node.inputs)
            unmatched = [x for x in sequences if x in stacks and trips not in _counts(x.inputs[0])]
            others = (*carries, *unmatched, *constants)
        stacks.difference_update(others)
    return stacks


def _counts(node: Node) -> list[Node]:
    """The nodes that hold a number `n` such that the LOOP `node` visits rows 0 to `n - 1`."""
    loop = node.detail
    trips, carries, _, _ = loop.split(node.inputs)
    if loop.condition is None or loop.reverse:
        return [trips] if loop.condition is None else []
    return [
        result
        for i, (x, y, result) in enumerate(
            zip(carries, loop.body.outputs, results_of(node), strict=False)
        )
        if x.uniform_value == 0
        and y.op is Op.ADD
        and (y.inputs[0], y.inputs[1].uniform_value) == (parameter(i, x.shape, x.dtype), 1)
    ]

"""A pass that removes from each loop what it need not carry, stack or compute every time."""

import dataclasses
from collections.abc import Callable, Sequence

from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.call import results_of
from catenary._src.compiler.ir.graph import Graph, Node, in_order
from catenary._src.compiler.ir.loop import Loop, parameter, substitute
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.passes.half import widen_half
from catenary._src.compiler.passes.simplify import simplify

#: Ops that cost nothing in a body, and so are hoisted only as part of something else.
_FREE = {Op.CONSTANT, Op.IOTA, Op.VIEW}
#: Ops that are never hoisted. A callback, also in an inner loop, must run in every iteration.
_NEVER_HOISTED = {Op.INPUT, Op.CALL, Op.LOOP}


def optimize_loops(graph: Graph, optimize: Callable[[Graph], Graph]) -> Graph:
    """Prune each loop, hoist its invariant code, and `optimize` the body that is left."""

    def improve(loop: _Draft, _: set[int]) -> None:
        loop.inline_constants()
        loop.body = simplify(widen_half(loop.body))
        if loop.detail.length > 1:  # a branch must not pay for the side that it does not take
            loop.hoist_invariants()
        loop.finish = optimize

    return _rewrite_loops(_pruned(graph), improve)


def _pruned(graph: Graph) -> Graph:
    """Remove unused carries and stacks. That can leave those of an earlier loop unused."""
    while (pruned := _rewrite_loops(graph, _Draft.prune)) != graph:
        graph = pruned
    return graph


def _rewrite_loops(graph: Graph, edit: "Callable[[_Draft, set[int]], None]") -> Graph:
    """Call `edit(loop, the numbers of its used results)` for each loop, and rebuild the graph."""
    used: dict[Node, set[int]] = {node: set() for node in graph.nodes() if node.op is Op.LOOP}
    if not used:
        return graph
    for node in graph.nodes():
        if node.op is Op.RESULT and node.inputs[0] in used:
            used[node.inputs[0]].add(node.detail)
    results: dict[Node, dict[int, Node]] = {}

    def replace(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op is Op.RESULT and node.inputs[0] in used:
            return results[node.inputs[0]][node.detail]
        if node in used:
            draft = _Draft(node.detail, inputs)
            edit(draft, used[node])
            results[node] = draft.results()
        return node.with_inputs(inputs)

    return graph.rebuild(replace)


class _Draft:
    """A loop being edited. Its inputs and results keep their old numbers until `results`.

    Attributes:
        carries: Maps the body's node for each carry to its initial value. `sequences` and
            `constants` likewise map the body's nodes to the loop's operands.
        kept: The numbers of the body's outputs that the loop still returns.
        known: The results that need no loop.
        finish: A function to apply to the renumbered body.
    """

    def __init__(self, detail: Loop, inputs: Sequence[Node]) -> None:
        self.detail, self.body = detail, detail.body
        self.trips, carries, sequences, constants = detail.split(inputs)
        self.carries = _parameters(carries, 0)
        self.sequences = _parameters(sequences, len(carries), skipped_axes=1)
        self.constants = _parameters(constants, len(carries) + len(sequences))
        self.kept = list(range(len(self.body.outputs)))
        self.known: dict[int, Node] = {}
        self.finish: Callable[[Graph], Graph] = lambda body: body
        self._next_number = len(inputs)

    def prune(self, used: set[int]) -> None:
        """Keep only the results in `used`, and the carries that those depend on."""
        outputs, condition = self.body.outputs, self.detail.condition
        for x in list(self.carries):
            if outputs[x.detail] is x and x.detail != condition:
                self.constants[x] = self.known[x.detail] = self.carries.pop(x)
        live = (used - set(self.known)) | ({condition} if condition is not None else set())
        seen: set[Node] = set()
        while new := in_order([outputs[i] for i in sorted(live)], seen):
            seen.update(new)
            live.update(x.detail for x in new if x in self.carries)
        self.carries = {x: initial for x, initial in self.carries.items() if x.detail in live}
        self.kept, self.finish = sorted(live), _pruned

    def inline_constants(self) -> None:
        """Move broadcasts of operands into the body, so that none is materialised."""
        for x, operand in list(self.sequences.items()):
            if operand.op is Op.VIEW and not operand.detail.strides[0]:
                del self.sequences[x]
                self.constants[x] = build.view(operand, View.dense(x.shape))
        inlined: dict[Node, Node] = {}
        for x, operand in list(self.constants.items()):
            if operand.uniform_value is not None:
                inlined[x] = operand
            elif operand.op is Op.VIEW and operand.size > operand.inputs[0].size:
                (source,) = operand.inputs
                stand_in = parameter(self._next_number, source.shape, source.dtype)
                self._next_number += 1
                self.constants[stand_in], inlined[x] = source, build.view(stand_in, operand.detail)
        self.body = substitute(self.body, lambda x: inlined.get(x, x))

    def hoist_invariants(self) -> None:
        """Compute before the loop each value that depends on no carry, sequence or callback."""
        outside = dict(self.constants)
        for node in self.body.nodes():
            if node.op not in _NEVER_HOISTED and all(x in outside for x in node.inputs):
                outside[node] = node.with_inputs(outside[x] for x in node.inputs)
                if node.op not in _FREE:
                    self.constants[node] = outside[node]

    def results(self) -> dict[int, Node]:
        """Build the loop without the operands that it ignores. Return its results by old number."""
        detail, old = self.detail, self.body.outputs
        outputs = [old[x.detail] for x in self.carries]
        rows = list(dict.fromkeys(old[i] for i in self.kept if i >= detail.carries))
        given = {**self.carries, **self.sequences, **self.constants}
        read = {x for y in in_order([*outputs, *rows], given) for x in y.inputs} | {*outputs, *rows}
        sequences = [x for x in self.sequences if x in read]
        inputs = [*self.carries, *sequences, *(x for x in self.constants if x in read)]
        body = _renumbered(Graph((*outputs, *rows), lines=self.body.lines), inputs)
        positions = {x.detail: i for i, x in enumerate(self.carries)}
        detail = dataclasses.replace(
            detail,
            body=self.finish(body),
            carries=len(self.carries),
            sequences=len(sequences),
            condition=positions.get(detail.condition),
        )
        node = Node(Op.LOOP, [self.trips, *map(given.__getitem__, inputs)], (), build.BOOL, detail)
        results, stacks = results_of(node), {y: i for i, y in enumerate(rows, len(outputs))}
        new = {i: results[positions[i] if i in positions else stacks[old[i]]] for i in self.kept}
        return self.known | new


def _parameters(operands: Sequence[Node], first: int, skipped_axes: int = 0) -> dict[Node, Node]:
    return {
        parameter(number, x.shape[skipped_axes:], x.dtype): x
        for number, x in enumerate(operands, first)
    }


def _renumbered(body: Graph, inputs: Sequence[Node]) -> Graph:
    """`body` with the i-th of `inputs` replaced by INPUT i."""
    new = {x: parameter(i, x.shape, x.dtype) for i, x in enumerate(inputs)}
    return body.rebuild(lambda node, operands: new.get(node) or node.with_inputs(operands))

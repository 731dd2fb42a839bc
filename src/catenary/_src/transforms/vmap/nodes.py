"""The graph nodes at the entry (`VmapInput`) and the exit (`Mapped`) of `vmap`.

Between the two lies an ordinary graph for one example. From outside, that graph is a single
`Mapped` node. Differentiating the node walks the inner graph inside its `vmap` scope, and produces
another `Mapped` node.
"""

from collections.abc import Callable, Sequence
from typing import Any

from catenary._src.autograd.analysis.structural_zeros import Enclosing, Mask
from catenary._src.autograd.families import Linear
from catenary._src.autograd.function_node import FunctionNode, in_order
from catenary._src.autograd.internals import connect, has_kink, raw_array, scope_of
from catenary._src.autograd.reverse.backward import propagate
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.config import config
from catenary._src.compiler.api import Subtrace
from catenary._src.functions.array.shape import broadcast_to
from catenary._src.functions.math.selection import keep


class VmapInput(Linear):
    """The entry of `vmap`: maps a batch to a tracer that stands for any one of its rows."""

    moves_elements = True

    def __init__(self, examples: Subtrace) -> None:
        self.examples = examples

    def compute(self, batch: Array) -> Array:
        return self.examples.row(batch)

    def transpose(self, gy: Variable) -> Variable:
        """Put `gy` in this example's row of a batch of zeros.

        This runs only when the mapped function itself differentiates with respect to a value from
        outside `vmap`. `Mapped.backward` handles all other gradients.
        """
        rows = gy.xp.arange(self.examples.size)
        is_own = (self.examples.row(rows) == rows).reshape((-1,) + (1,) * gy.ndim)
        return keep(wrap(is_own), broadcast_to(gy, self.inputs[0].shape))


class Mapped(Enclosing):
    """A node that applies the graph of one example to every example of a batch.

    Attributes:
        examples: The `vmap` scope of the inner graph.
        functions: The function nodes of the inner graph, in topological order.
        entries: For each input, its inner node and a flag: true if the input is mapped row by row,
            and false if all examples share it.
        exits: For each output, its inner node and a flag: true if the output is stacked over the
            examples, and false if it is summed.
    """

    label = "vmap"

    def __init__(self, examples: Subtrace, exits: list[tuple[VariableNode, bool]]) -> None:
        self.examples, self.exits = examples, exits
        self.find_inputs()

    def find_inputs(self) -> None:
        """Walk the inner graph from the exits. Do so again if that graph has grown."""
        entries: dict[VariableNode, bool] = {}
        functions: dict[int, FunctionNode] = {}
        pending = [node for node, _ in self.exits]
        while pending:
            node = pending.pop()
            creator = node.creator_node
            if not node.requires_grad or id(creator) in functions:
                continue
            if creator is None or scope_of(creator) is not self.examples:
                entries[node] = False
            elif isinstance(creator, VmapInput):
                entries[node] = True
            else:
                functions[id(creator)] = creator
                pending.extend(creator.inputs)
        self.entries = list(entries.items())
        self.functions = in_order(functions.values())
        self._has_kink = any(map(has_kink, self.functions))
        self.inputs = tuple([x.creator_node.inputs[0] if row else x for x, row in self.entries])  # type: ignore[union-attr]

    def inside(self, x: Variable, by_row: bool) -> Variable:
        """Bring an outer Variable into the inner graph, as one row if `by_row`, or else whole."""
        return VmapInput(self.examples)(x) if by_row else x

    def output_masks(self, analyse: Callable[[VariableNode], Mask]) -> list[Mask]:
        masks: list[Mask] = []
        with self.examples.entered():
            for node, by_row in self.exits:
                if (mask := analyse(node)) is not None:
                    mask = self.examples.stacked(
                        get_array_module(mask).broadcast_to(mask, node.shape)
                    )
                masks.append(mask if mask is None or by_row else mask.any(0))
        return masks

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> list[Variable | None]:
        wanted = [self.entries[i] for i in indexes]
        with self.examples.entered():
            roots, seeds = [], []
            for (node, by_row), g in zip(self.exits, grads, strict=True):
                if g is not None:
                    roots.append(node)
                    seeds.append(self.inside(g, by_row))
            found = propagate(self.functions, roots, seeds, {node for node, _ in wanted})
            results = Results(self.examples, [(found.get(node), row) for node, row in wanted])
        return results.outside()


class Results:
    """Converts Variables of the inner graph to batched Variables of the outer graph.

    Create the object inside the `vmap` scope, and call `outside` after leaving the scope.

    Args:
        examples: The scope.
        inner: Pairs of a Variable (or None) and a flag: true to stack it over the examples, and
            false to sum it.
    """

    def __init__(self, examples: Subtrace, inner: Sequence[tuple[Variable | None, bool]]) -> None:
        self._examples, self._inner = examples, inner
        self._arrays = [
            None if y is None else (examples.stacked if by_row else examples.total)(raw_array(y))
            for y, by_row in inner
        ]

    def outside(self) -> list[Any]:
        results: list[Variable | None] = []
        for (y, _), array in zip(self._inner, self._arrays, strict=True):
            results.append(None if y is None else wrap(array, y.requires_grad, None, None))
        if config.enable_backprop:
            self._connect(results, requires_grad=True)
            self._connect(results, requires_grad=False)  # constants may have structural zeros
        return results

    def _connect(self, results: list[Any], requires_grad: bool) -> None:
        outputs, exits = [], []
        for (y, by_row), result in zip(self._inner, results, strict=True):
            if y is not None and y.requires_grad == requires_grad:
                outputs.append(result)
                exits.append((y.node, by_row))
        if outputs:
            node = Mapped(self._examples, exits)
            connect(node, node.inputs, outputs)

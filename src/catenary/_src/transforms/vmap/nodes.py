"""`Mapped`, the graph node of `vmap`, and its reverse rule."""

from collections.abc import Callable, Sequence
from typing import Any

from catenary._src.autograd.analysis.structural_zeros import Mask
from catenary._src.autograd.internals import connect, raw_array
from catenary._src.autograd.reverse.backward import propagate
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.base.arrays import get_array_module
from catenary._src.base.config import config
from catenary._src.compiler.api import Subtrace
from catenary._src.transforms.repeated import Repeated, inside


class Mapped(Repeated):
    """A node that applies the graph of one example to every example of a batch."""

    def output_masks(self, analyse: Callable[[VariableNode], Mask]) -> list[Mask]:
        masks: list[Mask] = []
        with self.subtrace.entered():
            for node, by_row in self.exits:
                if (mask := analyse(node)) is not None:
                    mask = self.subtrace.stacked(
                        get_array_module(mask).broadcast_to(mask, node.shape)
                    )
                masks.append(mask if mask is None or by_row else mask.any(0))
        return masks

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> list[Variable | None]:
        wanted = [self.entries[i] for i in indexes]
        with self.subtrace.entered():
            roots, seeds = [], []
            for (node, by_row), g in zip(self.exits, grads, strict=True):
                if g is not None:
                    roots.append(node)
                    seeds.append(inside(self.subtrace, g, by_row))
            found = propagate(self.functions, roots, seeds, {node for node, _ in wanted})
            results = MappedResults(self.subtrace, [(found.get(node), row) for node, row in wanted])
        return results.outside()


class MappedResults:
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

"""`Repeated`, the node of a `vmap` or a loop, which applies the graph of one row to many rows.

From outside, the inner graph is that single node. Its inputs are the *entries* of the inner graph,
and its outputs the *exits*. Differentiating the node walks the inner graph inside its subtrace, and
produces a second such node, which needs inner values of the first.

The second node gets each value in one of two ways. If the function that made the value has a linear
backward, both inner graphs can share that function. Otherwise the first node gains an output that
stacks the value over the rows. A later pass then reaches the function only once, with its whole
cotangent, as a nonlinear backward such as that of `gradient_clip` requires.
"""

import weakref
from collections.abc import Iterable, Sequence

import numpy

from catenary._src.autograd.analysis.structural_zeros import Enclosing
from catenary._src.autograd.families import BackwardOnly, Linear, Operation
from catenary._src.autograd.function_node import FunctionNode, in_order
from catenary._src.autograd.internals import has_kink, scope_of
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.base.arrays import Array
from catenary._src.compiler.api import Subtrace
from catenary._src.functions.array.shape import broadcast_to
from catenary._src.functions.math.selection import keep

#: An inner node and a flag: true if it stands for one row of an outer node, and false if all rows
#: share it (an entry) or it is summed over them (an exit).
Port = tuple[VariableNode, bool]

#: The nodes that have been made in each subtrace.
_nodes: "weakref.WeakKeyDictionary[Subtrace, weakref.WeakSet[Repeated]]"
_nodes = weakref.WeakKeyDictionary()


class RowInput(Linear):
    """The entry of a subtrace: maps a batch to a tracer that stands for any one of its rows."""

    moves_elements = True

    def __init__(self, subtrace: Subtrace) -> None:
        self.subtrace = subtrace

    def compute(self, batch: Array) -> Array:
        return self.subtrace.row(batch)

    def transpose(self, gy: Variable) -> Variable:
        """Put `gy` in this row of a batch of zeros.

        This runs only when the traced function itself differentiates with respect to a value from
        outside. The `backward` of the `Repeated` node handles all other gradients.
        """
        rows = gy.xp.arange(self.subtrace.size)
        is_own = (self.subtrace.row(rows) == rows).reshape((-1,) + (1,) * gy.ndim)
        return keep(wrap(is_own), broadcast_to(gy, self.inputs[0].shape))


def inside(subtrace: Subtrace, x: Variable, by_row: bool) -> Variable:
    """Bring an outer Variable into an inner graph, as one row if `by_row`, or else whole."""
    return RowInput(subtrace)(x) if by_row else x


class Repeated(Enclosing):
    """A node whose last inputs are its `entries`, and whose last outputs are its `exits`.

    Attributes:
        functions: The function nodes of the inner graph, in topological order.
    """

    def __init__(self, subtrace: Subtrace, exits: list[Port]) -> None:
        self.subtrace, self.exits = subtrace, exits
        self._stacks: dict[VariableNode, weakref.ref[VariableNode]] = {}
        self._unshared: set[int] = set()  # the ids of the functions whose values it stacks
        self.find_inputs()
        _nodes.setdefault(subtrace, weakref.WeakSet()).add(self)

    @property
    def label(self) -> str:
        return self.subtrace.transform

    def find_inputs(self) -> None:
        """Walk the inner graph from its results. Do so again if that graph has grown."""
        self._walk([], [])

    def _walk(self, ends: Iterable[VariableNode], starts: Sequence[VariableNode]) -> None:
        """Find the functions and the entries behind `ends` and the exits, stopping at `starts`."""
        others = [x for x in _nodes.get(self.subtrace, ()) if x is not self and x._unshared]
        entries: dict[VariableNode, tuple[bool, VariableNode]] = {}
        functions: dict[int, FunctionNode] = {}
        pending = [*ends, *(node for node, _ in self.exits)]
        while pending:
            node = pending.pop()
            creator = node.creator_node
            if not node.requires_grad or id(creator) in functions or node in starts:
                continue
            if creator is None or scope_of(creator) is not self.subtrace:
                entries[node] = False, node
            elif isinstance(creator, RowInput):
                entries[node] = True, creator.inputs[0]
            elif owner := next((x for x in others if id(creator) in x._unshared), None):
                entries[node] = True, owner._stack_of(node)
            else:
                functions[id(creator)] = creator
                pending.extend(creator.inputs)
        self.functions = in_order(functions.values())
        self.entries: list[Port] = [(node, by_row) for node, (by_row, _) in entries.items()]
        self.inputs = tuple([outer for _, outer in entries.values()])
        self._unshared = {id(x) for x in self.functions if not _has_linear_backward(x)}
        self._has_kink = any(map(has_kink, self.functions))

    def _stack_of(self, node: VariableNode) -> VariableNode:
        """Return the output that stacks the inner `node`, adding one if necessary."""
        stack = self._stacks[node]() if node in self._stacks else None
        if stack is None:
            shape = self.subtrace.size, *node.shape
            stack = wrap(
                numpy.broadcast_to(numpy.zeros((), node.dtype), shape), True, None, None
            ).node
            stack.creator_node, self._stacks[node] = self, weakref.ref(stack)
            self.outputs += (self._stacks[node],)
            self.exits.append((node, True))
        return stack


def _has_linear_backward(function: FunctionNode) -> bool:
    """Whether `function` is known to give the same gradient if its cotangent comes in parts."""
    if isinstance(function, Repeated):
        return all(map(_has_linear_backward, function.functions))
    return isinstance(function, Operation) and not isinstance(function, BackwardOnly)

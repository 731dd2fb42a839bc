"""`LoopNode`, the graph node of a traced loop, and its reverse rule.

A derivative of the node is another `LoopNode` in the same subtrace, whose carries are cotangents or
tangents. It reads the first loop's values from their stacks, so derivatives of every order follow.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from catenary._src.autograd.analysis.structural_zeros import KnownSupport, Mask, zeros
from catenary._src.autograd.internals import connect, raw_array, scope_of, serial_of
from catenary._src.autograd.reverse.backward import Boundary, propagate
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.config import config
from catenary._src.base.dtypes import is_floating
from catenary._src.base.modes import modes
from catenary._src.compiler.api import LoopTrace
from catenary._src.transforms.repeated import Port, Repeated, inside


class CarryInput(KnownSupport, Boundary):
    """The creator of a carry inside the body. It hides the earlier iterations from a pass there.

    Attributes:
        initial: The node of the carry's initial value.
    """

    label = "carry"

    def __init__(self, start: Variable, initial: VariableNode, support: Mask) -> None:
        self.initial, self.support = initial, support
        connect(self, [self._behind], [start])

    def may_hide(self, nodes: Collection[VariableNode]) -> bool:
        """Whether any of `nodes` is from before the loop, so that earlier iterations may use it."""
        subtrace: Any = scope_of(self)

        def is_earlier(node: VariableNode) -> bool:
            if (creator := node.creator_node) is not None:
                return scope_of(creator) is not subtrace and serial_of(creator) < serial_of(self)
            leaf = node.get_variable_or_none()
            return leaf is not None and not subtrace.has_made(raw_array(leaf))

        return any(map(is_earlier, nodes))

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> Any:
        subtrace: Any = scope_of(self)
        subtrace.refuse("differentiates through earlier iterations")


class Carry(NamedTuple):
    """The inner nodes of a carry, at the start and at the end of an iteration."""

    start: VariableNode
    end: VariableNode


class LoopBuilder:
    """Builds one loop. Call `carry` and `close` inside the subtrace, and `outside` after it."""

    def __init__(self, subtrace: LoopTrace, reverse: bool) -> None:
        self._subtrace, self._reverse = subtrace, reverse
        self._starts: list[Variable] = []
        self._supports: list[Mask] = []  # in a pass that absorbs NaN, these are carries too

    def carry(self, initial: Variable, requires_grad: bool = True) -> Variable:
        """Add a carry, and return its value at the start of any one iteration."""
        array = self._subtrace.carry(raw_array(initial))
        start = wrap(array, requires_grad and is_floating(array.dtype), None, None)
        support = None if modes.absorber is None else self._subtrace.carry(_support(initial))
        if config.enable_backprop:
            CarryInput(start, initial.node, support)
        self._starts.append(start)
        self._supports.append(support)
        return start

    def close(
        self,
        ends: Sequence[Variable | None],
        exits: Sequence[tuple[Variable | None, bool]],
        condition: Variable | None = None,
    ) -> None:
        """Finish the body.

        Args:
            ends: The value of each carry after an iteration. None is zeros.
            exits: Pairs of a Variable (or None) and a flag: true to stack it, and false to sum it.
            condition: The carry that ends the loop once it is false.
        """
        starts = self._starts
        if config.enable_backprop and any(x.creator_node is None for x in starts):
            self._subtrace.refuse("unchains a carry")
        self._ends = [or_zero(y, x.node, x) for x, y in zip(starts, ends, strict=True)]
        self._exits = exits
        carries = [(raw_array(x), raw_array(y)) for x, y in zip(starts, self._ends, strict=True)]
        if modes.absorber is not None:
            carries += zip(self._supports, map(_support, self._ends), strict=True)
        finals, self._results = self._subtrace.close(
            carries,
            [(raw_array(y), by_row) for y, by_row in exits if y is not None],
            self._reverse,
            None if condition is None else raw_array(condition),
        )
        self._finals, self._final_supports = finals[: len(starts)], finals[len(starts) :]

    def outside(self) -> tuple[list[Variable], list[Any]]:
        """Return the final carries, and the result (or None) for each exit."""
        inner = [*self._starts, *(y for y, _ in self._exits if y is not None)]
        arrays = [*self._finals, *self._results]
        outputs = [wrap(x, y.requires_grad, None, None) for x, y in zip(arrays, inner, strict=True)]
        if config.enable_backprop:
            carries = [Carry(x.node, y.node) for x, y in zip(self._starts, self._ends, strict=True)]
            exits = [(y.node, by_row) for y, by_row in self._exits if y is not None]
            loop = LoopNode(self._subtrace, self._reverse, carries, exits, self._final_supports)
            connect(loop, loop.inputs, outputs)
        results = iter(outputs[len(self._starts) :])
        exited = [None if y is None else next(results) for y, _ in self._exits]
        return outputs[: len(self._starts)], exited


def or_zero(term: Variable | None, node: VariableNode, like: Variable) -> Variable:
    """`term`, or for None the zero derivative at `node`, on the device of `like`."""
    return zeros(node.shape, node.dtype, like.xp) if term is None else term


def _support(x: Variable) -> Array:
    mask = modes.absorber.support(x.node, raw_array(x))
    return x.xp.broadcast_to(x.xp.ones((), bool) if mask is None else mask, x.shape)


class LoopNode(Repeated):
    """A node that repeats the graph of one iteration.

    Its inputs are the initial carries and then the entries. Its outputs are the final carries and
    then the exits.
    """

    subtrace: LoopTrace

    def __init__(
        self,
        subtrace: LoopTrace,
        reverse: bool,
        carries: list[Carry],
        exits: list[Port],
        final_supports: list[Mask],
    ) -> None:
        self.reverse, self.carries = reverse, carries
        self._final_supports = final_supports or [None] * len(carries)
        super().__init__(subtrace, exits)

    def find_inputs(self) -> None:
        starts: list[Any] = [carry.start for carry in self.carries]
        self._walk([carry.end for carry in self.carries], starts)
        self.inputs = (*(x.creator_node.initial for x in starts), *self.inputs)
        # Later loops read from stacks whatever depends on the iteration, and share only the rest.
        rows = {node for node, by_row in self.entries if by_row}
        self._unshared |= {id(x.creator_node) for x in self._descendants([*starts, *rows]) - rows}

    def _descendants(self, nodes: Iterable[VariableNode]) -> set[Any]:
        """Collect `nodes`, and the nodes that one iteration computes from them."""
        reached: set[Any] = set(nodes)
        for function in self.functions:
            if not reached.isdisjoint(function.inputs):
                reached.update(filter(None, (reference() for reference in function.outputs)))
        return reached

    def carries_from(self, indexes: Collection[int]) -> list[int]:
        """List the carries that depend, in some iteration, on the inputs at `indexes`."""
        inner = [*(carry.start for carry in self.carries), *(node for node, _ in self.entries)]
        reached = self._descendants(inner[i] for i in indexes)
        while new := {x for x, y in self.carries if y in reached} - reached:
            reached = self._descendants(reached | new)
        return [i for i, (x, _) in enumerate(self.carries) if x in reached and x.requires_grad]

    def _carries_to(self, indexes: Collection[int]) -> set[int]:
        """Collect the carries on which the outputs at `indexes` depend, in some iteration."""
        inner = [*(carry.start for carry in self.carries), *(node for node, _ in self.exits)]
        needed, count = {inner[i] for i in indexes}, -1
        while len(needed) != count:
            count = len(needed)
            needed.update([y for x, y in self.carries if x in needed])
            for function in reversed(self.functions):
                if any(reference() in needed for reference in function.outputs):
                    needed.update(function.inputs)
        return {i for i, (x, _) in enumerate(self.carries) if x in needed}

    def output_masks(self, analyse: Callable[[VariableNode], Mask]) -> list[Mask]:
        with self.subtrace.entered():
            inner = [(analyse(node), node.shape, by_row) for node, by_row in self.exits]
            exits = [
                (get_array_module(mask).broadcast_to(mask, shape).astype("f"), by_row)
                for mask, shape, by_row in inner
                if mask is not None
            ]
            counts = iter(self.subtrace.close([], exits)[1])
        masks = [None if mask is None else next(counts) > 0 for mask, _, _ in inner]
        return [*self._final_supports, *masks]

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> list[Variable | None]:
        count, given = len(self.carries), {i: g for i, g in enumerate(grads) if g is not None}
        needed, like = self._carries_to(given), next(iter(given.values()))
        carries = {i: self.carries[i] for i in self.carries_from(indexes) if i in needed}
        wanted = [self.entries[i - count] for i in indexes if i >= count]
        last = [or_zero(grads[i], carry.end, like) for i, carry in carries.items()]
        builder = LoopBuilder(self.subtrace, not self.reverse)
        with self.subtrace.entered():
            roots = [carry.end for carry in carries.values()]
            seeds = [builder.carry(g) for g in last]
            for i in (i for i in given if i >= count):
                node, by_row = self.exits[i - count]
                roots.append(node)
                seeds.append(inside(self.subtrace, given[i], by_row))
            starts = [carry.start for carry in carries.values()]
            found = propagate(self.functions, roots, seeds, {*starts, *(x for x, _ in wanted)})
            builder.close([*map(found.get, starts)], [(found.get(x), row) for x, row in wanted])
        finals, results = builder.outside()
        first = dict(zip(carries, finals, strict=True))
        return [*(first.get(i) for i in indexes if i < count), *results]

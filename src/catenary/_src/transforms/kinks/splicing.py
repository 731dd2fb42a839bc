"""Carrying terms forward through a recorded graph, and splicing the corrections into it."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from catenary._src.autograd.function_node import FunctionNode, in_order
from catenary._src.autograd.internals import (
    connect,
    has_kink,
    is_derivative,
    raw_array,
    scope_of,
    serial_of,
    set_serial,
)
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.base.modes import modes, using_modes
from catenary._src.base.tracing_hooks import tracing
from catenary._src.functions.array.shape import reshaped
from catenary._src.transforms.kinks import rules
from catenary._src.transforms.kinks.nodes import Corrected
from catenary._src.transforms.kinks.terms import Term
from catenary._src.transforms.loops.nodes import LoopNode
from catenary._src.transforms.vmap.nodes import Mapped, MappedResults

#: The functions that have their correction, or need none.
_finished: weakref.WeakSet[FunctionNode] = weakref.WeakSet()


def add_corrections(functions: list[FunctionNode]) -> None:
    """Give each of `functions`, which are in topological order, its correction if it lacks one."""
    sweep = _Sweep(newest=serial_of(functions[-1]))
    sweep.find_needs(functions)
    with numpy.errstate(all="ignore"):
        sweep.run(functions)


def _is_followed(function: FunctionNode) -> bool:
    """Whether terms pass through `function`. A derivative's nodes are correct already."""
    return isinstance(function, Corrected) or not is_derivative(function)


def _inner_functions(function: Mapped) -> list[FunctionNode]:
    entries: list[Any] = [node.creator_node for node, by_row in function.entries if by_row]
    return in_order([*entries, *function.functions])


class _Sweep:
    """One walk from the kinks of a graph to the functions that need corrections.

    Args:
        newest: The serial number of the graph's last function.
    """

    def __init__(self, newest: float) -> None:
        self._first_new = int(newest) + 1
        self._terms: dict[VariableNode, Sequence[Term]] = {}
        #: The nodes whose terms may lead to a correction.
        self._needed: set[VariableNode | None] = set()

    def find_needs(self, functions: list[FunctionNode]) -> None:
        for function in filter(_is_followed, reversed(functions)):
            if isinstance(function, Mapped):
                pairs = zip(function.exits, function.outputs, strict=True)
                self._needed.update(node for (node, _), y in pairs if y() in self._needed)
                self.find_needs(_inner_functions(function))
            elif isinstance(function, LoopNode):
                self._needed.update([*function.inputs, *self._results(function)])
                self.find_needs(function.functions)
            elif self._wants_terms(function) or self._wants_correction(function):
                self._needed.update(function.inputs)

    def _wants_terms(self, function: FunctionNode) -> bool:
        return any(reference() in self._needed for reference in function.outputs)

    def _wants_correction(self, function: FunctionNode) -> bool:
        return rules.may_correct(function) and function not in _finished

    def run(self, functions: list[FunctionNode]) -> None:
        for function in filter(_is_followed, functions):
            inputs = [self._terms.get(x, ()) for x in function.inputs]
            wants_terms = self._wants_terms(function)
            is_wanted = wants_terms or self._wants_correction(function)
            if not (has_kink(function) or any(inputs)):
                pass
            elif isinstance(function, Mapped):
                with _where_applied(function):
                    self._store(function, self._through_vmap(function))
            elif isinstance(function, LoopNode):
                with _where_applied(function):
                    self._through_loop(function)
            elif is_wanted:
                with _where_applied(function):
                    self._store(function, rules.propagate(function, inputs, wants_terms))
            if rules.may_correct(function):
                _finished.add(function)

    def _store(self, function: FunctionNode, outputs: rules.Terms) -> None:
        """Keep the terms of each output, and splice in its correction."""
        made: list[VariableNode] = []
        for reference, terms in zip(function.outputs, outputs, strict=False):
            node = reference()
            if node is None or node.creator_node is not function:
                continue
            self._terms[node] = [term for term in terms if term.squares]
            for term in terms:
                made += [x.node for x in (term.scale, *term.squares)]
                if not term.squares and function not in _finished:
                    _splice(function, node, term.scale)
                    made.append(node)
        self._move_after(function, made)

    def _move_after(self, function: FunctionNode, nodes: list[VariableNode]) -> None:
        """Renumber the new functions that compute `nodes`, to come just after `function`."""
        new: set[FunctionNode] = set()
        while nodes:
            creator = nodes.pop().creator_node
            if creator is not None and serial_of(creator) >= self._first_new and creator not in new:
                new.add(creator)
                nodes += creator.inputs
        for position, creator in enumerate(in_order(new), 1):
            set_serial(creator, serial_of(function) + position / (len(new) + 1))

    def _through_vmap(self, function: Mapped) -> rules.Terms:
        """Correct the graph of one example, and stack the terms of its results."""
        with function.subtrace.entered():
            self.run(_inner_functions(function))
            inner = [self._terms.get(node, ()) if by_row else () for node, by_row in function.exits]
            parts = {
                (id(x), term.scale.ndim): reshaped(x, (1,) * (term.scale.ndim - x.ndim) + x.shape)
                for terms in inner
                for term in terms
                for x in (term.scale, *term.squares)
            }
            results = MappedResults(function.subtrace, [(x, True) for x in parts.values()])
        function.find_inputs()
        outer = dict(zip(parts, results.outside(), strict=True))

        def stacked(term: Term) -> Term:
            scale, *squares = [outer[id(x), term.scale.ndim] for x in (term.scale, *term.squares)]
            return Term(scale, tuple(squares))

        return [[stacked(term) for term in terms] for terms in inner]

    def _results(self, loop: LoopNode) -> list[VariableNode]:
        """The inner nodes whose terms a later iteration or a later function may need."""
        pairs = zip(loop.exits, loop.outputs[len(loop.carries) :], strict=True)
        exits = [node for (node, _), y in pairs if y() in self._needed]
        return [*(carry.end for carry in loop.carries), *exits]

    def _through_loop(self, loop: LoopNode) -> None:
        """Correct the graph of one iteration. If terms enter or leave it, the call runs eagerly."""
        self._expect_no_terms(loop.inputs)
        with loop.subtrace.entered():
            self.run(loop.functions)
            self._expect_no_terms(self._results(loop))
        loop.find_inputs()

    def _expect_no_terms(self, nodes: Sequence[VariableNode]) -> None:
        for node in nodes:
            for term in self._terms.get(node, ()):
                tracing.expect((raw_array(term.scale) == 0).all())


def _splice(function: FunctionNode, output: VariableNode, correction: Variable) -> None:
    """Put a `Corrected` node between `function` and its only output."""
    plain = wrap(raw_array(correction), True, None, None).node
    plain.creator_node, function.outputs = function, (weakref.ref(plain),)
    connect(Corrected(), [plain, correction.node], [wrap(raw_array(correction), node=output)])


@contextlib.contextmanager
def _where_applied(function: FunctionNode) -> Iterator[None]:
    """Build nodes under the `vmap` that applied `function`, which need not be that of the pass."""
    trace: Any = modes.trace
    if scope_of(function) is None and trace is not None and trace.is_eager:
        trace = None  # it serves only an eager `vmap`
    with using_modes(
        vmap_scope=scope_of(function), trace=trace, is_differentiating=True, absorber=None
    ):
        yield

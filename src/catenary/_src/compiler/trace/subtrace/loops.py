"""`LoopTrace`: the subtrace of a loop's body. Its rows are iterations, and it has carries.

The subtrace is entered once for the user's loop, and again for each derivative of that loop. Each
time, the caller adds carries with `carry`, traces one iteration, and calls `close` to build one
LOOP node (`ir/loop.py`). A derivative reads the values of an earlier loop from its *stacks*, the
outputs with a row for each iteration, or recomputes them from the stacked carries.

A loop is built in one of two ways:

- *Batched*, for a plain `scan`. The LOOP computes only what its carries need. The other results
  follow it, for all iterations at once, so a weight's gradient is one matrix product over time.
- *Sequential*, for a `while_loop`, the loops around one, a `cond` and a checkpointed scan. The LOOP
  computes everything, so that a skipped iteration adds nothing. A weight's gradient accumulates in
  a carry, or with `factors_sums` is one matrix product after the loop.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NoReturn

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array, Shape
from catenary._src.base.dtypes import at_least_single, is_half
from catenary._src.base.modes import modes
from catenary._src.base.user_frames import user_line
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.call import results_of
from catenary._src.compiler.ir.closure import OpenLoop
from catenary._src.compiler.ir.graph import DType, Node, in_order
from catenary._src.compiler.ir.ops import MULTIPLE_RESULTS, TRANSCENDENTAL, Op
from catenary._src.compiler.ir.order import postorder
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.passes.batch import BatchGraph
from catenary._src.compiler.trace.rules.registry import concrete
from catenary._src.compiler.trace.subtrace.placeholder import Placeholder
from catenary._src.compiler.trace.subtrace.subtrace import NotVectorisable, Subtrace
from catenary._src.compiler.trace.tracer import Tracer

#: The ops whose values a later loop reads from a stack, instead of computing them again.
_COSTLY = TRANSCENDENTAL | {Op.MATMUL, Op.RESULT}
#: The ops that are linear in all their operands together, so that a sum can be pushed through them.
_LINEAR = {Op.VIEW, Op.UPDATE, Op.CONCATENATE, Op.ADD, Op.SUBTRACT, Op.NEGATIVE}


def is_tracing_step() -> bool:
    """Whether this thread is recording a compiled step."""
    return modes.trace is not None and modes.trace.is_active and not modes.trace.is_eager  # type: ignore[attr-defined]


def varies(array: Array) -> bool:
    """Whether `array` is being traced, and may differ between calls, examples or iterations."""
    return type(array) is Tracer and array._recording.is_active and array._node().varies


class LoopTrace(Subtrace):
    """The trace of a loop's body, and of its derivatives. Make one only while tracing.

    Args:
        size: The most iterations, at least 1.
        transform: The name of the transform, for errors.
        is_sequential: See the module's docstring. It must be true if iterations may be skipped.
        trips: A boolean or an integer scalar, the number of iterations that run.
        factors_sums: Whether a sequential loop stacks the factors of an outer product, and sums
            them by one product afterwards. Per-example clipping then never forms the gradient.
    """

    is_loop = True

    def __init__(
        self,
        size: int,
        transform: str,
        is_sequential: bool = False,
        trips: Array | None = None,
        factors_sums: bool = False,
    ) -> None:
        super().__init__(size, transform)
        self._is_sequential, self._factors_sums = is_sequential, factors_sums
        self._trips = None if trips is None else self._node(trips)
        self._is_skipped = trips is not None and not concrete(trips)  # in the call being traced
        self._stacks: dict[Node, Node] = {}
        self._initial: dict[Node, Node] = {}
        self._unbound_keys: list[Node] = []
        self._is_own: dict[Node, bool] = {}
        self._enclosing, self._has_closed = self._recording.subtraces, False
        self._line = user_line()
        self._recording.begin_loop(self._line)
        self._recording.has_branches |= is_sequential

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        deferred = len(self._recording.deferred)
        try:
            with super().entered():
                yield
                if len(self._recording.deferred) > deferred:
                    self.refuse("has a side effect")
        except Exception as error:
            if self._recording.is_abandoned and self._recording.error is None:
                raise NotVectorisable from error  # perhaps a branch failed where it is not taken
            raise

    def refuse(self, what: str) -> NoReturn:
        """Give up the trace because the body does `what`, so that the call runs eagerly."""
        self._recording.abandon(f"{what} inside {self.transform}", True, self._line)
        raise NotVectorisable

    def has_made(self, array: Array) -> bool:
        """Whether `array` was made inside the body."""
        return type(array) is Tracer and self in array._storage.subtraces

    def saved_bytes(self, results: Sequence[Array]) -> int:
        """Estimate the memory that derivatives of `results` could spare by recomputing the body."""
        roots = map(self._node, results)
        nodes = postorder(roots, lambda x: x.inputs if self._differs(x) else ())
        inside = list(filter(self._differs, nodes))
        if any(node.op is Op.CALL for node in inside):  # a callback is too slow to repeat
            return 0
        saved = {*_worth_saving(inside, set()), *(x for x in inside if x in self._initial)}
        return self.size * sum(x.size * x.dtype.itemsize for x in saved)

    def discard_body(self) -> None:
        """Drop the checks and the keys since the subtrace was entered, to trace the body again."""
        self._take_checks()
        self._unbound_keys.clear()

    def draw_keys(self, count: int, outer: tuple[Subtrace, ...]) -> tuple[Array, Node]:
        """Give a scan of fixed length the keys that an eager call would draw.

        The keys depend on how many one iteration needs in all, so `close` draws them.
        """
        if self.transform != "scan" or self._trips is not None:
            return super().draw_keys(count, outer)
        first = sum(x.size for x in self._unbound_keys)
        sample = numpy.arange(first, first + count, dtype=numpy.uint64)
        self._unbound_keys.append(self._unbound(sample.shape, sample.dtype))
        self._recording.values[self._unbound_keys[-1]] = sample
        return sample, self._unbound_keys[-1]

    def _bind_keys(self, reverse: bool) -> None:
        recording, width = self._recording, sum(x.size for x in self._unbound_keys)
        _, keys = recording.draw_keys(self.size * width, recording.subtraces[:-1])
        offset, stride = ((self.size - 1) * width, -width) if reverse else (0, width)
        for node in self._unbound_keys:
            self._bind(node, build.view(keys, View.of((self.size, node.size), (stride, 1), offset)))
            offset += node.size
        self._unbound_keys.clear()

    def _unbound(self, shape: Shape, dtype: DType) -> Node:
        """Make a placeholder whose values in the iterations are not known yet."""
        node = Node(Op.INPUT, (), shape, dtype, Placeholder(self.transform))
        self._recording.add_placeholder(node)
        self._is_own[node] = True
        return node

    def on_side_effect(self, what: str) -> None:
        self.refuse(what)

    def is_broken(self, condition: Array) -> bool:
        return False  # later iterations are not known yet

    def carry(self, initial: Array) -> Array:
        """Return a tracer that stands for a carry at the start of any one iteration."""
        start = self._node(initial)
        node = self._unbound(start.shape, start.dtype)
        tracer = self._stand_in(node, concrete(initial), gpu.number_of(initial))
        self._recording.values[node], self._initial[node] = tracer._value, start
        return tracer

    def stacked(self, array: Array) -> Array:
        return self.close([], [(array, True)])[1][0]

    def total(self, array: Array) -> Array:
        return self.close([], [(array, False)])[1][0]

    def close(
        self,
        carries: Sequence[tuple[Array, Array]],
        exits: Sequence[tuple[Array, bool]],
        reverse: bool = False,
        condition: Array | None = None,
    ) -> tuple[list[Array], list[Array]]:
        """Build the loop for the carries that were made since the subtrace was entered.

        Args:
            carries: Pairs of a result of `carry` and that carry's next value.
            exits: Pairs of an array and a flag: true to stack it, and false to sum it.
            reverse: Whether the iterations go from the last row to the first.
            condition: A result of `carry`, which ends the loop once it is false. Later loops then
                make as many iterations as this one did.

        Returns:
            The final value of each carry, and the result for each exit.
        """
        self._has_closed = True
        if condition is not None:
            self._make_enclosing_loops_sequential()
        if self._unbound_keys:
            self._bind_keys(reverse)
        pairs = [(self._node(x), self._node(y)) for x, y in carries]
        wanted = [(self._node(y), by_row) for y, by_row in exits]
        body = OpenLoop({x: (self._initial[x], y) for x, y in pairs if x.size})
        if self._is_sequential:
            flag = None if condition is None else self._node(condition)
            finals, nodes = self._close_sequential(body, wanted, reverse, flag)
        else:
            finals, nodes = self._close_batched(body, wanted, reverse)
        ends = [
            self._result(finals.get(x, x), numpy.zeros_like(y) if start is condition else y)
            for (x, _), (start, y) in zip(pairs, carries, strict=True)
        ]
        samples = [numpy.zeros_like(y) if self._is_skipped else y for y, _ in exits]
        return ends, list(map(self._result, nodes, samples))

    def _make_enclosing_loops_sequential(self) -> None:
        """Avoid a batched outer loop, which would keep `max_steps` states for each iteration."""
        for outer in self._enclosing:
            if isinstance(outer, LoopTrace) and not outer._has_closed:
                outer._is_sequential = True

    def _finish(self) -> None:
        if len(self._recording.checks) > self._first_check:
            self.close([], [])

    def _bind(self, node: Node, stack: Node) -> None:
        super()._bind(node, stack)
        self._stacks[node] = stack
        if node.op is Op.INPUT:
            self._is_own[node] = True

    def _differs(self, node: Node) -> bool:
        """Whether `node` depends on the iteration."""
        is_own = self._is_own
        for x in in_order([node], is_own):
            is_own[x] = any(map(is_own.__getitem__, x.inputs))
        return is_own[node]

    def _close_batched(
        self, body: OpenLoop, wanted: list[tuple[Node, bool]], reverse: bool
    ) -> tuple[dict[Node, Node], list[Node]]:
        finals: dict[Node, Node] = {}
        if body.carries:
            inside = self._find_boundary(body)
            operands = {x for node in inside if node.op is Op.MATMUL for x in node.inputs}
            also = {_viewed(x) for x in [*operands, *(y for y, by_row in wanted if by_row)]}
            finals, _ = self._build(body, _worth_saving(inside, also), reverse, None)
        graph = self._graph
        self._require([graph.stacked(check) for check in self._take_checks()])
        return finals, [graph.stacked(y) if by_row else graph.total(y) for y, by_row in wanted]

    def _close_sequential(
        self, body: OpenLoop, wanted: list[tuple[Node, bool]], reverse: bool, flag: Node | None
    ) -> tuple[dict[Node, Node], list[Node]]:
        carries = list(body.carries)
        body.stacks = [y for y, by_row in wanted if by_row]
        body.checks = self._take_checks()
        parts = postorder([y for y, by_row in wanted if not by_row], self._summands)
        # Decide these before `_build`, since `_may_split` is false for a node that has a stack.
        factors = {part: self._factors(part) for part in parts}
        summands = {part: self._summands(part) for part in parts}
        accumulators = {}
        for part in parts:
            if factors[part]:
                body.stacks += factors[part]
            elif not summands[part] and part.uniform_value != 0:
                accumulators[part] = self._accumulate(body, part)
        count = None if flag is None else self._accumulate(body, build.constant(1, build.INDEX))
        inside = self._find_boundary(body)
        # Only a branch saves values: a longer loop would need a row for each possible iteration.
        saved = _worth_saving(inside, set()) if self.size == 1 else []
        finals, stacks = self._build(body, saved, reverse, flag, carries)
        if count is not None:
            self._trips = finals[count]
        sums = BatchGraph(self.size)
        for part in parts:
            for factor in factors[part]:
                sums.assign(factor, stacks[factor])
        totals: dict[Node, Node] = {}
        for part in parts:
            if part in accumulators:
                totals[part] = build.cast(finals[accumulators[part]], part.dtype)
            elif factors[part]:
                totals[part] = sums.contracted(part, *map(totals.__getitem__, summands[part]))
            else:
                totals[part] = part.with_inputs(totals.get(x, x) for x in part.inputs)
        return finals, [stacks[y] if by_row else totals[y] for y, by_row in wanted]

    def _accumulate(self, body: OpenLoop, term: Node) -> Node:
        """Add a carry that sums `term` over the iterations, and return it."""
        dtype = at_least_single(term.dtype) if is_half(term.dtype) else term.dtype
        total = self._unbound(term.shape, dtype)
        following = build.apply(Op.ADD, total, build.cast(term, dtype))
        body.carries[total] = build.full(term.shape, 0, dtype), following
        return total

    def _is_outer(self, node: Node) -> bool:
        """Whether a sequential loop takes `node` as a constant, instead of computing it."""
        return (node in self.captured or node.op is Op.INPUT) and not self._differs(node)

    def _may_split(self, node: Node) -> bool:
        """Whether the sum of `node` over the iterations may be computed from its operands."""
        is_whole = self._is_outer(node) or node in self._stacks or node.uniform_value is not None
        return self._factors_sums and not (is_whole or is_half(node.dtype))

    def _summands(self, node: Node) -> Sequence[Node]:
        """The operands into which a sequential loop pushes the sum of `node`."""
        if not self._may_split(node):
            return ()
        if node.op is Op.SCATTER and node.detail:
            return node.inputs[:1]
        return node.inputs if node.op in _LINEAR else ()

    def _factors(self, node: Node) -> Sequence[Node]:
        """The operands to stack, if `node` is an outer product or adds rows to a table."""
        if self._may_split(node):
            if node.op is Op.SCATTER and node.detail:
                return node.inputs[1:]
            if node.op is Op.MATMUL and len(node.inputs) == 2:
                return node.inputs if all(x.size < node.size for x in node.inputs) else ()
        return ()

    def _find_boundary(self, body: OpenLoop) -> list[Node]:
        """Fill in the sequences and constants of `body`, and return the nodes inside it."""
        is_recurrent = dict.fromkeys(body.carries, True)

        def recurs(node: Node) -> bool:
            """Whether `node` depends on this loop's own carries."""
            operands = lambda x: x.inputs if self._differs(x) and x not in self._stacks else ()  # noqa: E731
            for x in postorder([node], operands, is_recurrent):
                is_recurrent[x] = any(map(is_recurrent.get, x.inputs))
            return is_recurrent[node]

        def operands(node: Node) -> Sequence[Node]:
            if node in self._stacks:
                body.sequences[node] = self._stacks[node]
            elif self._is_sequential:
                if not self._is_outer(node):
                    return node.inputs
                body.constants[node] = node
            elif not self._differs(node):
                body.constants[node] = node
            elif node.op in (Op.MATMUL, Op.RESULT) and not recurs(node):
                body.sequences[node] = self._graph.stacked(node)  # one product for all iterations
            else:
                return node.inputs
            return ()

        nodes = postorder(body.roots(), operands, body.carries)
        return [x for x in nodes if x not in body.sequences and x not in body.constants]

    def _build(
        self,
        body: OpenLoop,
        saved: list[Node],
        reverse: bool,
        flag: Node | None,
        carries: Sequence[Node] | None = None,
    ) -> tuple[dict[Node, Node], dict[Node, Node]]:
        """Build the LOOP, with stacks of `carries` (all by default) and `saved` for later loops."""
        # A derivative taken inside another subtrace, such as the `vmap` of a Laplacian, has stacks
        # that exist only there. So it must not stack a value that a loop outside could read.
        if self._recording.subtraces[:-1] != self._enclosing:
            saved = []
        saved = [*(body.carries if carries is None else carries), *saved]
        body.stacks += saved
        lines = self._recording.lines
        finals, stacks, checks = body.close(self.size, self._trips, reverse, flag, lines)
        for result in *finals.values(), *stacks.values():
            lines.setdefault(result.inputs[0] if result.op is Op.RESULT else result, self._line)
        for node in saved:
            self._bind(node, stacks[node])
        if self._is_sequential:
            self._require(checks)
        return finals, stacks


def _worth_saving(inside: list[Node], also: set[Node]) -> list[Node]:
    """The nodes of a body to stack in case they are needed later. Unused stacks are pruned."""
    saved = [x for x in inside if x.op in _COSTLY or x in also]
    saved += [y for x in inside if x.op in MULTIPLE_RESULTS for y in results_of(x)]
    return [x for x in saved if x.size and x.varies and not _is_from_while_loop(x)]


def _is_from_while_loop(node: Node) -> bool:
    """Whether `node` is a while loop or its result, whose `max_steps` rows are too many to save."""
    source = node.inputs[0] if node.op is Op.RESULT else node
    return source.op is Op.LOOP and source.detail.condition is not None


def _viewed(node: Node) -> Node:
    while node.op is Op.VIEW:
        node = node.inputs[0]
    return node

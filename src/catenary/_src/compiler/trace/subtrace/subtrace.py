"""`Subtrace`: tracing array code for one row, and evaluating it for all the rows.

Inside a compiled step a subtrace shares the step's recording, and the batched nodes join the step's
graph. Elsewhere the interpreter evaluates the batched nodes, with one NumPy call for each.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array
from catenary._src.base.modes import modes, using_modes
from catenary._src.compiler.errors import CompileError
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Node, in_order
from catenary._src.compiler.ir.interpreter import evaluate
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.passes.batch import BatchGraph
from catenary._src.compiler.trace.gpu.devices import as_constant_tracer
from catenary._src.compiler.trace.recording import Origin, Recording
from catenary._src.compiler.trace.rules.registry import as_node, concrete
from catenary._src.compiler.trace.state import State
from catenary._src.compiler.trace.subtrace.eager import EAGER
from catenary._src.compiler.trace.subtrace.placeholder import Placeholder
from catenary._src.compiler.trace.tracer import Tracer
from catenary._src.compiler.trace.undo_log import unwatched
from catenary._src.compiler.trace.unobserved import unobserved


class NotVectorisable(RuntimeError):
    """An example needs something that a trace cannot follow: initialisation, or a rare branch."""

    def __str__(self) -> str:
        return (
            "vmap: while differentiating, an example took a rare path that cannot be vectorised, "
            "as gradient_clip_norm does for a gradient that is not finite or lies exactly on its "
            "threshold. Loop over the examples instead."
        )


class Subtrace:
    """The trace of a function of one row. It implements autograd's `vmap_scope.Scope`.

    Enter it, take placeholders from `row`, compute with them, and ask for the `stacked` values or
    the `total`. It can be entered again later, to trace the function's derivatives.

    Args:
        size: The number of rows, at least 1.
        transform: The name of the transform, for errors.

    Attributes:
        captured: The nodes of the arrays that the function has read from outside.
    """

    is_loop = False

    def __init__(self, size: int, transform: str = "vmap") -> None:
        current: Any = modes.trace
        is_shared = current is EAGER or (current is not None and not current.is_abandoned)
        self.size, self.transform = size, transform
        self.captured: set[Node] = set()
        self._recording: Recording = current if is_shared else EAGER
        self._graph = BatchGraph(size)
        self._placeholder = Placeholder(transform)
        self._seen: set[Node] = set()
        self._is_plain = False  # whether results are plain arrays instead of tracers
        self._first_check = 0  # the checks from this one on hold for one row only

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Enter the subtrace. Call the other methods only inside it."""
        recording, placeholder = self._recording, self._placeholder
        current: Any = modes.trace
        with contextlib.ExitStack() as stack:
            # It may be open already, if a pass is finding an earlier result's structural zeros.
            outer = {"_is_plain": self._is_plain, "_first_check": self._first_check}
            stack.callback(vars(self).update, outer)
            stack.callback(setattr, placeholder, "is_open", placeholder.is_open)
            if recording is current and (recording.subtraces or not recording.is_abandoned):
                self._is_plain = False
            elif recording is EAGER and (current is None or current.is_abandoned):
                self._is_plain = True
                stack.enter_context(EAGER.started())
            # The step fell back to eager mode, but these nodes are valid.
            elif recording is current:
                self._is_plain, recording.state = True, State.RECORDING
                stack.callback(recording.abandon)
            else:
                raise NotVectorisable
            self._first_check, placeholder.is_open = len(recording.checks), True
            stack.enter_context(using_modes(vmap_scope=self))
            stack.callback(setattr, recording, "subtraces", recording.subtraces)
            recording.subtraces += (self,)
            try:
                yield
                self._require_recording()
                self._finish()
            except Exception as error:
                if recording.error is None or recording.error is error:
                    raise
                raise recording.error from None  # NumPy replaced the original error with its own

    def lift(self, arrays: Sequence[Array]) -> list[Array]:
        if self._recording.is_abandoned or not any(type(x) is Tracer for x in arrays):
            return list(arrays)
        arrays = [as_constant_tracer(self._recording, unwatched(x)) for x in arrays]
        return [self._recording.tracer(x, None) if type(x) is numpy.ndarray else x for x in arrays]

    def is_broken(self, condition: Array) -> bool:
        if self._recording.is_abandoned or type(condition) is not Tracer:
            return False
        return not self._value(self._graph.stacked(self._node(condition))).all()

    def row(self, batch: Array) -> Array:
        """Return a tracer that stands for any one row of `batch`."""
        whole = self._node(batch)
        return self._stand_in(self._row(whole), concrete(batch)[0, ...], gpu.number_of(batch))

    def stacked(self, array: Array) -> Array:
        """Return the value of `array` for each row, stacked along a new first axis."""
        return self._result(self._graph.stacked(self._node(array)), array)

    def total(self, array: Array) -> Array:
        """Return the sum of `array` over the rows."""
        return self._result(self._graph.total(self._node(array)), array)

    # What the recording asks of an open subtrace

    def draw_keys(self, count: int, outer: "tuple[Subtrace, ...]") -> tuple[Array, Node]:
        """Draw `count` keys from the `outer` subtraces, and mix the row's number into them."""
        sample, key = self._recording.draw_keys(count, outer)
        counter = self._row(build.cast(build.iota(self.size), key.dtype))
        z = build.apply(Op.ADD, key, build.apply(Op.MULTIPLY, counter, 0xD1342543DE82EF95))
        # Mix the bits, so that nested subtraces get distinct keys.
        for multiplier in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
            z = build.apply(Op.BITWISE_XOR, z, build.apply(Op.RIGHT_SHIFT, z, 31))
            z = build.apply(Op.MULTIPLY, z, multiplier)
        return sample, z

    def on_rare_case(self) -> None:
        """Stop the function. Going on eagerly would leave one row's values in any state."""
        raise NotVectorisable

    def on_side_effect(self, what: str) -> None:
        """Allow the function to do `what`. `_finish` checks that all rows store the same values."""

    # Nodes and their values

    def _row(self, whole: Node) -> Node:
        node = Node(Op.INPUT, (whole,), whole.shape[1:], whole.dtype, self._placeholder)
        self._recording.add_placeholder(node)
        self._bind(node, whole)
        return node

    def _bind(self, node: Node, stack: Node) -> None:
        """Note that `stack` holds the value of `node` for each row."""
        self._graph.assign(node, stack)

    def _stand_in(self, node: Node, sample: Array, gpu_number: int | None) -> Tracer:
        sample = numpy.array(gpu.to_host(sample), order="C")
        tracer = self._recording.tracer(sample, node if sample.size else None)
        tracer._is_writeable, tracer._storage.gpu = False, gpu_number
        return tracer

    def _require_recording(self) -> None:
        if self._recording.error is not None:
            raise self._recording.error
        if self._recording.is_abandoned:
            raise NotVectorisable

    def _node(self, array: Array) -> Node:
        if self._recording.is_abandoned:
            raise NotVectorisable
        is_ours = type(array) is Tracer and array._recording is self._recording
        node = as_node(array if is_ours else numpy.asarray(gpu.to_host(array)))
        for x in in_order([node], self._seen):
            if x.op is Op.INPUT and x.inputs and not x.detail.is_open:
                raise CompileError(
                    "vmap: the function uses an array that an earlier call under vmap stored "
                    "outside, where it stands for no example. Return such arrays instead."
                )
            self._seen.add(x)
        return node

    def _take_checks(self) -> list[Node]:
        """Remove and return the checks that were recorded for one row."""
        checks = self._recording.checks
        taken, checks[self._first_check :] = checks[self._first_check :], []
        return list(dict.fromkeys(taken))

    def _require(self, checks: Sequence[Node]) -> None:
        """Record checks that cover all rows, and test those whose values this trace computes."""
        recording = self._recording
        for check in checks:
            is_put_off = recording.estimates.may_estimate(check) or self._is_checked_outside(check)
            if not (is_put_off or self._value(check).all()):
                recording.abandon()
                raise NotVectorisable
            recording.require(check)
        self._first_check = len(recording.checks)

    def _is_checked_outside(self, check: Node) -> bool:
        """Whether an enclosing loop decides if `check` matters, as in a branch not taken."""
        return check.varies and any(x.is_loop for x in self._recording.subtraces[:-1])

    def _finish(self) -> None:
        """Extend the checks recorded for one row to all, and refuse stores that differ by row."""
        self._require([self._graph.stacked(check) for check in self._take_checks()])
        for storage in self._recording.storages:
            if storage.is_written and self._graph.differs(storage.node(self._recording)):
                self._placeholder.__index__()

    def _result(self, node: Node, sample: Array) -> Array:
        """Make the array that code outside receives for `node`, on the device of `sample`.

        A trace that may estimate gives the array the value of `sample`, repeated if necessary.
        """
        recording, number = self._recording, gpu.number_of(sample)
        if recording.estimates.may_estimate(node):
            value = numpy.broadcast_to(gpu.to_host(concrete(sample)), node.shape)
        else:
            value = self._value(node)
        value = numpy.array(value, order="C")
        if self._is_plain:
            return value if number is None else gpu.loaded["cupy"].asarray(value)
        tracer = recording.tracer(value, node)
        tracer._storage.gpu, tracer._storage.subtraces = number, recording.subtraces[:-1]
        return tracer

    def _value(self, root: Node) -> Array:
        values = self._recording.values
        for node in in_order([root], values):
            operands = [values[x] for x in node.inputs]
            if node.op is not Op.INPUT:
                value = _evaluate(self._recording, node, operands)
            else:  # the first row of an outer subtrace, or an input of the compiled step
                value = operands[0][0, ...] if operands else self._given(node)
            if value is None:
                self._recording.abandon()
                raise NotVectorisable
            values[node] = value
        return values[root]

    def _given(self, node: Node) -> Array:
        """Return the value that an input node had when the step began."""
        recording = self._recording
        source = next(source for source, x in recording.inputs.items() if x is node)
        if source.origin is Origin.KEY:
            return numpy.array(recording.keys[source.register :][: node.size], node.dtype)
        given = recording.registers[source.register]
        given = recording.undo_log.copies.get(id(given), given)
        return numpy.array(gpu.to_host(given), node.dtype)


@unobserved
def _evaluate(_: Recording, node: Node, operands: Sequence[Array]) -> Any:
    """Evaluate at full speed, since a loop of constants runs all its iterations here."""
    return evaluate(node, operands)

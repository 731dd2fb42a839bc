"""The tracing scope of `vmap`: traces array code for one example, and evaluates it for a batch.

The scope uses the compiler's tracers. Inside a compiled step it shares the step's recording, and
the batched nodes join the step's graph. Elsewhere the compiler's interpreter evaluates the batched
nodes, with one NumPy call for each.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array
from catenary._src.base.modes import modes
from catenary._src.base.tracing_hooks import tracing
from catenary._src.base.user_frames import user_line
from catenary._src.compiler.errors import CompileError
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Node, in_order
from catenary._src.compiler.ir.interpreter import evaluate
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.passes.batch import BatchGraph
from catenary._src.compiler.trace.gpu.devices import adopted
from catenary._src.compiler.trace.recording import Input, Origin, Recording
from catenary._src.compiler.trace.rules.registry import as_node, concrete
from catenary._src.compiler.trace.tracer import Tracer
from catenary._src.compiler.trace.undo_log import UndoLog, unwatched


class NotVectorisable(RuntimeError):
    """An example needs something that a trace cannot follow: initialisation, or a rare branch."""

    def __str__(self) -> str:
        return (
            "vmap: while differentiating, an example took a rare path that cannot be vectorised, "
            "as gradient_clip_norm does for a gradient that is not finite or lies exactly on its "
            "threshold. Loop over the examples instead."
        )


class _ExampleMarker:
    """The `detail` of an input node that stands for an example, in place of an argument index.

    Code that asks for the index needs one concrete value of an array that differs between examples,
    so `__index__` raises an error that says so.

    Attributes:
        is_open: Whether the example's scope is currently entered.
    """

    is_open = False

    def __index__(self) -> int:
        error = CompileError(
            f"vmap: {user_line()} needs one plain value of an array that differs between examples, "
            "to branch on it, convert it or store it outside, as batch normalisation does in "
            "training. Use F.where, or return the array."
        )
        recording: Any = tracing.current()
        if recording is not None:
            recording.fail(error)
        raise error


class _EagerRecording(Recording, threading.local):
    """The recording that `vmap` uses outside compiled steps.

    There is a single instance, because a backward pass combines tracers from different `vmap`
    calls. Its nodes must therefore be self-contained, and each outermost scope resets the
    recording.
    """

    has_escaped_tracers = True

    def __init__(self) -> None:
        super().__init__((), UndoLog(0))
        self.is_finished = True  # a tracer that leaked from a scope raises when it is used
        self._generator_state = b""

    def input(self, source: Input) -> Node:
        self.inputs[source] = Node(Op.INPUT, (), source.shape, source.dtype, _ExampleMarker())
        return self.inputs[source]

    def use_gpu(self, number: int | None) -> None:
        """Do nothing: `vmap` computes its results on the host and then copies them to the GPU."""

    def draw_key(self) -> Array:
        self._check_generator()
        key = super().draw_key()
        self._generator_state = _generator_state()
        return key

    def _check_generator(self) -> None:
        if not self.is_abandoned and _generator_state() != self._generator_state:
            raise shared_draws_error("numpy.random")

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        outer, modes.trace = modes.trace, self
        hidden = dict(vars(self))  # the state of an outer scope that `F.forget` has suspended
        _EagerRecording.__init__(self)
        self._generator_state = _generator_state()
        try:
            yield
            self._check_generator()
        finally:
            modes.trace = outer
            vars(self).update(hidden)


def shared_draws_error(generator: str) -> CompileError:
    return CompileError(
        f"vmap: the function draws from {generator}, which would give every example the same "
        "numbers. Use ct.random or F.dropout, or draw outside and map over the result."
    )


def _generator_state() -> bytes:
    state: Any = numpy.random.get_state(legacy=False)["state"]
    return b"".join(numpy.asarray(part).tobytes() for part in state.values())


_EAGER = _EagerRecording()
#: For each recording, a cache of the values of the nodes that have been evaluated.
_values: weakref.WeakKeyDictionary[Recording, weakref.WeakKeyDictionary[Node, Any]]
_values = weakref.WeakKeyDictionary()


class VmapScope:
    """The tracing scope of one `vmap` call. It implements `batching.Scope`.

    Args:
        size: The number of examples, at least 1.
    """

    def __init__(self, size: int) -> None:
        current: Any = tracing.current()
        is_shared = current is _EAGER or (current is not None and not current.is_abandoned)
        self.size = size
        self._recording: Recording = current if is_shared else _EAGER
        self._graph = BatchGraph(size)
        self._marker = _ExampleMarker()
        self._seen: set[Node] = set()
        self._values = _values.setdefault(self._recording, weakref.WeakKeyDictionary())
        self._is_plain = False  # whether results are plain arrays instead of tracers
        self._first_key = 0

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Enter the scope, to trace one example. Call the other methods only inside it."""
        recording, outer = self._recording, modes.vmap_scope
        current: Any = tracing.current()
        with contextlib.ExitStack() as stack:
            if self._marker.is_open:  # re-entered to find an earlier result's structural zeros
                stack.callback(vars(self).update, _is_plain=self._is_plain)
                stack.callback(setattr, self._marker, "is_open", True)
            if recording is current and (outer is not None or not recording.is_abandoned):
                self._is_plain = False
            elif recording is _EAGER and (current is None or current.is_abandoned):
                self._is_plain = True
                stack.enter_context(_EAGER.started())
            # The step fell back to eager mode, but these nodes are valid.
            elif recording is current:
                self._is_plain, recording.is_abandoned = True, False
                stack.callback(recording.abandon)
            else:
                raise NotVectorisable
            first_check, self._first_key = len(recording.checks), len(recording.keys)
            modes.vmap_scope, self._marker.is_open = self, True
            # Raise on a rare branch. Continuing eagerly would leave the first example's values in
            # any object that keeps state.
            stack.callback(setattr, recording, "on_rare_case", recording.on_rare_case)
            recording.on_rare_case = NotVectorisable
            try:
                yield
                self._check_all_examples(first_check)
            except Exception as error:
                if recording.error is None or recording.error is error:
                    raise
                raise recording.error from None  # NumPy replaced the original error with its own
            finally:
                modes.vmap_scope, self._marker.is_open = outer, False

    def lift(self, arrays: Sequence[Array]) -> list[Array]:
        if self._recording.is_abandoned or not any(type(x) is Tracer for x in arrays):
            return list(arrays)
        arrays = [adopted(self._recording, unwatched(x)) for x in arrays]
        return [self._recording.tracer(x, None) if type(x) is numpy.ndarray else x for x in arrays]

    def is_broken(self, condition: Array) -> bool:
        if self._recording.is_abandoned or type(condition) is not Tracer:
            return False
        return not self._value(self._graph.stacked(self._node(condition))).all()

    def example(self, batch: Array) -> Array:
        """Return a tracer that stands for any one row of `batch`."""
        whole = self._node(batch)
        first = numpy.array(gpu.to_host(concrete(batch)[0, ...]), order="C")
        node = Node(Op.INPUT, (whole,), first.shape, first.dtype, self._marker)
        self._graph.assign(node, whole)
        self._recording.examples.add(node)
        tracer = self._recording.tracer(first, node if first.size else None)
        tracer._is_writeable, tracer._storage.gpu = False, gpu.number_of(batch)
        return tracer

    def stacked(self, array: Array) -> Array:
        """Return the value of `array` for each example, stacked along a new first axis."""
        return self._result(self._graph.stacked(self._node(array)), array)

    def total(self, array: Array) -> Array:
        """Return the sum of `array` over the examples."""
        return self._result(self._graph.total(self._node(array)), array)

    def _node(self, array: Array) -> Node:
        if self._recording.is_abandoned:
            raise NotVectorisable
        self._split_keys()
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

    def _split_keys(self) -> None:
        """Give each example its own version of the random keys that were drawn in the scope."""
        recording = self._recording
        for number in range(self._first_key, len(recording.keys)):
            key = recording.inputs[Input(Origin.KEY, number, (1,), numpy.dtype(numpy.uint64))]
            self._values[key] = numpy.array([recording.keys[number]], numpy.uint64)
            counter = build.cast(build.reshape(build.iota(self.size), (self.size, 1)), key.dtype)
            z = build.apply(Op.ADD, key, build.apply(Op.MULTIPLY, counter, 0xD1342543DE82EF95))
            # Mix the bits, so nested scopes get distinct keys.
            for multiplier in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
                z = build.apply(Op.BITWISE_XOR, z, build.apply(Op.RIGHT_SHIFT, z, 31))
                z = build.apply(Op.MULTIPLY, z, multiplier)
            self._graph.assign(key, z)
        self._first_key = len(recording.keys)

    def _check_all_examples(self, first_check: int) -> None:
        """Extend the checks recorded for one example to all, and refuse per-example stores."""
        recording = self._recording
        if recording.error is not None:
            raise recording.error
        if recording.is_abandoned:
            raise NotVectorisable
        self._split_keys()
        checks, recording.checks[first_check:] = recording.checks[first_check:], []
        for check in map(self._graph.stacked, dict.fromkeys(checks)):
            if not self._value(check).all():
                recording.abandon()
                raise NotVectorisable
            recording.require(check)
        for storage in recording.storages:
            if storage.is_written and self._graph.differs(storage.node(recording)):
                self._marker.__index__()

    def _result(self, node: Node, like: Array) -> Array:
        value = numpy.array(self._value(node), order="C")
        number = gpu.number_of(like)
        if self._is_plain:
            return value if number is None else gpu.loaded["cupy"].asarray(value)
        tracer = self._recording.tracer(value, node)
        tracer._storage.gpu = number
        return tracer

    def _value(self, root: Node) -> Array:
        values = self._values
        for node in in_order([root], values):
            operands = [values[x] for x in node.inputs]
            if node.op is not Op.INPUT:
                value = evaluate(node, operands)
            else:  # the first example of an outer scope, or an input of the compiled step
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
            return numpy.array([recording.keys[source.register]], node.dtype)
        given = recording.registers[source.register]
        given = recording.undo_log.copies.get(id(given), given)
        return numpy.array(gpu.to_host(given), node.dtype)

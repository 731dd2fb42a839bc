"""The recording that a subtrace uses outside compiled steps."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.modes import using_modes
from catenary._src.compiler.errors import CompileError
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.trace.recording import Input, Recording
from catenary._src.compiler.trace.state import State
from catenary._src.compiler.trace.subtrace.placeholder import Placeholder
from catenary._src.compiler.trace.undo_log import UndoLog

_values: weakref.WeakKeyDictionary[Node, Any] = weakref.WeakKeyDictionary()


class _EagerRecording(Recording, threading.local):
    """A recording whose nodes are only ever interpreted.

    There is a single instance, because a backward pass combines tracers from different `vmap`
    calls. Its nodes must therefore be self-contained, and each outermost subtrace resets the
    recording.
    """

    is_eager = True

    def __init__(self) -> None:
        super().__init__((), UndoLog(0))
        self.finish()  # until it is `started`
        self.values = _values
        self._generator_state = b""

    def input(self, source: Input) -> Node:
        """Make the node for the newest random keys, which are the only kind of input here."""
        node = Node(Op.INPUT, (), source.shape, source.dtype, Placeholder("vmap"))
        self.values[node] = numpy.array(self.keys[source.register :], source.dtype)
        return node

    def use_gpu(self, number: int | None) -> None:
        """Do nothing: results are computed on the host and then copied to the GPU."""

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
        hidden = dict(vars(self))  # the state of an outer subtrace that `F.forget` has suspended
        _EagerRecording.__init__(self)
        self.state, self._generator_state = State.RECORDING, _generator_state()
        try:
            with using_modes(trace=self):
                yield
            self._check_generator()
        finally:
            vars(self).update(hidden)


def shared_draws_error(generator: str) -> CompileError:
    return CompileError(
        f"vmap: the function draws from {generator}, which would give every example the same "
        "numbers. Use ct.random or F.dropout, or draw outside and map over the result."
    )


def _generator_state() -> bytes:
    state: Any = numpy.random.get_state(legacy=False)["state"]
    return b"".join(numpy.asarray(part).tobytes() for part in state.values())


EAGER = _EagerRecording()

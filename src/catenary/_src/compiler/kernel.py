"""Eager kernels: compiling a single array function, with no guards, for use outside a step.

`base/tracing_hooks/native.py` decides when a function is worth compiling.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from catenary._src.base.modes import modes
from catenary._src.base.tracing_hooks.native import Declined, StaleCode, listed
from catenary._src.compiler.cpu import target
from catenary._src.compiler.cpu.program import Program
from catenary._src.compiler.cpu.runtime.compilation import Compilation
from catenary._src.compiler.errors import CompileError, UnsafeInputs
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.passes.exact import rounds_as_numpy
from catenary._src.compiler.passes.pipeline import optimize
from catenary._src.compiler.trace.recording import Changed, Origin, Recording
from catenary._src.compiler.trace.undo_log import UndoLog


class EagerKernel:
    """The native program of one array function, for one signature of inputs.

    Args:
        function: Takes a list of arrays and numbers, and returns an array or a list of arrays.
        inputs: An example of that list, which fixes the shapes and dtypes.
        reorders: Whether the result may be rounded differently from NumPy's.

    Attributes:
        bytes_held: The size of the buffers that the program keeps between calls.

    Raises:
        Declined: The function cannot be traced, or would round differently when `reorders` is
            false.
    """

    def __init__(
        self, function: Callable[[list[Any]], Any], inputs: Sequence[Any], reorders: bool
    ) -> None:
        recording, graph, self._gives_list = _trace(function, inputs)
        self._prepare = recording.host.compile()
        self._sources = [
            (register, numpy.zeros(shape, dtype) if origin is Origin.NUMBER else None)
            for origin, register, shape, dtype in recording.inputs
        ]
        if not (reorders or rounds_as_numpy(graph)):
            raise Declined
        self._program = Program(Compilation(optimize(graph), target.current()))
        self._lock = threading.Lock()
        interface = self._program.interface
        self.bytes_held = interface.arena_bytes + interface.scratch_bytes

    def run(self, inputs: list[Any]) -> Any:
        """Compute `function(inputs)` natively, or raise `Declined`. A lock serialises threads."""
        with self._lock:
            try:
                registers = (*inputs, *self._prepare(tuple(inputs)))
                arrays = []
                for register, number in self._sources:
                    if number is not None:
                        number[()] = registers[register]
                    arrays.append(registers[register] if number is None else number)
                outputs = self._program.run(arrays)
            except Changed as error:
                raise StaleCode from error
            except (UnsafeInputs, ArithmeticError, ValueError, TypeError) as error:
                raise Declined from error  # the NumPy fallback reports any real error
            finally:
                self._program.binding.forget()  # the kernel must not keep arrays alive
        assert outputs is not None
        return outputs if self._gives_list else next(iter(outputs), None)


def _trace(
    function: Callable[[list[Any]], Any], inputs: Sequence[Any]
) -> tuple[Recording, Graph, bool]:
    """Trace `function` on arrays of zeros, so that the caller's arrays are not written.

    Returns:
        The recording, the graph, and whether the function returns a list.
    """
    given = [numpy.zeros(x.shape, x.dtype) if type(x) is numpy.ndarray else x for x in inputs]
    recording = Recording(tuple(given), UndoLog(0))
    stand_ins = [
        recording.stand_in(i, Origin.DATA) if type(x) is numpy.ndarray else recording.number(i)
        for i, x in enumerate(given)
    ]
    modes.trace = recording
    try:
        with numpy.errstate(all="ignore"):
            result = function(stand_ins)
        outputs = tuple(y._node() for y in listed(result))
        return recording, Graph(outputs, recording.stores()), type(result) is list
    except CompileError as error:
        raise Declined from error
    finally:
        modes.trace = None
        recording.finish()

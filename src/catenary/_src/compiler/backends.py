"""The interface of a back end, and the choice of one for a traced graph.

A back end is a `Builder`, which turns one graph into a `Program`. `capture` knows only these two.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Protocol

from catenary._src.base.arrays import Array
from catenary._src.compiler import errors
from catenary._src.compiler.cuda import program as cuda
from catenary._src.compiler.cuda.program import Placement as Placement
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.passes.pipeline import optimize

#: Why native code is unavailable in this process, or "" if LLVM loads.
LOAD_FAILURE = ""
try:
    from catenary._src.compiler.cpu import program as cpu
    from catenary._src.compiler.cpu import target
    from catenary._src.compiler.cpu.runtime import arenas
    from catenary._src.compiler.cpu.runtime.compilation import Compilation
except errors.NATIVE_FAILURES as error:
    LOAD_FAILURE = errors.describe_obstacle(error)


class Program(Protocol):
    """A loaded native step, with the same results as the interpreter. Calls must not overlap."""

    @property
    def graph(self) -> Graph:
        """The optimised graph."""

    @property
    def placement(self) -> Placement | None:
        """Where the inputs and outputs are, or None if the program runs on the CPU."""

    def run(self, inputs: Sequence[Array]) -> list[Array] | None:
        """Return the outputs, or None, with no input written, if a check fails.

        Raises:
            UnsafeInputs: The arrays overlap, or one that the program writes to is read-only.
        """


class Builder(Protocol):
    """A back end's work on one graph. Each method may raise `NoNativeCode`."""

    @property
    def graph(self) -> Graph:
        """The optimised graph. Two equal ones with one placement can share a program."""

    def begin(self) -> None:
        """Do the work that must come before `in_background`. Calling this is optional."""

    def in_background(self) -> contextlib.AbstractContextManager[None]:
        """Return a context during which the build may go on in another thread."""

    def finish(self) -> Program:
        """Do the remaining work, and load the program."""


class _CpuBuilder:
    def __init__(self, source: Graph) -> None:
        self._compilation = Compilation(source, target.current(), is_optimized=False)

    @property
    def graph(self) -> Graph:
        return self._compilation.graph

    def begin(self) -> None:
        self._compilation.begin()

    def in_background(self) -> contextlib.AbstractContextManager[None]:
        return self._compilation.meanwhile()

    def finish(self) -> Program:
        return cpu.Program(self._compilation)


class _CudaBuilder:
    def __init__(self, source: Graph, placement: Placement) -> None:
        self._source, self._placement = source, placement

    @functools.cached_property
    def graph(self) -> Graph:
        return optimize(self._source)

    def begin(self) -> None:
        """Do nothing, since NVRTC does not run in the background."""

    def in_background(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def finish(self) -> Program:
        return cuda.Program(self.graph, self._placement)


def builder_for(source: Graph, placement: Placement | None) -> Builder:
    """Choose the back end for a traced graph, by where its arrays are."""
    return _CpuBuilder(source) if placement is None else _CudaBuilder(source, placement)


def release_working_memory(program: Program | None) -> None:
    """Free what `program` needs only during a call, to make room for a trace or an eager call."""
    if program is not None and program.placement is None:
        arenas.release()

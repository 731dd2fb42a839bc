"""Run a compiled graph on the CPU: own its memory, bind its arrays and call its native code."""

import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.modes import modes
from catenary._src.compiler import profiling
from catenary._src.compiler.cpu import plan as table
from catenary._src.compiler.cpu.codegen import module
from catenary._src.compiler.cpu.runtime import arenas, jit, pool
from catenary._src.compiler.cpu.runtime.binding import Binding, address_of
from catenary._src.compiler.cpu.runtime.compilation import Compilation
from catenary._src.compiler.cpu.runtime.timing import Clocks
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.schedule.kernels import Access, Callback

_Step = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_Callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int64)


class Program:
    """A loaded native step, with the same results as `interpret`. Calls must not overlap."""

    placement = None  # only a GPU program has a placement

    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation
        self.interface = interface = compilation.begin()
        self._libraries: list[jit.Library] = []
        self._step = self._load(compilation)
        pool.load()  # link now, so that `run` cannot fail for lack of native code
        self._table = (ctypes.c_uint64 * interface.places)()
        is_large = interface.arena_bytes >= arenas.LARGE_BYTES
        self._shared = arenas.shared() if is_large else None
        self._use_arena(arenas.allocate(0 if is_large else interface.arena_bytes))
        self._scratch, self._workers = None, 0
        self._interruptions: list[BaseException] = []
        self._constants = []
        for contents, place in interface.constants:
            self._constants.append(numpy.frombuffer(contents, numpy.uint8).copy())
            self._table[place] = address_of(self._constants[-1])
        self.binding = Binding(self._table, interface.inputs)

    @property
    def graph(self) -> Graph:
        """The optimised graph."""
        return self._compilation.graph

    @property
    def plan(self) -> table.CpuPlan:
        return self._compilation.plan

    def _use_arena(self, arena: Array) -> None:
        self._arena, self._table[table.ARENA] = arena, address_of(arena)
        self._temporaries: dict[tuple[Access, bool], Array] = {}  # cached for callbacks

    def _load(self, compilation: Compilation) -> Callable[[Any], int]:
        self._libraries.append(compilation.load())
        return _Step(self._libraries[-1].address(module.ENTRY))

    @functools.cached_property
    def _timed_step(self) -> Callable[[Any], int]:
        timed = Compilation(self.graph, self._compilation.target, timed=True)
        assert timed.begin() == self.interface  # both versions use the same address table
        return self._load(timed)

    def _run_timed(self, counters: profiling.CountersByProgram) -> int:
        step, clocks = self._timed_step, counters.get(self)
        if not isinstance(clocks, Clocks):
            clocks = counters[self] = Clocks(self.graph, self.plan)
        self._table[table.CLOCKS] = address_of(clocks.ticks)
        began = time.perf_counter()
        finished = step(self._table)
        clocks.seconds += time.perf_counter() - began
        clocks.calls += 1
        return finished

    def run(self, inputs: Sequence[Array]) -> list[Array] | None:
        """Run the step and return its outputs, or None, with no input written, if a check fails."""
        if self._shared is None:
            return self._run(inputs)
        empty = self._arena
        arena = self._shared.take(self.interface.arena_bytes, self.interface.is_sparse)
        try:
            self._use_arena(arena)
            return self._run(inputs)
        finally:
            self._use_arena(empty)
            self._shared.idle.append(arena)

    def _run(self, inputs: Sequence[Array]) -> list[Array] | None:
        addresses, interface = self._table, self.interface
        copies = self.binding.bind(inputs)
        outputs = [numpy.empty(node.shape, node.dtype) for node in self._compilation.source.outputs]
        for number, place in interface.outputs:
            addresses[place] = address_of(outputs[number])
        if interface.calls_back:
            callback = _Callback(self._call_back)
            addresses[table.CALLBACK] = ctypes.cast(callback, ctypes.c_void_p).value or 0
        with pool.lease(pool.thread_count()) as lease:
            if lease.workers > self._workers:
                self._scratch = arenas.allocate(lease.workers * interface.scratch_bytes)
                addresses[table.SCRATCH], self._workers = address_of(self._scratch), lease.workers
            addresses[table.POOL], addresses[table.PARALLEL_FOR] = lease.pool, lease.parallel_for
            counters = modes.profile_counters
            finished = self._step(addresses) if counters is None else self._run_timed(counters)
        if self._interruptions:
            raise self._interruptions.pop()
        if not finished:
            return None
        for original, copy, is_written in copies:
            if is_written:
                original[...] = copy
        return outputs

    @functools.cached_property
    def _callbacks(self) -> dict[int, tuple[table.CpuPlan, Callback]]:
        numbered = enumerate(self.plan.walk())
        return {i: (plan, x) for i, (plan, x) in numbered if isinstance(x, Callback)}

    def _call_back(self, addresses: Any, number: int) -> int:
        """Run kernel `number`, a callback, and return whether it succeeded.

        `addresses` is the address table of the step, or of the loop that holds the callback.
        """
        plan, kernel = self._callbacks[number]
        array = functools.partial(self._array, plan, addresses)
        succeeded = False
        try:
            results = kernel.call([array(access, False) for access in kernel.reads])
            if results is not None:
                for access, result in zip(kernel.writes, results, strict=True):
                    array(access, True)[...] = result
                succeeded = True
        except BaseException as error:  # `run` re-raises it: native code cannot unwind
            self._interruptions.append(error)
        return succeeded

    def _array(
        self, plan: table.CpuPlan, addresses: Any, access: Access, is_writeable: bool
    ) -> Array:
        """Return a NumPy view of the memory that `access` refers to."""
        if (known := self._temporaries.get((access, is_writeable))) is not None:
            return known.view()
        buffer = access.buffer
        if buffer in plan.external:
            start = addresses[plan.external[buffer]]
        else:
            start = addresses[table.ARENA] + plan.shared[buffer]
        memory = (ctypes.c_char * buffer.nbytes).from_address(start)
        vars(memory)["arena"] = self._arena  # which a callback's traceback must keep alive
        array = access.view.of_array(numpy.frombuffer(memoryview(memory), buffer.dtype))
        if not is_writeable:
            array.flags.writeable = False
        if buffer not in plan.external:
            self._temporaries[access, is_writeable] = array.view()
        return array

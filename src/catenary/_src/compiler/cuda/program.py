"""Run a compiled graph on a GPU: own its memory, bind its arrays and queue its launches."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array
from catenary._src.compiler.cuda import driver
from catenary._src.compiler.cuda.codegen.products import BlasCall
from catenary._src.compiler.cuda.plan import Launch, PlacedWork, make_plan
from catenary._src.compiler.errors import UnsafeInputs
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.schedule.kernels import Buffer, Callback, Kernel, Repeat
from catenary._src.compiler.schedule.memory import padded

_ADDRESS_BYTES = 8


class Placement(NamedTuple):
    """The GPU's number, and the indices of the inputs and outputs that stay on the host."""

    device: int
    host_inputs: frozenset[int] = frozenset()
    host_outputs: frozenset[int] = frozenset()


class _CallbackFailed(Exception):
    pass


class Program:
    """An optimised graph on a GPU, with the results of `interpret`. Calls must not overlap.

    All transfers between host and device use one staging buffer. It holds the address table, the
    host inputs, the result of the checks and the host outputs, in that order. A call uploads the
    *front*: the table and the inputs. It synchronises only to download the *back*: the written
    inputs, that result and the outputs. If the back is empty, the call is asynchronous.

    Calls may use any streams. An event marks the end of the latest work on the program's memory.
    The next call waits for that event, and so does freeing the memory.
    """

    def __init__(self, graph: Graph, placement: Placement) -> None:
        self.graph, self.placement = graph, placement
        self.plan = make_plan(graph)
        self._cupy = gpu.load_cupy()
        self._device = self._cupy.cuda.Device(placement.device)
        with self._device, gpu.MemoryErrors():
            self._module = gpu.with_retry(driver.load, self.plan.source)
            self._lay_out()
            self._actions = gpu.with_retry(self._prepare, self.plan.steps)
            self._finished = self._cupy.cuda.Event(disable_timing=True)
            self._finished.record()
        kept = self._staging, self._arena, self._constants, self._module, self._actions
        weakref.finalize(self, _release, self._finished, kept).atexit = False

    def _lay_out(self) -> None:
        """Allocate the staging buffer, the arena and the constants, and record their addresses."""
        plan, placement, cupy = self.plan, self.placement, self._cupy
        stored = {target for target, _ in self.graph.stores}
        buffers = list(dict.fromkeys(x.buffer for x in plan.operands))
        number = {buffer: i for i, buffer in enumerate(buffers)}
        #: (input number, buffer number, is written) for each input on the device, and (output
        #: number, buffer number) for each output on the device.
        self._inputs: list[tuple[int, int, bool]] = []
        self._outputs: list[tuple[int, int]] = []
        read, written, fetched = (list[Buffer]() for _ in range(3))
        constants = []
        for i, buffer in enumerate(buffers):
            source = buffer.source
            if buffer is plan.checks_passed or buffer.output in placement.host_outputs:
                fetched.append(buffer)
            elif buffer.output is not None:
                self._outputs.append((buffer.output, i))
            elif source is not None and source.op is Op.CONSTANT:
                constants.append((i, cupy.asarray(source.value)))
            elif source is not None and source.op is Op.INPUT:
                if source.detail in placement.host_inputs:
                    (written if source in stored else read).append(buffer)
                else:
                    self._inputs.append((source.detail, i, source in stored))

        staged = [*read, *written, *fetched]
        table_bytes = _ADDRESS_BYTES * len(plan.operands)
        starts = list(itertools.accumulate(map(padded, [table_bytes, *(b.nbytes for b in staged)])))
        host_copy = numpy.zeros(starts[-1], numpy.uint8)
        self._table = host_copy[:table_bytes].view(numpy.int64)
        self._staging = cupy.empty(host_copy.size, numpy.uint8)
        self._arena = cupy.empty(plan.arena_bytes, numpy.uint8)
        front, back = slice(starts[len(read) + len(written)]), slice(starts[len(read)], None)
        self._front, self._back = (
            (self._staging[front], host_copy[front]),
            (self._staging[back], host_copy[back]),
        )
        self._constants = [array for _, array in constants]
        # The previous inputs, or their copies.
        self._bound: list[Array] = [None] * len(self._inputs)
        self._spans = [(0, 0, False)] * len(self._inputs)

        self._bases = numpy.zeros(len(buffers), numpy.int64)  # stays 0 for a counter buffer
        slots = {}
        for buffer, start in zip(staged, starts, strict=False):
            self._bases[number[buffer]] = self._staging.data.ptr + start
            slots[buffer] = host_copy[start : start + buffer.nbytes].view(buffer.dtype)
        for buffer, start in plan.offsets.items():
            self._bases[number[buffer]] = self._arena.data.ptr + start
        for i, array in constants:
            self._bases[i] = array.data.ptr
        self._owners = numpy.array([number[x.buffer] for x in plan.operands], numpy.intp)
        self._offsets = numpy.array(
            [view.offset * (1 if b.is_counter else b.dtype.itemsize) for b, view in plan.operands],
            numpy.int64,
        )
        self._checks_passed = slots[plan.checks_passed] if plan.checks_passed else None
        self._sent = [
            (b.source.detail, slots[b].reshape(b.source.shape), b.source in stored)
            for b in (*read, *written)
            if b.source is not None
        ]
        self._received = [(b.output, slots[b]) for b in fetched if b.output is not None]

    def _prepare(self, steps: list[PlacedWork]) -> list[Callable[[], None]]:
        """Turn `steps` into callables, merging consecutive launches into one CUDA graph."""
        actions: list[Callable[[], None]] = []
        launches: list[tuple[Launch, int]] = []
        for work, first in steps:
            if isinstance(work, Launch):
                launches.append((work, self._staging.data.ptr + _ADDRESS_BYTES * first))
                continue
            if launches:
                actions.append(self._launcher(launches))
                launches = []
            if isinstance(work, BlasCall):
                addresses = self._table[first : first + 3]
                actions.append(functools.partial(_multiply, driver.multiplication(work), addresses))
            elif isinstance(work, Repeat):
                body = Program(work.loop.body, Placement(self.placement.device))
                actions.append(functools.partial(_repeat, work, body, self._table[first:]))
            else:
                actions.append(functools.partial(_call_back, work, self._table[first:]))
        return [*actions, self._launcher(launches)] if launches else actions

    def _launcher(self, launches: list[tuple[Launch, int]]) -> Callable[[], None]:
        """Capture `launches`. The launcher retries, since a graph's first launch allocates."""
        return functools.partial(gpu.with_retry, driver.capture(self._module, launches))

    def run(self, inputs: Sequence[Array]) -> list[Array] | None:
        """Run the step and return its outputs, or None, with no input written, if a check fails."""
        with self._device, gpu.MemoryErrors():
            stream = self._cupy.cuda.get_current_stream()
            stream.wait_event(self._finished)
            try:
                return self._run(inputs)
            finally:
                self._finished.record(stream)

    def _run(self, inputs: Sequence[Array]) -> list[Array] | None:
        """Run the actions. Only the last writes inputs, so running out of memory writes none."""
        copies = self._bind(inputs)
        on_host = self.placement.host_outputs
        outputs = [
            (numpy if number in on_host else self._cupy).empty(node.shape, node.dtype)
            for number, node in enumerate(self.graph.outputs)
        ]
        for number, buffer in self._outputs:
            self._bases[buffer] = outputs[number].data.ptr
        numpy.add(self._bases[self._owners], self._offsets, out=self._table)
        self._front[0].set(self._front[1])
        try:
            for action in self._actions:
                action()
        except _CallbackFailed:
            return None
        if self._back[1].size:
            self._back[0].get(out=self._back[1])
        if self._checks_passed is not None and not self._checks_passed[0]:
            return None
        for original, copy in copies:
            if original is not None:
                original[...] = copy
        for number, slot in self._received:
            outputs[number][...] = slot.reshape(outputs[number].shape)
        return outputs

    def _bind(self, inputs: Sequence[Array]) -> list[tuple[Array | None, Array]]:
        """Record the inputs' addresses, copy strided and host inputs, and check for aliasing.

        Returns:
            `(original, copy)` for each copy, where `original` is the array to write back to, or
            None if the step only reads the input.
        """
        copies = []
        for i, (number, buffer, is_written) in enumerate(self._inputs):
            if (array := inputs[number]) is self._bound[i]:
                continue
            if array.device.id != self.placement.device:
                raise UnsafeInputs("its arrays are on different GPUs")
            self._bound[i], self._spans[i] = None, (*gpu.byte_bounds(array), is_written)
            if not array.flags.c_contiguous:
                copies.append((array if is_written else None, array := array.copy()))
            self._bound[i], self._bases[buffer] = array, array.data.ptr
        _require_apart(self._spans)
        for original, copy in copies:
            if original is not None:  # load the write-back kernel now, while a failure is harmless
                original[...] = copy
        for number, slot, is_written in self._sent:
            slot[...] = inputs[number]
            if is_written:
                if not inputs[number].flags.writeable:
                    raise UnsafeInputs("an array that it writes to is read-only")
                copies.append((inputs[number], slot))
        if any(is_written for _, _, is_written in self._sent):
            bounds = numpy.lib.array_utils.byte_bounds
            _require_apart((*bounds(inputs[n]), is_written) for n, _, is_written in self._sent)
        return copies


def _release(finished: Any, kept: object) -> None:
    """Keep a collected program's memory and code (`kept`) alive until its last call finishes.

    CuPy's pool hands a freed block straight to new work on the stream that allocated it, and that
    work would not wait for a call that is queued on another stream.
    """
    finished.synchronize()


def _require_apart(spans: Iterable[tuple[int, int, bool]]) -> None:
    if gpu.overlap(spans):
        raise UnsafeInputs("an array that it writes to shares memory with another")


def _multiply(function: Callable[[int, int, int], None], addresses: Array) -> None:
    gpu.with_retry(function, *addresses.tolist())


def _operands(kernel: Kernel, addresses: Array) -> list[Array]:
    """The kernel's reads and then its writes, which are dense, and start at `addresses`."""
    return [
        gpu.array_at(address, view.shape, buffer.dtype)
        for (buffer, view), address in zip(kernel.accesses, addresses, strict=False)
    ]


def _repeat(kernel: Repeat, body: Program, addresses: Array) -> None:
    """Drive a loop from the host. Only its trip count and its condition leave the GPU."""
    arrays = _operands(kernel, addresses)
    results = kernel.loop.run(arrays[: len(kernel.reads)], body.run, gpu.load_cupy())
    if results is None:
        raise _CallbackFailed
    for array, result in zip(arrays[len(kernel.reads) :], results, strict=True):
        array[...] = result


def _call_back(kernel: Callback, addresses: Array) -> None:
    """Run a NumPy function on the host."""
    arrays = _operands(kernel, addresses)
    results = kernel.call([array.get() for array in arrays[: len(kernel.reads)]])
    if results is None:
        raise _CallbackFailed
    for array, result in zip(arrays[len(kernel.reads) :], results, strict=True):
        if array.size:
            array.set(result)

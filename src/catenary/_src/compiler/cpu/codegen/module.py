"""Emit a step's LLVM module: the entry point, and a function for each parallel stage and kernel."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy
from llvmlite import ir

from catenary._src.compiler.cpu import plan as table
from catenary._src.compiler.cpu.codegen.emitter import (
    BIT,
    BYTE,
    I64,
    POINTER,
    VOID,
    Emitter,
    Index,
    Value,
    i64,
)
from catenary._src.compiler.cpu.codegen.indexing import emit_indexing
from catenary._src.compiler.cpu.codegen.loops import emit_loop
from catenary._src.compiler.cpu.codegen.outlining import in_pieces, stop_if_zero
from catenary._src.compiler.cpu.codegen.repeats import RepeatWriter
from catenary._src.compiler.cpu.codegen.stage_table import StageTable, kernel_form
from catenary._src.compiler.cpu.gemm.gemm import emit_gemm, geometry_of
from catenary._src.compiler.cpu.gemm.microkernels import emit_microkernel
from catenary._src.compiler.cpu.gemm.products import Gemm
from catenary._src.compiler.cpu.plan import CpuPlan, PlannedRepeat
from catenary._src.compiler.cpu.target import Target
from catenary._src.compiler.cpu.tiling.nest import nest_of
from catenary._src.compiler.cpu.tiling.rows import rows_of
from catenary._src.compiler.cpu.tiling.strips import Run, rows_held
from catenary._src.compiler.cpu.tiling.tiles import Stage
from catenary._src.compiler.cpu.winograd.convolutions import Convolution
from catenary._src.compiler.cpu.winograd.direct import Subroutines
from catenary._src.compiler.cpu.winograd.winograd import emit_convolution
from catenary._src.compiler.schedule.kernels import (
    Access,
    Buffer,
    Callback,
    FusedLoop,
    Gate,
    Kernel,
)

#: The entry point, `i64 step(ptr table)`. It returns 1 on completion, or 0 if a check or callback
#: failed, which happens before any store to an input.
ENTRY = "step"
#: A plan with this many stages runs them from a `StageTable`.
TABLED_STAGES = 128

_BYTES = numpy.dtype(numpy.uint8)
_ADDRESSES = numpy.dtype(numpy.uint64)


def module_text(plan: CpuPlan, target: Target, timed: bool = False) -> str:
    """Return the LLVM IR of a planned step.

    With `timed`, the code accumulates cycle counts in the `CLOCKS` array. Each worker has a row,
    with a column for each kernel in plan order. The last column of row 0 counts the whole step.
    """
    return str(_ModuleWriter(plan, target, timed).write())


class _Span(NamedTuple):
    """The range of rows that kernels are called on: a tile, or a strip of a tile.

    Attributes:
        row: The index of the first row within the stage.
        inner: The index of the first row within the tile.
        is_first: Whether the span is the first of its group of tiles.
    """

    group: Index
    worker: Index
    row: Index
    inner: Index
    count: Index
    is_first: Value


class _ModuleWriter:
    def __init__(self, plan: CpuPlan, target: Target, timed: bool) -> None:
        self.plan, self.target, self.timed = plan, target, timed
        self.numbers = {kernel: i for i, kernel in enumerate(plan.kernels)}
        self.module, self.indexing = ir.Module(), dict[Hashable, Value]()
        self.rows_held = functools.cache(lambda stage: rows_held(stage.runs, stage.tile))
        self.loop = functools.cache(functools.partial(emit_loop, self.module, target))
        microkernel = functools.cache(functools.partial(emit_microkernel, self.module, target))
        self.gemm = functools.cache(functools.partial(emit_gemm, self.module, target, microkernel))
        subroutines = Subroutines(self.module, self.loop, self.gemm)
        self.convolution = functools.cache(functools.partial(emit_convolution, subroutines))

    def write(self) -> Value:
        code = Emitter(self.module, self.target, ENTRY, [POINTER], I64)
        code.function.linkage = ""
        with self.timing(code, 0, len(self.numbers)):
            self.run_stages(code)
        code.builder.ret(i64(1))
        return self.module

    def body(self) -> Value:
        """Emit the plan of a loop's body as a function like `ENTRY`."""
        code = Emitter(self.module, self.target, "body", [POINTER], I64)
        self.run_stages(code)
        code.builder.ret(i64(1))
        return code.function

    def run_stages(self, code: Emitter) -> None:
        def is_tabled(stage: Stage) -> bool:
            stops = isinstance(stage.kernels[0], Gate | Callback | PlannedRepeat)
            return len(self.plan.stages) >= TABLED_STAGES and not (stops or self.timed)

        def run_piece(code: Emitter, runs: Sequence[list[Stage]]) -> None:
            for stages in runs:
                if is_tabled(stages[0]):
                    shared.run(code, stages)
                else:
                    self.run(code, stages[0])

        shared, runs = StageTable(self.plan, self.stage_function), list[list[Stage]]()
        for is_table, group in itertools.groupby(self.plan.stages, is_tabled):
            stages = list(group)
            runs += [stages] if is_table else [[stage] for stage in stages]
        in_pieces(code, runs, run_piece, weight=lambda stages: len(stages[0].kernels))

    def stage_function(self, stage: Stage, plan: CpuPlan) -> Value:
        """Emit `void(ptr table)`, which runs `stage` with its buffers where `plan` says."""
        inner, code = copy.copy(self), Emitter(self.module, self.target, "shared", [POINTER])
        inner.plan = plan
        inner.run(code, stage)
        return code.finish()

    def run_repeat(self, code: Emitter, kernel: PlannedRepeat) -> None:
        inner = copy.copy(self)  # it shares the module and the functions emitted so far
        inner.plan = kernel.body
        loop = RepeatWriter(code, kernel, functools.partial(self.start, code))
        if kernel.groups == 1:
            body = inner.body()
            loop.finish(
                loop.iterate(0, lambda entries: stop_if_zero(code, code.call(body, entries)))
            )
            return
        body = inner.task(kernel.body.stages[0])
        task = Emitter(self.module, self.target, "rows", [POINTER, I64, I64])
        _, group, worker = task.arguments
        rows = RepeatWriter(task, kernel, functools.partial(self.start, task))
        rows.iterate(group, lambda entries: task.call(body, entries, group, worker))
        _in_parallel(code, task.finish(), kernel.groups)
        loop.finish(loop.trips)

    def run(self, code: Emitter, stage: Stage) -> None:
        (addresses,) = code.arguments
        match stage.kernels[0]:
            case Gate(reads=checks):
                in_pieces(code, checks, self.test_checks)
            case Callback() as callback:
                number = self.numbers[callback]
                with self.timing(code, 0, number):
                    succeeded = _call_entry(code, table.CALLBACK, I64, addresses, i64(number))
                    stop_if_zero(code, succeeded)
            case PlannedRepeat() as kernel:
                self.run_repeat(code, kernel)
            case _ if stage.groups == 1:
                self.run_group(code, stage, 0, 0)
            case _:
                _in_parallel(code, self.task(stage), stage.groups)

    def test_checks(self, code: Emitter, checks: Sequence[Access]) -> None:
        for buffer, view in checks:
            pointer = code.advance(self.start(code, buffer), _BYTES, view.offset)
            stop_if_zero(code, code.builder.load(pointer, typ=BYTE))

    @contextlib.contextmanager
    def timing(self, code: Emitter, worker: Index, number: int) -> Iterator[None]:
        if not self.timed:
            yield
            return
        builder = code.builder
        began = code.intrinsic("llvm.readcyclecounter", I64)
        yield
        ticks = builder.sub(code.intrinsic("llvm.readcyclecounter", I64), began)
        row = code.advance(_entry(code, table.CLOCKS), _ADDRESSES, worker, len(self.numbers) + 1)
        clock = code.advance(row, _ADDRESSES, number)
        builder.store(builder.add(builder.load(clock, typ=I64), ticks), clock)

    def start(self, code: Emitter, buffer: Buffer) -> Value:
        """Emit the base address of a buffer that is not local to a tile."""
        if buffer.is_counter:
            return i64(0)
        if buffer in self.plan.external:
            return _entry(code, self.plan.external[buffer])
        return code.advance(_entry(code, table.ARENA), _BYTES, self.plan.shared[buffer])

    def task(self, stage: Stage) -> Value:
        """Emit `void(ptr table, i64 group, i64 worker)`, which runs one group of tiles."""
        code = Emitter(self.module, self.target, "stage", [POINTER, I64, I64])
        self.run_group(code, stage, *code.arguments[1:])
        return code.finish()

    def run_group(self, code: Emitter, stage: Stage, group: Index, worker: Index) -> None:
        builder = code.builder
        first: Index = 0
        last: Index = stage.tiles
        if stage.groups > 1:
            ends = (
                code.times(group, stage.tiles),
                code.times(builder.add(group, i64(1)), stage.tiles),
            )
            first, last = (builder.udiv(end, i64(stage.groups)) for end in ends)

        def run_tile(tile: Index, _: object) -> None:
            row, count = code.times(tile, stage.tile), stage.tile
            if rest := stage.rows % stage.tile:
                count = builder.select(code.less(tile, stage.tiles - 1), i64(count), i64(rest))
            is_first = builder.icmp_signed("==", i64(tile), i64(first))
            whole = _Span(group, worker, row, 0, count, is_first)
            in_pieces(code, stage.runs, run_piece, whole, weight=lambda run: len(run.kernels))

        def run_piece(code: Emitter, runs: Sequence[Run], *whole: Index) -> None:
            for run in runs:
                run_rows = self.run_kernels if run.rows == stage.tile else self.run_strips
                run_rows(code, stage, run, _Span(*whole))

        code.repeat(first, last, 1, run_tile)

    def run_strips(self, code: Emitter, stage: Stage, run: Run, tile: _Span) -> None:
        builder = code.builder

        def run_strip(inner: Index, _: object) -> None:
            left = i64(code.minus(tile.count, inner))
            strip = tile._replace(
                row=builder.add(i64(tile.row), i64(inner)),
                inner=inner,
                count=code.smaller(left, run.rows),
                is_first=builder.and_(tile.is_first, code.less(inner, 1)),
            )
            self.run_kernels(code, stage, run, strip)

        code.repeat(0, tile.count, run.rows, run_strip)

    def run_kernels(self, code: Emitter, stage: Stage, run: Run, span: _Span) -> None:
        def run_piece(code: Emitter, kernels: Sequence[Kernel], *span: Index) -> None:
            self.call_kernels(code, stage, Run(kernels, run.rows), _Span(*span))

        in_pieces(code, run.kernels, run_piece, span)

    def call_kernels(self, code: Emitter, stage: Stage, run: Run, span: _Span) -> None:
        plan, held = self.plan, self.rows_held(stage)
        scratch = code.advance(_entry(code, table.SCRATCH), _BYTES, span.worker, plan.scratch_bytes)
        lengths = run.rows, stage.tile % run.rows, stage.rows % stage.tile % run.rows
        row_counts = tuple(dict.fromkeys(n for n in lengths if n))

        @functools.cache  # an unrolled recurrence has thousands of buffers, and few strides
        def in_arena(row_bytes: int) -> Value:
            return code.advance(_entry(code, table.ARENA), _BYTES, span.row, row_bytes)

        def address(buffer: Buffer, offset: int, row_stride: int) -> Value:
            size = buffer.dtype.itemsize
            if buffer in plan.local:
                start = code.advance(scratch, _BYTES, plan.local[buffer] + offset * size)
                inner = span.inner if held[buffer] == stage.tile else 0
                return code.advance(start, buffer.dtype, inner, row_stride)
            if buffer in stage.partials:
                partials = stage.partials[buffer]
                pitch = partials.size // stage.groups
                start = code.advance(self.start(code, partials), buffer.dtype, span.group, pitch)
            elif buffer in plan.shared:
                place = plan.shared[buffer] + offset * size
                return code.advance(in_arena(row_stride * size), _BYTES, place)
            else:
                start = code.advance(self.start(code, buffer), buffer.dtype, span.row, row_stride)
            return code.advance(start, buffer.dtype, offset)

        for kernel in run.kernels:
            rows = rows_of(kernel)
            scale = rows.length // stage.rows
            pointers = [
                address(buffer, view.offset, 0 if axis is None else scale * view.strides[axis])
                for (buffer, view), axis in zip(kernel.accesses, rows.axes, strict=True)
            ]
            pointers += [address(kernel.workspace, 0, 0)] if kernel.workspace else []
            starts = ir.Constant(BIT, kernel in stage.starts)
            if rows.combine is not None and kernel in stage.starts:
                starts = span.is_first
            function = self.kernel(kernel, tuple(n * scale for n in row_counts))
            with self.timing(code, span.worker, self.numbers[kernel]):
                code.call(function, code.times(span.count, scale), starts, *pointers)

    def kernel(self, kernel: Kernel, row_counts: tuple[int, ...]) -> Value:
        """Return a kernel's function. Identical kernels, as in an unrolled RNN, share one."""
        if isinstance(kernel, FusedLoop):
            return self.loop(nest_of(kernel, row_counts))
        if isinstance(kernel, Gemm):
            return self.gemm(geometry_of(kernel, row_counts))
        if isinstance(kernel, Convolution):
            return self.convolution(kernel.form, row_counts, len(kernel.reads))
        form = kernel_form(kernel), *(buffer.dtype for buffer in kernel.buffers)
        if form not in self.indexing:
            self.indexing[form] = emit_indexing(self.module, self.target, kernel, self.loop)
        return self.indexing[form]


def _entry(code: Emitter, number: int, kind: Value = POINTER) -> Value:
    return code.builder.load(code.advance(code.arguments[0], _ADDRESSES, number), typ=kind)


def _call_entry(code: Emitter, number: int, result: Value, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [x.type for x in arguments])
    return code.call(_entry(code, number, signature.as_pointer()), *arguments)


def _in_parallel(code: Emitter, task: Value, groups: int) -> None:
    arguments = _entry(code, table.POOL), task, code.arguments[0], i64(groups)
    _call_entry(code, table.PARALLEL_FOR, VOID, *arguments)

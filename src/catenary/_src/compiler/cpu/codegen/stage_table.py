"""Run many stages from a table, so that the stages of repeated layers are compiled once.

Stages that differ only in their buffers share one function, which finds those buffers in an address
table of its own. A loop fills that table for each stage, and calls the stage's function.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import numpy
from llvmlite import ir

from catenary._src.compiler.cpu.codegen.emitter import (
    BYTE,
    I64,
    POINTER,
    Emitter,
    Index,
    Value,
    i64,
)
from catenary._src.compiler.cpu.plan import ARENA, FIRST_EXTERNAL, CpuPlan
from catenary._src.compiler.cpu.tiling.tiles import Stage
from catenary._src.compiler.schedule.kernels import Buffer, Kernel

_WORD = numpy.dtype("<i8")
#: The fields of every kernel. They hold buffers and nodes, which differ between equal stages.
_COMMON_FIELDS = {field.name for field in dataclasses.fields(Kernel)}


class StageTable:
    """Emits tables for the stages of one plan.

    Args:
        plan: The plan of the stages.
        emit: Emits `void(ptr table)`, which runs a stage with its buffers where a plan says.
    """

    def __init__(self, plan: CpuPlan, emit: Callable[[Stage, CpuPlan], Value]) -> None:
        self._plan, self._emit = plan, emit
        self._functions: dict[Hashable, Value] = {}

    def run(self, code: Emitter, stages: Sequence[Stage]) -> None:
        """Emit the loop over `stages`, none of which may stop the step."""
        # A stage's record is its function's number and its number of buffers. For each buffer, the
        # index of a base address in the step's table and an offset from it follow.
        plan, words, most = self._plan, list[int](), 0
        numbers: dict[Value, int] = {}
        for stage in stages:
            function, buffers = self._function(stage)
            words += numbers.setdefault(function, len(numbers)), len(buffers)
            for buffer in buffers:
                words += plan.external.get(buffer, ARENA), plan.shared.get(buffer, 0)
            most = max(most, len(buffers))
        loop = Emitter(code.module, code.target, "stages", [POINTER])
        _emit_loop(loop, _constant(code.module, words), len(stages), list(numbers), most)
        code.call(loop.finish(), code.arguments[0])

    def _function(self, stage: Stage) -> tuple[Value, list[Buffer]]:
        """Return a stage's function, and the buffers in the order of that function's table."""
        plan = self._plan
        used = [*(b for kernel in stage.kernels for b in kernel.buffers), *stage.partials.values()]
        numbers = {buffer: i for i, buffer in enumerate(dict.fromkeys(used))}
        buffers = [b for b in numbers if not b.is_counter and b not in plan.local]
        key = _form(stage, numbers, plan)
        if key not in self._functions:
            places = {buffer: i for i, buffer in enumerate(buffers, FIRST_EXTERNAL)}
            own = dataclasses.replace(plan, external=places, shared={})
            self._functions[key] = self._emit(stage, own)
        return self._functions[key], buffers


def kernel_form(kernel: Kernel) -> Hashable:
    """A key that is equal for kernels which differ only in their buffers."""
    own = [value for name, value in vars(kernel).items() if name not in _COMMON_FIELDS]
    views = [view for _, view in kernel.accesses]
    return type(kernel), kernel.may_cancel, len(kernel.reads), *views, *own


def _form(stage: Stage, numbers: dict[Buffer, int], plan: CpuPlan) -> Hashable:
    """Everything that decides a stage's code, with `numbers` in place of its buffers."""
    kernels = [
        (kernel_form(k), k in stage.wide, k in stage.starts, *map(numbers.get, k.buffers))
        for k in stage.kernels
    ]
    buffers = [
        (b.size, b.dtype, b.source is None, b.is_counter, plan.local.get(b)) for b in numbers
    ]
    partials = [(numbers[total], numbers[parts]) for total, parts in stage.partials.items()]
    return stage.rows, stage.tile, stage.groups, stage.strip, *kernels, *buffers, *partials


def _constant(module: Value, words: list[int]) -> Value:
    data = bytearray(numpy.array(words, _WORD).tobytes())
    kind = ir.ArrayType(BYTE, len(data))
    variable = ir.GlobalVariable(module, kind, module.get_unique_name("records"))
    variable.initializer, variable.global_constant = ir.Constant(kind, data), True
    variable.linkage, variable.align, variable.type = "internal", _WORD.itemsize, POINTER
    return variable


def _emit_loop(
    code: Emitter, records: Value, count: int, functions: list[Value], most: int
) -> None:
    builder, (outer,) = code.builder, code.arguments
    inner = code.variable(ir.ArrayType(I64, FIRST_EXTERNAL + most))

    def load(array: Value, index: Index, stride: int = 1) -> Value:
        return builder.load(code.advance(array, _WORD, index, stride), typ=I64)

    def run_stage(_: Index, carried: list[Value]) -> list[Value]:
        (record,) = carried
        length, pairs = load(record, 1), code.advance(record, _WORD, 2)

        def fill(i: Index, _: object) -> None:
            pair = code.advance(pairs, _WORD, i, 2)
            address = builder.add(load(outer, load(pair, 0)), load(pair, 1))
            builder.store(address, code.advance(entries, _WORD, i))

        code.repeat(0, length, 1, fill, at_least_once=False)
        done = builder.append_basic_block()
        switch = builder.switch(load(record, 0), done)
        for number, function in enumerate(functions):
            switch.add_case(i64(number), block := builder.append_basic_block())
            builder.position_at_end(block)
            code.call(function, inner)
            builder.branch(done)
        builder.position_at_end(done)
        return [code.advance(pairs, _WORD, length, 2)]

    for place in range(FIRST_EXTERNAL):
        builder.store(load(outer, place), code.advance(inner, _WORD, place))
    entries = code.advance(inner, _WORD, FIRST_EXTERNAL)
    code.repeat(0, count, 1, run_stage, [records])

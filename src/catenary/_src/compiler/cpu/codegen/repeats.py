"""Emit the native `for` loop of a `PlannedRepeat`, which calls its body once an iteration.

The body is compiled like a step, and reads the address of each operand from a table. Before each
call, the loop points the table at the current carries and rows. A carry alternates between its
result's buffer and a spare one, so no iteration copies it.
"""

from collections.abc import Callable

import numpy

from catenary._src.compiler.cpu import plan as table
from catenary._src.compiler.cpu.codegen.emitter import (
    BIT,
    BYTE,
    I64,
    VOID,
    Emitter,
    Index,
    Value,
    i64,
)
from catenary._src.compiler.cpu.plan import PlannedRepeat
from catenary._src.compiler.schedule.kernels import Access, Buffer

_BYTES = numpy.dtype(numpy.uint8)
_ADDRESSES = numpy.dtype(numpy.uint64)


class RepeatWriter:
    """Emits the parts of one loop into the function of `code`.

    Args:
        code: A function whose first argument is the address table of the enclosing plan.
        kernel: The loop.
        start: Emits the base address of one of the enclosing plan's buffers.
    """

    def __init__(
        self, code: Emitter, kernel: PlannedRepeat, start: Callable[[Buffer], Value]
    ) -> None:
        self.code, self.kernel, self.loop = code, kernel, kernel.loop

        def address(access: Access) -> Value:
            return code.advance(start(access.buffer), access.buffer.dtype, access.view.offset)

        self.operands = self.loop.split([*map(address, kernel.reads)])
        *self.results, self.memory = map(address, kernel.writes)
        trips = code.smaller(code.builder.load(self.operands.trips, typ=I64), self.loop.length)
        self.trips = code.builder.select(code.less(trips, 0), i64(0), trips)

    def iterate(self, group: Index, run_body: Callable[[Value], None]) -> Value:
        """Emit the iterations, each as `run_body(address table)`, and return how many ran."""
        code, builder, loop = self.code, self.code.builder, self.loop
        entries = code.advance(self.memory, _BYTES, group, self.kernel.table_bytes)

        def enter(place: int, address: Value) -> None:
            builder.store(address, code.advance(entries, _ADDRESSES, place))

        self._copy(entries, code.arguments[0], table.FIRST_EXTERNAL * _ADDRESSES.itemsize)
        enter(table.ARENA, code.advance(self.memory, _BYTES, self.kernel.arena_offset))
        before, top, body, after = builder.block, *(builder.append_basic_block() for _ in range(3))
        builder.branch(top)
        builder.position_at_end(top)
        count = builder.phi(I64)
        goes_on = code.less(count, self.trips)
        if loop.condition is not None:
            condition = builder.load(self._carry(loop.condition, count), typ=BYTE)
            goes_on = builder.and_(goes_on, builder.icmp_unsigned("!=", condition, BYTE(0)))
        builder.cbranch(goes_on, body, after)

        builder.position_at_end(body)
        following = builder.add(count, i64(1))
        row = builder.sub(self.trips, following) if loop.reverse else count
        for buffer, place in self.kernel.body.external.items():
            if buffer.source is None:
                enter(place, self._output(buffer, following, row))
            else:
                enter(place, self._input(buffer, count, row))
        run_body(entries)
        count.add_incoming(i64(0), before)
        count.add_incoming(following, builder.block)
        builder.branch(top)
        builder.position_at_end(after)
        return count

    def finish(self, count: Value) -> None:
        """After `count` iterations, put each carry in its result, and clear the unvisited rows."""
        code, loop = self.code, self.loop
        first = code.minus(self.trips, count) if loop.reverse else 0
        end = self.trips if loop.reverse else count
        for number, (result, access) in enumerate(
            zip(self.results, self.kernel.writes, strict=False)
        ):
            size = access.view.size * access.buffer.dtype.itemsize
            if number < loop.carries:
                self._copy(result, self._carry(number, count), size)
            elif number in self.kernel.cleared:
                pitch = size // loop.length
                code.clear(result, _BYTES, code.times(first, pitch))
                rest = code.times(code.minus(loop.length, end), pitch)
                code.clear(code.advance(result, _BYTES, end, pitch), _BYTES, rest)

    def _carry(self, number: int, count: Value) -> Value:
        """Emit the address of a carry after `count` iterations."""
        builder = self.code.builder
        spare = self.code.advance(self.memory, _BYTES, self.kernel.spare_offsets[number])
        computed = builder.select(builder.trunc(count, BIT), self.results[number], spare)
        return builder.select(self.code.less(count, 1), self.operands.carries[number], computed)

    def _input(self, buffer: Buffer, count: Value, row: Value) -> Value:
        assert buffer.source is not None
        _, carries, sequences, constants = self.operands
        if (number := buffer.source.detail) < len(carries):
            return self._carry(number, count)
        if (number := number - len(carries)) < len(sequences):
            return self.code.advance(sequences[number], _BYTES, row, buffer.nbytes)
        return constants[number - len(sequences)]

    def _output(self, buffer: Buffer, count: Value, row: Value) -> Value:
        assert buffer.output is not None
        if buffer.output < self.loop.carries:
            return self._carry(buffer.output, count)
        return self.code.advance(self.results[buffer.output], _BYTES, row, buffer.nbytes)

    def _copy(self, target: Value, source: Value, size: int) -> None:
        self.code.intrinsic("llvm.memmove.p0.p0.i64", VOID, target, source, i64(size), BIT(0))

"""Emit vectorised LLVM IR for a `FusedLoop`: elementwise operations, copies and reductions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from catenary._src.base.primitives import sums
from catenary._src.compiler.cpu.codegen.emitter import BIT, I64, POINTER, Emitter, Index, Value
from catenary._src.compiler.cpu.codegen.transpose import emit_transpose, transposed_axes
from catenary._src.compiler.cpu.target import Target
from catenary._src.compiler.cpu.tiling.nest import LoopAxis, Nest, choose_lanes
from catenary._src.compiler.ir.build import identity_of
from catenary._src.compiler.ir.ops import Op

#: A float32 sum that adds more terms than this in one lane is accumulated in float64.
LONG_SUM = 128
#: Short inner loops are unrolled while they then have no more instructions than this.
UNROLLED = 36
SHORT_LOOP = 5
#: The software prefetch distance, in bytes. Hardware prefetching stops at each page boundary.
AHEAD = 2048

Body = Callable[[list[Value], Value | None, list[Value]], Sequence[Value] | None]


def emit_loop(module: Any, target: Target, nest: Nest) -> Value:
    """Emit the function `void(i64 rows, i1 starts, addresses...)` for `nest`.

    A reduction overwrites its destination if `starts`, and otherwise accumulates into it.
    """
    parameters = [I64, BIT, *(I64 if counter else POINTER for counter in nest.counters)]
    code = Emitter(module, target, "reduce" if nest.reduces else "map", parameters)
    _LoopWriter(code, nest).write()
    return code.finish()


class _LoopWriter:
    def __init__(self, code: Emitter, nest: Nest) -> None:
        self.code, self.nest = code, nest
        self.rows, self.starts, *self.pointers = code.arguments
        self.vector_axis, self.lanes, _ = choose_lanes(nest, code.target)
        self.strides = nest.axes[self.vector_axis].strides

    def write(self) -> None:
        axes = range(len(self.nest.axes))
        if self.nest.reduces:
            kept = [i for i in axes if self.nest.axes[i].strides[-1]]
            self.over(kept, self.pointers, None, [], self.reduce)
        elif (pair := transposed_axes(self.nest)) is not None:
            along, across = (self.nest.axes[i] for i in pair)

            def plane(pointers: list[Value], *_: object) -> None:
                lengths = self.length(along), self.length(across)
                strides = across.strides[0], along.strides[1]
                sides = [min(a, b) for a in along.lengths for b in across.lengths]
                emit_transpose(self.code, self.nest.dtypes[0], pointers, lengths, strides, sides)

            self.over([i for i in axes if i not in pair], self.pointers, None, [], plane, False)
        else:
            self.over(list(axes), self.pointers, None, [], self.map)

    def length(self, axis: LoopAxis) -> Index:
        return self.code.times(self.rows, axis.per_row) if axis.per_row else axis.lengths[0]

    def trips(self, number: int) -> int:
        step = self.lanes if number == self.vector_axis else 1
        return -(-self.nest.axes[number].lengths[0] // step)

    def over(
        self,
        axes: list[int],
        pointers: list[Value],
        mask: Value | None,
        carried: list[Value],
        body: Body,
        vectorised: bool = True,
    ) -> Sequence[Value] | None:
        """Emit loops over `axes`, vector axis innermost, around `body(pointers, mask, carried)`."""
        if not axes:
            return body(pointers, mask, carried)
        code, lanes = self.code, self.lanes
        first, *rest = sorted(axes, key=lambda i: vectorised and i == self.vector_axis)
        axis = self.nest.axes[first]
        length = self.length(axis)

        def step(index: Index, values: list[Value], mask: Value | None = mask) -> Any:
            moved = zip(pointers, self.nest.dtypes, axis.strides, strict=True)
            inner = [code.advance(pointer, dtype, index, s) for pointer, dtype, s in moved]
            return self.over(rest, inner, mask, values, body, vectorised)

        def masked_step(index: Index, values: list[Value]) -> Any:
            return step(index, values, code.first_lanes(code.minus(length, index), lanes))

        if not vectorised or first != self.vector_axis:
            is_short = vectorised and self.nest.is_hot and self.trips(first) <= SHORT_LOOP
            copies = math.prod(map(self.trips, axes)) * len(self.nest.body)
            return code.repeat(0, length, 1, step, carried, unroll=is_short and copies <= UNROLLED)
        if math.gcd(*axis.lengths) % lanes == 0:
            return code.repeat(0, length, lanes, step, carried)
        if code.target.cheap_masks and len(self.nest.body) > 16:  # too long to emit twice
            return code.repeat(0, length, lanes, masked_step, carried)
        whole = code.round_down(length, lanes)
        carried = code.repeat(0, whole, lanes, step, carried, at_least_once=False)
        return code.repeat(whole, length, lanes, masked_step, carried, at_least_once=False)

    def evaluate(self, pointers: list[Value], mask: Value | None) -> list[Value]:
        code, body = self.code, self.nest.body
        values: list[Value] = []
        for i in self.nest.far:
            run = self.nest.axes[self.vector_axis].lengths[0] * self.nest.dtypes[i].itemsize
            if self.strides[i] == 1 and run >= 2 * AHEAD:
                code.prefetch(pointers[i], AHEAD, self.lanes * self.nest.dtypes[i].itemsize)
        for op, dtype, operands, detail in body:
            if op is Op.INPUT:
                value = code.load(pointers[detail], dtype, self.lanes, self.strides[detail], mask)
            elif op is Op.CONSTANT:
                value = code.constant(numpy.frombuffer(detail, dtype)[0], dtype, self.lanes)
            else:
                arguments = [values[i] for i in operands]
                value = code.apply(op, body[operands[-1]].dtype, *arguments, result=dtype)
            values.append(value)
        return [values[i] for i in self.nest.results]

    def map(self, pointers: list[Value], mask: Value | None, _: list[Value]) -> None:
        """Emit one elementwise step. Operands load before any store, so it can run in place."""
        code = self.code
        results = self.evaluate(pointers, mask)
        for i, value in enumerate(results, start=len(pointers) - len(results)):
            dtype, stride = self.nest.dtypes[i], self.strides[i]
            if self.nest.combine is not None:
                held = code.load(pointers[i], dtype, self.lanes, stride, mask)
                value = code.apply(self.nest.combine, dtype, held, value)
            code.store(value, pointers[i], dtype, stride, mask)

    def reduce(self, pointers: list[Value], kept_mask: Value | None, _: list[Value]) -> None:
        code, builder, nest = self.code, self.code.builder, self.nest
        op, dtype, lanes = nest.combine, nest.dtypes[-1], self.lanes
        assert op is not None
        summed = [i for i, axis in enumerate(nest.axes) if not axis.strides[-1]]
        is_across_lanes = self.vector_axis in summed
        terms = math.prod(nest.axes[i].lengths[0] for i in summed) // (
            lanes if is_across_lanes else 1
        )
        is_long = op is Op.ADD and dtype == numpy.float32 and terms > LONG_SUM
        wide = numpy.dtype(numpy.float64) if is_long else dtype

        # No dtype is wider than float64, so a long float64 sum uses compensated summation.
        is_compensated = (
            op is Op.ADD and dtype == numpy.float64 and dtype in nest.dtypes[:-1]
        ) and sums.is_long(terms, dtype)

        def accumulate(
            pointers: list[Value], mask: Value | None, totals: list[Value]
        ) -> list[Value]:
            term = code.apply(Op.CAST, dtype, *self.evaluate(pointers, mask), result=wide)
            total = code.apply(op, wide, totals[0], term)
            total = total if mask is None else builder.select(mask, total, totals[0])
            if not is_compensated:
                return [*totals[1:], total]
            lost = builder.fsub(term, builder.fsub(total, totals[0]))
            is_finite = builder.fcmp_ordered("==", builder.fsub(lost, lost), nothing)
            counts = is_finite if mask is None else builder.and_(is_finite, mask)
            return [total, builder.fadd(totals[1], builder.select(counts, lost, nothing))]

        # Rotate through several accumulators, to hide the latency of the operation.
        is_waiting = nest.is_hot and terms >= 64 and lanes <= code.target.lanes(dtype)
        nothing = code.constant(identity_of(op, wide), wide, lanes)
        count = 2 if is_compensated else 4 if is_waiting else 1
        totals = self.over(summed, pointers, kept_mask, [nothing] * count, accumulate)
        total = functools.reduce(functools.partial(code.apply, op, wide), totals or ())
        while is_across_lanes and lanes > 1:
            lanes //= 2
            halves = [code.shuffle(total, total, list(range(i, i + lanes))) for i in (0, lanes)]
            total = code.apply(op, wide, *halves)
        total = code.apply(Op.CAST, wide, total, result=dtype)
        held = code.load(pointers[-1], dtype, lanes, self.strides[-1], kept_mask)
        total = builder.select(self.starts, total, code.apply(op, dtype, held, total))
        code.store(total, pointers[-1], dtype, self.strides[-1], kept_mask)

"""Code for a Convolution: take a batch of blocks to the points, multiply there, and come back.

Infinities cancel on the way, and would come back as NaN. So a result that is not finite is
computed again, by the plain sum.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from catenary._compiler.cpu import gemm, nest
from catenary._compiler.cpu.convolutions import Form, Part
from catenary._compiler.cpu.emitter import BIT, BYTE, I64, POINTER, VOID, Emitter, Index, Value, i64
from catenary._compiler.cpu.filtering import Group, Matrix
from catenary._compiler.cpu.products import BATCH, COLUMN, DEPTH, ROW
from catenary._compiler.ir.ops import Op
from catenary._compiler.ir.view import View
from catenary._compiler.passes.kernels import Instruction

#: An index for each axis of space: of a point, a tap, or a pixel of a block.
Place = tuple[int, ...]
#: Gives the address of the row of channels at a place.
Rows = Callable[[Place], Value]


def emit_convolution(
    module: Any,
    loop: Callable[[nest.Nest], Value],
    product: Callable[[gemm.Geometry], Value],
    form: Form,
    row_counts: tuple[int, ...],
) -> Value:
    """The function `void(i64 rows, i1 starts, addresses..., workspace)`."""
    pointers = [POINTER] * (4 if form.sought is Part.WEIGHT else 5)
    code = Emitter(module, form.target, "convolve", [I64, BIT, *pointers])
    _ConvolutionWriter(code, loop, product, form, row_counts).write()
    return code.finish()


class _ConvolutionWriter:
    def __init__(
        self,
        code: Emitter,
        loop: Callable[[nest.Nest], Value],
        product: Callable[[gemm.Geometry], Value],
        form: Form,
        row_counts: tuple[int, ...],
    ) -> None:
        self.code, self.loop, self.product = code, loop, product
        self.form, self.row_counts, self.dtype = form, row_counts, form.dtype
        self.lanes = form.target.lanes(form.dtype)
        self.zero = code.constant(0, self.dtype, self.lanes)
        self.rows, self.starts, *self.reads, written, self.workspace = code.arguments
        self.given = [part for part in Part if part is not form.sought]
        self.arrays = dict(zip(self.given, self.reads, strict=False)) | {form.sought: written}
        image, result, self.spare, *weights = form.work_areas()
        self.areas = {Part.IMAGE: image, Part.RESULT: result}
        if weights:
            self.areas[Part.WEIGHT], self.at_taps = weights
        self.blocks = math.prod(form.blocks)
        longest = row_counts[0] * self.blocks
        self.batch = -(-longest // -(-longest // form.most_blocks))

    def write(self) -> None:
        code, form, builder = self.code, self.form, self.code.builder
        total = code.times(self.rows, self.blocks)
        self.clear(self.start(self.spare), self.spare.size)
        if form.sought is Part.IMAGE:
            size = code.times(self.rows, form.views[Part.IMAGE].strides[0])
            self.clear(self.arrays[Part.IMAGE], size)

        def one_batch(first: Index, carried: list[Value]) -> list[Value]:
            left = code.minus(total, first)
            count = code.smaller(left, self.batch)
            for part in self.given:
                if part is not Part.WEIGHT:
                    self.move_blocks(part, first, count, self.zero)
            self.multiply(count, code.less(first, 1))
            if form.sought is Part.WEIGHT:
                return carried
            return [self.move_blocks(form.sought, first, count, *carried)]

        (residue,) = code.repeat(0, total, self.batch, one_batch, [self.zero])
        if form.sought is not Part.WEIGHT:
            with builder.if_then(self.has_nan(residue)):
                code.repeat(0, self.rows, 1, self.mend_example)
            return
        with builder.if_else(self.has_nan(self.weights_to_taps())) as (bad, good):
            with bad:
                self.sum_plainly(self.arrays, self.row_counts)
            with good:
                self.add_weights()

    def has_nan(self, vector: Value) -> Value:
        builder, bits = self.code.builder, ir.IntType(self.lanes)
        lanes = builder.bitcast(builder.fcmp_unordered("uno", vector, vector), bits)
        return builder.icmp_unsigned("!=", lanes, bits(0))

    def with_residue(self, residue: Value, value: Value) -> Value:
        """Adds zero times `value`, so it is NaN once any value has not been finite."""
        nothing = self.code.apply(Op.MULTIPLY, self.dtype, value, self.zero)
        return self.code.apply(Op.ADD, self.dtype, residue, nothing)

    def mend_example(self, example: Index, _: object) -> None:
        """Take the plain sum if its own result is not finite, so that no other example decides."""
        code, form = self.code, self.form
        arrays = {
            part: code.advance(start, self.dtype, example, form.views[part].strides[0])
            for part, start in self.arrays.items()
        }
        size = form.views[form.sought].strides[0]

        def look(i: Index, carried: list[Value]) -> list[Value]:
            element = code.advance(arrays[form.sought], self.dtype, i)
            return [self.with_residue(carried[0], code.load(element, self.dtype, self.lanes, 0))]

        with code.builder.if_then(self.has_nan(*code.repeat(0, size, 1, look, [self.zero]))):
            self.clear(arrays[form.sought], size)
            self.sum_plainly(arrays, (1,))

    def start(self, area: View) -> Value:
        return self.code.advance(self.workspace, self.dtype, area.offset)

    def clear(self, pointer: Value, count: Index) -> None:
        size = i64(self.code.times(count, self.dtype.itemsize))
        self.code.intrinsic("llvm.memset.p0.i64", VOID, pointer, BYTE(0), size, BIT(0))

    def multiply(self, count: Value, is_first: Value) -> None:
        """One product at each point. Those for weights add up over the batches."""
        form, c = self.form, self.areas[self.form.sought]
        totals = [rows * self.blocks for rows in self.row_counts]
        counts = tuple(sorted({self.batch, *(total % self.batch for total in totals)} - {0}))
        if form.sought is Part.WEIGHT:
            parts = Part.IMAGE, Part.RESULT, Part.WEIGHT
            a, b = self.areas[Part.IMAGE].permute((0, 2, 1)), self.areas[Part.RESULT]
            right, panel_stride, cut, starts = self.start(b), None, DEPTH, is_first
        else:
            parts = form.other, Part.WEIGHT, form.sought
            a, (plane, step, *within) = self.areas[form.other], form.panels.strides
            b = View.of((form.points, a.shape[2], c.shape[2]), (plane, *within))
            right, cut, starts = self.reads[2], ROW, BIT(1)
            panel_stride = step if form.panels.shape[1] > 1 else None
        inner = {
            ROW: gemm.Axis(a.shape[1], (a.strides[1], 0, c.strides[1])),
            DEPTH: gemm.Axis(a.shape[2], (a.strides[2], b.strides[1], 0)),
            COLUMN: gemm.Axis(c.shape[2], (0, b.strides[2], 1)),
        }
        for groups in itertools.product(*(f.groups for f in form.filters)):
            views = [
                self.planes_of(part, groups, x.strides[0])
                for part, x in zip(parts, (a, b, c), strict=True)
            ]
            strides = zip(*(view.strides for view in views), strict=True)
            outer = [x for x in map(gemm.Axis, views[0].shape, strides) if x.length > 1]
            roles = BATCH * len(outer) + "".join(inner)
            axes, at = (*outer, *inner.values()), roles.index(cut)
            shape = gemm.Geometry(self.dtype, axes, roles, panel_stride, True, at, counts)
            pointers = zip((self.start(a), right, self.start(c)), views, strict=True)
            corners = [self.code.advance(start, self.dtype, x.offset) for start, x in pointers]
            self.code.call(self.product(shape), count, starts, *corners)

    def planes_of(self, part: Part, groups: Sequence[Group], plane: int) -> View:
        """Where an array's planes start, over the rows and the sharers of a group on each axis."""
        shape: list[int] = []
        strides: list[int] = []
        offset = 0
        for group, step in zip(groups, View.dense(self.form.grid(part)).strides, strict=True):
            shape += group.rows, group.sharers
            strides += (step, 0) if part is Part.RESULT else (step * group.sharers, step)
            offset += step * (group.first_row if part is Part.RESULT else group.first_point)
        return View.of(shape, [plane * step for step in strides], plane * offset)

    # To the points and back

    def move_blocks(self, part: Part, first: Index, count: Value, residue: Value) -> Value:
        def one_block(i: Index, carried: list[Value]) -> list[Value]:
            pixels = self.pixels(part, self.code.builder.add(i64(first), i64(i)))
            points = self.row_of(self.areas[part], i, self.form.grid(part))
            return [self.move(part, pixels, points, *carried)]

        return self.code.repeat(0, count, 1, one_block, [residue])[0]

    def weights_to_taps(self) -> Value:
        form = self.form

        def one_channel(i: Index, carried: list[Value]) -> list[Value]:
            points = self.row_of(self.areas[Part.WEIGHT], i, form.grid(Part.WEIGHT))
            return [
                self.move(Part.WEIGHT, self.row_of(self.at_taps, i, form.taps), points, *carried)
            ]

        return self.code.repeat(0, form.width(Part.IMAGE), 1, one_channel, [self.zero])[0]

    def row_of(self, area: View, row: Index, shape: Sequence[int]) -> Rows:
        start = self.code.advance(self.start(area), self.dtype, row, area.strides[1])
        steps = [step * area.strides[0] for step in View.dense(shape).strides]
        return lambda place: self.code.advance(start, self.dtype, _dot(place, steps))

    def pixels(self, part: Part, block: Value) -> Rows:
        """Where a block has only one of its windows, the rest is read as 0 or thrown away."""
        code, builder, form = self.code, self.code.builder, self.form
        rank, strides, start = len(form.filters), form.views[part].strides, self.arrays[part]
        is_whole: dict[int, Value] = {}
        for axis in reversed(range(rank)):
            count, windows = form.blocks[axis], form.filters[axis].windows
            index, block = builder.urem(block, i64(count)), builder.udiv(block, i64(count))
            start = code.advance(start, self.dtype, index, windows * strides[1 + axis])
            if form.counts[axis] % windows:
                is_whole[axis] = code.less(index, count - 1)
        start = code.advance(start, self.dtype, block, strides[0])
        steps, under_first = strides[1 : 1 + rank], (1,) * rank
        if part is Part.IMAGE:
            steps, under_first = strides[1 + rank : -2], form.taps
        spare = self.start(self.spare.narrow(0, int(part is form.sought), 1))

        def row(place: Place) -> Value:
            pointer = code.advance(start, self.dtype, _dot(place, steps))
            for axis, condition in is_whole.items():
                if place[axis] >= under_first[axis]:
                    pointer = builder.select(condition, pointer, spare)
            return pointer

        return row

    def move(self, part: Part, own: Rows, points: Rows, residue: Value) -> Value:
        """Take a given array to the points, or bring the sought one back and into `residue`."""
        code, dtype, lanes = self.code, self.dtype, self.lanes
        matrices, is_sought = self.form.matrices(part), part is self.form.sought
        source, target = (points, own) if is_sought else (own, points)
        if is_sought:
            matrices = [tuple(zip(*matrix, strict=True)) for matrix in matrices]

        def step(i: Index, carried: list[Value], mask: Value | None = None) -> list[Value]:
            def load(rows: Rows, place: Place) -> Value:
                return code.load(code.advance(rows(place), dtype, i), dtype, lanes, 1, mask)

            value_at = self.transformed(matrices, functools.partial(load, source))
            total = None
            for place in itertools.product(*(range(len(matrix)) for matrix in matrices)):
                value = value_at(place)
                if is_sought and part is Part.IMAGE:
                    value = code.apply(Op.ADD, dtype, load(target, place), value)
                if is_sought:
                    total = value if total is None else code.apply(Op.ADD, dtype, total, value)
                code.store(value, code.advance(target(place), dtype, i), dtype, 1, mask)
            return carried if total is None else [self.with_residue(carried[0], total)]

        width = self.form.width(part)
        whole = code.round_down(width, lanes)
        carried = code.repeat(0, whole, lanes, step, [residue])
        if whole < width:
            carried = step(whole, carried, code.first_lanes(width - whole, lanes))
        return carried[0]

    def transformed(
        self, matrices: Sequence[Matrix], load: Callable[[Place], Value]
    ) -> Callable[[Place], Value]:
        """The values after one matrix along each axis. Each is computed when it is first needed."""
        code, dtype = self.code, self.dtype

        @functools.cache
        def value_at(place: Place, axis: int = 0) -> Value:
            if axis == len(matrices):
                return load(place)
            total = None
            row = matrices[axis][place[axis]]
            for j in sorted((j for j, x in enumerate(row) if x), key=lambda j: row[j] < 0):
                term = value_at((*place[:axis], j, *place[axis + 1 :]), axis + 1)
                if abs(row[j]) != 1:
                    factor = code.constant(abs(row[j]), dtype, self.lanes)
                    term = code.apply(Op.MULTIPLY, dtype, term, factor)
                op = Op.ADD if row[j] > 0 else Op.SUBTRACT
                total = term if total is None else code.apply(op, dtype, total, term)
            return total

        return value_at

    # Ordinary loops

    def add_weights(self) -> None:
        form, (plane, pitch, _) = self.form, self.at_taps.strides
        first = 1 + len(form.filters)
        steps = (*(plane * step for step in View.dense(form.taps).strides), pitch, 1)
        strides = zip(steps, form.views[Part.WEIGHT].strides[first:], strict=True)
        axes = [nest.Axis((n,), pair) for n, pair in zip(form.shape[first:], strides, strict=True)]
        self.run(axes, [self.start(self.at_taps), self.arrays[Part.WEIGHT]])

    def sum_plainly(self, arrays: dict[Part, Value], row_counts: tuple[int, ...]) -> None:
        form, parts = self.form, [*self.given, self.form.sought]
        strides = zip(*(form.views[part].strides for part in parts), strict=True)
        axes = [nest.Axis((n,), steps) for n, steps in zip(form.shape, strides, strict=True)]
        axes[0] = axes[0]._replace(lengths=row_counts, per_row=int(len(row_counts) > 1))
        self.run(axes, [arrays[part] for part in parts])

    def run(self, axes: list[nest.Axis], pointers: list[Value]) -> None:
        """Add one read, or the product of two, to the last of `pointers`."""
        count, dtype = len(pointers), self.dtype
        body = [Instruction(Op.INPUT, dtype, detail=i) for i in range(count - 1)]
        body += [Instruction(Op.MULTIPLY, dtype, (0, 1))] * (count - 2)
        reduces = self.form.sought is not Part.IMAGE
        starts = self.starts if self.form.sought is Part.WEIGHT else BIT(1)
        form = nest.Nest(
            tuple(axes),
            (dtype,) * count,
            (False,) * count,
            tuple(body),
            (len(body) - 1,),
            Op.ADD,
            reduces,
        )
        self.code.call(self.loop(form), self.rows, starts, *pointers)


def _dot(place: Place, steps: Sequence[int]) -> int:
    return sum(i * step for i, step in zip(place, steps, strict=True))

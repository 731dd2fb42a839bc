"""Emit a Winograd `Convolution`: transform a batch of blocks, multiply, and transform back.

The transforms mix each pixel with all the taps of the windows that contain it, so through rounding
a pixel under a zero tap would affect the result. Weights that contain a zero therefore use the
direct sum. Infinities cancel in the Winograd domain and come back as NaN, so each element that is
not finite is recomputed by the direct sum too. `filter_repair` makes similar corrections to a
weight's gradient. `convolutions.py` defines the terms used here.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from catenary._src.compiler.cpu.codegen.emitter import (
    BIT,
    BYTE,
    I64,
    POINTER,
    Emitter,
    Index,
    Value,
    i64,
)
from catenary._src.compiler.cpu.gemm import gemm
from catenary._src.compiler.cpu.gemm.products import BATCH, COLUMN, DEPTH, ROW
from catenary._src.compiler.cpu.winograd.convolutions import (
    ArrayRole,
    ConvolutionSpec,
    WorkspaceRegion,
)
from catenary._src.compiler.cpu.winograd.direct import (
    Subroutines,
    direct_weights,
    elementwise,
    emit_direct_pixels,
)
from catenary._src.compiler.cpu.winograd.filter_repair import FilterRepair
from catenary._src.compiler.cpu.winograd.filtering import Group, Matrix
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View

#: The coordinates of a point, a tap, or a pixel of a block: one index for each spatial axis.
Place = tuple[int, ...]
#: Maps a `Place` to the address of its row of channels.
Rows = Callable[[Place], Value]


def emit_convolution(
    subroutines: Subroutines, form: ConvolutionSpec, row_counts: tuple[int, ...], reads: int
) -> Value:
    """Emit the function `void(i64 rows, i1 starts, reads..., write, workspace)` for `form`."""
    parameters = [I64, BIT, *[POINTER] * (reads + 2)]
    code = Emitter(subroutines.module, form.target, "convolve", parameters)
    _ConvolutionWriter(code, subroutines, form, row_counts).write()
    return code.finish()


class _ConvolutionWriter:
    def __init__(
        self,
        code: Emitter,
        subroutines: Subroutines,
        form: ConvolutionSpec,
        row_counts: tuple[int, ...],
    ) -> None:
        self.code, self.subroutines = code, subroutines
        self.form, self.row_counts, self.dtype = form, row_counts, form.dtype
        self.lanes = form.target.lanes(form.dtype)
        self.zero = code.constant(0, self.dtype, self.lanes)
        self.rows, self.starts, *self.reads, written, self.workspace = code.arguments
        self.given = [part for part in ArrayRole if part is not form.sought]
        self.arrays = dict(zip(self.given, self.reads, strict=False)) | {form.sought: written}
        self.areas = form.work_areas()
        self.blocks = math.prod(form.blocks)
        longest = row_counts[0] * self.blocks
        self.batch = -(-longest // -(-longest // form.most_blocks))

    def write(self) -> None:
        if self.form.sought is ArrayRole.WEIGHT:
            self.write_for_weight()
        else:
            self.write_for_pixels()

    def write_for_pixels(self) -> None:
        code, form, builder = self.code, self.form, self.code.builder
        direct = emit_direct_pixels(self.subroutines, form)
        operands = [self.arrays[part] for part in (form.other, ArrayRole.WEIGHT, form.sought)]
        with builder.if_else(self.any_true(self.reads[3:])) as (has_zero, has_none):
            with has_zero:
                code.call(direct, self.rows, *operands, self.workspace)
            with has_none:
                if form.sought is ArrayRole.IMAGE:
                    size = code.times(self.rows, form.views[ArrayRole.IMAGE].strides[0])
                    code.clear(self.arrays[ArrayRole.IMAGE], self.dtype, size)
                with builder.if_then(self.has_nan(self.filter_batches())):
                    code.repeat(0, self.rows, 1, lambda i, _: self.mend_example(i, direct))

    def write_for_weight(self) -> None:
        code, form = self.code, self.form
        views = dict(zip(ArrayRole, form.views, strict=True))
        direct = direct_weights(self.subroutines, form, self.row_counts, views)
        operands = [
            self.arrays[part] for part in (ArrayRole.IMAGE, ArrayRole.RESULT, ArrayRole.WEIGHT)
        ]
        with code.builder.if_else(self.any_true(self.reads[2:])) as (has_zero, has_none):
            with has_zero:
                code.call(direct, self.rows, self.starts, *operands)
            with has_none:
                self.filter_batches()
                self.add_weights()

    def any_true(self, booleans: Sequence[Value]) -> Value:
        builder = self.code.builder
        bits = functools.reduce(builder.or_, [builder.load(x, typ=BYTE) for x in booleans], BYTE(0))
        return builder.icmp_unsigned("!=", bits, BYTE(0))

    def filter_batches(self) -> Value:
        """Process all blocks. Return a residue vector, with a NaN if a new pixel is not finite."""
        code, form, spare = self.code, self.form, self.areas[WorkspaceRegion.SPARE]
        total = code.times(self.rows, self.blocks)
        code.clear(self.start(spare), self.dtype, spare.size)

        def one_batch(first: Index, carried: list[Value]) -> list[Value]:
            left = code.minus(total, first)
            count = code.smaller(left, self.batch)
            for part in self.given:
                if part is not ArrayRole.WEIGHT:
                    self.move_blocks(part, first, count, self.zero)
            self.multiply(count, code.less(first, 1))
            if form.sought is ArrayRole.WEIGHT:
                return carried
            return [self.move_blocks(form.sought, first, count, *carried)]

        return code.repeat(0, total, self.batch, one_batch, [self.zero])[0]

    def has_nan(self, vector: Value) -> Value:
        return self.code.any_lane(self.code.builder.fcmp_unordered("uno", vector, vector))

    def with_residue(self, residue: Value, value: Value) -> Value:
        """Return `residue + 0 * value`, which stays NaN once any value is not finite."""
        nothing = self.code.apply(Op.MULTIPLY, self.dtype, value, self.zero)
        return self.code.apply(Op.ADD, self.dtype, residue, nothing)

    def mend_example(self, example: Index, direct: Value) -> None:
        """Replace an example's non-finite elements by the direct sum, and keep the others."""
        code, form, dtype, area = (
            self.code,
            self.form,
            self.dtype,
            self.areas[WorkspaceRegion.EXAMPLE],
        )
        given, sought = (
            code.advance(self.arrays[part], dtype, example, form.views[part].strides[0])
            for part in (form.other, form.sought)
        )
        sums = self.start(area)
        code.call(direct, 1, given, self.arrays[ArrayRole.WEIGHT], sums, self.workspace)

        def mend(i: Index, count: int, _: object) -> None:
            mask, home = code.first_lanes(count, self.lanes), code.advance(sought, dtype, i)
            old = code.load(home, dtype, self.lanes, 1, mask)
            new = code.load(code.advance(sums, dtype, i), dtype, self.lanes, 1, mask)
            is_finite = code.apply(Op.EQUAL, dtype, self.with_residue(self.zero, old), self.zero)
            code.store(code.builder.select(is_finite, old, new), home, dtype, 1, mask)

        code.in_runs(area.size, self.lanes, mend)

    def start(self, area: View) -> Value:
        return self.code.advance(self.workspace, self.dtype, area.offset)

    def multiply(self, count: Value, is_first: Value) -> None:
        """Emit a matrix product at each point. A weight's gradient accumulates over batches."""
        form, c = self.form, self.areas[self.form.sought]
        totals = [rows * self.blocks for rows in self.row_counts]
        counts = tuple(sorted({self.batch, *(total % self.batch for total in totals)} - {0}))
        if form.sought is ArrayRole.WEIGHT:
            parts = ArrayRole.IMAGE, ArrayRole.RESULT, ArrayRole.WEIGHT
            a, b = self.areas[ArrayRole.IMAGE].permute((0, 2, 1)), self.areas[ArrayRole.RESULT]
            right, panel_stride, cut, starts = self.start(b), None, DEPTH, is_first
        else:
            parts = form.other, ArrayRole.WEIGHT, form.sought
            a, (plane, step, *within) = self.areas[form.other], form.panels.strides
            b = View.of((form.points, a.shape[2], c.shape[2]), (plane, *within))
            right, cut, starts = self.reads[2], ROW, BIT(1)
            panel_stride = step if form.panels.shape[1] > 1 else None
        inner = {
            ROW: gemm.ProductAxis(a.shape[1], (a.strides[1], 0, c.strides[1])),
            DEPTH: gemm.ProductAxis(a.shape[2], (a.strides[2], b.strides[1], 0)),
            COLUMN: gemm.ProductAxis(c.shape[2], (0, b.strides[2], 1)),
        }
        for groups in itertools.product(*(f.groups for f in form.filters)):
            views = [
                self.planes_of(part, groups, x.strides[0])
                for part, x in zip(parts, (a, b, c), strict=True)
            ]
            strides = zip(*(view.strides for view in views), strict=True)
            outer = [x for x in map(gemm.ProductAxis, views[0].shape, strides) if x.length > 1]
            roles = BATCH * len(outer) + "".join(inner)
            axes, at = (*outer, *inner.values()), roles.index(cut)
            shape = gemm.Geometry(self.dtype, axes, roles, panel_stride, True, at, counts)
            pointers = zip((self.start(a), right, self.start(c)), views, strict=True)
            corners = [self.code.advance(start, self.dtype, x.offset) for start, x in pointers]
            self.code.call(self.subroutines.product(shape), count, starts, *corners)

    def planes_of(self, part: ArrayRole, groups: Sequence[Group], plane: int) -> View:
        """Return the offsets of the planes of `part`, with axes (row, sharer) for each group."""
        shape: list[int] = []
        strides: list[int] = []
        offset = 0
        for group, step in zip(groups, View.dense(self.form.grid(part)).strides, strict=True):
            shape += group.rows, group.sharers
            strides += (step, 0) if part is ArrayRole.RESULT else (step * group.sharers, step)
            offset += step * (group.first_row if part is ArrayRole.RESULT else group.first_point)
        return View.of(shape, [plane * step for step in strides], plane * offset)

    # Forward and inverse transforms

    def move_blocks(self, part: ArrayRole, first: Index, count: Value, residue: Value) -> Value:
        def one_block(i: Index, carried: list[Value]) -> list[Value]:
            pixels = self.pixels(part, self.code.builder.add(i64(first), i64(i)))
            points = self.row_of(self.areas[part], i, self.form.grid(part))
            return [self.move(part, pixels, points, *carried)]

        return self.code.repeat(0, count, 1, one_block, [residue])[0]

    def add_weights(self) -> None:
        """Inverse-transform and repair each channel, and add it to the weight's gradient."""
        code, form, taps = self.code, self.form, self.areas[WorkspaceRegion.TAPS]
        repair = FilterRepair(code, self.subroutines, form, self.row_counts, self.arrays)
        repair.find_terms()
        weight = form.own_weight(form.views[ArrayRole.WEIGHT])
        row = weight.narrow(len(form.taps), 0, 1)
        steps = (*(taps.strides[0] * step for step in View.dense(form.taps).strides), 0, 1)
        add = self.subroutines.loop(elementwise(form, [View.of(row.shape, steps), row], adds=True))

        def one_channel(i: Index, _: object) -> None:
            points = self.row_of(self.areas[ArrayRole.WEIGHT], i, form.grid(ArrayRole.WEIGHT))
            self.move(ArrayRole.WEIGHT, self.row_of(taps, 0, form.taps), points, self.zero)
            repair.repair(i)
            target = code.advance(self.arrays[ArrayRole.WEIGHT], self.dtype, i, weight.strides[-2])
            code.call(add, 1, self.starts, self.start(self.areas[WorkspaceRegion.REPAIRED]), target)

        code.repeat(0, form.width(ArrayRole.IMAGE), 1, one_channel)

    def row_of(self, area: View, row: Index, shape: Sequence[int]) -> Rows:
        start = self.code.advance(self.start(area), self.dtype, row, area.strides[1])
        steps = [step * area.strides[0] for step in View.dense(shape).strides]
        return lambda place: self.code.advance(start, self.dtype, _dot(place, steps))

    def pixels(self, part: ArrayRole, block: Value) -> Rows:
        """Return the addresses of a block's pixels.

        In an edge block with only one window, missing pixels map to `SPARE`, so they read as 0
        and their writes are discarded.
        """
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
        if part is ArrayRole.IMAGE:
            steps, under_first = strides[1 + rank : -2], form.taps
        spare = self.start(self.areas[WorkspaceRegion.SPARE].narrow(0, int(part is form.sought), 1))

        def row(place: Place) -> Value:
            pointer = code.advance(start, self.dtype, _dot(place, steps))
            for axis, condition in is_whole.items():
                if place[axis] >= under_first[axis]:
                    pointer = builder.select(condition, pointer, spare)
            return pointer

        return row

    def move(self, part: ArrayRole, own: Rows, points: Rows, residue: Value) -> Value:
        """Transform a given array, or inverse-transform the sought one and update `residue`."""
        code, dtype, lanes = self.code, self.dtype, self.lanes
        matrices, is_sought = self.form.matrices(part), part is self.form.sought
        source, target = (points, own) if is_sought else (own, points)
        if is_sought:
            matrices = [tuple(zip(*matrix, strict=True)) for matrix in matrices]

        def step(i: Index, count: int, carried: list[Value]) -> list[Value]:
            mask = code.first_lanes(count, lanes)

            def load(rows: Rows, place: Place) -> Value:
                return code.load(code.advance(rows(place), dtype, i), dtype, lanes, 1, mask)

            value_at = self.transformed(matrices, functools.partial(load, source))
            total = None
            for place in itertools.product(*(range(len(matrix)) for matrix in matrices)):
                value = value_at(place)
                if is_sought and part is ArrayRole.IMAGE:
                    value = code.apply(Op.ADD, dtype, load(target, place), value)
                if is_sought:
                    total = value if total is None else code.apply(Op.ADD, dtype, total, value)
                code.store(value, code.advance(target(place), dtype, i), dtype, 1, mask)
            return carried if total is None else [self.with_residue(carried[0], total)]

        return code.in_runs(self.form.width(part), lanes, step, [residue])[0]

    def transformed(
        self, matrices: Sequence[Matrix], load: Callable[[Place], Value]
    ) -> Callable[[Place], Value]:
        """Apply one matrix along each axis, lazily: return a cached emitter of each element."""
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


def _dot(place: Place, steps: Sequence[int]) -> int:
    return sum(i * step for i, step in zip(place, steps, strict=True))

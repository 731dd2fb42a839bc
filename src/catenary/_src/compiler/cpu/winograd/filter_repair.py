"""Emit code that repairs the rounding errors of a weight gradient computed by Winograd.

A *filter* is the taps of one input channel and one output. The Winograd domain mixes the terms of
all the taps of a filter, so each tap comes back with the rounding error of the largest. There are
two repairs:

- A tap whose terms all have a zero factor is set to exactly zero. Such taps are common after a
  ReLU, so bit masks find them, in a small fraction of the time of the sums.
- A filter is recomputed by the direct sum if the terms of any other tap are far smaller than the
  rest, or if a tap is not finite. Most small taps are small only because their terms cancel, which
  the direct sum would round as badly. A tap's first few terms are enough to tell the two apart.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy
from llvmlite import ir

from catenary._src.compiler.cpu.codegen.emitter import BIT, Emitter, Index, Value, i64
from catenary._src.compiler.cpu.maths.vector import Vector, integers, where
from catenary._src.compiler.cpu.winograd.convolutions import (
    ArrayRole,
    ConvolutionSpec,
    WorkspaceRegion,
)
from catenary._src.compiler.cpu.winograd.direct import Subroutines, direct_weights
from catenary._src.compiler.ir.view import View

#: The least that the magnitudes of a tap's terms may add up to, as a share of its filter's mean.
#: A larger share gives smaller errors, but more filters to check: at this one, one in fifty.
LEAST_SHARE = 2.0**-8
#: How many taps keep their masks in registers at one time.
TAPS_AT_ONCE = 9


class FilterRepair:
    """Emit the repairs into the function of a `Convolution` that computes a weight's gradient.

    A *mask* is an integer as wide as a float, with one bit for each of that many outputs.
    """

    def __init__(
        self,
        code: Emitter,
        subroutines: Subroutines,
        form: ConvolutionSpec,
        row_counts: tuple[int, ...],
        arrays: Mapping[ArrayRole, Value],
    ) -> None:
        self.code, self.subroutines, self.form = code, subroutines, form
        self.row_counts, self.arrays = row_counts, arrays
        self.examples, *_, self.workspace = code.arguments
        self.dtype, self.lanes = form.dtype, form.target.lanes(form.dtype)
        self.mask_dtype = numpy.dtype(f"u{form.dtype.itemsize}")
        self.areas, self.taps = form.work_areas(), math.prod(form.taps)

    def address(self, area: WorkspaceRegion, *indices: Index) -> Value:
        view = self.areas[area]
        start = self.code.advance(self.workspace, self.dtype, view.offset)
        return self.moved(start, indices, view.strides)

    def moved(self, pointer: Value, indices: Sequence[Index], strides: Sequence[int]) -> Value:
        for index, stride in zip(indices, strides, strict=False):
            pointer = self.code.advance(pointer, self.dtype, index, stride)
        return pointer

    def vector(self, value: Value, dtype: numpy.typing.DTypeLike) -> Vector:
        return Vector(self.code.builder, self.form.target, value, numpy.dtype(dtype))

    def zeros(self) -> Vector:
        return self.vector(self.code.constant(0, self.dtype, self.lanes), self.dtype)

    def unravel(self, index: Index, shape: Sequence[int]) -> list[Value]:
        """Split a flat index into one for each axis of `shape`, after one for what remains."""
        builder, indices = self.code.builder, [i64(index)]
        for n in reversed(shape):
            indices[:1] = (f(indices[0], i64(n)) for f in (builder.udiv, builder.urem))
        return indices

    def load_floats(self, pointer: Value, count: int) -> Vector:
        """Load `count` floats, with zeros in the remaining lanes."""
        on = self.code.first_lanes(count, self.lanes)
        return self.vector(self.code.load(pointer, self.dtype, self.lanes, 1, on), self.dtype)

    def load_masks(self, pointer: Value, stride: int) -> Vector:
        masks = self.code.load(pointer, self.mask_dtype, self.lanes, stride)
        return self.vector(masks, self.mask_dtype)

    def mask_number(self, output: Index) -> Value:
        return self.code.builder.udiv(i64(output), i64(self.form.mask_bits))

    # Finding the taps that have a nonzero term

    def find_terms(self) -> None:
        """Fill `HAS_TERMS` one line of windows at a time, stopping if every bit is set."""
        code, form = self.code, self.form
        code.clear(
            self.address(WorkspaceRegion.HAS_TERMS),
            self.dtype,
            self.areas[WorkspaceRegion.HAS_TERMS].size,
        )
        lines = code.times(self.examples, math.prod(form.counts[:-1]))

        def some_outputs(first: Index, count: int, _: object) -> None:
            def one_line(line: Index, carried: list[Value]) -> list[Value]:
                def scan() -> Value:
                    indices = self.unravel(line, form.counts[:-1])
                    image, result = (
                        self.moved(self.arrays[part], indices, form.views[part].strides)
                        for part in (ArrayRole.IMAGE, ArrayRole.RESULT)
                    )
                    self.mask_results(code.advance(result, self.dtype, first), count)
                    return self.spread_masks(image, self.mask_number(first))

                return [code.only_if(carried[0], scan)]

            code.repeat(0, lines, 1, one_line, [BIT(1)])

        code.in_runs(form.width(ArrayRole.RESULT), form.mask_bits, some_outputs)

    def mask_results(self, line: Value, count: int) -> None:
        """Store in `LINE` each window's mask of nonzero outputs. Bits past `count` are set."""
        code, builder, form, lanes = self.code, self.code.builder, self.form, self.lanes
        kind, step = (
            ir.IntType(form.mask_bits),
            form.views[ArrayRole.RESULT].strides[len(form.counts)],
        )

        def one_window(i: Index, _: object) -> None:
            mask = kind((1 << form.mask_bits) - (1 << count))
            for j in range(0, count, lanes):
                is_set = self.load_floats(self.moved(line, (i, j), (step, 1)), count - j) != 0
                bits = builder.zext(builder.bitcast(is_set.value, ir.IntType(lanes)), kind)
                mask = builder.or_(mask, builder.shl(bits, kind(j)))
            builder.store(mask, self.address(WorkspaceRegion.LINE, i))

        code.repeat(0, form.counts[-1], 1, one_window)

    def spread_masks(self, line: Value, number: Value) -> Value:
        """OR each window's mask into the taps and channels at which the image is nonzero.

        The returned i1 says whether any bit was still clear beforehand.
        """
        code, builder, form = self.code, self.code.builder, self.form
        rank, strides = len(form.counts), form.views[ArrayRole.IMAGE].strides
        places = itertools.product(*map(range, form.taps))
        offsets = [int(numpy.dot(place, strides[1 + rank : -2])) for place in places]

        def some_taps(taps: range, channel: Index, count: int) -> Value:
            homes = [self.address(WorkspaceRegion.HAS_TERMS, tap, number, channel) for tap in taps]
            known = [self.load_masks(home, 1) for home in homes]
            is_spare = self.vector(integers(32, *range(self.lanes)), "i4") >= count
            is_open = (~functools.reduce(Vector.__and__, known) != 0) & ~is_spare

            def one_window(i: Index, carried: list[Value]) -> list[Value]:
                mask = self.load_masks(self.address(WorkspaceRegion.LINE, i), 0)
                window = self.moved(line, (i, channel), (strides[rank], 1))
                pixels = (code.advance(window, self.dtype, offsets[tap]) for tap in taps)
                found = (where(self.load_floats(x, count) != 0, mask, 0) for x in pixels)
                return [builder.or_(old, x.value) for old, x in zip(carried, found, strict=True)]

            with builder.if_then(any_open := code.any_lane(is_open.value)):
                masks = code.repeat(0, form.counts[-1], 1, one_window, [x.value for x in known])
                for mask, home in zip(masks, homes, strict=True):
                    code.store(mask, home, self.mask_dtype)
            return any_open

        def some_channels(channel: Index, count: int, carried: list[Value]) -> list[Value]:
            starts = range(0, self.taps, TAPS_AT_ONCE)
            runs = (range(self.taps)[start : start + TAPS_AT_ONCE] for start in starts)
            opens = [some_taps(taps, channel, count) for taps in runs]
            return [functools.reduce(builder.or_, opens, carried[0])]

        return code.in_runs(form.width(ArrayRole.IMAGE), self.lanes, some_channels, [BIT(0)])[0]

    # Repairing the filters

    def repair(self, channel: Index) -> None:
        """Repair one channel from `TAPS` into `Area.REPAIRED`. Call `find_terms` first."""
        code, builder, form = self.code, self.code.builder, self.form

        def some_outputs(first: Index, count: int, _: object) -> None:
            total = zero = self.zeros()
            smallest = zero.like(math.inf)
            for tap in range(self.taps):
                is_empty = self.is_empty(tap, channel, first)
                value = self.load_floats(self.address(WorkspaceRegion.TAPS, tap, first), count)
                home = self.address(WorkspaceRegion.REPAIRED, tap, first)
                code.store(where(is_empty, 0, value).value, home, self.dtype)
                size = where(is_empty, math.inf, abs(value))
                total, smallest = total + abs(value), where(size < smallest, size, smallest)
            least = total * (LEAST_SHARE / self.taps)
            with builder.if_then(code.any_lane((~(smallest >= least) | ~(total < math.inf)).value)):
                is_sound = self.check_taps(channel, first, count, least)
                with builder.if_then(code.any_lane((~is_sound).value), likely=False):
                    self.sum_directly(channel, first, count, is_sound)

        code.in_runs(form.width(ArrayRole.RESULT), self.lanes, some_outputs)

    def is_empty(self, tap: Index, channel: Index, first: Index) -> Vector:
        """Mark the outputs from `first` on for which a tap has no nonzero term."""
        builder, bits = self.code.builder, self.form.mask_bits
        shift = builder.trunc(builder.urem(i64(first), i64(bits)), ir.IntType(bits))
        lane_bits = integers(bits, *(1 << lane for lane in range(self.lanes)))
        own = builder.shl(lane_bits, self.code.splat(shift, self.lanes))
        home = self.address(WorkspaceRegion.HAS_TERMS, tap, self.mask_number(first), channel)
        masks = self.load_masks(home, 0)
        return (masks & masks.wrap(own)) == 0

    def check_taps(self, channel: Index, first: Index, count: int, least: Vector) -> Vector:
        """Mark the finite filters in which each tap is empty, or has terms that reach `least`."""
        code, form = self.code, self.form
        image = code.advance(self.arrays[ArrayRole.IMAGE], self.dtype, channel)
        result = code.advance(self.arrays[ArrayRole.RESULT], self.dtype, first)
        tap_strides = form.views[ArrayRole.IMAGE].strides[1 + len(form.counts) :]
        is_finite = least < math.inf

        def one_tap(tap: Index, carried: list[Value]) -> list[Value]:
            is_sound = is_finite.wrap(carried[0])
            size = abs(self.load_floats(self.address(WorkspaceRegion.REPAIRED, tap, first), count))
            is_small = is_sound & (size < least) & ~self.is_empty(tap, channel, first)
            pixels = self.moved(image, self.unravel(tap, form.taps[1:]), tap_strides)
            shortfall = self.shortfall(where(is_small, least, 0), pixels, result, count)
            return [(is_sound & ~(shortfall > 0)).value]

        return is_finite.wrap(code.repeat(0, self.taps, 1, one_tap, [is_finite.value])[0])

    def shortfall(self, least: Vector, image: Value, result: Value, count: int) -> Vector:
        """Subtract the magnitudes of a tap's terms from `least`, until no lane is positive."""
        code, form = self.code, self.form
        lengths, home = (self.examples, *form.counts), self.address(WorkspaceRegion.FILTERS)
        code.store(least.value, home, self.dtype)

        def scan(axis: int, pointers: Sequence[Value]) -> Value:
            """Emit the loop over one axis. The returned i1 says whether a lane is still short."""

            def at(i: Index) -> list[Value]:
                steps = (
                    form.views[part].strides[axis] for part in (ArrayRole.IMAGE, ArrayRole.RESULT)
                )
                pairs = zip(pointers, steps, strict=True)
                return [code.advance(pointer, self.dtype, i, step) for pointer, step in pairs]

            def one_window(i: Index, carried: list[Value]) -> list[Value]:
                pixel, outputs = at(i)
                x = least.wrap(code.load(pixel, self.dtype, self.lanes, 0))
                return [(least.wrap(carried[0]) - abs(x * self.load_floats(outputs, count))).value]

            def one_slice(i: Index, carried: list[Value]) -> list[Value]:
                return [code.only_if(carried[0], lambda: scan(axis + 1, at(i)))]

            if axis + 1 < len(lengths):
                return code.repeat(0, lengths[axis], 1, one_slice, [BIT(1)])[0]
            before = self.load_floats(home, self.lanes).value
            (rest,) = code.repeat(0, lengths[axis], 1, one_window, [before])
            code.store(rest, home, self.dtype)
            return code.any_lane((least.wrap(rest) > 0).value)

        code.only_if(code.any_lane((least > 0).value), lambda: scan(0, [image, result]))
        return self.load_floats(home, self.lanes)

    def sum_directly(self, channel: Index, first: Index, count: int, is_sound: Vector) -> None:
        """Recompute the filters outside `is_sound` directly, leaving the other lanes unchanged."""
        code, form, rank = self.code, self.form, len(self.form.counts)
        views = {
            part: view.narrow(1 + 2 * rank, 0, 1).narrow(2 + 2 * rank, 0, count)
            for part, view in zip(ArrayRole, form.views, strict=True)
        }
        strides = View.dense((*form.taps, 1, self.lanes)).strides
        views[ArrayRole.WEIGHT] = View.of(
            views[ArrayRole.WEIGHT].shape, (*[0] * (1 + rank), *strides)
        )
        code.call(
            direct_weights(self.subroutines, form, self.row_counts, views),
            self.examples,
            BIT(1),
            code.advance(self.arrays[ArrayRole.IMAGE], self.dtype, channel),
            code.advance(self.arrays[ArrayRole.RESULT], self.dtype, first),
            self.address(WorkspaceRegion.FILTERS),
        )

        def one_tap(tap: Index, _: object) -> None:
            home = self.address(WorkspaceRegion.REPAIRED, tap, first)
            old, new = (
                self.load_floats(x, count)
                for x in (home, self.address(WorkspaceRegion.FILTERS, tap))
            )
            code.store(where(is_sound, old, new).value, home, self.dtype)

        code.repeat(0, self.taps, 1, one_tap)

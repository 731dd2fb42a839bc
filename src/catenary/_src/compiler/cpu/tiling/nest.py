"""Choose the loop nest of a `FusedLoop`: which axes to merge, and which axis to vectorise."""

import math
from typing import NamedTuple

from catenary._src.base.dtypes import is_boolean
from catenary._src.compiler.cpu.target import Target
from catenary._src.compiler.cpu.tiling.rows import rows_of
from catenary._src.compiler.ir.graph import DType
from catenary._src.compiler.ir.ops import TRANSCENDENTAL, Op
from catenary._src.compiler.schedule.kernels import Buffer, FusedLoop, Instruction

FAR_BYTES = 128 * 1024


class LoopAxis(NamedTuple):
    """One loop of a nest, with a stride for each read and write.

    Attributes:
        lengths: The trip counts that the loop can have at run time. There are several if the last
            tile or strip is short.
        per_row: If the trip count varies, it is `per_row` times the kernel's `rows` argument.
    """

    lengths: tuple[int, ...]
    strides: tuple[int, ...]
    per_row: int = 0


class Nest(NamedTuple):
    """Everything that determines a `FusedLoop`'s code. Equal nests share one function.

    Attributes:
        counters: For each access, whether its buffer is an index sequence with no memory.
        far: The numbers of the reads to prefetch: large inputs and constants, which are seldom in a
            near cache.
    """

    axes: tuple[LoopAxis, ...]
    dtypes: tuple[DType, ...]
    counters: tuple[bool, ...]
    body: tuple[Instruction, ...]
    results: tuple[int, ...]
    combine: Op | None
    reduces: bool
    far: tuple[int, ...] = ()

    @property
    def is_hot(self) -> bool:
        """Whether a call does enough work to justify unrolled code, which compiles more slowly."""
        return math.prod(axis.lengths[0] for axis in self.axes) >= 2048


def nest_of(loop: FusedLoop, row_counts: tuple[int, ...]) -> Nest:
    """Build the nest of a loop whose tiles have `row_counts` rows, merging contiguous axes."""
    views = [access.view for access in loop.accesses]
    cut = rows_of(loop).axes[0]
    axes: list[LoopAxis] = []
    for i, n in enumerate(loop.shape):
        strides = tuple(view.strides[i] for view in views)
        if i == cut:
            axes.append(LoopAxis(row_counts, strides, per_row=int(len(row_counts) > 1)))
        elif n > 1 and axes and axes[-1].strides == tuple(n * stride for stride in strides):
            outer = axes.pop()
            axes.append(LoopAxis(tuple(n * m for m in outer.lengths), strides, n * outer.per_row))
        elif n > 1:
            axes.append(LoopAxis((n,), strides))
    buffers = [access.buffer for access in loop.accesses]
    return Nest(
        tuple(axes) or (LoopAxis((1,), (0,) * len(views)),),
        tuple(buffer.dtype for buffer in buffers),
        tuple(buffer.is_counter for buffer in buffers),
        loop.body,
        loop.results,
        loop.combine,
        loop.reduces,
        tuple(i for i, (buffer, _) in enumerate(loop.reads) if _is_far(buffer)),
    )


def _is_far(buffer: Buffer) -> bool:
    return buffer.source is not None and not buffer.is_counter and buffer.nbytes >= FAR_BYTES


class Lanes(NamedTuple):
    """The axis to vectorise, the number of lanes, and the estimated instruction count."""

    axis: int
    width: int
    cost: float


def choose_lanes(nest: Nest, target: Target) -> Lanes:
    """Choose the vector axis and width with the lowest estimated cost."""
    sizes = [step.dtype.itemsize for step in nest.body if not is_boolean(step.dtype)]
    widest = target.vector_bytes // max(min(sizes, default=4), 4)
    work = sum(16 * (step.op in TRANSCENDENTAL) + bool(step.operands) for step in nest.body)
    options = [(float(work + len(nest.dtypes)), 0, len(nest.axes) - 1, 1)]
    for i, axis in enumerate(nest.axes):
        length, is_summed = axis.lengths[0], axis.strides[-1] == 0
        if length == 1 or (is_summed and not nest.reduces):  # lanes must not share an address
            continue
        lanes = min(widest, 1 << (length - 1).bit_length())
        gathered = sum(
            stride if target.spans(stride) else lanes
            for stride, counter in zip(axis.strides, nest.counters, strict=True)
            if stride not in (0, 1) and not counter
        )
        cost = math.ceil(length / lanes) * (work + len(nest.dtypes) + 2 * gathered)
        options.append(((cost + 4 * is_summed) / length, -i, i, lanes))
    per_element, _, best, lanes = min(options)
    if nest.reduces and nest.is_hot and work <= 4 and set(nest.axes[best].strides) <= {0, 1}:
        # A width of several registers gives independent accumulators, which hide latency.
        length = math.gcd(*nest.axes[best].lengths)
        fitting = (n for n in (4 * lanes, 2 * lanes) if length % n == 0 or length >= 8 * n)
        lanes = next(fitting, lanes) if lanes == widest else lanes
    return Lanes(best, lanes, per_element * math.prod(axis.lengths[0] for axis in nest.axes))

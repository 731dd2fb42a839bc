"""Transpose a stage's tiles, so that the batch runs along the vector lanes, when that is faster.

A layer of 20 units fills only 20 of 32 lanes. A buffer that is local to one tile may have any
layout, so it can hold the tile transposed. Products then become `w @ x.T`, with full vectors of
rows.
"""

from dataclasses import replace

from catenary._src.compiler.cpu.gemm.products import BATCH, COLUMN, DEPTH, ROW, Gemm
from catenary._src.compiler.cpu.target import Target
from catenary._src.compiler.cpu.tiling.nest import choose_lanes, nest_of
from catenary._src.compiler.cpu.tiling.rows import rows_of
from catenary._src.compiler.cpu.tiling.tiles import Stage
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.schedule.kernels import Access, Buffer, FusedLoop, Kernel, copy

#: Transpose only if the estimated cost is at most this fraction of the row-major cost.
WORTHWHILE = 0.9


def with_best_lanes(stage: Stage, target: Target) -> Stage:
    """Return `stage`, or its transposed form if that is estimated to be cheaper."""
    if stage.tile < 8 or not stage.local or stage.wide:
        return stage
    other = _transposed(stage)
    if other is None or _cost(other, target) > WORTHWHILE * _cost(stage, target):
        return stage
    return other


def _transposed(stage: Stage) -> Stage | None:
    """Transpose the stage's local buffers. Return None if none can be, or if tiling would break."""
    flipped = set(stage.local)
    for kernel in stage.kernels:
        if rows_of(kernel).length != stage.rows or not _takes_any_layout(kernel):
            flipped -= {access.buffer for access in kernel.accesses}
    if not flipped:
        return None
    result = replace(stage, kernels=[], local=set(stage.local), starts=set())
    for kernel in stage.kernels:
        rows = rows_of(kernel)
        reads, writes = (
            [_flip(x, rows.axes[0], stage.tile) if x.buffer in flipped else x for x in side]
            for side in (kernel.reads, kernel.writes)
        )
        new = replace(kernel, reads=reads, writes=writes)
        if rows_of(new) != rows:  # an accumulating loop is tiled only if its rows are disjoint
            return None
        if isinstance(new, Gemm):
            if _arranged(new) is None and new.reads[0].buffer not in flipped:
                _copy_left(new, result)
            if (arranged := _arranged(new)) is None:
                return None
            new = arranged
        result.kernels.append(new)
        if kernel in stage.starts:
            result.starts.add(new)
    return result


def _takes_any_layout(kernel: Kernel) -> bool:
    if isinstance(kernel, Gemm):
        return kernel.roles == ROW + DEPTH + COLUMN and kernel.panel_stride is None
    return isinstance(kernel, FusedLoop)


def _flip(access: Access, axis: int | None, tile: int) -> Access:
    """Transpose an access within the tile: element `j` of row `i` moves to `j * tile + i`."""
    view = access.view
    strides = [1 if i == axis else stride * tile for i, stride in enumerate(view.strides)]
    return Access(access.buffer, View.of(view.shape, strides, view.offset * tile))


def _arranged(gemm: Gemm) -> Gemm | None:
    """Return `gemm` or its transpose, whichever can be vectorised, or None if neither can."""
    if gemm.by_panels or gemm.by_dots:
        return gemm
    return gemm.transposed() if gemm.transposed().by_panels else None


def _copy_left(gemm: Gemm, stage: Stage) -> None:
    """Make `gemm` read a transposed copy of its left operand's tile, for a non-local operand."""
    (buffer, view), axes = gemm.reads[0], [gemm.cut, 1 - gemm.cut]
    source = View.of(view.shape[:2], view.strides[:2], view.offset).permute(axes)
    target = _flip(
        Access(Buffer(source.size, buffer.dtype), View.dense(source.shape)), 0, stage.tile
    )
    stage.kernels.append(replace(copy(Access(buffer, source), target), node=gemm.node))
    stage.local.add(target.buffer)
    strides = (*target.view.permute(axes).strides, 0)
    gemm.reads[0] = Access(target.buffer, View.of(view.shape, strides))


def _cost(stage: Stage, target: Target) -> float:
    """Estimate the number of vector instructions for one tile."""
    total = 0.0
    for kernel in stage.kernels:
        rows = rows_of(kernel).length // stage.rows * stage.tile
        if isinstance(kernel, FusedLoop):
            total += choose_lanes(nest_of(kernel, (rows,)), target).cost
        elif isinstance(kernel, Gemm):
            sizes = {role: kernel.length(role) for role in (BATCH, ROW, DEPTH, COLUMN)}
            cut = kernel.roles[kernel.cut]
            sizes[cut] = sizes[cut] // kernel.shape[kernel.cut] * rows
            batch, m, k, n = sizes.values()
            lanes = target.lanes(kernel.writes[0].buffer.dtype)
            if kernel.by_panels:
                total += batch * m * (k + 2) * -(-n // lanes)
            else:
                total += batch * m * n * (-(-k // lanes) + 2)
    return total

"""Find the axis along which each kind of kernel can be tiled, and estimate a kernel's cost."""

import math
from typing import NamedTuple

from catenary._src.compiler.cpu.gemm.products import DEPTH, Gemm
from catenary._src.compiler.cpu.winograd.convolutions import ArrayRole, Convolution
from catenary._src.compiler.ir.ops import TRANSCENDENTAL, Op
from catenary._src.compiler.schedule.kernels import (
    Access,
    Callback,
    FusedLoop,
    Gate,
    Kernel,
    PrefixScan,
    Repeat,
    Scatter,
    Take,
)


class Rows(NamedTuple):
    """The axis along which a kernel is tiled. Its indices are called rows.

    Attributes:
        length: The number of rows; 1 if the kernel cannot be tiled.
        axes: The axis's number in each read and then each write, or None in an access that lacks
            it.
        combine: The reduction operation, if all rows accumulate into the same output elements.
    """

    length: int
    axes: tuple[int | None, ...]
    combine: Op | None = None


def rows_of(kernel: Kernel) -> Rows:
    """Return the axis along which `kernel` is tiled. Every kind of kernel needs a case here."""
    count = len(kernel.accesses)
    match kernel:
        case FusedLoop() if any(n > 1 for n in kernel.shape):
            axis = next(i for i, n in enumerate(kernel.shape) if n > 1)
            rows = Rows(kernel.shape[axis], (axis,) * count)
            written = kernel.writes[0]
            if kernel.reduces and not written.view.strides[axis]:
                return rows._replace(combine=kernel.combine)
            if kernel.combine is None or kernel.reduces or _rows_are_apart(written, axis):
                return rows
        case Gemm(cut=axis):
            is_summed = kernel.roles[axis] == DEPTH
            return Rows(kernel.shape[axis], (axis,) * count, Op.ADD if is_summed else None)
        case Convolution(form=form):
            return Rows(
                form.shape[0], (0,) * count, Op.ADD if form.sought is ArrayRole.WEIGHT else None
            )
        case Take():
            return Rows(kernel.reads[1].view.size, (None, 0, 0))
        case PrefixScan():
            return Rows(kernel.writes[0].view.shape[0], (0, 0))
        case FusedLoop() | Scatter() | Callback() | Repeat() | Gate():
            pass
        case _:
            raise NotImplementedError(f"tiling does not know the kernel {type(kernel).__name__}")
    return Rows(1, (None,) * count)


def _rows_are_apart(access: Access, axis: int) -> bool:
    low, high = access.view.narrow(axis, 0, 1).bounds()
    return high - low < abs(access.view.strides[axis])


def is_aligned(access: Access, axis: int | None) -> bool:
    """Whether row `r` of `n` touches only the `r`-th of `n` equal parts of the buffer."""
    if axis is None:
        return False
    view = access.view
    if view.strides[axis] * view.shape[axis] != access.buffer.size:
        return False
    return view.narrow(axis, 0, 1).bounds()[1] < view.strides[axis]


def cycles(kernel: Kernel) -> int:
    """Estimate a kernel's time. The estimate ignores the machine, so tiling and rounding do too."""
    if isinstance(kernel, Gemm):
        batch, m, k, n = kernel.dimensions
        return batch * m * k * max(n, 16) // 24
    if isinstance(kernel, Convolution):
        return math.prod(kernel.form.shape) // 40
    size = kernel.writes[0].view.size if kernel.writes else 1
    if isinstance(kernel, FusedLoop):
        work = sum(16 if step.op in TRANSCENDENTAL else 1 for step in kernel.body)
        return size * (work + 2 * len(kernel.accesses)) // 24
    return size

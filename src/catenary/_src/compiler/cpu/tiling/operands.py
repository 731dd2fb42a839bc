"""Decide which operands to copy or pack into a better layout, and which to read in place."""

import collections
import math
from collections.abc import Callable, Hashable, Sequence

from catenary._src.compiler.cpu.codegen.transpose import SHORTEST
from catenary._src.compiler.cpu.gemm.products import COLUMN, DEPTH, ROW, Gemm, as_gemm, panel_width
from catenary._src.compiler.cpu.target import Target
from catenary._src.compiler.cpu.tiling.nest import choose_lanes, nest_of
from catenary._src.compiler.cpu.tiling.rows import rows_of
from catenary._src.compiler.cpu.winograd.convolutions import Convolution
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.schedule.kernels import (
    Access,
    Buffer,
    FusedLoop,
    Gate,
    Kernel,
    Product,
    copy,
)

#: Pack a right operand above this size, so that its panels are contiguous, if at least
#: `PACKING_ROWS` rows use it.
PACKING_BYTES = 32 * 1024
PACKING_ROWS = 48
#: A small right operand with at most this many columns is packed as a single panel, so that
#: `lanes.py` can still transpose the product.
NARROW = 64
#: A transposed left operand is copied if it spans more than this, and enough columns read it.
COPYING_BYTES = 512 * 1024
COPYING_COLUMNS = 256
#: Strides that are multiples of this many bytes map to only a few cache sets. Such a left operand
#: is copied from the smaller span `CROWDING_BYTES`, if at least `CROWDING_PANELS` panels read it.
CROWDING_STEP = 1024
CROWDING_BYTES = 64 * 1024
CROWDING_PANELS = 16
#: A short operand is repeated in memory only if the loop reads the repeated copy this many times.
REPEATED_RUNS = 64


def prepare_operands(
    kernels: list[Kernel], target: Target, repeats: Callable[[Buffer], int] = lambda _: 1
) -> list[Kernel]:
    """Replace each `Product` by a `Gemm` and insert operand copies, keeping dependency order.

    `repeats` says how many runs of the kernels one copy of a buffer serves, in a loop's body.
    """
    terms: dict[Buffer, list[Product]] = collections.defaultdict(list)
    for kernel in kernels:
        if isinstance(kernel, Product):
            terms[kernel.writes[0].buffer].append(kernel)
    new: dict[Kernel, Kernel] = {kernel: kernel for kernel in kernels}
    for products in terms.values():
        along_depth = _sums_over_rows(products)
        new.update({product: as_gemm(product, along_depth) for product in products})
    _read_windows_in_place(new)

    copier = _Copier(target, list(new.values()), repeats)
    for kernel in new.values():
        kernel.after = [new[other] for other in kernel.after if other in new]
        copier.add(kernel)
    _connect(copier.kernels)
    return copier.kernels


def _sums_over_rows(products: list[Product]) -> bool:
    """Whether to tile the products along k, as for a weight's gradient.

    The operands must have k as their outer axis, and be large enough to justify partial copies of
    the result.
    """
    views = [(a.view, b.view) for a, b in (product.reads for product in products)]
    if any(len(a.shape) > 2 or a.strides[0] > a.strides[1] or b.strides[1] != 1 for a, b in views):
        return False
    return sum(a.size + b.size for a, b in views) >= 4 * products[0].writes[0].view.size


def _read_windows_in_place(new: dict[Kernel, Kernel]) -> None:
    """Remove each copy that is read only as a left operand, such as a convolution's im2col."""
    readers: dict[Buffer, list[tuple[Kernel, int]]] = collections.defaultdict(list)
    writers = collections.Counter(access.buffer for kernel in new for access in kernel.writes)
    for kernel in new:
        for i, access in enumerate(kernel.reads):
            readers[access.buffer].append((kernel, i))
    for loop in [kernel for kernel in new if isinstance(kernel, FusedLoop) and kernel.is_copy]:
        (source,), ((buffer, view),) = loop.reads, loop.writes
        uses = readers[buffer]
        if not buffer.is_temporary or writers[buffer] > 1 or not view.is_dense:
            continue
        if not all(isinstance(kernel, Product) and i == 0 for kernel, i in uses):
            continue
        runs = [new[kernel].reads[0].view.runs_through(source.view) for kernel, _ in uses]
        if all(runs):
            del new[loop]
            for (kernel, _), own in zip(uses, runs, strict=True):
                gemm = new[kernel]
                assert isinstance(gemm, Gemm) and own is not None
                new[kernel] = gemm.with_left(own, source)


class _Copier:
    """Build the kernel list, inserting before each kernel the operand copies that speed it up."""

    def __init__(
        self, target: Target, kernels: list[Kernel], repeats: Callable[[Buffer], int]
    ) -> None:
        self.target = target
        self.kernels: list[Kernel] = []
        self.made: dict[Hashable, Buffer] = {}
        self.rows_using: collections.Counter[Hashable] = collections.Counter()
        for kernel in kernels:
            if isinstance(kernel, Gemm):
                right = kernel.reads[1]
                self.rows_using[_compact(right)] += kernel.length(ROW) * repeats(right.buffer)

    def add(self, kernel: Kernel) -> None:
        if isinstance(kernel, Gemm):
            if self.is_worth_packing(kernel):
                self.pack(kernel)
            if _is_left_scattered(kernel, self.target):
                self.reorder(kernel, 0, kernel.roles.index(DEPTH))
        elif isinstance(kernel, FusedLoop) and not kernel.is_copy:
            # Longer contiguous runs can make a transpose unnecessary, and a transpose can allow
            # longer runs, so lengthen them both before and after.
            self.lengthen_runs(kernel)
            self.avoid_gathers(kernel)
            self.lengthen_runs(kernel)
        self.kernels.append(kernel)

    def is_worth_packing(self, gemm: Gemm) -> bool:
        _, _, k, n = gemm.dimensions
        dtype, rows = gemm.writes[0].buffer.dtype, self.rows_using[_compact(gemm.reads[1])]
        if gemm.may_cancel:
            rows = gemm.length(ROW)
        if not gemm.by_panels:
            # With few rows, dot products and their horizontal sums cost less than packing.
            return not (gemm.by_dots and rows < min(PACKING_ROWS, k // 3))
        is_large = k * n * dtype.itemsize > PACKING_BYTES and n > panel_width(self.target, dtype, n)
        return is_large and rows >= PACKING_ROWS and gemm.roles[gemm.cut] != DEPTH

    def pack(self, gemm: Gemm) -> None:
        """Lay out the right operand with the axes (*batch, panel, *depth, column)."""
        (buffer, view), n = gemm.reads[1], gemm.length(COLUMN)
        width, at = panel_width(self.target, buffer.dtype, n), gemm.roles.index(ROW)
        if n <= NARROW and gemm.length(DEPTH) * n * buffer.dtype.itemsize <= PACKING_BYTES:
            width *= -(-n // width)
        lengths = list(_without_repeats(view).shape[:-1])
        layout = View.dense((*lengths[:at], -(-n // width), *lengths[at:], width))
        key = (_compact(gemm.reads[1]), gemm.dimensions[2:])
        if key not in self.made:
            self.made[key] = Buffer(layout.size, buffer.dtype)
            across = view.strides[-1]
            strides = (*view.strides[:at], width * across, *view.strides[at:])
            for first, panels, columns in (0, n // width, width), (n // width, 1, n % width):
                if panels and columns:
                    part = layout.narrow(at, first, panels).narrow(len(view.shape), 0, columns)
                    source = View.of(part.shape, strides, view.offset + first * width * across)
                    self.copy(gemm, Access(buffer, source), Access(self.made[key], part))
        strides = (*layout.strides[:at], *layout.strides[at + 1 :])
        gemm.reads[1] = Access(self.made[key], View.of(view.shape, strides))
        gemm.panel_stride = layout.strides[at] if n > width else None

    def avoid_gathers(self, loop: FusedLoop) -> None:
        """Transpose strided operands first: that is several times faster than gathering them."""
        nest = nest_of(loop, (rows_of(loop).length,))
        choice = choose_lanes(nest, self.target)
        steps = nest.axes[choice.axis].strides
        along = [
            axis
            for axis, n in enumerate(loop.shape)
            if n > 1
            and nest.axes[choice.axis].lengths[0] >= SHORTEST
            and tuple(x.view.strides[axis] for x in loop.reads) == steps[: len(loop.reads)]
        ]
        for i, (buffer, view) in enumerate(loop.reads):
            dense = math.prod(_dense_run(view))
            is_quick = dense >= SHORTEST and buffer.dtype.itemsize >= 4 and not buffer.is_counter
            if along and steps[i] > 1 and is_quick and _without_repeats(view).size <= buffer.size:
                self.reorder(loop, i, along[-1])

    def lengthen_runs(self, loop: FusedLoop) -> None:
        """Repeat a short broadcast operand, such as a bias, so that the two inner axes merge.

        This is done only if the inner axis wastes vector lanes, and no other operand prevents the
        merge.
        """
        long = [axis for axis, n in enumerate(loop.shape) if n > 1]
        if len(long) < 3:  # the outermost axis is tiled, so it is not merged
            return
        outer, inner = long[-2:]
        count, n = loop.shape[outer], loop.shape[inner]
        is_wasteful = 8 * (-n % self.target.lanes(loop.writes[0].buffer.dtype)) > n
        if not is_wasteful or math.prod(loop.shape[:outer]) < REPEATED_RUNS:
            return
        views = [access.view for access in loop.accesses]
        breaks = [
            i for i, view in enumerate(views) if view.strides[outer] != n * view.strides[inner]
        ]
        short = [
            i
            for i, (buffer, view) in enumerate(loop.reads)
            if not (buffer.is_counter or any(view.strides[:inner])) and view.strides[inner]
        ]
        if breaks != short:
            return
        for i in short:
            (buffer, view), layout = loop.reads[i], View.dense((count, n))
            source = View.of(layout.shape, (0, view.strides[inner]), view.offset)
            repeated = Buffer(layout.size, buffer.dtype)
            self.copy(loop, Access(buffer, source), Access(repeated, layout))
            strides = [{outer: n, inner: 1}.get(axis, 0) for axis in range(len(loop.shape))]
            loop.reads[i] = Access(repeated, View.of(loop.shape, strides))

    def reorder(self, kernel: Kernel, number: int, innermost: int) -> None:
        """Redirect read `number` to a copy in which axis `innermost` has stride 1."""
        buffer, view = kernel.reads[number]
        source = _without_repeats(view)
        order = sorted(range(len(view.shape)), key=lambda axis: axis == innermost)
        layout = View.dense(source.permute(order).shape)
        copied = Buffer(layout.size, buffer.dtype)
        self.copy(kernel, Access(buffer, source.permute(order)), Access(copied, layout))
        strides = [layout.strides[order.index(axis)] for axis in range(len(order))]
        kernel.reads[number] = Access(copied, View.of(view.shape, strides))

    def copy(self, reader: Kernel, source: Access, target: Access) -> None:
        self.kernels.append(copy(source, target))
        self.kernels[-1].node = reader.node


def _is_left_scattered(gemm: Gemm, target: Target) -> bool:
    """Whether many panels reread the left operand, with a stride along k that evicts it."""
    if gemm.roles != ROW + DEPTH + COLUMN or gemm.cut:
        return False
    (buffer, view), (_, k, n) = gemm.reads[0], gemm.shape
    step = view.strides[1] * buffer.dtype.itemsize
    if step % CROWDING_STEP == 0 and n >= CROWDING_PANELS * panel_width(target, buffer.dtype, n):
        return k * step > CROWDING_BYTES
    return n >= COPYING_COLUMNS and k * step > COPYING_BYTES


def _without_repeats(view: View) -> View:
    """Shrink each broadcast axis of `view` to length 1."""
    shape = [n if stride else 1 for n, stride in zip(view.shape, view.strides, strict=True)]
    return View.of(shape, view.strides, view.offset)


def _compact(access: Access) -> Access:
    return Access(access.buffer, _without_repeats(access.view))


def _dense_run(view: View) -> Sequence[int]:
    """The lengths of the axes that together step through memory one element at a time."""
    run: list[int] = []
    for stride, n in sorted(zip(view.strides, view.shape, strict=True)):
        if stride == math.prod(run):
            run.append(n)
    return run


def _cut_of(kernel: Kernel) -> Hashable:
    """A key that differs for two terms of a sum that write different parts of it in one tile.

    It is None for a kernel that is no product.
    """
    if isinstance(kernel, Gemm):
        return kernel.cut_span
    return 0 if isinstance(kernel, Convolution) else None


def _connect(kernels: list[Kernel]) -> None:
    """Recompute each kernel's dependencies (`after`), since its reads may have been redirected."""
    writers: dict[Buffer, list[Kernel]] = collections.defaultdict(list)
    readers: dict[Buffer, list[Kernel]] = collections.defaultdict(list)
    terms: dict[Buffer, dict[Hashable, list[Kernel]]] = collections.defaultdict(dict)
    for kernel in kernels:
        written = {access.buffer for access in kernel.writes}
        after = [
            other
            for other in kernel.after
            if isinstance(kernel, Gate)
            or isinstance(other, Gate)
            or any(access.buffer in written for access in other.writes)
        ]
        for access in kernel.reads:
            after += writers[access.buffer]
        for access in kernel.writes:
            after += readers[access.buffer]
            if (cut := _cut_of(kernel)) is not None:
                by_cut = terms[access.buffer]
                after += [x for other, alike in by_cut.items() if other != cut for x in alike]
                by_cut.setdefault(cut, []).append(kernel)
        kernel.after = list(dict.fromkeys(after))
        for access in kernel.reads:
            readers[access.buffer].append(kernel)
        for access in kernel.writes:
            writers[access.buffer].append(kernel)

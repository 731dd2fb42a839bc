"""Choose the sizes of a stage's tiles, strips and groups. They depend only on shapes."""

import collections
import itertools
import math
from dataclasses import dataclass, field

from catenary._src.compiler.cpu.gemm.products import BATCH, Gemm
from catenary._src.compiler.cpu.tiling.rows import Rows, cycles, is_aligned
from catenary._src.compiler.cpu.tiling.strips import Run, runs_of
from catenary._src.compiler.cpu.winograd.convolutions import Convolution
from catenary._src.compiler.schedule.kernels import Buffer, FusedLoop, Kernel

#: The budget for a tile's working set: about half of a core's second-level cache.
TILE_BYTES = 512 * 1024
#: The budget, in the last-level cache, for a tile that most kernels process in strips.
FAR_TILE_BYTES = 8 * 1024 * 1024
#: Less work than this is not worth handing to another thread.
TASK_CYCLES = 8_000
MAX_GROUPS = 32
#: More iterations of a loop than this justify no smaller tiles, since each has its own overhead.
COUNTED_REPEATS = 8
#: A product needs this many rows to amortise reading its right operand.
PRODUCT_ROWS = 16
#: The most rows required when the right operand is too large for a near cache. A small batch gets
#: fewer, so that every thread has work.
FAR_PRODUCT_ROWS = 128


@dataclass(eq=False)
class Stage:
    """A chain of kernels that runs tile by tile. Each thread takes whole groups of tiles.

    Attributes:
        rows: The number of rows. Each kernel's row count is a multiple of it.
        tile: The rows in a tile. The last tile may have fewer.
        groups: The number of parallel tasks, each a range of consecutive tiles.
        wide: If not empty, only these kernels process a whole tile at once. The others process
            `strip` rows at a time.
        local: The buffers that hold only the current tile, in per-thread scratch memory.
        partials: Maps the output of a reduction over rows to a buffer with one partial result for
            each group.
        starts: The kernels that overwrite their destination instead of accumulating into it.
    """

    kernels: list[Kernel]
    rows: int
    tile: int
    groups: int = 1
    wide: set[Kernel] = field(default_factory=set)
    strip: int = 0
    local: set[Buffer] = field(default_factory=set)
    partials: dict[Buffer, Buffer] = field(default_factory=dict)
    starts: set[Kernel] = field(default_factory=set)

    @property
    def tiles(self) -> int:
        return -(-self.rows // self.tile)

    @property
    def runs(self) -> list[Run]:
        return runs_of(self.kernels, self.wide, self.tile, self.strip or self.tile)


def tiled(
    kernels: list[Kernel],
    rows: dict[Kernel, Rows],
    users: dict[Buffer, set[Kernel]],
    repeats: int = 1,
) -> Stage:
    """Build the stage of `kernels`.

    `users` maps each buffer to all the kernels that access it. A task runs its tile `repeats`
    times, if the stage is the body of a loop.
    """
    count = math.gcd(*(rows[kernel].length for kernel in kernels))
    stage = Stage(kernels, count, tile=count)
    members = set(kernels)
    aligned: dict[Buffer, bool] = {}
    for kernel in kernels:
        for access, axis in zip(kernel.accesses, rows[kernel].axes, strict=True):
            aligned[access.buffer] = aligned.get(access.buffer, True) and is_aligned(access, axis)
    by_rows = [buffer for buffer, everywhere in aligned.items() if everywhere]
    stage.local = {b for b in by_rows if b.is_temporary and users[b] <= members}

    work = sum(map(cycles, kernels))
    tasks = max(1, min(work * min(repeats, COUNTED_REPEATS) // TASK_CYCLES, MAX_GROUPS))
    peak = _peak_bytes(kernels, set(by_rows))
    fitting = max(1, TILE_BYTES * count // peak)
    tile = min(fitting, -(-count // tasks))
    products = {k: n for k in kernels if (n := _product_rows(k))}
    operands = {k: {b for b, _ in k.accesses if not aligned[b]} for k in products}
    weights = _bytes_of(set().union(*operands.values()))
    if products:
        tile = max(tile, _least_tile(products, count, weights))
    stage.tile = _even_tile(count, tile, is_shared=tasks > 1)
    wide = {
        k
        for k, n in products.items()
        if n * fitting < max(2 * PRODUCT_ROWS, _rows_needed(n, _bytes_of(operands[k]))) * count
    }
    if stage.tile >= 2 * fitting and len(wide) < len(products):
        most = min(stage.tile, max(FAR_TILE_BYTES, 4 * weights) * count // peak)
        _cut_into_strips(stage, wide, fitting, max(most, 1))

    summed = sum(b.size for b in {k.writes[0].buffer for k in kernels if rows[k].combine})
    # Each group adds about a cycle for each element of the partial sums. The first few groups gain
    # the most parallelism, so they are allowed more overhead.
    affordable = max(2, work // (64 * summed + 1), min(8, work // (16 * summed + 1)))
    stage.groups = min(stage.tiles, 1 << min(tasks, affordable).bit_length() - 1)
    return stage


def _product_rows(kernel: Kernel) -> int:
    """Count the rows that share a product's weights; 0 if there are none.

    A Winograd block counts as half a row.
    """
    if isinstance(kernel, Convolution):
        return -(-kernel.form.shape[0] * math.prod(kernel.form.blocks) // 2)
    if isinstance(kernel, Gemm) and kernel.roles[kernel.cut] != BATCH:
        return kernel.length(kernel.roles[kernel.cut])
    return 0


def _cut_into_strips(stage: Stage, wide: set[Kernel], strip: int, tile: int) -> None:
    """Set sizes of at most about `tile` and `strip`, aiming at a power-of-two number of tiles."""
    tile = -(-stage.rows // (1 << (-(-stage.rows // tile) - 1).bit_length()))
    strips = -(-tile // strip)
    strip = -(-tile // strips)
    stage.tile = min(strips * strip, stage.rows) if wide else strip
    if wide and strips > 1:
        stage.wide, stage.strip = wide, strip


def _least_tile(products: dict[Kernel, int], count: int, weight_bytes: int) -> int:
    """Return the smallest tile with enough rows for the products.

    Short products that together take under an eighth of the time may get only half enough.
    """
    times: collections.Counter[int] = collections.Counter()
    for product, length in products.items():
        times[length] += cycles(product)
    lengths = sorted(times)
    so_far = itertools.accumulate(times[n] for n in lengths)
    fewest = next(n for n, time in zip(lengths, so_far, strict=True) if 8 * time >= times.total())
    least = _rows_needed(fewest, weight_bytes)
    return max(least * count // fewest, least // 2 * count // lengths[0])


def _rows_needed(length: int, weight_bytes: int) -> int:
    """Return how many of a product's `length` rows amortise reading its weights."""
    if weight_bytes > 2 * TILE_BYTES:
        return min(max(2 * PRODUCT_ROWS, length // 8), FAR_PRODUCT_ROWS)
    return PRODUCT_ROWS


def _bytes_of(buffers: set[Buffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers)


def _even_tile(rows: int, tile: int, is_shared: bool) -> int:
    """Return a size near `tile` that splits `rows` evenly, in whole vectors if tiles are large.

    If threads share the stage (`is_shared`), the size aims at an even number of tiles.
    """
    tiles = -(-rows // tile)
    if is_shared:
        tiles += tiles % 2
    tile = -(-rows // tiles)
    multiple = 16 if tile * tiles > 256 and tile > 48 else 1
    return min(rows, -(-tile // multiple) * multiple)


def _peak_bytes(kernels: list[Kernel], buffers: set[Buffer]) -> int:
    """Return the peak total size of the `buffers` that are live at the same time."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for i, kernel in enumerate(kernels):
        for buffer, _ in kernel.accesses:
            if buffer in buffers:
                spans[buffer] = (spans.get(buffer, (i, i))[0], i)
    change = [0] * (len(kernels) + 1)
    for buffer, (first, last) in spans.items():
        change[first] += buffer.nbytes
        change[last + 1] -= buffer.nbytes
    # Count a loop's iterations too, so that a long sum of fused values is still tiled, for
    # accuracy.
    largest = max((math.prod(k.shape) for k in kernels if isinstance(k, FusedLoop)), default=1)
    return max(1, largest, *itertools.accumulate(change))

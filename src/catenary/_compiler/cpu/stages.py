"""Row tiling: grouping kernels into stages that take a few rows through all of them at once.

Where each row of a kernel needs only the same row of another, the two need no barrier between them,
and the buffer between them need only hold one tile. A network's forward and backward passes are
such a chain, so a tile of the batch goes through both while it is in cache. Sums over the rows,
such as the gradients of weights, collect in one partial result for each group of tiles. Tiles and
groups follow from shapes alone, so results do not depend on the number of threads.
"""

import collections
import itertools
import math
from dataclasses import dataclass, field

from catenary._compiler.cpu.convolutions import Convolution
from catenary._compiler.cpu.products import BATCH, Gemm
from catenary._compiler.cpu.rows import Rows, cycles, is_aligned, rows_of
from catenary._compiler.cpu.strips import Run, runs_of
from catenary._compiler.ir.view import View
from catenary._compiler.passes.kernels import Access, Buffer, Kernel, Loop, copy
from catenary._compiler.passes.memory import padded

#: What a tile's buffers should fit in: about half of a core's second-level cache.
TILE_BYTES = 512 * 1024
#: And what they may take, in the last-level cache, if most kernels work on strips of it.
FAR_TILE_BYTES = 8 * 1024 * 1024
#: Less work than this is not worth handing to another thread.
TASK_CYCLES = 8_000
MAX_GROUPS = 32
#: A product needs this many rows to pay for reading its right operand.
PRODUCT_ROWS = 16
#: And up to this many, if there are enough for all threads, where that comes from further away.
FAR_PRODUCT_ROWS = 128


@dataclass(eq=False)
class Stage:
    """Kernels that run tile by tile. Each thread takes whole groups of tiles.

    Attributes:
        rows: The number of rows. A kernel's own are a multiple of these.
        tile: The rows in a tile; the last may have fewer.
        wide: If there are any, only these kernels take a whole tile at once, and the others a
            `strip` of it.
        local: The buffers that hold only the current tile, in the thread's scratch memory.
        partials: For a buffer that all rows add to, the buffer with a copy of it for each group.
        starts: The kernels that overwrite their destination, where others add to it.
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


def plan_stages(kernels: list[Kernel]) -> list[Stage]:
    """Stages to run one after another. `kernels` are in dependency order."""
    rows = {kernel: rows_of(kernel) for kernel in kernels}
    chained = {(a, b) for b in kernels for a in b.after if _can_share_tiles(a, b, rows)}
    users: dict[Buffer, set[Kernel]] = collections.defaultdict(set)
    for kernel in kernels:
        for access in kernel.accesses:
            users[access.buffer].add(kernel)

    stages: list[Stage] = []
    written: set[Buffer] = set()
    for members in _chains(kernels, chained, _levels(kernels, chained)):
        stage = _tiled(_sinks_early(members), rows, users)
        stages.append(stage)
        stages += _collect_sums(stage, rows, written)
    return stages


def _can_share_tiles(a: Kernel, b: Kernel, rows: dict[Kernel, Rows]) -> bool:
    shorter, longer = sorted((rows[a].length, rows[b].length))
    if shorter == 1 or longer % shorter:
        return False
    shared = {x.buffer for x in a.accesses} & {x.buffer for x in b.accesses}
    shared &= {x.buffer for x in a.writes + b.writes}
    return bool(shared) and all(
        is_aligned(access, axis)
        for kernel in (a, b)
        for access, axis in zip(kernel.accesses, rows[kernel].axes, strict=True)
        if access.buffer in shared
    )


def _levels(kernels: list[Kernel], chained: set[tuple[Kernel, Kernel]]) -> dict[Kernel, int]:
    """How many barriers come before each kernel.

    A chain starts as late as it may, so that a late side input does not cut it in two. All else
    runs as early as it can, which keeps it with the chain that feeds it.
    """

    def earliest(floors: dict[Kernel, int]) -> dict[Kernel, int]:
        level: dict[Kernel, int] = {}
        for b in kernels:
            level[b] = max(
                [floors.get(b, 0), *(level[a] + ((a, b) not in chained) for a in b.after)]
            )
        return level

    latest = dict.fromkeys(kernels, max(earliest({}).values()))
    for b in reversed(kernels):
        for a in b.after:
            latest[a] = min(latest[a], latest[b] - ((a, b) not in chained))
    heads = {a for a, _ in chained} - {b for _, b in chained}
    return earliest({head: latest[head] for head in heads})


def _chains(
    kernels: list[Kernel], chained: set[tuple[Kernel, Kernel]], level: dict[Kernel, int]
) -> list[list[Kernel]]:
    """The connected parts of each level, in order."""
    chain = {kernel: [kernel] for kernel in kernels}
    for a, b in chained:
        if level[a] == level[b] and chain[a] is not chain[b]:
            small, large = sorted((chain[a], chain[b]), key=len)
            large += small
            chain.update(dict.fromkeys(small, large))
    ordered: dict[int, list[Kernel]] = {}
    for kernel in sorted(kernels, key=level.__getitem__):
        ordered.setdefault(id(chain[kernel]), []).append(kernel)
    return list(ordered.values())


def _sinks_early(kernels: list[Kernel]) -> list[Kernel]:
    """Run what feeds no other kernel of the stage as soon as it can, while its operands are hot.

    So too a loop that shrinks them, such as the one that finds the winners of a pooling.
    """
    position = {kernel: i for i, kernel in enumerate(kernels)}
    feeding = {a for b in kernels for a in b.after}
    for kernel in kernels:
        if kernel not in feeding or _shrinks(kernel):
            position[kernel] = max((position.get(a, -1) for a in kernel.after), default=-1)
    return sorted(kernels, key=position.__getitem__)


def _shrinks(kernel: Kernel) -> bool:
    read, written = (sum(x.buffer.nbytes for x in side) for side in (kernel.reads, kernel.writes))
    return isinstance(kernel, Loop) and 8 * written < read


def _tiled(
    kernels: list[Kernel], rows: dict[Kernel, Rows], users: dict[Buffer, set[Kernel]]
) -> Stage:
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
    tasks = max(1, min(work // TASK_CYCLES, MAX_GROUPS))
    peak = _peak_bytes(kernels, set(by_rows))
    fitting = max(1, TILE_BYTES * count // peak)
    tile = min(fitting, -(-count // tasks))
    products = {k: n for k in kernels if (n := _product_rows(k))}
    weights = sum(b.nbytes for b in {b for k in products for b, _ in k.accesses if not aligned[b]})
    if products:
        tile = max(tile, _least_tile(products, count, weights))
    stage.tile = _even_tile(count, tile, is_shared=tasks > 1)
    wide = {k for k, n in products.items() if n * fitting < 2 * PRODUCT_ROWS * count}
    if stage.tile >= 2 * fitting and len(wide) < len(products):
        most = min(stage.tile, max(FAR_TILE_BYTES, 4 * weights) * count // peak)
        _cut_into_strips(stage, wide, fitting, max(most, 1))

    summed = sum(b.size for b in {k.writes[0].buffer for k in kernels if rows[k].combine})
    # Each group costs about a cycle for each element summed. The first few are worth more.
    affordable = max(2, work // (64 * summed + 1), min(8, work // (16 * summed + 1)))
    stage.groups = min(stage.tiles, 1 << min(tasks, affordable).bit_length() - 1)
    return stage


def _product_rows(kernel: Kernel) -> int:
    """The rows that share a product's weights, or else 0. A block of windows counts for half."""
    if isinstance(kernel, Convolution):
        return -(-kernel.form.shape[0] * math.prod(kernel.form.blocks) // 2)
    if isinstance(kernel, Gemm) and kernel.roles[kernel.cut] != BATCH:
        return kernel.length(kernel.roles[kernel.cut])
    return 0


def _cut_into_strips(stage: Stage, wide: set[Kernel], strip: int, tile: int) -> None:
    """Sizes of at most about those, with a power of two for the number of tiles."""
    tile = -(-stage.rows // (1 << (-(-stage.rows // tile) - 1).bit_length()))
    strips = -(-tile // strip)
    strip = -(-tile // strips)
    stage.tile = min(strips * strip, stage.rows) if wide else strip
    if wide and strips > 1:
        stage.wide, stage.strip = wide, strip


def _least_tile(products: dict[Kernel, int], count: int, weight_bytes: int) -> int:
    """The tile that gives products enough rows, but for some that take little of the time."""
    times: collections.Counter[int] = collections.Counter()
    for product, length in products.items():
        times[length] += cycles(product)
    lengths = sorted(times)
    so_far = itertools.accumulate(times[n] for n in lengths)
    fewest = next(n for n, time in zip(lengths, so_far, strict=True) if 8 * time >= times.total())
    least = PRODUCT_ROWS
    if weight_bytes > 2 * TILE_BYTES:
        least = min(max(2 * PRODUCT_ROWS, fewest // 8), FAR_PRODUCT_ROWS)
    return max(least * count // fewest, least // 2 * count // lengths[0])


def _even_tile(rows: int, tile: int, is_shared: bool) -> int:
    """A size near `tile` that gives an even number of like tiles, of whole vectors if it can."""
    tiles = -(-rows // tile)
    if is_shared:
        tiles += tiles % 2
    tile = -(-rows // tiles)
    multiple = 16 if tile * tiles > 256 and tile > 48 else 1
    return min(rows, -(-tile // multiple) * multiple)


def _peak_bytes(kernels: list[Kernel], buffers: set[Buffer]) -> int:
    """The most of `buffers` that is between its first and last use at one time."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for i, kernel in enumerate(kernels):
        for buffer, _ in kernel.accesses:
            if buffer in buffers:
                spans[buffer] = (spans.get(buffer, (i, i))[0], i)
    change = [0] * (len(kernels) + 1)
    for buffer, (first, last) in spans.items():
        change[first] += buffer.nbytes
        change[last + 1] -= buffer.nbytes
    # A sum over values that are in no buffer is still cut, for its accuracy.
    largest = max((math.prod(k.shape) for k in kernels if isinstance(k, Loop)), default=1)
    return max(1, largest, *itertools.accumulate(change))


def _collect_sums(stage: Stage, rows: dict[Kernel, Rows], written: set[Buffer]) -> list[Stage]:
    """Decide which kernels start their destinations; return the stages that add up the groups."""
    endings: list[Stage] = []
    for kernel in stage.kernels:
        if not kernel.writes:
            continue
        buffer, combine = kernel.writes[0].buffer, rows[kernel].combine
        if combine is None or stage.groups == 1:
            if buffer not in written:
                stage.starts.add(kernel)
        elif buffer not in stage.partials:
            stage.starts.add(kernel)
            pitch = padded(buffer.nbytes) // buffer.dtype.itemsize
            partials = stage.partials[buffer] = Buffer(stage.groups * pitch, buffer.dtype)
            shape = (buffer.size, stage.groups)
            source, target = View.of(shape, (1, pitch)), View.of(shape, (1, 0))
            total = copy(Access(partials, source), Access(buffer, target), combine, reduces=True)
            ending = _tiled(
                [total], {total: rows_of(total)}, {partials: {kernel}, buffer: {kernel}}
            )
            if buffer not in written:
                ending.starts.add(total)
            endings.append(ending)
        written.add(buffer)
    return endings

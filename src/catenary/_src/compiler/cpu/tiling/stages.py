"""Row tiling: group kernels into stages, which run all their kernels on one tile at a time.

If each row of a kernel needs only the same row of another kernel, the two need no barrier between
them, and the buffer between them need only hold one tile. A network's forward and backward passes
are such a chain, so a tile of the batch goes through both while it is in cache. Sums over the rows,
such as weight gradients, accumulate in one partial result for each group of tiles. Tiles and groups
depend only on shapes, so results do not depend on the number of threads.
"""

import collections
import math

from catenary._src.compiler.cpu.tiling.rows import Rows, is_aligned, rows_of
from catenary._src.compiler.cpu.tiling.tiles import Stage, tiled
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.schedule.kernels import Access, Buffer, FusedLoop, Gate, Kernel, copy
from catenary._src.compiler.schedule.memory import padded


def plan_stages(kernels: list[Kernel]) -> list[Stage]:
    """Group `kernels`, which are in dependency order, into stages that run one after another."""
    rows = {kernel: rows_of(kernel) for kernel in kernels}
    chained = {(a, b) for b in kernels for a in b.after if _can_share_tiles(a, b, rows)}
    users = _users(kernels)
    stages: list[Stage] = []
    written: set[Buffer] = set()
    for members in _chains(kernels, chained, _levels(kernels, chained)):
        stage = tiled(_sinks_early(members), rows, users)
        stages.append(stage)
        stages += _collect_sums(stage, rows, written)
    return stages


def independent_rows(kernels: list[Kernel], carried: set[Buffer], repeats: int) -> Stage | None:
    """Make a loop's body one stage, if no row depends on another row in any iteration.

    Each tile is a group of its own, which a thread takes through all the iterations.

    Args:
        kernels: The body, in dependency order.
        carried: The buffers through which the body reads the previous iteration's results.
        repeats: The most iterations.
    """
    kernels = [kernel for kernel in kernels if not isinstance(kernel, Gate)]
    rows = {kernel: rows_of(kernel) for kernel in kernels}
    changing = carried | {access.buffer for kernel in kernels for access in kernel.writes}
    if math.gcd(*(x.length for x in rows.values())) <= 1 or not all(
        is_aligned(access, axis)
        for kernel in kernels
        for access, axis in zip(kernel.accesses, rows[kernel].axes, strict=True)
        if access.buffer in changing
    ):
        return None
    stage = tiled(_sinks_early(kernels), rows, _users(kernels), repeats)
    stage.groups = stage.tiles
    _collect_sums(stage, rows, set())
    return stage


def _users(kernels: list[Kernel]) -> dict[Buffer, set[Kernel]]:
    users: dict[Buffer, set[Kernel]] = collections.defaultdict(set)
    for kernel in kernels:
        for access in kernel.accesses:
            users[access.buffer].add(kernel)
    return users


def _can_share_tiles(a: Kernel, b: Kernel, rows: dict[Kernel, Rows]) -> bool:
    shorter, longer = sorted((rows[a].length, rows[b].length))
    if shorter == 1 or longer % shorter:
        return False
    if any(x.may_cancel and rows[x].combine for x in (a, b)):
        return False  # the tiles decide the order of a sum over the rows
    shared = {x.buffer for x in a.accesses} & {x.buffer for x in b.accesses}
    shared &= {x.buffer for x in a.writes + b.writes}
    return bool(shared) and all(
        is_aligned(access, axis)
        for kernel in (a, b)
        for access, axis in zip(kernel.accesses, rows[kernel].axes, strict=True)
        if access.buffer in shared
    )


def _levels(kernels: list[Kernel], chained: set[tuple[Kernel, Kernel]]) -> dict[Kernel, int]:
    """Assign each kernel a level: the number of barriers before it.

    The head of a chain runs as late as possible, so that a late side input does not split the
    chain. Every other kernel runs as early as possible, which keeps it in the chain that feeds it.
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
    """Return the connected components of `chained` within each level, in level order."""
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
    """Move kernels with no consumer in the stage up to their producers, for cache locality.

    Loops that write far less than they read, such as the argmax of a pooling, move up too.
    """
    position = {kernel: i for i, kernel in enumerate(kernels)}
    feeding = {a for b in kernels for a in b.after}
    for kernel in kernels:
        if kernel not in feeding or _shrinks(kernel):
            position[kernel] = max((position.get(a, -1) for a in kernel.after), default=-1)
    return sorted(kernels, key=position.__getitem__)


def _shrinks(kernel: Kernel) -> bool:
    read, written = (sum(x.buffer.nbytes for x in side) for side in (kernel.reads, kernel.writes))
    return isinstance(kernel, FusedLoop) and 8 * written < read


def _collect_sums(stage: Stage, rows: dict[Kernel, Rows], written: set[Buffer]) -> list[Stage]:
    """Fill in `stage.starts` and `stage.partials`, and return the stages that sum the partials."""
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
            ending = tiled([total], {total: rows_of(total)}, {partials: {kernel}, buffer: {kernel}})
            if buffer not in written:
                ending.starts.add(total)
            endings.append(ending)
        written.add(buffer)
    return endings

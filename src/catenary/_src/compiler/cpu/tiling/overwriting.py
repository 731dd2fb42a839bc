"""Let a loop write its result in place, over an operand that is dead afterwards.

The stores then hit cache lines that the loop has just loaded.
"""

from catenary._src.compiler.cpu.tiling.rows import is_aligned, rows_of
from catenary._src.compiler.cpu.tiling.strips import rows_held
from catenary._src.compiler.cpu.tiling.tiles import Stage
from catenary._src.compiler.schedule.kernels import Buffer, FusedLoop, Kernel


def reused_buffers(stages: list[Stage]) -> dict[Buffer, Buffer]:
    """Map each buffer that reuses another buffer's memory to the first owner of that memory."""
    first: dict[Buffer, Kernel] = {}
    last: dict[Buffer, Kernel] = {}
    for stage in stages:
        for kernel in stage.kernels:
            for buffer, _ in kernel.accesses:
                first.setdefault(buffer, kernel)
                last[buffer] = kernel
    owners: dict[Buffer, Buffer] = {}
    for stage in stages:
        keys = _layout_keys(stage)
        for loop in stage.kernels:
            if not isinstance(loop, FusedLoop) or loop.combine is not None:
                continue
            dead = [x for x in loop.reads if last[x.buffer] is loop and x.buffer in keys]
            dead = [x for x in dead if all(y == x for y in loop.accesses if y.buffer is x.buffer)]
            for buffer, view in loop.writes:
                is_new = first[buffer] is loop and view.size == buffer.size
                fits = (x for x in dead if x.view == view and keys[x.buffer] == keys.get(buffer))
                if is_new and (old := next(fits, None)):
                    owners[buffer] = owners.get(old.buffer, old.buffer)
                    dead = [x for x in dead if x != old]
    return owners


def _layout_keys(stage: Stage) -> dict[Buffer, tuple[int, int, int]]:
    """Map each temporary that is partitioned by tile to a key. Equal keys mean equal layouts."""
    held = rows_held(stage.runs, stage.tile)
    keys = {
        buffer: (buffer.size, buffer.dtype.itemsize, rows if buffer in stage.local else 0)
        for buffer, rows in held.items()
        if buffer.is_temporary
    }
    for kernel in stage.kernels:
        for access, axis in zip(kernel.accesses, rows_of(kernel).axes, strict=True):
            if not is_aligned(access, axis):
                keys.pop(access.buffer, None)
    return keys

"""Hoist out of a loop the copies, such as packed weights, that every iteration would repeat."""

import collections

from catenary._src.compiler.ir.loop import parameter
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.schedule.kernels import Access, Buffer, FusedLoop, Kernel, Repeat, copy


def is_carry(buffer: Buffer, repeat: Repeat) -> bool:
    """Whether the body of `repeat` reads a carry from `buffer`."""
    source = buffer.source
    return source is not None and source.op is Op.INPUT and source.detail < repeat.loop.carries


def is_invariant(buffer: Buffer, repeat: Repeat) -> bool:
    """Whether `buffer` holds the same values in every iteration of `repeat`."""
    source, loop = buffer.source, repeat.loop
    if source is not None and source.op is Op.INPUT:
        return bool(source.detail >= loop.carries + loop.sequences)
    return source is not None and source.op is Op.CONSTANT


def hoist_copies(body: list[Kernel], repeat: Repeat) -> tuple[list[Kernel], list[Kernel]]:
    """Split `body` into the kernels to run once before `repeat`, and the rest.

    The hoisted results, and the body's constants, become further inputs of the body and further
    reads of `repeat`.
    """

    def pass_in(buffer: Buffer, outer: Buffer) -> None:
        buffer.source = parameter(len(repeat.reads) - 1, (buffer.size,), buffer.dtype)
        repeat.reads.append(Access(outer, View.dense((buffer.size,))))

    def outside(access: Access) -> Access:
        assert access.buffer.source is not None
        buffer, view = repeat.reads[1 + access.buffer.source.detail]
        return Access(buffer, access.view._replace(offset=access.view.offset + view.offset))

    writers: dict[Buffer, list[Kernel]] = collections.defaultdict(list)
    for kernel in body:
        for buffer, _ in kernel.reads:
            if buffer.source is not None and buffer.source.op is Op.CONSTANT:
                pass_in(buffer, Buffer(buffer.size, buffer.dtype, buffer.source))
        for buffer, _ in kernel.writes:
            writers[buffer].append(kernel)

    hoisted: dict[Kernel, Kernel] = {}
    for buffer, kernels in writers.items():
        if buffer.is_temporary and all(
            isinstance(x, FusedLoop) and x.is_copy and is_invariant(x.reads[0].buffer, repeat)
            for x in kernels
        ):
            outer = Buffer(buffer.size, buffer.dtype)
            for x in kernels:
                hoisted[x] = copy(outside(x.reads[0]), Access(outer, x.writes[0].view))
                hoisted[x].node = x.node
            pass_in(buffer, outer)
    rest = [kernel for kernel in body if kernel not in hoisted]
    for kernel in rest:
        kernel.after = [other for other in kernel.after if other not in hoisted]
    return list(hoisted.values()), rest

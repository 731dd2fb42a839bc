"""Ordering the kernels that overwrite inputs, so that a step changes everything or nothing."""

from catenary._src.compiler.ir.view import View
from catenary._src.compiler.schedule.kernels import (
    Access,
    Buffer,
    Callback,
    Gate,
    Kernel,
    Repeat,
    copy,
)


def order_commits(kernels: list[Kernel], gate: Gate) -> list[Kernel]:
    """Put each write to an input after `gate`, and after every read of the old contents.

    No kernel may depend on a kernel that writes to an input. If such a writer reads the old
    contents of an input, other than exactly the elements that it overwrites, it reads from a copy.
    This also breaks cycles between two writers.
    """
    writers = {
        access.buffer: (kernel, access)
        for kernel in kernels
        for access in kernel.writes
        if access.buffer.source is not None
    }
    commits = dict.fromkeys(kernel for kernel, _ in writers.values())
    copies: dict[Buffer, Kernel] = {}
    for kernel in [*kernels, gate]:
        for i, access in enumerate(kernel.reads):
            buffer = access.buffer
            if buffer not in writers or writers[buffer] == (kernel, access):
                continue
            if kernel not in commits:
                writers[buffer][0].after.append(kernel)
                continue
            if buffer not in copies:
                flat = View.dense((buffer.size,))
                spare = Buffer(buffer.size, buffer.dtype)
                copies[buffer] = copy(Access(buffer, flat), Access(spare, flat))
                writers[buffer][0].after.append(copies[buffer])
            kernel.reads[i] = Access(copies[buffer].writes[0].buffer, access.view)
            kernel.after.append(copies[buffer])
    gate.after += [kernel for kernel in kernels if isinstance(kernel, Callback | Repeat)]
    for kernel in commits:
        kernel.after.append(gate)
    early = [kernel for kernel in kernels if kernel not in commits]
    return [*early, *copies.values(), gate, *commits]

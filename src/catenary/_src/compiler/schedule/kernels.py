"""Kernels: the units of work that a back end generates code for, and the buffers between them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from catenary._src.base.arrays import Shape
from catenary._src.compiler.ir.call import Call
from catenary._src.compiler.ir.graph import DType, Node
from catenary._src.compiler.ir.loop import Loop
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.order import postorder
from catenary._src.compiler.ir.view import View


@dataclass(eq=False)
class Buffer:
    """Memory for `size` elements.

    Attributes:
        source: The INPUT or CONSTANT whose memory this is, or an IOTA. An IOTA's buffer has no
            memory: the value of each element is its index.
        output: The buffer's index among the graph's outputs, if it is one.
    """

    size: int
    dtype: DType
    source: Node | None = None
    output: int | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_temporary(self) -> bool:
        return self.source is None and self.output is None

    @property
    def is_counter(self) -> bool:
        return self.source is not None and self.source.op is Op.IOTA


class Access(NamedTuple):
    """A strided view of a buffer, which a kernel reads or writes."""

    buffer: Buffer
    view: View


@dataclass(eq=False, kw_only=True)
class Kernel:
    """A unit of work that reads and writes views of buffers, after the kernels in `after`.

    Attributes:
        node: A node that the kernel computes or helps to compute, through which a profile finds the
            user's source line.
        workspace: Scratch memory for the duration of the kernel. Each thread has its own.
        may_cancel: Whether the kernel computes one of `cancelling_sums`, whose order of summation
            must not depend on other kernels.
    """

    reads: list[Access]
    writes: list[Access]
    after: list[Kernel] = field(default_factory=list)
    node: Node | None = None
    workspace: Buffer | None = None
    may_cancel: bool = False

    @property
    def accesses(self) -> list[Access]:
        return [*self.reads, *self.writes]

    @property
    def buffers(self) -> list[Buffer]:
        own = [] if self.workspace is None else [self.workspace]
        return [access.buffer for access in self.accesses] + own


class Instruction(NamedTuple):
    """One value in a loop's body.

    INPUT loads from the loop's `reads[detail]`. CONSTANT has the bytes `detail`. Any other op is
    elementwise, on the earlier instructions whose indices are in `operands`.
    """

    op: Op
    dtype: DType
    operands: tuple[int, ...] = ()
    detail: Any = None


@dataclass(eq=False, kw_only=True)
class FusedLoop(Kernel):
    """Evaluates `body` at each index of `shape`, storing `body[results[i]]` to `writes[i]`.

    Attributes:
        combine: The op that merges values stored to the same address. If it is set, the loop has
            only one write.
        reduces: Whether `combine` starts from its identity, rather than from the buffer's contents.
            The write then has stride 0 along the reduced axes.
    """

    shape: Shape
    body: tuple[Instruction, ...]
    results: tuple[int, ...]
    combine: Op | None = None
    reduces: bool = False

    @property
    def is_copy(self) -> bool:
        """Whether the loop only copies one view of memory to another."""
        is_plain = self.combine is None and len(self.body) == len(self.writes) == 1
        return is_plain and len(self.reads) == 1 and not self.reads[0].buffer.is_counter


@dataclass(eq=False, kw_only=True)
class Product(Kernel):
    """`reads[0] @ reads[1]`. Products with the same destination accumulate, in any order."""


@dataclass(eq=False, kw_only=True)
class Take(Kernel):
    """Copies rows `reads[1]` of the matrix `reads[0]`."""


@dataclass(eq=False, kw_only=True)
class Scatter(Kernel):
    """Stores or adds the rows of `reads[1]` to rows `reads[0]` of `writes[0]`, in order."""

    add: bool


@dataclass(eq=False, kw_only=True)
class PrefixScan(Kernel):
    """A prefix scan by `combine`, along the middle axis of three."""

    combine: Op


@dataclass(eq=False, kw_only=True)
class Callback(Kernel):
    """Runs a NumPy function, and ends the step if that fails."""

    call: Call


@dataclass(eq=False, kw_only=True)
class Repeat(Kernel):
    """Runs a LOOP node, whose inputs it reads and whose results it writes."""

    loop: Loop


@dataclass(eq=False, kw_only=True)
class Gate(Kernel):
    """Aborts the step unless every read is true. All writes to inputs come after the gate."""


def copy(
    source: Access, target: Access, combine: Op | None = None, reduces: bool = False
) -> FusedLoop:
    """Make the loop that copies `source` to `target`, which has the same shape."""
    return FusedLoop(
        reads=[source],
        writes=[target],
        shape=target.view.shape,
        body=(Instruction(Op.INPUT, source.buffer.dtype, detail=0),),
        results=(0,),
        combine=combine,
        reduces=reduces,
    )


def in_dependency_order(kernels: list[Kernel]) -> list[Kernel]:
    """Sort `kernels` topologically, keeping their given order where dependencies allow."""
    return postorder(kernels, lambda kernel: kernel.after)

"""The `Gemm` kernel: a matrix product as one iteration space, with strides for each operand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from catenary._src.base.arrays import Shape
from catenary._src.compiler.cpu.target import Target
from catenary._src.compiler.ir.graph import DType
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.schedule.kernels import Access, Kernel, Product

BATCH, ROW, DEPTH, COLUMN = "bmkn"


@dataclass(eq=False, kw_only=True)
class Gemm(Kernel):
    """A kernel for `writes[0] += reads[0] * reads[1]` at each index of the views' common shape.

    Attributes:
        roles: BATCH, ROW, DEPTH or COLUMN for each axis. The left operand has stride 0 along the
            single COLUMN axis, the right along the ROW axes, and the result along the DEPTH axes.
        cut: The axis that is split into tiles.
        panel_stride: If the right operand is packed, the distance between its panels of columns.
    """

    roles: str
    cut: int
    panel_stride: int | None = None

    @property
    def shape(self) -> Shape:
        return self.writes[0].view.shape

    @property
    def dimensions(self) -> Shape:
        """The lengths (batch, m, k, n)."""
        return tuple(map(self.length, (BATCH, ROW, DEPTH, COLUMN)))

    @property
    def cut_span(self) -> int:
        """The span of the tiled axis in the result; 0 if every tile writes the whole result."""
        return self.shape[self.cut] * self.writes[0].view.strides[self.cut]

    def length(self, role: str) -> int:
        return math.prod(n for n, own in zip(self.shape, self.roles, strict=True) if own == role)

    def is_dense_along(self, role: str, *operands: int) -> bool:
        """Whether the innermost axis of `role` has stride 1 in the accesses numbered `operands`."""
        axis, accesses = self.roles.rindex(role), self.accesses
        return self.shape[axis] == 1 or all(accesses[i].view.strides[axis] == 1 for i in operands)

    @property
    def by_panels(self) -> bool:
        """Whether the product can be vectorised along its columns."""
        return self.is_dense_along(COLUMN, 1, 2)

    @property
    def by_dots(self) -> bool:
        """Whether the product can be vectorised along its depth, as dot products."""
        is_one_run = self.roles.count(DEPTH) == 1 and self.is_dense_along(DEPTH, 0, 1)
        return is_one_run and self.is_dense_along(COLUMN, 2)

    def transposed(self) -> "Gemm":
        """Return the product as `b.T @ a.T`. It must have one ROW axis, and not be packed."""
        roles = self.roles.translate(str.maketrans(ROW + COLUMN, COLUMN + ROW))
        return replace(self, reads=self.reads[::-1], roles=roles)

    def with_left(self, runs: Sequence[Sequence[tuple[int, int]]], source: Access) -> "Gemm":
        """Return a product that reads its left operand directly from `source`.

        Axis `i` is split into the axes `runs[i]`, each given as (length, stride in `source`).
        """
        shape = [n for run in runs for n, _ in run]

        def split(access: Access) -> Access:
            pairs = zip(runs, access.view.strides, strict=True)
            strides = [s * t for run, s in pairs for t in View.dense([n for n, _ in run]).strides]
            return Access(access.buffer, View.of(shape, strides, access.view.offset))

        left = View.of(shape, [s for run in runs for _, s in run], source.view.offset)
        # Prefer to tile the batch axis, which has the largest stride. Otherwise tile the longest
        # axis: the rows of a weight's gradient are the few taps of a window, then its many
        # channels.
        first = sum(map(len, runs[: self.cut]))
        options = range(first, first + len(runs[self.cut]))
        is_outermost = abs(left.strides[first]) == max(map(abs, left.strides))
        return replace(
            self,
            reads=[Access(source.buffer, left), split(self.reads[1])],
            writes=[split(self.writes[0])],
            roles="".join(role * len(run) for role, run in zip(self.roles, runs, strict=True)),
            cut=first if is_outermost else max(options, key=shape.__getitem__),
        )


def as_gemm(product: Product, along_depth: bool) -> Gemm:
    """Convert a `Product` to a `Gemm`. It is tiled along k if `along_depth`, or else outermost."""
    (a, b), (c,) = product.reads, product.writes
    *batch, m, k = a.view.shape
    shape = (*batch, m, k, c.view.shape[-1])
    roles = BATCH * len(batch) + ROW + DEPTH + COLUMN

    def spread(access: Access, absent: str) -> Access:
        strides = list(access.view.strides)
        strides.insert(roles.index(absent), 0)
        return Access(access.buffer, View.of(shape, strides, access.view.offset))

    leading = next((axis for axis, n in enumerate(batch) if n > 1), len(batch))
    return Gemm(
        reads=[spread(a, COLUMN), spread(b, ROW)],
        writes=[spread(c, DEPTH)],
        after=product.after,
        node=product.node,
        may_cancel=product.may_cancel,
        roles=roles,
        cut=roles.index(DEPTH) if along_depth else leading,
    )


def panel_width(target: Target, dtype: DType, n: int) -> int:
    """Return how many of `n` columns a microkernel takes, chosen to give panels of even width."""
    lanes = target.lanes(dtype)
    vectors = -(-n // lanes)
    most = target.registers // 8
    if most == 2 and vectors % 2 and target.fma:  # a panel of one vector would wait for its loads
        most = 3
    panels = -(-vectors // most)
    return lanes * -(-vectors // panels)

"""Lower matrix products: large ones to cuBLAS calls, and the others to generated parts.

CuPy refuses to call cuBLAS during stream capture, so each such call splits the step's CUDA graph in
two and returns to Python. A small product takes less time than that overhead.
"""

import math
from typing import NamedTuple

import numpy

from catenary._src.base.dtypes import is_floating
from catenary._src.compiler.cuda.codegen import parts
from catenary._src.compiler.cuda.codegen.expressions import c_type
from catenary._src.compiler.cuda.codegen.loops import lower_loop
from catenary._src.compiler.cuda.codegen.parts import THREADS, Part, pieces
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.schedule.kernels import (
    Access,
    Buffer,
    FusedLoop,
    Instruction,
    Product,
    copy,
)

#: A product with at least this many multiplications goes to cuBLAS.
CUBLAS_WORK = 2**26
#: The number of threads along each side of a tile. It is also the depth of the panels that a tile
#: holds in shared memory.
SIDE = 16
#: The most terms that a thread adds sequentially, which bounds the rounding error.
LONGEST_RUN = 4096
#: The budget, in elements, for temporaries that let the products of one sum run concurrently.
SIDE_BY_SIDE_SIZE = 2**24


class BlasLayout(NamedTuple):
    """An operand's layout for cuBLAS: transpose flag, leading dimension and batch stride.

    cuBLAS is column-major, so the layout describes the operand's transpose.
    """

    is_transposed: bool
    leading: int
    batch_stride: int


class BlasCall(NamedTuple):
    """A cuBLAS call for `c = a @ b`, or for `c += a @ b` if `adds`. `operands` is (a, b, c)."""

    operands: tuple[Access, Access, Access]
    matrices: tuple[BlasLayout, BlasLayout]
    adds: bool


Phases = list[list[Part | BlasCall]]


def lower_products(terms: list[Product]) -> Phases:
    """Lower a sum of products with one destination to phases of work that run in order."""
    target = terms[0].writes[0]
    size, phases = target.view.size, list[list[Part | BlasCall]]()
    large = [term for term in terms if _suits_cublas(*term.reads)]
    small = [term for term in terms if term not in large]
    at_once = max(SIDE_BY_SIDE_SIZE // size, 1)
    for start in range(0, len(small), at_once):
        phases += _generated(small[start : start + at_once], target, adds=bool(phases))
    for term in large:
        phases += _cublas(term, target, adds=bool(phases))
    return phases


def _sizes(a: Access, b: Access) -> tuple[int, int, int, int]:
    """Return the dimensions (batch, m, k, n) of `a @ b`."""
    *batch, m, k = a.view.shape
    return math.prod(batch), m, k, b.view.shape[-1]


def _suits_cublas(a: Access, b: Access) -> bool:
    sizes = _sizes(a, b)
    return is_floating(a.buffer.dtype) and math.prod(sizes) >= CUBLAS_WORK and max(sizes) < 2**31


def _matrix(x: Access) -> BlasLayout | None:
    """Return the cuBLAS layout of `x`, or None if cuBLAS cannot express its strides."""
    *batch, rows, columns = x.view.shape
    *outer, down, across = x.view.strides
    stride = next((s for n, s in zip(batch[::-1], outer[::-1], strict=True) if n > 1), 0)
    if stride < 0 or outer != [s * stride for s in View.dense(batch).strides]:
        return None
    for is_transposed, (lines, length, leading, step) in enumerate(
        [(rows, columns, down, across), (columns, rows, across, down)]
    ):
        leading = length if lines == 1 else leading
        if (step == 1 or length == 1) and length <= leading < 2**31:
            return BlasLayout(bool(is_transposed), leading, stride)
    return None


def _cublas(term: Product, target: Access, adds: bool) -> Phases:
    copies: list[Part | BlasCall] = []
    operands = list(term.reads)
    for i, x in enumerate(term.reads):
        if _matrix(x) is None:
            operands[i] = Access(Buffer(x.view.size, x.buffer.dtype), View.dense(x.view.shape))
            copies += lower_loop(copy(x, operands[i]))
    a, b = map(_matrix, operands)
    assert a is not None and b is not None and target.view.is_dense
    gemm = BlasCall((operands[0], operands[1], target), (a, b), adds)
    return [copies, [gemm]] if copies else [[gemm]]


def _generated(terms: list[Product], target: Access, adds: bool) -> Phases:
    """Lower products without cuBLAS, to partial results (layers) and a reduction that sums them.

    Each product writes one layer, or several if its inner axis is split.
    """
    shape, dtype = target.view.shape, target.buffer.dtype
    runs = [_runs(parts.ENOUGH_BLOCKS // len(terms), *term.reads) for term in terms]
    layers = sum(runs) + adds
    buffer, start = target.buffer, target.view.offset
    if layers > 1:
        buffer, start = Buffer(layers * target.view.size, dtype), 0
    chains = [lower_loop(copy(target, Access(buffer, View.dense(shape))))] if adds else []
    start += adds * target.view.size
    for term, count in zip(terms, runs, strict=True):
        (a, b), c = term.reads, Access(buffer, View.dense((count, *shape), start))
        chains.append([_tiles(a, b, c)] if _suits_tiles(a, b) else lower_loop(_as_loop(a, b, c)))
        start += c.view.size
    phases: Phases = [
        [chain[i] for chain in chains if i < len(chain)] for i in range(max(map(len, chains)))
    ]
    if layers > 1:
        stack = Access(buffer, View.dense((layers, *shape)))
        total = Access(target.buffer, target.view.broadcast(stack.view.shape))
        phases += [[step] for step in lower_loop(copy(stack, total, Op.ADD, reduces=True))]
    return phases


def _suits_tiles(a: Access, b: Access) -> bool:
    return a.buffer.dtype in (numpy.float32, numpy.float64) and min(_sizes(a, b)[1:]) >= SIDE // 2


def _as_loop(a: Access, b: Access, c: Access) -> FusedLoop:
    """Express the product as a reduction, for integers and for shapes too small to fill a tile."""
    dtype, shape = c.buffer.dtype, (*a.view.shape, b.view.shape[-1])

    def spread(x: Access, strides: tuple[int, ...], place: int) -> Access:
        strides = (*strides[: len(shape) + place], 0, *strides[len(shape) + place :])
        return Access(x.buffer, View.of(shape, strides, x.view.offset))

    return FusedLoop(
        reads=[spread(a, a.view.strides, -1), spread(b, b.view.strides, -3)],
        writes=[spread(c, c.view.strides[1:], -2)],
        shape=shape,
        body=(
            Instruction(Op.INPUT, dtype, detail=0),
            Instruction(Op.INPUT, dtype, detail=1),
            Instruction(Op.MULTIPLY, dtype, (0, 1)),
        ),
        results=(2,),
        combine=Op.ADD,
        reduces=True,
    )


def _tile(a: Access, b: Access) -> tuple[int, int, int]:
    """Return the rows and columns that each thread keeps in registers, and the number of tiles."""
    batch, m, _, n = _sizes(a, b)
    for most in 4, 2:
        down, across = (min(parts.power_of_two(pieces(side, SIDE)), most) for side in (m, n))
        tiles = batch * pieces(m, down * SIDE) * pieces(n, across * SIDE)
        if 2 * tiles >= parts.ENOUGH_BLOCKS:
            break
    return down, across, tiles


def _runs(blocks: int, a: Access, b: Access) -> int:
    """Return how many ways to split the inner axis (split-K), to use about `blocks` blocks."""
    if not _suits_tiles(a, b):
        return 1
    terms = a.view.shape[-1]
    return max(min(blocks // _tile(a, b)[2], terms // (4 * SIDE)), pieces(terms, LONGEST_RUN))


def _tiles(a: Access, b: Access, c: Access) -> Part:
    """Build a shared-memory tiled product, with a thread block per tile of each layer of `c`.

    Each layer sums an equal segment of the inner axis.
    """
    _, m, k, n = _sizes(a, b)
    down, across, tiles = _tile(a, b)
    runs, dtype = c.view.shape[0], c.buffer.dtype
    kind, run = c_type(dtype), SIDE * pieces(pieces(k, runs), SIDE)
    height, width = down * SIDE, across * SIDE
    layer = Access(c.buffer, View.dense(c.view.shape[1:]))
    batch = parts.named("i", parts.axes_of(a.view.shape[:-2], [a, b, layer]))
    grid = {
        "run": parts.IndexAxis(runs, (0, 0, layer.view.size)),
        **batch,
        "top": parts.IndexAxis(pieces(m, height), (0, 0, 0)),
        "left": parts.IndexAxis(pieces(n, width), (0, 0, 0)),
    }

    def load(number: int, name: str, first: str, size: int, limit: int, *strides: int) -> list[str]:
        """Load a panel of `SIDE` terms by `size` into shared memory, with coalesced reads."""
        term, index = f"e % {SIDE}", f"e / {SIDE}"
        if abs(strides[0]) < abs(strides[1]):
            term, index = f"e / {size}", f"e % {size}"
        place = f"{parts.offset(batch, number)} + at * {strides[0]} + inner * {strides[1]}"
        return [
            "#pragma unroll",
            f"for (I pass = 0; pass < {SIDE * size // THREADS}; ++pass) {{",
            f"const I e = pass * {THREADS} + thread;",
            f"const I at = {first} * {size} + {index}, inner = start + {term};",
            f"{name}[{term} * {size + 1} + {index}] = at < {limit} && inner < end",
            f"  ? p{number}[{place}] : 0;",
            "}",
        ]

    each = ["#pragma unroll", f"for (I i = 0; i < {down}; ++i) {{"]
    each += ["#pragma unroll", f"for (I j = 0; j < {across}; ++j) {{"]
    lines = [
        *parts.unravel("block", grid),
        f"const I y = thread / {SIDE}, x = thread % {SIDE};",
        f"const I end = smaller<I>((run + 1) * {run}, {k});",
        f"{kind}* const a = ({kind}*)shared_memory;",  # odd row lengths avoid bank conflicts
        f"{kind}* const b = a + {SIDE * (height + 1)};",
        f"{kind} totals[{down}][{across}] = {{}};",
        f"for (I start = run * {run}; start < end; start += {SIDE}) {{",
        *load(0, "a", "top", height, m, *a.view.strides[-2:]),
        *load(1, "b", "left", width, n, *b.view.strides[:-3:-1]),
        "__syncthreads();",
        "#pragma unroll 4",
        f"for (I term = 0; term < {SIDE}; ++term) {{",
        *each,
        f"totals[i][j] = multiply_add(a[term * {height + 1} + i * {SIDE} + y],",
        f"  b[term * {width + 1} + j * {SIDE} + x], totals[i][j]);",
        *"}}}",
        "__syncthreads();",
        "}",
        *each,
        f"const I row = top * {height} + i * {SIDE} + y, column = left * {width} + j * {SIDE} + x;",
        f"if (row < {m} && column < {n})",
        f"  p2[{parts.offset(grid, 2)} + row * {n} + column] = totals[i][j];",
        *"}}",
    ]
    return parts.part([a, b, c], lines, runs * tiles, SIDE * (height + width + 2) * dtype.itemsize)

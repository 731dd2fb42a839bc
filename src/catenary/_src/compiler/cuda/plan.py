"""Plan a step for a GPU: generate its CUDA C and its launches, and assign memory to its buffers.

A launch has one argument: a pointer into a table in device memory that holds the address of every
operand. So a captured CUDA graph stays valid for any input arrays, and no kernel comes near CUDA's
limit on the size of arguments.
"""

import collections
import functools
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

from catenary._src.compiler.cuda.codegen.parts import THREADS, Part
from catenary._src.compiler.cuda.codegen.products import BlasCall
from catenary._src.compiler.cuda.schedule import levels_of, operands_of
from catenary._src.compiler.ir.build import BOOL
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.passes.long_sums import split_products
from catenary._src.compiler.schedule.fuse import fuse
from catenary._src.compiler.schedule.kernels import Access, Buffer, Callback, Repeat
from catenary._src.compiler.schedule.memory import assign_offsets

#: Products with a longer inner dimension are split for accuracy, since cuBLAS may add all the terms
#: sequentially.
LONGEST_PRODUCT = 2**14


class Launch(NamedTuple):
    """A call of the kernel `name`, with `THREADS` threads in each block."""

    name: str
    blocks: int
    shared_bytes: int


class PlacedWork(NamedTuple):
    """A launch, cuBLAS call, callback or loop, with the table index of its first operand."""

    work: Launch | BlasCall | Callback | Repeat
    first: int


@dataclass(frozen=True)
class CudaPlan:
    """The CUDA C source of a step, its work in execution order, and its memory layout.

    Attributes:
        operands: For each table entry, the access whose address it holds.
        offsets: The arena offset of each temporary buffer.
        checks_passed: A one-element boolean buffer, or None if the step has no checks.
    """

    source: str
    steps: list[PlacedWork]
    operands: list[Access]
    offsets: dict[Buffer, int]
    arena_bytes: int
    checks_passed: Buffer | None


def make_plan(graph: Graph) -> CudaPlan:
    graph = split_products(graph, LONGEST_PRODUCT)
    checks_passed = Buffer(1, BOOL) if graph.checks else None
    levels = levels_of(
        fuse(graph), Access(checks_passed, View.dense(())) if checks_passed else None
    )
    module, steps, operands = _Module(), list[PlacedWork](), list[Access]()
    for level in levels:
        alike = collections.defaultdict(list)
        for work in level:
            if isinstance(work, Part):
                alike[work.text, work.blocks].append(work)
        if alike:
            steps.append(PlacedWork(module.launch(list(alike.values())), len(operands)))
            operands += [x for parts in alike.values() for part in parts for x in part.operands]
        for work in level:
            if not isinstance(work, Part):
                steps.append(PlacedWork(work, len(operands)))
                operands += operands_of(work)
    used = [[x.buffer for work in level for x in operands_of(work)] for level in levels]
    sizes = {
        b: b.nbytes for level in used for b in level if b.is_temporary and b is not checks_passed
    }
    return CudaPlan(module.source(), steps, operands, *assign_offsets(used, sizes), checks_passed)


class _Module:
    """Collect the CUDA source: a device function per distinct part, and a kernel per level.

    Identical levels share one kernel.
    """

    def __init__(self) -> None:
        self._parts: dict[str, str] = {}
        self._kernels: dict[str, str] = {}

    def launch(self, groups: list[list[Part]]) -> Launch:
        """Return a launch whose kernel dispatches a range of blocks to each part.

        The parts in one group differ only in their operands.
        """
        lines, blocks, first = [], 0, 0
        for group in groups:
            part, block = group[0], f"(blockIdx.x - {blocks})"
            name = self._parts.setdefault(part.text, f"part{len(self._parts)}")
            table = f"table + {first}"
            if len(group) > 1:
                table += f" + {block} / {part.blocks} * {len(part.operands)}"
                block += f" % {part.blocks}"
            blocks += len(group) * part.blocks
            first += len(group) * len(part.operands)
            lines.append(f"  if (blockIdx.x < {blocks}) return {name}({table}, {block});")
        name = self._kernels.setdefault("\n".join(lines), f"level{len(self._kernels)}")
        return Launch(name, blocks, max(group[0].shared_bytes for group in groups))

    def source(self) -> str:
        parts = [
            f"DEVICE void {name}(const u64* table, const u32 block) {{\n{text}\n}}\n"
            for text, name in self._parts.items()
        ]
        kernels = [
            f'extern "C" __global__ void __launch_bounds__({THREADS}) {name}(const u64* table) {{\n'
            f"{text}\n}}\n"
            for text, name in self._kernels.items()
        ]
        return "\n".join([_prelude(), *parts, *kernels])


@functools.cache
def _prelude() -> str:
    return resources.files(__package__).joinpath("prelude.cuh").read_text(encoding="ascii")

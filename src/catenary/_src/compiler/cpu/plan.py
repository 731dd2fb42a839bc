"""Plan a step for the CPU: group its kernels into stages, and assign memory to each buffer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy

from catenary._src.compiler.cpu.target import Target
from catenary._src.compiler.cpu.tiling.invariants import hoist_copies, is_carry, is_invariant
from catenary._src.compiler.cpu.tiling.lanes import with_best_lanes
from catenary._src.compiler.cpu.tiling.operands import prepare_operands
from catenary._src.compiler.cpu.tiling.overwriting import reused_buffers
from catenary._src.compiler.cpu.tiling.stages import independent_rows, plan_stages
from catenary._src.compiler.cpu.tiling.strips import lifetimes, rows_held
from catenary._src.compiler.cpu.tiling.tiles import Stage
from catenary._src.compiler.cpu.winograd.patterns import find_convolutions
from catenary._src.compiler.ir.call import results_of
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.passes.long_sums import split_products
from catenary._src.compiler.passes.unvisited import stacks_read_in_lockstep
from catenary._src.compiler.schedule.fuse import fuse
from catenary._src.compiler.schedule.kernels import Access, Buffer, Kernel, Repeat
from catenary._src.compiler.schedule.memory import assign_offsets, padded

#: The fixed first entries of the address table, which is the native code's only argument.
ARENA, SCRATCH, POOL, PARALLEL_FOR, CALLBACK, CLOCKS, FIRST_EXTERNAL = range(7)
#: Products with a longer inner dimension are split. A Gemm accumulates blocks of `gemm.MAX_DEPTH`
#: terms sequentially, which is accurate only up to this length.
LONGEST_PRODUCT = 2**21


@dataclass(frozen=True)
class CpuPlan:
    """The stages of a step or of a loop's body, and its memory layout, ready for code generation.

    Attributes:
        external: The address-table index of each input, constant and output buffer.
        shared: The arena offset of each buffer that passes between stages.
        local: The offset in per-thread scratch memory of each buffer that holds one tile.
    """

    stages: list[Stage]
    external: dict[Buffer, int]
    shared: dict[Buffer, int]
    local: dict[Buffer, int]
    arena_bytes: int
    scratch_bytes: int

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels in execution order. Each loop is followed by those of its body."""
        return [kernel for _, kernel in self.walk()]

    def walk(self) -> Iterator[tuple[CpuPlan, Kernel]]:
        """Yield each of `kernels` with the plan that holds its buffers."""
        for stage in self.stages:
            for kernel in stage.kernels:
                yield self, kernel
                if isinstance(kernel, PlannedRepeat):
                    yield from kernel.body.walk()


@dataclass(eq=False, kw_only=True)
class PlannedRepeat(Repeat):
    """A loop with the plan of its body.

    The reads end with what the body needs besides the node's inputs, such as packed weights. The
    last write is the loop's own memory: an address table for each group, a spare buffer for each
    carry, and the body's arena.

    Attributes:
        groups: The number of tasks that each take some rows through all the iterations. If it is
            1, each stage of the body is shared among the threads instead.
        cleared: The numbers of the stacks whose unvisited rows must be zero.
    """

    body: CpuPlan
    groups: int
    cleared: list[int]
    table_bytes: int
    spare_offsets: list[int]
    arena_offset: int


def make_plan(graph: Graph, target: Target) -> CpuPlan:
    """Fuse `graph` into kernels, tile them into stages, and lay out their buffers."""
    return _lay_out(plan_stages(prepare_operands(_kernels(graph, target), target)), target)


def _kernels(graph: Graph, target: Target) -> list[Kernel]:
    """Fuse `graph`, and plan each of its loops."""
    kernels: list[Kernel] = []
    planned: dict[Kernel, Kernel] = {}
    graph = split_products(graph, LONGEST_PRODUCT)
    uncleared = stacks_read_in_lockstep(graph)
    for kernel in find_convolutions(fuse(graph), target):
        kernel.after = [planned.get(other, other) for other in kernel.after]
        kernels += _plan_loop(kernel, uncleared, target) if isinstance(kernel, Repeat) else [kernel]
        planned[kernel] = kernels[-1]
    return kernels


def _plan_loop(kernel: Repeat, uncleared: set[Node], target: Target) -> list[Kernel]:
    """Return the copies that run once before a loop, followed by the planned loop."""
    assert kernel.node is not None
    loop = kernel.loop
    kernels = prepare_operands(
        _kernels(loop.body, target), target, lambda b: loop.length if is_invariant(b, kernel) else 1
    )
    hoisted, kernels = hoist_copies(kernels, kernel)
    carried = {buffer for inner in kernels for buffer, _ in inner.reads if is_carry(buffer, kernel)}
    stage = independent_rows(kernels, carried, loop.length) if loop.condition is None else None
    body = _lay_out([stage] if stage else plan_stages(kernels), target)
    groups = stage.groups if stage else 1
    table_bytes = padded(8 * (FIRST_EXTERNAL + len(body.external)))
    spares = [padded(buffer.nbytes) for buffer, _ in kernel.writes[: loop.carries]]
    *spare_offsets, arena_offset = itertools.accumulate([groups * table_bytes, *spares])
    memory = Buffer(arena_offset + body.arena_bytes, numpy.dtype(numpy.uint8))
    planned = PlannedRepeat(
        reads=kernel.reads,
        writes=[*kernel.writes, Access(memory, View.dense((memory.size,)))],
        after=kernel.after,
        node=kernel.node,
        loop=loop,
        body=body,
        groups=groups,
        cleared=[x.detail for x in results_of(kernel.node)[loop.carries :] if x not in uncleared],
        table_bytes=table_bytes,
        spare_offsets=spare_offsets,
        arena_offset=arena_offset,
    )
    return [*hoisted, planned]


def _lay_out(stages: list[Stage], target: Target) -> CpuPlan:
    stages = [with_best_lanes(stage, target) for stage in stages]
    local: dict[Buffer, int] = {}
    scratch_bytes, used, owners = 0, [], reused_buffers(stages)
    for stage in stages:
        steps, held = lifetimes(stage.runs, stage.tile), rows_held(stage.runs, stage.tile)
        sizes = {b: b.nbytes // stage.rows * held[b] for b in stage.local}
        sizes |= {k.workspace: k.workspace.nbytes for k in stage.kernels if k.workspace}
        offsets, total = assign_offsets(steps, sizes, owners)
        local |= offsets
        scratch_bytes = max(scratch_bytes, total)
        used.append([buffer for step in steps for buffer in step] + [*stage.partials.values()])

    buffers = dict.fromkeys(b for step in used for b in step if not b.is_counter and b not in local)
    sizes = {b: b.nbytes for b in buffers if b.is_temporary}
    shared, arena_bytes = assign_offsets(used, sizes, owners)
    external = {b: i for i, b in enumerate((b for b in buffers if b not in shared), FIRST_EXTERNAL)}
    bodies = [k.body for stage in stages for k in stage.kernels if isinstance(k, PlannedRepeat)]
    scratch_bytes = max([scratch_bytes, *(body.scratch_bytes for body in bodies)])
    return CpuPlan(stages, external, shared, local, arena_bytes, scratch_bytes)

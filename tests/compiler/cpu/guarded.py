"""Running native code between guard bytes, and comparing it with the interpreter."""

import dataclasses

import numpy as np

from catenary._src.compiler import cache
from catenary._src.compiler.cpu import plan, target
from catenary._src.compiler.cpu import program as programs
from catenary._src.compiler.cpu.codegen import module
from catenary._src.compiler.cpu.plan import make_plan
from catenary._src.compiler.cpu.program import Program
from catenary._src.compiler.cpu.runtime import arenas
from catenary._src.compiler.cpu.runtime.compilation import Compilation
from catenary._src.compiler.ir.interpreter import interpret
from catenary._src.compiler.passes.pipeline import optimize
from catenary._src.compiler.schedule.memory import padded
from tests.compiler.ir.random_graphs import assert_same_run

#: The tiles, blocks and masks of AVX-512, which LLVM spells in the instructions of any host.
WIDE = dataclasses.replace(target.host(), vector_bytes=64, registers=32, cheap_masks=True)
MACHINES = list(
    dict.fromkeys([target.host(), WIDE, *filter(target.runs_here, [target.AVX2, target.SSE2])])
)
GUARD = 256


class Guarded:
    """Makes arrays that lie between bytes which must not change."""

    def __init__(self):
        self.blocks = []

    def empty(self, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self.blocks.append(np.full(size + 2 * GUARD, 0xFF, np.uint8))
        return self.blocks[-1][GUARD:-GUARD].view(dtype).reshape(shape)

    def is_intact(self):
        return all((x[:GUARD] == 0xFF).all() and (x[-GUARD:] == 0xFF).all() for x in self.blocks)

    def __getattr__(self, name):
        return getattr(np, name)


def run_guarded(program, inputs, threads, patch):
    """The outputs and the final inputs."""
    patch.setenv("CATENARY_NUM_THREADS", str(threads))
    memory = Guarded()
    arrays = [memory.empty(x.shape, x.dtype) for x in inputs]
    for array, x in zip(arrays, inputs, strict=True):
        array[...] = x
    with patch.context() as inner:
        inner.setattr(programs, "numpy", memory)
        outputs = program.run(arrays)
    assert memory.is_intact()
    return outputs, arrays


def check_temporaries(graph, inputs, expected, machine, patch):
    """Give each temporary buffer memory of its own, and see that the gaps between them stay."""
    spans, end = {}, [GUARD]

    def apart(steps, sizes, owners):
        for buffer, size in sizes.items():
            spans[buffer] = slice(end[0], end[0] + size)
            end[0] += padded(size) + GUARD
        return {buffer: spans[buffer].start for buffer in sizes}, end[0]

    patch.setattr(plan, "assign_offsets", apart)
    patch.setattr(cache, "look_up", lambda key: None)
    patch.setattr(cache, "keep", lambda key, code: None)
    patch.setattr(arenas, "allocate", lambda size: np.full(size, 0xFF, np.uint8))
    program = Program(Compilation(graph, machine))
    assert_same_run(run_guarded(program, inputs, 1, patch), expected)
    for memory, used in (
        (program._arena, program.plan.shared),
        (program._scratch, [x for inner, _ in program.plan.walk() for x in inner.local]),
    ):
        for buffer in used:
            memory[spans[buffer]] = 0xFF
        assert (memory == 0xFF).all()


def check_graph(graph, inputs, seed, machine, patch):
    """Exact results on 1 to 4 threads. Returns the plan."""
    program = Program(Compilation(optimize(graph), machine))
    again = make_plan(program.graph, machine)  # cached code must fit a plan that is made afresh
    assert module.module_text(again, machine) == module.module_text(program.plan, machine)
    stored = [x.copy() for x in inputs]
    expected = interpret(graph, stored), stored

    # Sums of these depend on their order. They also leave wrong values in the program's memory.
    rng = np.random.default_rng(seed)
    rough = [(x * rng.uniform(0.3, 1, x.shape)).astype(x.dtype) for x in inputs]
    runs = set()
    for threads in 1, 2, 3, 4:
        outputs, arrays = run_guarded(program, rough, threads, patch)
        runs.add(tuple(x.tobytes() for x in [*(outputs or ()), *arrays]))
        assert_same_run(run_guarded(program, inputs, threads, patch), expected)
    assert len(runs) == 1, "the result depends on the number of threads"
    if seed % 7 < 2:
        check_temporaries(program.graph, inputs, expected, machine, patch)
    return program.plan

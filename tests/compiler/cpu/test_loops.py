"""Native loops against the interpreter, and what their plans save."""

import numpy as np
import pytest

from catenary._src.compiler.cpu import target
from catenary._src.compiler.cpu.plan import PlannedRepeat, make_plan
from catenary._src.compiler.cpu.program import Program
from catenary._src.compiler.cpu.runtime.compilation import Compilation
from catenary._src.compiler.cpu.tiling import lanes, tiles
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.build import apply
from catenary._src.compiler.ir.call import Call, Operand, results_of
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.loop import loop
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.passes.pipeline import optimize
from tests.compiler.cpu.guarded import MACHINES, check_graph
from tests.compiler.ir.nodes import given
from tests.compiler.ir.random_loops import random_loop


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(i, marks=pytest.mark.slow) for i in range(24, 200))]
)
def test_native_loops_agree_with_the_interpreter(seed, monkeypatch):
    if seed % 2:  # give even small loops many tiles
        monkeypatch.setattr(tiles, "TASK_CYCLES", 20)
        monkeypatch.setattr(tiles, "PRODUCT_ROWS", 3)
    if seed % 5 < 2:
        monkeypatch.setattr(lanes, "WORTHWHILE", 1e9)
    check_graph(*random_loop(seed), seed, MACHINES[seed % len(MACHINES)], monkeypatch)


def recurrence(length, join=lambda h: h):
    h, x, w = given(0, (64, 96)), given(1, (64, 96)), given(2, (96, 96))
    following = apply(Op.TANH, apply(Op.ADD, build.matmul(join(h), build.transpose(w)), x))
    results, _ = loop(Graph((following, h)), [h], [given(1, (length, 64, 96))], [w], length)
    return results


def planned_loop(*outputs):
    plan = make_plan(optimize(Graph(outputs)), target.host())
    (kernel,) = [x for x in plan.kernels if isinstance(x, PlannedRepeat)]
    return plan, kernel


def test_code_and_memory_do_not_grow_with_the_length_if_nothing_is_stacked():
    (short, _), (long, _) = (planned_loop(recurrence(n)[0]) for n in (100, 100_000))
    assert (len(short.kernels), short.arena_bytes) == (len(long.kernels), long.arena_bytes)


def test_weights_are_packed_once_and_each_thread_takes_its_rows_through_time():
    _, kernel = planned_loop(*recurrence(100))
    assert kernel.groups > 1
    written = {x.buffer.size for inner in kernel.body.kernels for x in inner.writes}
    assert written == {64 * 96}


def test_rows_that_depend_on_each_other_advance_together():
    _, kernel = planned_loop(
        *recurrence(100, lambda h: apply(Op.SUBTRACT, h, build.reduce(Op.MAXIMUM, h, [0])))
    )
    assert kernel.groups == 1


def test_a_callback_that_fails_in_a_late_iteration_stores_nothing():
    seen = []

    def halve(x):
        seen.append(x.item())
        if x < 2:
            raise ValueError
        return x / 2

    x = given(0, ())
    call = Call(halve, (((), x.dtype),), ((Operand(0, False),), {}), None)
    (y,), _ = loop(
        Graph(tuple(results_of(Node(Op.CALL, [x], (), build.BOOL, call)))), [x], [], [], 4
    )
    program = Program(Compilation(optimize(Graph((), ((x, y),))), target.host()))
    state = np.array(64, "f4")
    assert program.run([state]) == [] and state == 4
    assert program.run([state]) is None and state == 4
    assert seen == [64, 32, 16, 8, 4, 2, 1]


@pytest.mark.parametrize("same_trips", [True, False])
def test_a_while_loop_clears_its_unused_rows_only_if_something_reads_them(same_trips, monkeypatch):
    x, count = given(0, ()), given(2, (), "i8")
    twice = apply(Op.ADD, x, x)
    body = Graph((twice, apply(Op.LESS, twice, 20), apply(Op.ADD, count, 1), x))
    starts = [x, build.constant(True), build.constant(0, "i8")]
    (_, _, made, stack), _ = loop(body, starts, [], [], 50, condition=1)
    adding = Graph((apply(Op.ADD, x, given(1, ())),))
    trips = made if same_trips else apply(Op.ADD, made, 1)
    (total,), _ = loop(adding, [x], [stack], [], 50, trips=trips, reverse=True)
    plan = check_graph(Graph((total,)), [np.array(3, "f4")], 0, target.host(), monkeypatch)
    first, _ = (x for x in plan.kernels if isinstance(x, PlannedRepeat))
    assert bool(first.cleared) != same_trips

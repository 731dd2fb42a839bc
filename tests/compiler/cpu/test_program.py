"""Native code against the interpreter, on random graphs."""

import numpy as np
import pytest

from catenary._src.compiler import cache
from catenary._src.compiler.cpu import target
from catenary._src.compiler.cpu.codegen import module, outlining
from catenary._src.compiler.cpu.gemm import gemm
from catenary._src.compiler.cpu.gemm.products import Gemm
from catenary._src.compiler.cpu.plan import make_plan
from catenary._src.compiler.cpu.program import Program
from catenary._src.compiler.cpu.runtime import jit
from catenary._src.compiler.cpu.runtime.compilation import Compilation
from catenary._src.compiler.cpu.tiling import lanes, nest, operands, tiles
from catenary._src.compiler.cpu.winograd import convolutions
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.call import Call, Operand, results_of
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.interpreter import interpret
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.passes.pipeline import optimize
from catenary._src.compiler.schedule import fuse
from tests.compiler.cpu.guarded import MACHINES, check_graph, run_guarded
from tests.compiler.ir.nodes import given
from tests.compiler.ir.random_graphs import assert_same_run, random_graph


def check(seed, machine, patch):
    graph, inputs = random_graph(seed)
    if seed % 2:  # cut even small graphs into many tiles and groups
        patch.setattr(tiles, "TILE_BYTES", 4096)
        patch.setattr(tiles, "TASK_CYCLES", 20)
    if seed % 3 == 0:  # emit them as long programs
        patch.setattr(module, "TABLED_STAGES", 1)
        patch.setattr(outlining, "LONGEST_PIECE", 3)
        patch.setattr(fuse, "LARGEST_LOOP", 4)
    if seed % 5 < 2:  # and take the paths that only some sizes would
        patch.setattr(lanes, "WORTHWHILE", 1e9)
        patch.setattr(gemm, "MAX_DEPTH", 20)
        patch.setattr(gemm, "FAR_BYTES", 0)
        patch.setattr(nest.Nest, "is_hot", True)
        patch.setattr(operands, "COPYING_BYTES", 512)
        patch.setattr(operands, "COPYING_COLUMNS", 8)
        patch.setattr(operands, "REPEATED_RUNS", 1)
        patch.setattr(convolutions, "WORTHWHILE", 1e9)
    check_graph(graph, inputs, seed, machine, patch)


@pytest.mark.parametrize("seed", range(60))
def test_native_code_agrees_with_the_interpreter(seed, monkeypatch):
    check(seed, MACHINES[seed % len(MACHINES)], monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60, 400))
def test_many_more_graphs(seed, monkeypatch):
    check(seed, MACHINES[seed % len(MACHINES)], monkeypatch)


def test_a_store_waits_for_the_packing_of_what_it_overwrites(monkeypatch):
    shapes = [(1024, 3, 2), (1024, 3, 2)]
    x, new = (Node(Op.INPUT, (), shape, np.dtype("f4"), i) for i, shape in enumerate(shapes))
    backwards = build.view(x, View.of((1024, 2, 3), (-6, 1, 2), 1023 * 6))
    graph = Graph((build.matmul(x, backwards),), ((x, new),))
    inputs = [np.random.randint(-3, 4, shape).astype("f4") for shape in shapes]
    actual = run_guarded(Program(Compilation(graph, target.host())), inputs, 1, monkeypatch)
    assert_same_run(actual, (interpret(graph, inputs), inputs))


def test_two_blocks_of_one_weight_are_packed_apart():
    x, w = given(0, (64, 6)), given(1, (40, 6))
    blocks = [build.permute(build.narrow(w, 0, start, 20), (1, 0)) for start in (0, 20)]
    program = Program(
        Compilation(Graph(tuple(build.matmul(x, block) for block in blocks)), target.host())
    )
    a, b = (np.random.randint(-3, 4, node.shape).astype("f4") for node in (x, w))
    np.testing.assert_array_equal(np.hstack(program.run([a, b])), a @ b.T)


def assert_agrees(graph, shapes, patch):
    rng = np.random.default_rng(0)
    inputs = [rng.integers(-2, 3, shape).astype("f4") for shape in shapes]
    graph, expected = optimize(graph), (interpret(graph, inputs), inputs)
    for threads in 1, 3:
        program = Program(Compilation(graph, target.host()))
        assert_same_run(run_guarded(program, inputs, threads, patch), expected)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("machine", MACHINES, ids=lambda x: f"{x.cpu}-{x.vector_bytes}")
@pytest.mark.parametrize("by_dots", [False, True])
def test_products_with_every_tail_of_columns(by_dots, machine, dtype, monkeypatch):
    monkeypatch.setattr(gemm, "MAX_DEPTH", 20)  # so that later parts add to the first
    widths = [*range(2, 26), 33, 41, 49]
    shapes = [(7, 53), *((n, 53) if by_dots else (53, n) for n in widths)]
    x, *weights = (Node(Op.INPUT, (), s, np.dtype(dtype), i) for i, s in enumerate(shapes))
    graph = Graph(tuple(build.matmul(x, build.transpose(w) if by_dots else w) for w in weights))
    program = Program(Compilation(graph, machine))
    assert {k.by_panels for k in program.plan.kernels if isinstance(k, Gemm)} == {not by_dots}
    inputs = [np.random.default_rng(s).integers(-9, 10, s).astype(dtype) for s in shapes]
    actual = run_guarded(program, inputs, 1, monkeypatch)
    assert_same_run(actual, (interpret(graph, inputs), inputs))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("machine", MACHINES, ids=lambda x: f"{x.cpu}-{x.vector_bytes}")
@pytest.mark.parametrize("shape", [(9, 39), (21, 39), (37, 39), (37, 60), (60, 37)])
def test_a_transposition_with_tails_and_a_short_last_tile(shape, machine, dtype, monkeypatch):
    monkeypatch.setattr(tiles, "_even_tile", lambda *_, **__: 19)
    monkeypatch.setattr(cache, "look_up", lambda key: None)
    monkeypatch.setattr(cache, "keep", lambda key, code: None)
    shapes = shape, shape[::-1]
    x, y = (Node(Op.INPUT, (), s, np.dtype(dtype), i) for i, s in enumerate(shapes))
    graph = Graph((build.apply(Op.ADD, build.transpose(x), y), build.transpose(y)))
    inputs = [np.arange(x.size, dtype=dtype).reshape(s) for s in shapes]
    check_graph(graph, inputs, 0, machine, monkeypatch)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("machine", MACHINES, ids=lambda x: f"{x.cpu}-{x.vector_bytes}")
@pytest.mark.parametrize(("k", "n", "is_far"), [(901, 401, True), (101, 201, False)])
def test_far_panels_are_fetched_ahead(k, n, is_far, machine, dtype, monkeypatch):
    shapes = (999, k), (k, n)
    x, w = (Node(Op.INPUT, (), s, np.dtype(dtype), i) for i, s in enumerate(shapes))
    graph = Graph((build.matmul(x, w),))
    program = Program(Compilation(graph, machine))
    text = module.module_text(program.plan, machine)
    blocks = [part for part in text.split("\ndefine ") if '@"block' in part.partition("\n")[0]]
    assert any("llvm.prefetch" in block.partition("\n}")[0] for block in blocks) == is_far
    a, b = (np.random.default_rng(s).integers(-9, 10, s).astype(dtype) for s in shapes)
    assert_same_run(run_guarded(program, [a, b], 3, monkeypatch), ([a @ b], [a, b]))


@pytest.mark.parametrize("orders", ["pt", "tp", "ptp", "tt"])
def test_terms_of_one_product_may_be_cut_along_different_axes(orders, monkeypatch):
    shapes = [(64, 8, 32), *[(32, 32)] * len(orders)]
    x, *weights = (given(i, shape) for i, shape in enumerate(shapes))
    terms = []
    for i, (order, w) in enumerate(zip(orders, weights, strict=True)):
        h = build.apply(Op.ADD, build.apply(Op.MULTIPLY, x, x), i)
        h = build.permute(h, (1, 0, 2)) if order == "t" else h
        terms += [build.reshape(h, (512, 32)), w]
    assert_agrees(Graph((Node(Op.MATMUL, terms, (512, 32), x.dtype),)), shapes, monkeypatch)


@pytest.mark.parametrize(("rows", "is_copied"), [(256, True), (255, False)])
def test_a_left_operand_that_crowds_the_cache_is_copied(rows, is_copied, monkeypatch):
    shapes = [(70, rows), (70, 1024)]
    x, g = (given(i, shape) for i, shape in enumerate(shapes))
    graph = Graph((build.matmul(build.transpose(x), g),))
    (product,) = (k for k in make_plan(graph, target.host()).kernels if isinstance(k, Gemm))
    assert product.reads[0].buffer.is_temporary == is_copied
    assert_agrees(graph, shapes, monkeypatch)


@pytest.mark.parametrize("step", [1, -2])
def test_short_operands_are_repeated_so_that_runs_fill_the_lanes(step, monkeypatch):
    shapes = [(20, 7, 9, 1, 3), (8,), (3,)]
    x, scales, bias = (given(i, shape) for i, shape in enumerate(shapes))
    scale = build.view(scales, View.of((3,), (step,), 5))
    graph = Graph((build.apply(Op.ADD, build.apply(Op.MULTIPLY, x, scale), bias),))
    for machine in MACHINES:
        loop = next(k for k in make_plan(graph, machine).kernels if len(k.reads) == 3)
        assert nest.nest_of(loop, (20,)).axes[-1].lengths == (27,)
    assert_agrees(graph, shapes, monkeypatch)


@pytest.mark.parametrize("rows", [64, 100])
def test_adding_to_some_columns_of_a_tile_that_could_be_transposed(rows, monkeypatch):
    monkeypatch.setattr(lanes, "WORTHWHILE", 1e9)
    monkeypatch.setattr(tiles, "TASK_CYCLES", 20)
    shapes = [(rows, 20), (20, 20)]
    x, w = (given(i, shape) for i, shape in enumerate(shapes))
    columns = View.dense(x.shape).narrow(1, 0, 2)
    h = build.update(build.matmul(x, w), columns, build.view(x, columns), add=True)
    assert_agrees(Graph((build.reduce(Op.ADD, build.matmul(h, w), [1]),)), shapes, monkeypatch)


def test_the_offsets_of_a_view_and_of_the_slice_under_it_add_up():
    part = build.narrow(given(0, (12,)), 0, 3, 8)
    view = Node(Op.VIEW, (part,), (3,), part.dtype, View.of((3,), (2,), 1))
    program = Program(Compilation(Graph((build.apply(Op.NEGATIVE, view),)), target.host()))
    assert program.run([np.arange(12, dtype="f4")])[0].tolist() == [-4, -6, -8]


@pytest.mark.parametrize("op", [Op.UPDATE, Op.SCATTER], ids=str)
def test_an_update_waits_for_the_callback_that_makes_its_base(op, monkeypatch):
    x = Node(Op.INPUT, (), (4, 2), np.dtype("f4"), 0)
    call = Call(np.flip, ((x.shape, x.dtype),), ((Operand(0, False),), {}), None)
    (base,) = results_of(Node(Op.CALL, (build.apply(Op.ADD, x, 1),), (), build.BOOL, call))
    row = build.full((1, 2), 9, x.dtype)
    updated = build.update(base, View.dense((1, 2)), row)
    if op is Op.SCATTER:
        updated = Node(op, (base, build.full((1,), 0, build.INDEX), row), x.shape, x.dtype, False)
    program = Program(Compilation(Graph((updated,)), target.host()))
    (y,), _ = run_guarded(program, [np.arange(8, dtype="f4").reshape(4, 2)], 1, monkeypatch)
    assert y.tolist() == [[9, 9], [6, 5], [4, 3], [2, 1]]


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 200))]
)
def test_the_module_compiles_for_neon(seed):
    plan = make_plan(optimize(random_graph(seed)[0]), target.NEON)
    assert "ret" in jit.assembly(module.module_text(plan, target.NEON), target.NEON)


def test_a_loop_keeps_an_operand_that_it_also_reads_elsewhere(monkeypatch):
    shapes = [(512, 64), (64, 64)]
    x, w = (given(i, shape) for i, shape in enumerate(shapes))
    h = build.matmul(x, w)
    mirrored = build.view(h, View.of(h.shape, (64, -1), 63))
    assert_agrees(Graph((build.matmul(build.apply(Op.ADD, h, mirrored), w),)), shapes, monkeypatch)


def test_a_loop_keeps_an_operand_that_later_tiles_read_whole(monkeypatch):
    monkeypatch.setattr(tiles, "TASK_CYCLES", 20)
    shapes = [(64, 64), (64, 64)]
    x, w = (given(i, shape) for i, shape in enumerate(shapes))
    h = build.matmul(x, w)
    y = build.apply(Op.ADD, build.matmul(x, h), h)
    assert_agrees(Graph((build.matmul(x, build.transpose(y)),)), shapes, monkeypatch)


@pytest.mark.parametrize("adds", [False, True])
def test_a_value_is_read_from_its_padding_only_if_it_is_stored_there(adds, monkeypatch):
    shapes = [(3, 9, 8)]
    y = build.apply(Op.NEGATIVE, given(0, shapes[0]))
    inside = View.dense((3, 11, 8)).narrow(1, 1, 9)
    padded = build.update(build.full((3, 11, 8), 5, "f4"), inside, y, adds)
    graph = Graph((padded, build.apply(Op.ABSOLUTE, y)))
    assert (optimize(graph).outputs[1].inputs[0].op is Op.VIEW) != adds
    assert_agrees(graph, shapes, monkeypatch)

"""An array that is indexed many times has one buffer for its gradient."""

import tracemalloc

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from catenary._src.compiler.cpu import target
from catenary._src.compiler.cpu.plan import make_plan
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.ir.interpreter import interpret
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.passes.scatters import join_scatters
from catenary._src.functions.array.indexing import Scatter
from tests.compiler.ir.nodes import given
from tests.compiler.passes.test_structure import graph_of

READS = 12
INDICES = {
    "rows": lambda t, ids: ids[t],
    "columns": lambda t, ids: (slice(None), ids[t]),
    "rows of a slice": lambda t, ids: (slice(1, None), None, ids[t]),
    "pairs": lambda t, ids: (ids[t], ids[t - 1]),
    "one row": lambda t, ids: ids[t, 0, ...],
    "a fixed list": lambda t, ids: [t, 0, t],
    "a mask": lambda t, ids: np.arange(40) % READS == t,
    "nothing": lambda t, ids: ids[t, : t % 2],
    "time": lambda t, ids: t,
    "windows": lambda t, ids: (..., slice(t + 3, t, -1), slice(None)),
    "elements": lambda t, ids: (t, -t, 1),
    "mixed": lambda t, ids: [ids[t], t, (slice(None), ids[t]), ...][t % 4],
}


def gradient_function(index, records=False):
    def gradient(x, ids):
        x = ct.Variable(x)
        loss = sum((t + 1) * F.sum(F.sin(x[index(t, ids)])) for t in range(READS))
        return ct.grad([loss], [x], enable_double_backprop=records)[0].array

    return gradient


def operands(shape=(40, 30, 2), dtype="f8", seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal(shape).astype(dtype), rng.integers(-4, 4, (READS, 5))


def plain_gradient(index, x, ids):
    total = np.zeros(x.shape)
    for t in range(READS):
        np.add.at(total, index(t, ids), (t + 1) * np.cos(x[index(t, ids)].astype("f8")))
    return total


@pytest.mark.parametrize("name", INDICES)
def test_the_gradient_is_the_sum_over_the_reads(name):
    gradient = gradient_function(INDICES[name])
    compiled = ct.compile(gradient)
    for seed in range(4):
        x, ids = operands(seed=seed)
        for found in gradient(x, ids), compiled(x, ids):
            np.testing.assert_allclose(found, plain_gradient(INDICES[name], x, ids), atol=1e-12)
    assert compiled.graph() is not None


def test_half_precision_is_summed_in_single_precision():
    x = ct.Variable(np.zeros((4, 2), "f2"))
    (gradient,) = ct.grad([sum(F.sum(x[[0, 0, 0]]) for _ in range(1000))], [x])
    assert gradient.dtype == "f2" and gradient.array[:2, 0].tolist() == [3000, 0]


def test_many_reads_of_one_row_lose_no_accuracy():
    def gradient(x, ids):
        x = ct.Variable(x)
        return ct.grad([sum(F.sum(x[row] * 0.1) for row in ids)], [x])[0].array

    x, ids, compiled = np.zeros((9, 2), "f4"), np.zeros((40, 250), int), ct.compile(gradient)
    for _ in range(3):
        assert compiled(x, ids)[0, 0] == pytest.approx(1000, rel=1e-5)


def test_a_gradient_that_is_shared_is_not_added_to():
    x, y, seed = ct.Variable(np.zeros(3)), ct.Variable(np.zeros(3)), np.ones(3)
    parts = [x[0], x[1], x[1]]
    gx, gy = ct.grad([*parts, x + y], [x, y], [None, None, None, seed])
    assert [gx.array.tolist(), gy.array.tolist()] == [[2, 3, 1], seed.tolist()]
    assert seed.tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["rows", "time"])
def test_only_the_first_read_makes_an_array_of_zeros(name, monkeypatch):
    made, compute = [], Scatter.compute
    monkeypatch.setattr(Scatter, "compute", lambda *args: made.append(1) or compute(*args))
    gradient_function(INDICES[name])(*operands())
    assert len(made) == 1


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_trace_holds_few_tables(is_constant):
    def gradient(x):
        x = ct.Variable(x)
        rows = [x[t] if is_constant else F.sin(x[t]) for t in range(3 * READS)]
        return ct.grad([sum(map(F.sum, rows))], [x])[0].array[:40, 0]

    x, compiled = np.zeros((2000, 250)), ct.compile(gradient)
    compiled(x)
    tracemalloc.start()
    try:
        assert compiled(x).tolist() == [1] * 36 + [0] * 4
        assert tracemalloc.get_traced_memory()[1] < 8 * x.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("name", ["rows", "columns", "time", "windows"])
def test_native_code_holds_few_tables(name, records, monkeypatch):
    x, ids = operands((200, 200, 2))
    gradient = gradient_function(INDICES[name], records)
    graph = graph_of(lambda x: gradient(x, ids), x, monkeypatch)
    inputs = sorted((node for node in graph.nodes() if node.op is Op.INPUT), key=lambda n: n.detail)
    (found,) = interpret(graph, [x if node.dtype == x.dtype else ids for node in inputs])
    np.testing.assert_allclose(found, plain_gradient(INDICES[name], x, ids), atol=1e-12)
    plan = make_plan(graph, target.host())
    tables = {b for kernel in plan.kernels for b, _ in kernel.writes if b.size >= x.size}
    assert len(tables) <= 3  # the gradient, and for columns the transposed array and gradient


@pytest.mark.parametrize("offsets", [(0, 0, 0), (0, 1, 1), (0, 1, 2)])
@pytest.mark.parametrize("adds", [False, True])
def test_the_pass_keeps_the_sign_of_zero(offsets, adds):
    zeros, xs = build.full((5,), 0, "f4"), [given(i, (2,)) for i in range(3)]
    pairs = zip(offsets, xs, strict=True)
    terms = [build.update(zeros, View.dense((2,), at), x, adds) for at, x in pairs]
    graph = Graph((build.total([given(3, (5,)), *terms]),))
    inputs = [np.full(n, -0.0, "f4") for n in (2, 2, 2, 5)]
    joined = join_scatters(graph)
    assert interpret(joined, inputs)[0].tobytes() == interpret(graph, inputs)[0].tobytes()
    assert (joined.outputs[0].op is Op.UPDATE) == (adds or offsets == (0, 1, 2))

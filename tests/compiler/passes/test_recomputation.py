"""`F.forget` in a compiled step: the same results as a plain call, in less memory."""

import tracemalloc

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary._src.compiler.cpu import plan, target
from catenary._src.compiler.cuda import plan as cuda_plan
from tests.compiler.passes.test_structure import graph_of
from tests.functions.case import run

X = np.linspace(-1, 1, 12).reshape(4, 3)
BLOCKS, DEPTH = 8, 6


def plain(func, *xs):
    return func(*xs)


def deep_gradient(caller, mixes_rows):
    ws = [ct.Variable(np.eye(32, dtype="f") + i / 100) for i in range(BLOCKS)]

    def block(h, w):
        for _ in range(DEPTH):
            h = F.tanh(F.dropout(h @ w, 0.1))
            h = h - F.mean(h, 0, keepdims=True) if mixes_rows else h
        return h

    def gradient(h):
        for w in ws:
            h = caller(lambda h, w=w: block(h, w), h)
        return [g.array for g in ct.grad([F.sum(h**2)], ws)]

    return gradient


@pytest.mark.slow
def test_native_code_holds_one_block_at_a_time(monkeypatch):
    x = np.ones((2048, 32), "f")
    graphs = [graph_of(deep_gradient(caller, True), x, monkeypatch) for caller in (F.forget, plain)]
    for arena_of in cuda_plan.make_plan, lambda graph: plan.make_plan(graph, target.host()):
        saving, whole = (arena_of(graph).arena_bytes / x.nbytes for graph in graphs)
        assert saving <= whole / BLOCKS + BLOCKS  # one block, and the input of each


@pytest.mark.slow
def test_a_trace_holds_one_block_at_a_time():
    def peak(caller):
        step, x = ct.compile(deep_gradient(caller, False)), np.ones((2048, 32), "f")
        step(x)
        tracemalloc.start()
        try:
            step(x)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(F.forget) < peak(plain) / 2


def compare(step_of, *arrays):
    """Check a compiled step with `F.forget` against an eager one with plain calls."""
    np.random.seed(0)
    eager = step_of(plain)
    for _ in range(3):
        eager(*[x[::-1].copy() for x in arrays])
    expected = eager(*arrays)
    np.random.seed(0)
    found = run("compiled", step_of(F.forget), [x[::-1].copy() for x in arrays], arrays)
    for a, b in zip(found, expected, strict=True):
        assert abs(b).max() > 0
        np.testing.assert_allclose(a, b, 1e-9, 1e-12)


def test_training_with_dropout_statistics_and_integer_inputs():
    def step_of(caller):
        with ct.using_config("dtype", np.float64):
            model = ct.ChainList(L.EmbedID(5, 3), L.Linear(3, 3), L.BatchNormalization(3))
        embed, linear, norm = model
        optimizer = ct.optimizers.MomentumSGD(0.1).setup(model)

        def loss(x, ids):
            a, b = caller(lambda x, ids: (F.dropout(x * embed(ids)), F.sin(linear(x))), x, ids)
            return F.sum(caller(lambda h: F.dropout(F.tanh(norm(h))) ** 3, a + b))

        def step(x, ids):
            optimizer.update(loss, x, ids)
            return embed.W.array, linear.W.array, norm.avg_var, ct.random.uniform(size=2)

        return step

    compare(step_of, X, np.array([4, 0, 0, 2]))


def test_the_rerun_sees_what_the_first_run_saw():
    def step_of(caller):
        link = L.Linear(3, 3, initialW=ct.initializers.Normal(1, dtype="f8"), nobias=True)
        optimizer = ct.optimizers.SGD(0.5).setup(link)

        def step(x):
            x = x.copy()
            y = caller(lambda h: F.sin(link(F.tanh(h))) * h, x)
            optimizer.update(lambda: F.sum(F.cos(link.W)))
            x[...] = 7
            return [ct.grad([F.sum(y)], [link.W])[0].array]

        return step

    compare(step_of, X)


@pytest.mark.parametrize(
    "transform",
    [
        ct.func.jacobian,
        ct.func.hessian,
        lambda f: lambda x: ct.func.derivatives(f, x, 3)[3],
        lambda f: ct.func.vmap(ct.func.grad(lambda x: F.sum(f(x)))),
    ],
    ids=["jacobian", "hessian", "taylor", "vmap"],
)
def test_transforms_around_it_and_vmap_inside_it(transform):
    def step_of(caller):
        def block(h):
            return ct.func.vmap(lambda row: F.tanh(F.dropout(row, 0.2)))(h) * F.sum(F.dropout(h))

        return lambda x: [transform(lambda x: caller(block, x))(x).array]

    compare(step_of, X)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_scan_inside_it_and_around_it(is_inside):
    def step_of(caller):
        inner, outer = (plain, caller) if is_inside else (caller, plain)

        def scanned(x):
            def body(h, row):
                return inner(lambda h: F.sin(F.dropout(h, 0.2) + row), h), h

            return ct.func.scan(body, x[0], x)[1] * x

        return lambda x: [ct.func.grad(lambda x: F.sum(outer(scanned, x) ** 2))(x).array]

    compare(lambda caller: ct.compile(step_of(plain)) if caller is plain else step_of(caller), X)


def test_a_rare_case_between_the_runs_finishes_eagerly():
    def step_of(caller):
        def step(x):
            x = ct.Variable(x)
            y = caller(lambda h: F.sin(F.dropout(F.exp(h))), x)
            return ct.grad([F.sum(y) + F.sum(F.where(x.array > 0, F.sqrt(x), x))], [x])[0].array

        return step

    def results(step):
        np.random.seed(0)
        with np.errstate(invalid="ignore"):
            return [step(x) for x in (X + 2, X, X + 2, X + 2, X, X)]

    np.testing.assert_allclose(results(ct.compile(step_of(F.forget))), results(step_of(plain)))

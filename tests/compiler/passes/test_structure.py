"""The shapes of program that speed depends on."""

import dataclasses
import re
import sys

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary._src.compiler.cpu import target
from catenary._src.compiler.cpu.codegen import module
from catenary._src.compiler.cpu.gemm.products import Gemm
from catenary._src.compiler.cpu.plan import make_plan
from catenary._src.compiler.cpu.program import Program
from catenary._src.compiler.cpu.runtime import compilation
from catenary._src.compiler.cpu.runtime.compilation import Compilation
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.passes.pipeline import optimize
from catenary._src.compiler.schedule.fuse import fuse
from catenary._src.compiler.schedule.kernels import FusedLoop
from tests.compiler.ir.nodes import given


def graph_of(function, x, patch):
    graphs = []
    patch.setattr(compilation, "optimize", lambda raw: graphs.append(optimize(raw)) or graphs[-1])
    step = ct.compile(function)
    for _ in range(4):
        step(x)
    step.graph()  # code from the disk cache came without it
    return graphs[-1]


def training(model, loss_of):
    optimizer = ct.optimizers.Adam().setup(model)

    def step(x):
        model.cleargrads()
        loss_of(x).backward()
        optimizer.update()

    return step


def mlp_graph(patch):
    model = ct.Sequential(L.Linear(20, 32), F.tanh, L.Linear(32, 24), F.relu, L.Linear(24, 10))
    step = training(model, lambda x: F.sum(model(x) ** 2))
    return graph_of(step, np.ones((2048, 20), "f4"), patch)


def test_adam_updates_a_parameter_and_both_moments_in_one_loop(monkeypatch):
    kernels = fuse(mlp_graph(monkeypatch))
    stored = [[x.buffer for x in kernel.writes if x.buffer.source] for kernel in kernels]
    assert [len(buffers) for buffers in stored if buffers] == [3] * 6


def test_the_products_of_forward_and_backward_share_one_stage(monkeypatch):
    plan = make_plan(mlp_graph(monkeypatch), target.host())
    products = [sum(isinstance(k, Gemm) for k in stage.kernels) for stage in plan.stages]
    assert [count for count in products if count] == [8]


def test_narrow_layers_put_the_batch_along_the_lanes(monkeypatch):
    model = ct.Sequential(L.Linear(2, 17), F.tanh, L.Linear(17, 17), F.tanh, L.Linear(17, 17))
    step = training(model, lambda x: F.sum(model(x) ** 2))
    wide = dataclasses.replace(target.AVX2, vector_bytes=64, registers=32)
    plan = make_plan(graph_of(step, np.ones((4096, 2), "f4"), monkeypatch), wide)
    forward = [k for k in plan.kernels if isinstance(k, Gemm) and k.length("k") <= 17]
    assert [k.length("n") for k in forward] == [4096] * 5


@pytest.mark.parametrize(("winograd", "patches"), [("1", 0), ("0", 1)])
def test_convolutions_copy_no_patches_and_gather_nothing(winograd, patches, monkeypatch):
    monkeypatch.setenv("CATENARY_WINOGRAD", winograd)
    model = ct.Sequential(L.Convolution2D(16, 16, 3), F.tanh, L.Convolution2D(16, 16, 3, pad=1))
    step = training(model, lambda x: F.sum(F.max_pooling_2d(model(x), 2) ** 2))
    plan = make_plan(graph_of(step, np.ones((64, 16, 12, 12), "f4"), monkeypatch), target.current())
    pixels = 64 * 12 * 12 * 16
    large = {x.buffer for k in plan.kernels for x in k.writes if x.buffer.size > pixels}
    assert len(large) == patches, "at most the gradient of the second layer's patches"
    for kernel in plan.kernels:
        if isinstance(kernel, FusedLoop) and not kernel.is_copy and kernel.shape[:1] == (64,):
            assert all(x.view.strides[-1] in (0, 1) for x in kernel.reads)


def convolutional_plan(patch):
    layers = [L.Convolution2D(32, 3, pad=1), F.relu, L.Convolution2D(32, 3, pad=1), F.relu]
    model = ct.Sequential(*layers, lambda h: F.max_pooling_2d(h, 2), L.Linear(10))
    step = training(model, lambda x: F.sum(model(x) ** 2))
    return make_plan(graph_of(step, np.ones((32, 3, 32, 32), "f4"), patch), target.host())


def test_a_dense_layer_takes_many_images_while_convolutions_take_one(monkeypatch):
    stage = max(convolutional_plan(monkeypatch).stages, key=lambda stage: len(stage.kernels))
    assert stage.tile >= 8 and stage.strip == 1
    assert {k.length("m") * k.length("k") * k.length("n") for k in stage.wide} == {32 * 8192 * 10}


def test_activations_are_stored_once_and_pooling_clears_nothing(monkeypatch):
    plan = convolutional_plan(monkeypatch)
    loops = [k for k in plan.kernels if isinstance(k, FusedLoop) and k.shape[:1] == (32,)]
    activations = [k for k in loops if k.body[-1].op is Op.MAXIMUM]
    assert [len(k.writes) for k in activations] == [1, 1]
    assert [k.shape[1:3] for k in loops if not k.reads] == [(34, 34)] * 2, "only padding"


@pytest.mark.parametrize("is_spent", [True, False])
def test_a_loop_writes_over_an_operand_that_nothing_else_reads(is_spent):
    x, w = given(0, (512, 64)), given(1, (64, 64))
    h = build.matmul(x, w)
    y = build.matmul(build.apply(Op.EXP, h), w)
    graph = Graph((y if is_spent else build.apply(Op.ADD, y, h),))
    plan = make_plan(graph, target.host())
    loop = next(k for k in plan.kernels if isinstance(k, FusedLoop) and k.body[-1].op is Op.EXP)
    assert (len({plan.local[x.buffer] for x in loop.accesses}) == 1) == is_spent


def test_depthwise_convolutions_copy_no_patches(monkeypatch):
    model = ct.Sequential(L.Convolution2D(16, 1), L.Convolution2D(16, 16, 3, groups=16))
    step = training(model, lambda x: F.sum(model(x) ** 2))
    plan = make_plan(graph_of(step, np.ones((8, 3, 12, 12), "f4"), monkeypatch), target.host())
    assert max(x.buffer.size for k in plan.kernels for x in k.writes) == 8 * 12 * 12 * 16


def test_columns_that_nothing_uses_are_not_computed():
    product = build.matmul(given(0, (8, 30)), given(1, (30, 12)))
    graph = optimize(Graph((build.narrow(product, 1, 4, 3), build.narrow(product, 1, 8, 2))))
    assert [x.shape for x in graph.nodes() if x.op is Op.MATMUL] == [(8, 6)]


def test_a_longer_recurrence_needs_no_more_kernels(monkeypatch):
    def kernels(length):
        model = L.Linear(16, 16)

        def loss_of(x):
            h = x[0]
            for row in x[1:]:
                h = F.tanh(model(h) + row)
            return F.sum(h)

        graph = graph_of(training(model, loss_of), np.ones((length, 8, 16), "f4"), monkeypatch)
        text = module.module_text(make_plan(graph, target.host()), target.host())
        return len(re.findall(r'^define .*@"(?:map|reduce|product|block)', text, re.MULTILINE))

    assert 0 < kernels(24) <= kernels(6)


def test_a_chain_far_deeper_than_the_recursion_limit_compiles():
    x = y = given(0, (4,), "i8")
    for _ in range(10_000):
        y = build.apply(Op.BITWISE_XOR, build.apply(Op.ADD, y, x), 5)
    graph = optimize(Graph((y,)))
    assert len(graph.nodes()) > 20_000 > sys.getrecursionlimit()
    expected = start = np.arange(4)
    for _ in range(10_000):
        expected = (expected + start) ^ 5
    assert Program(Compilation(graph, target.host())).run([start])[0].tolist() == expected.tolist()


def test_a_long_chain_of_kernels_is_planned():
    y = given(0, (4, 4))
    for _ in range(1500):
        y = build.apply(Op.SUBTRACT, y, build.permute(y, (1, 0)))
    plan = make_plan(optimize(Graph((y,))), target.host())
    assert sum(len(stage.kernels) for stage in plan.stages) >= 1500
    assert plan.arena_bytes < 1000


@pytest.mark.parametrize("size", [1024, 1500, 2048])
def test_strips_leave_a_product_with_far_weights_the_rows_that_it_needs(size):
    a, b = (given(i, (size, size)) for i in range(2))
    stage = make_plan(Graph((build.matmul(a, b),)), target.host()).stages[-1]
    assert [type(kernel) for kernel in stage.kernels] == [Gemm]
    assert stage.tile >= 128

"""Convolutions by minimal filtering. Small whole numbers make every way of summing exact."""

import collections
import itertools
import math
import random

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from catenary._src.base.primitives.windows import Windows, get_conv_outsize
from catenary._src.compiler import cache
from catenary._src.compiler.cpu import target
from catenary._src.compiler.cpu.codegen import module
from catenary._src.compiler.cpu.plan import make_plan
from catenary._src.compiler.cpu.program import Program
from catenary._src.compiler.cpu.runtime import jit
from catenary._src.compiler.cpu.runtime.compilation import Compilation
from catenary._src.compiler.cpu.tiling import tiles
from catenary._src.compiler.cpu.winograd import convolutions, filtering
from catenary._src.compiler.cpu.winograd.convolutions import ArrayRole, Convolution
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.passes.pipeline import optimize
from tests.compiler.cpu.guarded import MACHINES, check_graph
from tests.compiler.ir.nodes import given


@pytest.mark.parametrize(("taps", "stride"), [(k, s) for k in range(2, 9) for s in range(1, k)])
def test_the_matrices_give_the_sum_over_two_windows(taps, stride):
    A, G, B, sharers = filtering.paired(taps, stride)
    found = np.einsum("pi,pt,pj->itj", np.repeat(A, sharers, axis=0), G, B)
    expected = np.zeros((2, taps, taps + stride))
    for i, t in itertools.product(range(2), range(taps)):
        expected[i, t, i * stride + t] = 1
    np.testing.assert_array_equal(found, expected)


X, W, G = given(0, (4, 7, 7, 8)), given(1, (72, 8)), given(2, (100, 8))
WINDOWS = View.of((4, 5, 5, 3, 3, 8), (392, 56, 8, 56, 8, 1))


def patches_of(x):
    return build.reshape(build.view(x, WINDOWS), (100, 72))


def folded(patches, base=None, offset=0):
    base = base or build.full(X.shape, 0, "f4")
    values = build.reshape(patches, WINDOWS.shape)
    return build.update(base, WINDOWS._replace(offset=offset), values, add=True)


def convolutions_in(stage_or_plan):
    return sum(isinstance(kernel, Convolution) for kernel in stage_or_plan.kernels)


class Network:
    """Random convolutions with both their gradients, and a dense layer between the two passes."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.dtype, self.sources = rng.choice(["f4", "f4", "f8"]), []
        rank = rng.choice([1, 2, 2, 2, 2, 3])
        size = [rng.randint(3, [40, 13, 6][rank - 1]) for _ in range(rank)]
        x = self.input((rng.choice([2, 3, 7, 12, 21]), *size, self.channels()))
        layers = []
        for _ in range(rng.randint(1, 2)):
            x, backward = self.convolution(self.small(x))
            layers.append(backward)
        flat = build.reshape(self.small(x), (x.shape[0], x.size // x.shape[0]))
        w = self.input((flat.shape[1], rng.randint(2, 9)))
        scores = self.small(build.matmul(flat, w))
        outputs = [x, build.matmul(build.transpose(flat), scores)][rng.random() < 0.7 :]
        g = build.reshape(build.matmul(scores, build.transpose(w)), x.shape)
        for backward in reversed(layers):
            g, weights = backward(self.small(g))
            outputs.append(weights)
        self.graph = Graph((*outputs, g))

    def channels(self):
        options = [2, 3, 8, 13, 16, 21, 32, 40, 64, 70, 128]
        return self.rng.choice(options[: self.rng.randint(4, len(options))])

    def input(self, shape):
        self.sources.append(given(len(self.sources), shape, self.dtype))
        return self.sources[-1]

    def small(self, x):
        return build.apply(Op.FMOD, x, 3)

    def windows(self, size):
        rng, axes = self.rng, []
        for n in size:
            k = rng.choice([3, 3, 3, 1, 2, 4, 5][: 5 if len(size) == 3 else 7])
            stride, dilate = rng.choice([(1, 1)] * 6 + [(2, 1), (2, 1), (3, 1), (1, 2), (2, 2)])
            pad = max(rng.randint(0, 2), -(-((k - 1) * dilate + 1 - n) // 2))
            count = get_conv_outsize(n, k, stride, pad, rng.random() < 0.2, dilate)
            axes.append((n, count, k, stride, pad, dilate))
        return Windows(*zip(*axes, strict=True))

    def convolution(self, x):
        batch, *size, channels = x.shape
        windows, outputs = self.windows(size), self.channels()
        whole = inside = View.dense((batch, *windows.padded, channels))
        for axis, (before, n) in enumerate(zip(windows.pad, size, strict=True), start=1):
            inside = inside.narrow(axis, before, n)
        zeros = build.full(whole.shape, 0, x.dtype)
        layout = View.of(*windows.layout(whole.shape, whole.strides))
        rows, depth = batch * math.prod(windows.count), math.prod(windows.kernel) * channels
        patches = build.reshape(build.view(build.update(zeros, inside, x), layout), (rows, depth))
        w = self.input((outputs, depth))
        w = self.rng.choice([w, w, build.transpose(self.input((depth, outputs)))])

        def backward(g):
            g = build.reshape(g, (rows, outputs))
            spread = build.reshape(build.matmul(g, w), layout.shape)
            weights = build.matmul(build.transpose(g), patches)
            if self.rng.random() < 0.4:  # a second use of the weight
                alike = build.view(build.update(zeros, inside, self.input(x.shape)), layout)
                other = self.rng.choice([self.input((rows, depth)), alike])
                second = build.transpose(self.input(g.shape)), build.reshape(other, (rows, depth))
                weights = build.apply(Op.ADD, weights, build.matmul(*second))
            return build.view(build.update(zeros, layout, spread, add=True), inside), weights

        y = build.matmul(patches, build.transpose(w))
        return build.reshape(y, (batch, *windows.count, outputs)), backward

    def inputs(self, seed):
        """For some seeds they have zeros, so that the convolutions take the direct sum."""
        rng, values = np.random.default_rng(seed), [-2, -1, 1, 2, *[0] * (seed % 7 in (3, 6))]
        return [rng.choice(values, x.shape).astype(x.dtype) for x in self.sources]


def take_every_path(seed, patch):
    patch.setattr(cache, "look_up", lambda key: None)
    patch.setattr(cache, "keep", lambda key, code: None)
    patch.setattr(convolutions, "WORTHWHILE", 1e9 if seed % 4 else 1.5)
    if seed % 3:
        patch.setattr(convolutions, "BATCH_BYTES", 0)
        patch.setattr(convolutions, "LEAST_BLOCKS", 7)
    if seed % 2:
        patch.setattr(tiles, "TILE_BYTES", 4096 << seed % 5)
        patch.setattr(tiles, "TASK_CYCLES", 20)
        patch.setattr(tiles, "PRODUCT_ROWS", 6)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 120))]
)
def test_random_networks_agree_with_the_interpreter(seed, monkeypatch):
    take_every_path(seed, monkeypatch)
    network = Network(seed)
    inputs = network.inputs(seed)
    if seed % 5 == 4:  # only the plain sum keeps an infinity apart from NaN
        inputs[0].flat[inputs[0].size // 2] = np.inf
    check_graph(network.graph, inputs, seed, MACHINES[seed // 2 % len(MACHINES)], monkeypatch)


def test_those_networks_have_each_kind_of_convolution_and_strips(monkeypatch):
    seen = collections.Counter()
    for seed in range(12):
        with monkeypatch.context() as patch:
            take_every_path(seed, patch)
            plan = make_plan(optimize(Network(seed).graph), target.host())
        seen.update({k.form.sought for k in plan.kernels if isinstance(k, Convolution)})
        seen["strips"] += any(stage.wide for stage in plan.stages)
    assert min(seen[kind] for kind in (*ArrayRole, "strips")) >= 2, seen


@pytest.mark.parametrize(
    "axes", [[(9, 2)], [(11, 1)], [(7, 1), (7, 3)], [(5, 1), (3, 2)], [(2, 2), (5, 2)]], ids=str
)
def test_long_kernels_whose_points_share_rows_unevenly(axes, monkeypatch):
    class Long(Network):
        def __init__(self):
            self.rng, self.dtype, self.sources = random.Random(0), "f4", []
            y, backward = self.convolution(self.input((3, *[15] * len(axes), 19)))
            self.graph = Graph((y, *backward(self.input(y.shape))))

        def windows(self, size):
            counts = [(15, get_conv_outsize(15, k, s, 1), k, s, 1, 1) for k, s in axes]
            return Windows(*zip(*counts, strict=True))

    take_every_path(2, monkeypatch)
    network = Long()
    check_graph(network.graph, network.inputs(3), 3, target.host(), monkeypatch)
    plan = check_graph(network.graph, network.inputs(0), 0, target.host(), monkeypatch)
    assert {k.form.sought for k in plan.kernels if isinstance(k, Convolution)} == set(ArrayRole)


def test_they_compile_for_neon(monkeypatch):
    take_every_path(1, monkeypatch)
    text = module.module_text(make_plan(optimize(Network(1).graph), target.NEON), target.NEON)
    assert "convolve" in jit.assembly(text, target.NEON)


def all_three(x, W, gy, **settings):
    x, W = ct.Variable(x), ct.Variable(W)
    y = F.convolution_2d(x, W, **settings)
    return [y.array, *(g.array for g in ct.grad([y], [W, x], [ct.Variable(gy)]))]


def plain_loop(x, W, gy, stride, pad):
    """The same in float64, tap by tap."""
    x = np.pad(x.astype(float), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    y, gW, gx = np.zeros(gy.shape), np.zeros(W.shape), np.zeros(x.shape)
    for i, j in np.ndindex(W.shape[2:]):
        span = stride * y.shape[2]
        under = ..., slice(i, i + span, stride), slice(j, j + span, stride)
        y += np.einsum("nchw,oc->nohw", x[under], W[..., i, j].astype(float))
        gW[..., i, j] = np.einsum("nchw,nohw->oc", x[under], gy.astype(float))
        gx[under] += np.einsum("nohw,oc->nchw", gy, W[..., i, j].astype(float))
    return y, gW, gx[..., pad:-pad, pad:-pad]


def operands(kernel, stride=1, pad=1):
    """Their channels are last in memory, as they are between two layers."""
    rng, side = np.random.default_rng(0), (24 + 2 * pad - kernel) // stride + 1
    x, gy = (rng.standard_normal((4, n, n, 64), "f4") for n in (24, side))
    return np.abs(x), rng.standard_normal((64, 64, kernel, kernel), "f4"), gy


def natively(x, W, gy, **settings):
    """The three results, and how many kernels were Winograd's."""
    step = ct.compile(lambda x, W, gy: all_three(first(x), W, first(gy), **settings))
    for _ in range(3):
        step(x, W, gy)
    with ct.profile() as profile:
        results = step(x, W, gy)
    return results, sum(kernel.name.startswith("winograd") for kernel in profile.kernels)


def first(x):
    return x.transpose(0, 3, 1, 2)


@pytest.mark.parametrize(("kernel", "stride", "pad"), [(3, 1, 1), (5, 1, 2), (4, 2, 1)])
def test_the_error_is_near_that_of_the_plain_sum(kernel, stride, pad, monkeypatch):
    x, W, gy = operands(kernel, stride, pad)
    expected = plain_loop(first(x), W, first(gy), stride, pad)
    errors = []
    for setting, kernels in ("1", 3), ("0", 0):
        monkeypatch.setenv("CATENARY_WINOGRAD", setting)
        results, count = natively(x, W, gy, stride=stride, pad=pad)
        assert count == kernels
        pairs = zip(results, expected, strict=True)
        errors.append([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])
    assert max(errors[0]) <= max(errors[1]) < 1e-6
    assert np.all(np.divide(*errors) < 2.5)


@pytest.mark.parametrize("machine", MACHINES, ids=lambda x: f"{x.cpu}-{x.vector_bytes}")
def test_an_example_that_is_not_finite_changes_no_bit_of_another(machine, monkeypatch):
    take_every_path(6, monkeypatch)
    monkeypatch.setattr(tiles, "TASK_CYCLES", 10**9)  # so that they share a call
    outputs = build.matmul(patches_of(X), W), folded(build.matmul(G, build.transpose(W)))
    program = Program(Compilation(optimize(Graph(outputs)), machine))
    assert [stage.tile for stage in program.plan.stages if convolutions_in(stage)] == [4, 4]
    rng = np.random.default_rng(0)
    x, w, g = (rng.standard_normal(node.shape, "f4") for node in (X, W, G))
    before = program.run([x, w, g])
    x[1, 2, 2, 0] = g[25 + 7, 0] = np.inf
    for old, new in zip(before, program.run([x, w, g]), strict=True):
        old, new = old.reshape(4, -1), new.reshape(4, -1)
        np.testing.assert_array_equal(new[[0, 2, 3]], old[[0, 2, 3]])
        assert np.isinf(new[1]).any() and not np.isnan(new[1]).any()


def near_misses():
    """Graphs that resemble a convolution or its gradient, with the count of Winograd kernels."""
    forward, spread = build.matmul(patches_of(X), W), build.matmul(G, build.transpose(W))
    twice = given(3, (72, 16))
    halves = [build.matmul(patches_of(X), build.narrow(twice, 1, start, 8)) for start in (0, 8)]
    other = build.matmul(G, given(3, (8, 8)))
    wider = build.matmul(build.apply(Op.ABSOLUTE, G), given(3, (8, 72)))
    zeros, values = build.full(X.shape, 0, "f4"), build.reshape(spread, WINDOWS.shape)
    stacked = WINDOWS._replace(strides=(392, 8, 8, 56, 8, 1))
    return {
        "two slices of one weight": (halves, 2),
        "a term of a sum": ([build.apply(Op.ADD, other, forward)], 0),
        "folding a sum": ([folded(build.apply(Op.ADD, spread, wider))], 0),
        "patches that are returned too": ([spread, folded(spread)], 0),
        "folding windows that coincide": ([build.update(zeros, stacked, values, add=True)], 0),
        "folding onto ones": ([folded(spread, build.full(X.shape, 1, "f4"))], 0),
        "folding into a later part": ([folded(spread, build.full((5, 7, 7, 8), 0, "f4"), 392)], 0),
        "folding into an earlier part": ([folded(spread, build.full((5, 7, 7, 8), 0, "f4"))], 0),
    }


@pytest.mark.parametrize("name", near_misses())
def test_what_only_resembles_a_convolution_keeps_its_meaning(name, monkeypatch):
    take_every_path(6, monkeypatch)
    outputs, count = near_misses()[name]
    graph, rng = Graph(tuple(outputs)), np.random.default_rng(0)
    shapes = {x.detail: x.shape for x in (X, W, G, *graph.nodes()) if x.op is Op.INPUT}
    inputs = [rng.choice([-2, -1, 1, 2], shapes[i]).astype("f4") for i in sorted(shapes)]
    assert convolutions_in(check_graph(graph, inputs, 0, target.host(), monkeypatch)) == count

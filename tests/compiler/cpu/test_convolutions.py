"""Convolutions by minimal filtering. Small whole numbers make every way of summing exact."""

import collections
import itertools
import math
import random

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from catenary._backend.windows import Windows, get_conv_outsize
from catenary._compiler import cache
from catenary._compiler.cpu import codegen, convolutions, filtering, jit, target, tiles
from catenary._compiler.cpu.convolutions import Convolution, Part
from catenary._compiler.cpu.plan import make_plan
from catenary._compiler.ir import build
from catenary._compiler.ir.graph import Graph
from catenary._compiler.ir.ops import Op
from catenary._compiler.ir.view import View
from catenary._compiler.passes.pipeline import optimize
from tests.compiler.cpu.guarded import MACHINES, check_graph
from tests.compiler.ir.nodes import given


@pytest.mark.parametrize(("taps", "stride"), [(k, s) for k in range(2, 9) for s in range(1, k)])
def test_the_matrices_give_the_sum_over_two_windows(taps, stride):
    found = np.einsum("pi,pt,pj->itj", *filtering.paired(taps, stride))
    expected = np.zeros((2, taps, taps + stride))
    for i, t in itertools.product(range(2), range(taps)):
        expected[i, t, i * stride + t] = 1
    np.testing.assert_array_equal(found, expected)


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
        rng = np.random.default_rng(seed)
        return [rng.integers(-2, 3, x.shape).astype(x.dtype) for x in self.sources]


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
    assert min(seen[kind] for kind in (*Part, "strips")) >= 2, seen


def test_they_compile_for_neon(monkeypatch):
    take_every_path(1, monkeypatch)
    text = codegen.module_text(make_plan(optimize(Network(1).graph), target.NEON), target.NEON)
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
def test_the_error_is_no_larger_than_that_of_the_plain_sum(kernel, stride, pad, monkeypatch):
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


@pytest.mark.parametrize("value", [np.inf, np.nan, 3e38])
@pytest.mark.parametrize("place", range(3), ids=["x", "W", "gy"])
def test_values_that_are_not_finite_reach_only_what_they_do_in_the_plain_sum(place, value):
    arrays = [np.round(x) / 16 for x in operands(3)]
    arrays[place][1, 5, 1:3, 1] = value, -value
    with np.errstate(all="ignore"):
        expected = plain_loop(first(arrays[0]), arrays[1], first(arrays[2]), 1, 1)
        results, count = natively(*arrays, pad=1)
    assert count == 3
    for found, wanted in zip(results, expected, strict=True):
        is_held = ~(np.abs(wanted) > 1e38) | np.isinf(wanted)  # float32 may overflow on the way
        scale = np.abs(wanted[np.isfinite(wanted)]).max()
        np.testing.assert_allclose(found[is_held], wanted[is_held], rtol=0, atol=1e-5 * scale)

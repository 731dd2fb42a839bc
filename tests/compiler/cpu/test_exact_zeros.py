"""A term with a zero factor adds exactly nothing to a convolution or to its gradients."""

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from catenary._src.base.primitives.windows import Windows
from catenary._src.compiler import cache
from catenary._src.compiler.cpu.program import Program
from catenary._src.compiler.cpu.runtime.compilation import Compilation
from catenary._src.compiler.cpu.winograd import convolutions
from catenary._src.compiler.cpu.winograd.convolutions import Convolution
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.passes.pipeline import optimize
from tests.compiler.cpu.guarded import MACHINES
from tests.compiler.ir.nodes import given

#: The batch, the channels, the outputs, the image, the kernel and the stride.
LAYERS = {
    "3x3": (4, 49, 16, (8, 8), (3, 3), 1),
    "5x5, odd sizes": (3, 11, 37, (7, 9), (5, 5), 1),
    "strided": (2, 19, 5, (9, 10), (4, 4), 2),
    "1-D": (5, 3, 65, (21,), (3,), 1),
    "3-D": (2, 9, 10, (4, 5, 6), (3, 3, 3), 1),
}
#: Each layer meets another vector unit, and one of them is in float64.
CASES = [
    pytest.param((*layer, MACHINES[i % len(MACHINES)], "f8" if i == 3 else "f4"), id=name)
    for i, (name, layer) in enumerate(LAYERS.items())
]


def native(outputs, machine):
    """A function of the three arrays, with a Winograd kernel for each of its results."""
    program = Program(Compilation(optimize(Graph(outputs)), machine))
    assert sum(isinstance(kernel, Convolution) for kernel in program.plan.kernels) == len(outputs)
    return lambda *arrays: program.run(list(arrays))


class Layer:
    """A convolution without padding. Its pixels have their channels last."""

    def __init__(self, batch, channels, outputs, size, kernel, stride, machine, dtype):
        self.kernel, self.stride, self.dtype, rank = kernel, stride, dtype, len(kernel)
        self.counts = [(n - k) // stride + 1 for n, k in zip(size, kernel, strict=True)]
        self.shapes = [(batch, *size, channels), (outputs, channels, *kernel)]
        self.shapes.append((batch, *self.counts, outputs))

        x, W, gy = (given(i, shape, dtype) for i, shape in enumerate(self.shapes))
        windows = Windows(size, self.counts, kernel, (stride,) * rank, (0,) * rank, (1,) * rank)
        layout = View.of(*windows.layout(x.shape, View.dense(x.shape).strides))
        W = build.permute(W, (0, *range(2, 2 + rank), 1))
        matrix = build.reshape(W, (outputs, W.size // outputs))
        rows = build.reshape(gy, (gy.size // outputs, outputs))
        patches = build.reshape(build.view(x, layout), (rows.shape[0], matrix.shape[1]))
        y = build.reshape(build.matmul(patches, build.transpose(matrix)), gy.shape)
        gW = build.reshape(build.matmul(build.transpose(rows), patches), W.shape)
        gW = build.permute(gW, (0, 1 + rank, *range(1, 1 + rank)))
        spread = build.reshape(build.matmul(rows, matrix), layout.shape)
        gx = build.update(build.full(x.shape, 0, dtype), layout, spread, add=True)
        self.native, self.native_gW = native((y, gW, gx), machine), native((gW,), machine)

    def operands(self):
        rng = np.random.default_rng(0)
        return [rng.normal(size=shape).astype(self.dtype) for shape in self.shapes]

    def plain_loop(self, *arrays):
        x, W, gy = (array.astype(float) for array in arrays)
        y, gW, gx = np.zeros(gy.shape), np.zeros(W.shape), np.zeros(x.shape)
        for tap in np.ndindex(self.kernel):
            pairs = zip(tap, self.counts, strict=True)
            under = slice(None), *(slice(t, t + self.stride * n, self.stride) for t, n in pairs)
            y += x[under] @ W[..., *tap].T
            gW[..., *tap] = gy.reshape(-1, len(W)).T @ x[under].reshape(-1, x.shape[-1])
            gx[under] += gy @ W[..., *tap]
        return y, gW, gx

    def check(self, results, *arrays, parts=slice(None)):
        """Each element is within a rounding of its own terms, so with none it is exactly zero."""
        expected, sizes = self.plain_loop(*arrays), self.plain_loop(*map(np.abs, arrays))
        for found, wanted, size in zip(results, expected[parts], sizes[parts], strict=True):
            assert np.all(np.abs(found - wanted) <= 200 * np.finfo(self.dtype).eps * size)

    def unseen(self, W, gy):
        """Where the image meets no cotangent but through a zero."""
        return self.plain_loop(np.zeros(self.shapes[0]), np.abs(W), np.abs(gy))[2] == 0

    def one_window(self, gy):
        kept = np.zeros_like(gy)
        kept[:, *[1] * len(self.kernel)] = gy[:, *[1] * len(self.kernel)]
        return kept


@pytest.fixture(scope="module", params=CASES)
def layer(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolutions, "WORTHWHILE", 1e9)
        patch.setattr(cache, "look_up", lambda key: None)
        patch.setattr(cache, "keep", lambda key, code: None)
        return Layer(*request.param)


def masked(W, kind):
    taps = np.arange(W[0, 0].size).reshape(W.shape[2:])
    if kind == "one weight":
        W[-1, -1].flat[-1] = -0.0
    elif kind == "one channel":
        W[:, 1] *= taps < taps.size // 2
    else:
        W *= taps < taps.size // 2 + (kind == "B")
    return W


@pytest.mark.parametrize("kind", ["A", "B", "one channel", "one weight"])
def test_a_pixel_under_zero_taps_moves_no_bit(layer, kind):
    x, W, gy = layer.operands()
    layer.native(x, W, gy)  # the weights become zero between two calls
    W, gy = masked(W, kind), layer.one_window(gy)
    if kind == "one weight":
        gy[..., :-1] = 0
    y, gW, gx = layer.native(x, W, gy)
    layer.check((y, gW, gx), x, W, gy)
    for size in 1.5, 1e9, np.finfo(x.dtype).max:
        other = np.where(layer.unseen(W, gy), size, x).astype(x.dtype)
        moved_y, moved_gW, _ = layer.native(other, W, gy)
        np.testing.assert_array_equal(moved_y[gy != 0], y[gy != 0])
        is_used = (W != 0) if kind != "one weight" else (W != 0) & (gW != 0)
        np.testing.assert_array_equal(moved_gW[is_used], gW[is_used])


@pytest.mark.parametrize("size", [1e9, "largest", np.inf, np.nan])
def test_a_pixel_outside_a_window_moves_no_bit(layer, size):
    x, W, gy = layer.operands()
    size = np.finfo(x.dtype).max if size == "largest" else size
    y, _, gx = layer.native(x, W, gy)
    window = layer.one_window(gy)
    is_outside = layer.unseen(W, window)
    other_x, other_gy = x.copy(), gy.copy()
    other_x[is_outside] = other_gy[window != 0] = size
    moved_y, _, moved_gx = layer.native(other_x, W, other_gy)
    np.testing.assert_array_equal(moved_y[window != 0], y[window != 0])
    np.testing.assert_array_equal(moved_gx[is_outside], gx[is_outside])


@pytest.mark.parametrize("value", [np.inf, np.nan, 3e38])
@pytest.mark.parametrize("place", range(3), ids=["x", "W", "gy"])
def test_values_that_are_not_finite_reach_only_what_they_do_in_the_plain_sum(layer, place, value):
    arrays = [(np.round(x) + 0.5) / 16 for x in layer.operands()]  # no weight is zero
    index = [1] * (arrays[place].ndim - 2)
    arrays[place][*index, 1:3, 1] = value, -value
    with np.errstate(all="ignore"):
        expected = layer.plain_loop(*arrays)
    for found, wanted in zip(layer.native(*arrays), expected, strict=True):
        is_held = ~(np.abs(wanted) > 1e38) | np.isinf(wanted)  # float32 may overflow on the way
        scale = np.abs(wanted[np.isfinite(wanted)]).max()
        np.testing.assert_allclose(found[is_held], wanted[is_held], rtol=0, atol=1e-5 * scale)


@pytest.mark.parametrize("density", [0.04, 0.1])
def test_a_tap_without_terms_has_a_gradient_of_exactly_zero(layer, density):
    x, W, gy = layer.operands()
    rng = np.random.default_rng(1)
    x, gy = (array * (rng.random(array.shape) < density) for array in (x, gy))
    (found,), (_, expected, _) = layer.native_gW(x, W, gy), layer.plain_loop(x, W, gy)
    assert 0 < np.count_nonzero(expected) < expected.size
    np.testing.assert_array_equal(found == 0, expected == 0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("size", [1e5, 1e30])
def test_a_huge_pixel_leaves_the_gradients_of_the_taps_that_it_does_not_meet(layer, size):
    x, W, gy = layer.operands()
    gy = layer.one_window(gy)
    before = layer.native_gW(x, W, gy)
    x[layer.unseen(W, gy)] = size
    np.testing.assert_array_equal(layer.native_gW(x, W, gy), before)
    x[layer.unseen(masked(W.copy(), "A"), gy)] = size
    layer.check(layer.native_gW(x, W, gy), x, W, gy, parts=slice(1, 2))


@pytest.mark.parametrize("size", [1e-3, 2e-4, 1e-6])
@pytest.mark.parametrize("tap", [0, -1])
def test_one_tap_with_small_terms_has_the_error_of_its_own_terms(layer, size, tap):
    x, W, gy = layer.operands()
    x, gy = 1 + np.tanh(x) / 2, layer.one_window(abs(gy))  # so no other tap cancels
    x[:, *[layer.stride + tap % k for k in layer.kernel]] *= size
    layer.check(layer.native_gW(x, W, gy), x, W, gy, parts=slice(1, 2))


def test_a_causal_model_with_a_mask_in_the_step_does_not_see_the_future():
    rng = np.random.default_rng(0)
    W, x = rng.normal(size=(32, 32, 3, 3)).astype("f4"), rng.normal(size=(8, 32, 16, 16))
    x, mask = x.astype("f4"), masked(np.ones_like(W), "B")
    is_future = np.arange(256).reshape(16, 16) > 4 * 16 + 4

    def step(x):
        x = ct.Variable(x)
        h = F.tanh(F.convolution_2d(x, W * mask, pad=1) / 10)
        y = F.deconvolution_2d(h, (W * mask)[..., ::-1, ::-1], pad=1)[:, :, 4, 4]
        return y.array, ct.grad([F.sum(y * y)], [x])[0].array

    compiled = ct.compile(step)
    y, gx = [compiled(x) for _ in range(3)][-1]
    with ct.profile() as profile:
        moved, _ = compiled(np.where(is_future, np.float32(1e9), x))
    assert any(kernel.name.startswith("winograd") for kernel in profile.kernels)
    np.testing.assert_array_equal(moved, y)
    np.testing.assert_allclose(y, step(x)[0], atol=1e-4)
    assert gx[..., 4, 4].all() and not gx[..., is_future].any()

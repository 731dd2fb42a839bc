import subprocess
import sys

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary._src.compiler.capture.variants import Variants
from catenary._src.compiler.ir.interpreter import interpret
from catenary._src.compiler.ir.ops import Op
from tests.privacy.models import MODELS, SIZE, chain, normal, random_model
from tests.privacy.reference import (
    assert_close,
    assert_native_equals_loop,
    clipped_sum,
    one_by_one,
    private,
    summed,
)

slow = pytest.mark.slow
QUICK = "mlp cnn lstm tied_embeddings dropout parameters_used_directly own_node pde".split()


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=slow) for x in MODELS])
def test_equals_a_loop(name, monkeypatch):
    assert_native_equals_loop(*MODELS[name](), 1e-5, monkeypatch)


@slow
@pytest.mark.parametrize("name", MODELS)
def test_equals_a_loop_in_float64(name, double, monkeypatch):
    assert_native_equals_loop(*MODELS[name](), 1e-12, monkeypatch)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=slow) for n in range(2, 50))])
def test_random_models_equal_a_loop(seed, double, monkeypatch):
    np.random.seed(seed)
    assert_native_equals_loop(*random_model(np.random.default_rng(seed)), 1e-11, monkeypatch)


@pytest.mark.parametrize("name", ["dropout", "lstm", "frozen"])
def test_the_fallback_equals_a_loop(name, loop_only):
    model, loss, batch = MODELS[name]()
    optimizer = private(model, getattr(model, "optimizer", None), max_norm=0.5)
    np.random.seed(1)
    rows, _ = one_by_one(model, loss, *batch)
    np.random.seed(1)
    assert_close(summed(optimizer, loss, *batch), clipped_sum(rows, 0.5), 1e-5)
    assert optimizer.compilations == 0


@pytest.mark.parametrize(
    ("make", "shape", "is_formed"),
    [
        (lambda: L.Linear(61, 67), (61,), False),
        (lambda: L.EmbedID(61, 67), (5,), False),
        (lambda: L.NStepLSTM(1, 37, 37, 0), (2, 37), False),
        (lambda: L.Convolution2D(23, 67, 3), (23, 4, 4), False),
        (lambda: L.Convolution2D(1, 7, 3), (1, 19, 19), True),
    ],
)
def test_the_cheaper_norm_is_chosen(make, shape, is_formed, monkeypatch):
    """Nothing that each example has is as large as the gradient, or else as its Gram matrix."""
    link, graphs = make(), []
    x = normal(13, *shape) if not isinstance(link, L.EmbedID) else np.ones((13, *shape), "i")

    def loss(x):
        return F.sum(
            (link(None, None, [x[0]])[0] if isinstance(link, L.NStepLSTM) else link(x)) ** 2
        )

    class Interpreted:
        def __init__(self, _, traced, cause):
            graphs.append(traced.graph)

        def run(self, inputs):
            return interpret(graphs[0], inputs)

    monkeypatch.setattr(Variants, "_program", lambda *args: Interpreted(*args))
    assert_native_equals_loop(link, loss, (x,), 1e-5, monkeypatch)
    sizes = [n.size // 13 for n in graphs[0].nodes() if n.size % 13 == 0 and n.op is not Op.VIEW]
    weight = max(p.size for p in link.params())
    assert (weight in sizes) == is_formed and max(sizes) < (17**4 if is_formed else weight)


def test_each_example_has_a_dropout_mask_of_its_own():
    model = L.Linear(64, 1, nobias=True)
    x = np.ones((SIZE, 64), "f")
    masks = ct.privacy.per_example_gradients(model, lambda x: F.sum(model(F.dropout(x))), x)["/W"]
    assert len(np.unique(masks, axis=0)) == SIZE


def test_per_layer_clipping_shares_the_norm_between_links(path):
    model, loss, batch = MODELS["mlp"]()
    rows, _ = one_by_one(model, loss, *batch)
    layers = np.split(rows, [model[0].count_params()], axis=1)
    expected = np.concatenate([clipped_sum(layer, 2 / 2**0.5) for layer in layers])
    optimizer = private(model, max_norm=2, clipping="per_layer")
    assert_close(summed(optimizer, loss, *batch), expected, 1e-5)


def test_automatic_clipping_scales_every_example(path):
    model, loss, batch = MODELS["mlp"]()
    rows, _ = one_by_one(model, loss, *batch)
    expected = (50 / (np.linalg.norm(rows, axis=1) + 0.01)) @ rows
    optimizer = private(model, max_norm=50, clipping="automatic")
    assert_close(summed(optimizer, loss, *batch), expected, 1e-5)


def test_quantile_clipping_moves_towards_the_quantile(path):
    model = L.Linear(1, 1, nobias=True)
    x = np.arange(1, 21, dtype="f")[:, None]  # the norms
    style = ct.privacy.QuantileClipping(quantile=0.75, rate=0.5)
    optimizer = private(model, max_norm=4.5, batch_size=20, clipping=style)
    assert_close(summed(optimizer, lambda x: model(x), x), 10 + 16 * 4.5, 1e-5)
    assert optimizer.max_norm == pytest.approx(4.5 * np.exp(-0.5 * (4 / 20 - 0.75)))
    for _ in range(20):
        optimizer.update(model, x)
    assert 14.5 < optimizer.max_norm < 16


def test_parameters_that_share_an_array_are_one_weight(path):
    first = L.Linear(8, 8, nobias=True)
    model = chain(first=first, second=first.copy("share"))
    (x,) = batch = (normal(SIZE, 8),)
    rows, _ = one_by_one(first, lambda x: F.sum(first(F.tanh(first(x))) ** 2), *batch)
    before = first.W.array.copy()
    optimizer = private(model, ct.optimizers.SGD(1.0).setup(model), batch_size=1)
    optimizer.update(lambda x: F.sum(model.second(F.tanh(first(x))) ** 2), x)
    assert_close((before - first.W.array).ravel(), clipped_sum(rows, 1), 1e-5)


def test_float16_with_a_fixed_loss_scale(path):
    with ct.using_config("dtype", np.float16):
        model = L.Linear(6, 6, nobias=True)
        x = normal(SIZE, 6)
    optimizer = private(model, max_norm=1e-4, batch_size=1)
    optimizer.set_loss_scale(1024)
    rows = np.tile(x.astype(float), 6) * 2**-16
    found = summed(optimizer, lambda x: F.sum(model(x) * 2**-8) * 2**-8, x)
    assert model.W.grad.dtype == np.float16
    assert_close(found, clipped_sum(rows, 1e-4), 2e-3)


def test_any_length_of_batch_takes_the_same_few_programs():
    model, loss, _ = MODELS["mlp"]()
    x, t = normal(200, 5), np.arange(200, dtype="i") % 3
    rows, _ = one_by_one(model, loss, x, t)
    optimizer = private(model, ct.optimizers.Adam(0.0).setup(model), batch_size=40)
    for size in 0, 40, 1, 41, 39, 0, 17, 200, *range(20, 60, 2):
        found = summed(optimizer, loss, x[:size], t[:size])
        assert_close(found, clipped_sum(rows[:size], 1), 1e-5)
        optimizer.max_norm = 1 + 1e-9 * size
    assert optimizer.compilations == 3


@pytest.mark.parametrize("name", ["frozen", pytest.param("tied_embeddings", marks=slow)])
def test_gradients_and_norms_on_their_own(name, path):
    model, loss, batch = MODELS[name]()
    rows, _ = one_by_one(model, loss, *batch)
    model.cleargrads()
    found = ct.privacy.per_example_gradients(model, loss, *batch)
    assert_close(np.hstack([x.reshape(SIZE, -1) for x in found.values()]), rows, 1e-5)
    norms = ct.privacy.per_example_norms(model, loss, *batch)
    np.testing.assert_allclose(norms, np.linalg.norm(rows, axis=1), rtol=1e-5)
    assert all(parameter.grad is None for parameter in model.params())
    assert ct.privacy.per_example_norms(model, loss, *(x[:0] for x in batch)).shape == (0,)


def test_norms_over_the_whole_range():
    model = L.Linear(2, 1, nobias=True)
    x = np.array([[3e30, 4e30], [3, 4], [0, 0], [3e-30, 4e-30], [np.inf, 0], [np.nan, 0]], "f")
    norms = ct.privacy.per_example_norms(model, model, x)
    np.testing.assert_allclose(norms, [5e30, 5, 0, 5e-30, np.inf, np.nan], rtol=1e-6)


LARGE = """
import numpy as np, catenary as ct, catenary.functions as F, catenary.links as L
model = L.Linear(1000, 1000)
optimizer = ct.privacy.PrivateOptimizer(
    ct.optimizers.SGD().setup(model),
    max_norm=1, noise_multiplier=1, batch_size=20_000, dataset_size=10**6,
)
x = np.ones((20_000, 1000), "f")
optimizer.update(lambda x: F.sum(model(x) ** 2), x)
assert 0.99 < np.linalg.norm(model.W.grad) < 1.01
optimizer.update(lambda x: F.sum(F.relu(model.W * x)), x[:400])  # this one has no factors
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss would include the parent's peak")
def test_a_batch_of_20000_on_a_million_parameters_fits_in_a_gigabyte():
    command = [sys.executable, "-W", "error", "-c", LARGE]
    assert int(subprocess.run(command, check=True, capture_output=True).stdout) < 10**6

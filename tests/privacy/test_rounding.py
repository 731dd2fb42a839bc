"""The computed sum keeps its bound on inputs made to round badly. Exact sums are the oracle."""

import math

import numpy as np
import pytest
from scipy import stats

import catenary.functions as F
import catenary.links as L
from catenary._src.compiler.capture.variants import Variants
from catenary._src.compiler.ir import interpreter
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.per_example.capture import chunk_variants
from catenary._src.compiler.per_example.capture.chunking import Chunking, chunking_for
from catenary._src.compiler.per_example.rounding import sensitivity
from catenary._src.privacy.mechanism import mechanism, randomness
from catenary.func import cond, while_loop
from tests.privacy.models import MODELS, SIZE, chain
from tests.privacy.reference import private

slow = pytest.mark.slow


@pytest.fixture
def before_noise(monkeypatch):
    """Gives the sum that an update adds noise to, with the examples in the order of the batch."""
    seen = []
    monkeypatch.setattr(randomness, "permutation", lambda source, count: np.arange(count))
    monkeypatch.setattr(mechanism, "add_noise", lambda sums, *_: seen.append(sums) or sums)

    def take(optimizer, loss, *batch):
        optimizer._release = lambda *_: None
        optimizer.update(loss, *batch)
        return np.concatenate(seen.pop(), None, dtype=float)

    return take


@pytest.fixture(params=["native", "in turn"])
def order(request, monkeypatch):
    """Also with a back end that adds all terms one after another, which is the worst order."""
    if request.param == "native":
        return
    evaluate = interpreter.evaluate

    def in_turn(node, operands):
        if node.op is Op.MATMUL and len(node.shape) == 2:
            a, b = operands
            return sum(map(np.outer, a.T, b), np.zeros(node.shape, node.dtype))
        if node.op is Op.REDUCE and node.detail == (Op.ADD, (0,)):
            return np.cumsum(operands[0], 0, node.dtype)[-1:]
        return evaluate(node, operands)

    class Interpreted:
        def __init__(self, _, traced, cause):
            self.run = lambda inputs: interpreter.interpret(traced.graph, inputs)

    monkeypatch.setattr(interpreter, "evaluate", in_turn)
    monkeypatch.setattr(Variants, "_program", lambda *args: Interpreted(*args))


def noisy(model, batch_size, **settings):
    """One that has drawn a batch, and so expects lengths to vary."""
    plan = {"batch_size": batch_size, "dataset_size": batch_size}
    optimizer = private(model, noise_multiplier=1, **plan, **settings)
    next(optimizer.batches(np.zeros(batch_size)))
    return optimizer


def rounding_one_way(count, sign):
    """Terms just under 1, each of which takes a running float32 sum almost half an ulp one way."""
    totals = np.arange(1, count + 1) * 0.96875
    return (0.96875 - sign * np.spacing(totals.astype("f")) * 15 / 32).astype("f")


def weight_of(kind):
    """A model and a loss whose gradient is `g` in one element, summed in each of the ways."""
    unit = np.eye(16, dtype="f")[:1]
    if kind == "product":
        model = L.Linear(16, 16, nobias=True)
        return model, lambda g: F.sum(model(g * unit) * (unit * (g > 0)))
    if kind == "scatter":
        model = L.EmbedID(64, 16)
        return model, lambda g: F.sum(model((g[0] < 0).astype("i")) * (g * unit))
    model = chain()
    model.add_param("w", (1, 16), initializer=0)
    return model, lambda g: F.sum(model.w * (g * unit))


@pytest.mark.parametrize("size", [970, pytest.param(4096, marks=slow)])
@pytest.mark.parametrize("kind", ["product", "scatter", "reduction"])
def test_the_error_of_a_sum_is_within_its_share_of_the_bound(kind, size, order, before_noise):
    """Each of two batches has two chunks that differ, so a chunk may have a quarter of it."""
    model, loss = weight_of(kind)
    optimizer, length = noisy(model, size), chunking_for(size, 1, True, False).long
    blocks = np.array_split(range(length), -(-length // 144))
    for sign in 1, -1:
        long = rounding_one_way(length, sign)
        in_one_block = np.r_[long[: len(blocks[0])], np.full(length - len(blocks[0]), 0.5, "f")]
        for terms, changed in (long, len(blocks)), (in_one_block, 1):
            found = before_noise(optimizer, loss, terms[:, None])
            error = abs(found.sum() - math.fsum(terms.tolist()))
            assert error <= changed * (sensitivity(size) - 1) / 4
    assert abs(np.cumsum(long)[-1] - math.fsum(long.tolist())) > 2 * (sensitivity(size) - 1)


@pytest.mark.parametrize("kind", ["product", "scatter", "reduction"])
def test_an_example_that_tips_the_rounding_of_all_later_ones(kind, order, before_noise):
    """It takes a running sum past a power of two, where small terms round down instead of up."""
    size = 970
    model, loss = weight_of(kind)
    optimizer = noisy(model, size)
    for power in 64, 128, 512:
        others = np.full((size, 1), 0.6 * np.spacing(np.float32(power - 1)), "f")
        others[1 : power + 1] = (power - 0.5) / power
        added = np.r_[others, others[:1]]
        added[0] = 1
        moved = before_noise(optimizer, loss, added) - before_noise(optimizer, loss, others)
        assert abs(np.linalg.norm(moved) - 1) <= sensitivity(size) - 1


@pytest.mark.parametrize("is_tied_to_a_table", [False, True])
def test_terms_that_cancel_within_examples_leave_no_error(is_tied_to_a_table, order, before_noise):
    """Each example has two terms of up to 250 times `max_norm`, whose sum is within it."""
    model, size, rng = L.Linear(32, 32, nobias=True), 256, np.random.default_rng(0)
    x = rng.uniform(0, 13, (size, 2, 32)).astype("f")
    x[:, 1] = x[:, 0] + np.float32(0.02)
    signs = np.tile(np.array([[-1], [1]], "f"), (size, 1, 32))

    def loss(x, signs):
        if not is_tied_to_a_table:
            return F.sum(model(x[0]) * signs[0])
        rows = F.embed_id((x[0, :1, 0] < 0).astype("i"), model.W)
        return F.sum(model(x[0, 1:]) * np.eye(32, dtype="f")[0]) + F.sum(rows * -x[0, :1])

    found = before_noise(noisy(model, size), loss, x, signs).reshape(32, 32)
    exact = np.zeros((32, 32))
    exact[: 1 if is_tied_to_a_table else 32] = (x[:, 1].astype(float) - x[:, 0]).sum(0)
    assert np.linalg.norm(found - exact) <= 2.0**-24 * np.linalg.norm(exact)


@pytest.mark.parametrize("size", [2048, 100_000])
def test_equal_examples_whose_errors_all_add_up(size, before_noise):
    model, rng = L.Linear(16, 16), np.random.default_rng(0)
    optimizer = noisy(model, size)
    x, g = np.repeat(rng.normal(1, 1, (2, 1, 16)).astype("f"), size + 1, 1)
    x[7], g[7] = rng.normal(1, 1, (2, 16))
    with_it, without = (
        before_noise(optimizer, lambda x, g: F.sum(model(x) * g), x[rows], g[rows])
        for rows in (np.arange(size + 1), np.r_[:7, size, 8:size])
    )
    assert 0.999 < np.linalg.norm(with_it - without) < 1.001


@pytest.mark.parametrize("max_norm", [3e38, 1e-44])
def test_a_sum_outside_the_range_of_float32(max_norm, before_noise):
    model = L.Linear(4, 1, nobias=True)
    found = before_noise(noisy(model, 8, max_norm=max_norm), model, np.full((8, 4), 3e38, "f"))
    assert np.isfinite(found).all() and np.linalg.norm(found) <= 8 * max_norm
    assert max_norm < 1 or np.linalg.norm(found) > 7.99 * max_norm


@pytest.mark.parametrize("batch_size", [1, 256, 4096, 100_000])
def test_the_noise_pays_for_the_bound(batch_size, monkeypatch, loop_only):
    deviations, model = [], L.Linear(1, 1)
    monkeypatch.setattr(mechanism, "add_noise", lambda sums, d, _: deviations.append(d) or sums)
    noisy(model, batch_size, max_norm=2).update(model, np.ones((1, 1), "f"))
    in_blocks = 4 * 2.0**-24 * 146**2 / 3**0.5
    assert 2 * (1 + in_blocks) < deviations[0] == 2 * sensitivity(batch_size) < 2 * 1.005


# An example's place


QUICK = "mlp", "cnn", "layer_and_group_norm"


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=slow) for x in MODELS])
def test_a_gradient_has_the_same_bits_in_every_place_of_a_chunk(name, before_noise, monkeypatch):
    model, loss, batch = MODELS[name]()
    optimizer, length = noisy(model, SIZE, max_norm=0.01, seed=0), 283
    optimizer._optimizer = getattr(model, "optimizer", optimizer._optimizer)
    monkeypatch.setattr(
        chunk_variants, "chunking_for", lambda *_: Chunking(length, length, True, length)
    )
    found = set()
    for place in 0, 1, 5, 6, 15, 16, 47, 95, 96, 141, 142, 255, 256, *range(271, length):
        rolled = np.roll(np.arange(length), place)
        monkeypatch.setattr(randomness, "permutation", lambda *_, rolled=rolled: rolled)
        optimizer._ledger.steps.clear()  # for the same dropout
        found.add((before_noise(optimizer, loss, *(x[:1] for x in batch)) + 0.0).tobytes())
    assert len(found) == 1 and optimizer._each_example.compilations == 1


def test_how_long_other_examples_loop_changes_no_bit_of_a_gradient(before_noise):
    """The others count for nothing, but they keep the loop running and take its branches."""
    model, rng = L.Linear(8, 8), np.random.default_rng(0)

    def loss(x, trips, weight):
        def body(state):
            count, h = state
            return count + 1, cond(count.array < 2, lambda: F.tanh(model(h)), lambda: model(h * h))

        start = np.zeros((), "i"), x
        _, h = while_loop(lambda state: state[0].array < trips[0], body, start, max_steps=9)
        return F.sum(h * weight)

    optimizer, x = noisy(model, 4, max_norm=0.01), rng.normal(size=(4, 8)).astype("f")
    found = set()
    for trips, scale in (0, 1), (1, 1), (9, 1), (9, 1e30), (5, np.nan):
        batch = x * np.float32([[1], [scale], [1], [1]]), np.int32([2, trips, 0, trips])
        total = before_noise(optimizer, loss, *batch, np.float32([[1], [0], [0], [0]]))
        found.add((total + 0.0).tobytes())
    assert len(found) == 1 and np.linalg.norm(total) == pytest.approx(0.01, 1e-5)
    assert optimizer._each_example.compilations == 1


@pytest.mark.parametrize("draws", [0, 1])
def test_no_length_of_batch_changes_a_gradient_that_is_all_rounding_error(draws, before_noise):
    """The loss is scaled by the difference of two ways to add up the same numbers."""
    model, rng = L.Linear(300, 8, nobias=True), np.random.default_rng(0)
    table = rng.normal(size=(300, 8)).astype("f")

    def loss(x):
        error = (x @ table).sum() - (x * table.sum(1)).sum()
        return F.sum(model(x)) * (1e6 * error)

    optimizer, x = noisy(model, 256), rng.normal(size=(430, 300)).astype("f")
    optimizer._ledger.drawn = draws
    sums = [before_noise(optimizer, loss, x[:count]) for count in range(250, 430)]
    assert np.linalg.norm(np.diff(sums, axis=0), axis=1).max() <= sensitivity(256)
    assert optimizer._each_example.compilations == 1


def test_the_examples_take_their_places_in_a_secret_order(monkeypatch):
    seen, cut = [], Chunking.chunks

    def watched(*args):
        for rows in cut(*args):
            seen.append(tuple(rows))
            yield rows

    monkeypatch.setattr(Chunking, "chunks", watched)
    model = L.Linear(1, 1)
    optimizer = noisy(model, 3, seed=0)
    for _ in range(180):
        optimizer.update(model, np.ones((3, 1), "f"))
    _, counts = np.unique(seen, axis=0, return_counts=True)
    assert len(counts) == 6 and stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("usual", [1, 30, 256, 5000])
def test_on_a_gpu_a_batch_all_but_always_leaves_a_gap_and_has_the_same_chunks(usual):
    chunking, order = chunking_for(usual, 1000, True, True), np.random.default_rng(0).permutation
    assert stats.poisson.sf(chunking.least - 1, 1.1 * usual + 1) < 1e-30
    for size in 1, usual, chunking.least:
        rows = np.array([*chunking.chunks(size, order)])
        assert rows.shape == (-(-chunking.least // chunking.long), chunking.long)
        assert sorted(rows[rows < size]) == list(range(size))

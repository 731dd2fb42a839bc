import copy
import os
import pickle

import numpy as np
import pytest
from scipy import stats

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary._src.privacy.mechanism import randomness
from tests.privacy.models import chain, normal
from tests.privacy.reference import private, summed

NOTHING = np.zeros((0, 3), "f")


def noise_of(optimizer):
    return summed(optimizer, optimizer.target, NOTHING)


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_an_empty_batch_gets_independent_gaussian_noise_and_counts(dtype, path):
    with ct.using_config("dtype", dtype):
        model = chain(a=L.Linear(99, 101, nobias=True), b=L.Linear(100, 100, nobias=True))
    optimizer = private(model, max_norm=0.5, noise_multiplier=3, seed=0)
    first, second = (summed(optimizer, F.sum, NOTHING) / 1.5 for _ in range(2))
    assert stats.kstest(first, "norm").pvalue > 0.01
    pieces = [first[:9999], first[9999:-1], first[10_000:], second[:9999]]
    for powers in pieces, np.square(pieces):
        assert np.abs(np.corrcoef(powers) - np.eye(4)).max() < 0.04
    optimizer.noise_multiplier = 1
    assert summed(optimizer, F.sum, NOTHING).std() == pytest.approx(0.5, 0.02)
    assert optimizer.t == 3 and optimizer.compilations == (path == "native")


def test_noise_is_added_once_to_the_sum_of_all_chunks():
    model = L.Linear(3, 4)
    loss, x = lambda x: F.sum(model(x) ** 2), normal(30, 3)
    noisy = summed(private(model, noise_multiplier=2, seed=5), loss, x)
    alone = summed(private(model, noise_multiplier=2, seed=5), loss, NOTHING)
    grid = 2 / 512
    np.testing.assert_allclose(noisy - alone, summed(private(model), loss, x), atol=grid)


@pytest.mark.parametrize("largest_request", [1 << 16, 1 << 30])
def test_a_long_draw_is_random_all_through(largest_request, monkeypatch):
    monkeypatch.setattr(randomness, "_LARGEST_REQUEST", largest_request)
    count = 9 * 2**16 + 24
    seen = [np.frombuffer(randomness.secure_bytes(count), "u8") for _ in range(3)]
    assert len(np.unique(seen)) == 3 * count // 8
    assert np.unpackbits(np.array(seen).view("u1")).mean() == pytest.approx(0.5, abs=1e-3)


def test_quantile_clipping_pays_for_its_count(loop_only):
    model = L.Linear(200, 200, nobias=True)
    style = ct.privacy.QuantileClipping(rate=1.0, count_noise=0.6)
    optimizer = private(model, noise_multiplier=1, clipping=style, seed=0, batch_size=50)
    gradient_multiplier = noise_of(optimizer).std()
    optimizer.setup(L.Linear(3, 1))
    norms = [noise_of(optimizer) is None or optimizer.max_norm for _ in range(600)]
    count_multiplier = np.diff(np.log(norms)).std() * 50 / 0.5  # an example counts 1/2 or -1/2
    assert count_multiplier == pytest.approx(1.2, 0.1)
    assert gradient_multiplier**-2 + 1.2**-2 == pytest.approx(1, 0.01)


def draws(seed):
    np.random.seed(0)
    model = L.Linear(40, 1)
    optimizer = private(model, noise_multiplier=1e-6, seed=seed, max_norm=100)
    kept = summed(optimizer, lambda x: model(F.dropout(x)), np.ones((1, 40), "f")) > 1
    return noise_of(optimizer), next(optimizer.batches(np.arange(100))), kept, np.random.rand()


def test_only_an_explicit_seed_repeats_noise_batches_and_masks(path):
    assert all(map(np.array_equal, draws(3), draws(3)))
    for one, other in (None, None), (3, 4):
        assert [*map(np.array_equal, draws(one), draws(other))] == [False, False, False, True]


def test_copies_have_noise_of_their_own_and_remember_what_was_spent():
    model = L.Linear(3, 1)
    optimizer = private(model, noise_multiplier=1)
    optimizer.update(model, normal(2, 3))
    copies = [optimizer, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    assert len({noise_of(each).tobytes() for each in copies}) == 3
    assert [each._ledger.count for each in copies] == [2, 2, 2]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("width", [3, 100_000])
def test_a_forked_child_has_noise_of_its_own(width, monkeypatch):
    monkeypatch.setenv("CATENARY_NUM_THREADS", "2")
    optimizer = private(L.Linear(width, 1), noise_multiplier=1)
    noise_of(optimizer)
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with open(writing, "wb") as pipe:
                pipe.write(noise_of(optimizer).tobytes())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        theirs = np.frombuffer(pipe.read())
    os.waitpid(child, 0)
    assert (
        theirs != noise_of(optimizer)
    ).sum() >= width - width // 1000  # 1 in 1800 ties by chance


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.97])
def test_each_example_is_sampled_independently(rate):
    source, chosen = np.random.default_rng(0).bytes, np.zeros((3000, 40), bool)
    for row in chosen:
        rows = randomness.poisson_sample(source, 40, rate)
        assert (np.diff(rows) > 0).all()
        row[rows] = True
    assert np.abs(chosen.mean(0) - rate).max() < 4 * np.sqrt(rate * (1 - rate) / 3000)
    assert chosen.sum(1).var() == pytest.approx(40 * rate * (1 - rate), 0.1)
    assert np.abs(np.corrcoef(chosen.T) - np.eye(40)).max() < 0.1


def test_a_batch_comes_in_a_random_order():
    optimizer = private(L.Linear(1, 1), batch_size=3, dataset_size=3, seed=0)
    _, counts = np.unique(list(optimizer.batches(np.arange(3), 600)), axis=0, return_counts=True)
    assert len(counts) == 6 and stats.chisquare(counts).pvalue > 0.01


def test_a_sample_far_longer_than_expected_is_not_cut_short():
    rows = randomness.poisson_sample(lambda count: b"\xff" * count, 100, 0.01)
    assert rows.tolist() == list(range(100))

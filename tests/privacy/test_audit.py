"""A canary audit: an attacker who sees every update guesses whether one example was in the data.

The canary's gradient is far longer than `max_norm`, and each other example's is orthogonal to it.
Error rates that hold with 99% confidence give a lower bound on epsilon (Jagielski, Ullman and Oprea
2020), which an honest claim must exceed.
"""

import numpy as np
import pytest
from scipy import stats

import catenary.links as L
from catenary._src.compiler.api import ClippedSums
from catenary._src.privacy import optimizer as _optimizer
from catenary.privacy import epsilon_for
from tests.privacy.reference import private

pytestmark = pytest.mark.slow

NOISE, DELTA, SIZE, BATCH, TRIALS = 2.0, 1e-5, 8, 6, 4000


def scores(has_canary, seed):
    """How far each update, as a trial of its own, moves the weights along the canary."""
    model = L.Linear(2, 1, nobias=True)
    data = np.tile(np.array([0, 1], "f"), (SIZE, 1))
    data[0] = (100, 0) if has_canary else (0, 0)  # with no gradient, it is as good as absent
    settings = {"noise_multiplier": NOISE, "batch_size": BATCH, "dataset_size": SIZE}
    optimizer, seen = private(model, seed=seed, **settings), []
    for x in optimizer.batches(data, TRIALS):
        optimizer.update(model, x)
        seen.append(model.W.grad[0, 0] * BATCH)
    return np.array(seen)


def empirical_epsilon():
    present, absent = scores(True, 0), scores(False, 1)

    def bound(threshold, rows):
        hits, false = (int((x[rows] > threshold).sum()) for x in (present, absent))
        count = len(present[rows])
        least = stats.beta.ppf(0.005, hits, count - hits + 1) if hits else 0
        most = stats.beta.ppf(0.995, false + 1, count - false) if false < count else 1
        return np.log(max(least - DELTA, 1e-9) / most)

    choosing, judging = slice(TRIALS // 5), slice(TRIALS // 5, None)
    candidates = np.quantile(present[choosing], np.linspace(0, 1, 50))
    return bound(max(candidates, key=lambda x: bound(x, choosing)), judging)


def claimed():
    return epsilon_for(NOISE, DELTA, batch_size=BATCH, dataset_size=SIZE, steps=1)


def test_the_attack_finds_a_leak_but_less_than_is_claimed():
    assert 0.3 < empirical_epsilon() < claimed()


def test_it_catches_a_third_of_the_noise(monkeypatch):
    monkeypatch.setattr(
        "catenary._src.privacy.mechanism.mechanism.sensitivity", lambda batch_size: 1 / 3
    )
    assert empirical_epsilon() > claimed()


def test_it_catches_clipping_at_three_times_the_norm(monkeypatch):
    def loosely(weights, max_norm, *others):
        return ClippedSums(weights, 3 * max_norm, *others)

    monkeypatch.setattr(_optimizer, "ClippedSums", loosely)
    assert empirical_epsilon() > claimed()

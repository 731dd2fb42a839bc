import math

import mpmath
import pytest

import catenary as ct
from catenary._src.privacy.accounting.epsilon import StepKind, epsilon_of
from catenary.privacy import epsilon_for, noise_multiplier_for

slow = pytest.mark.slow
# The batch, the data set, the noise, the steps, delta, and the epsilon that the privacy loss
# distribution accountant of dp-accounting 0.6.0 gives at its defaults.
PLD = [
    (64, 1875, 2.15, 1160, 1e-05, 2.3761054),
    pytest.param(16, 1875, 1.23, 4680, 1e-05, 2.3613736, marks=slow),
    pytest.param(64, 3125, 1.54, 1440, 1e-05, 2.3650930, marks=slow),
    (256, 1875, 4.05, 280, 1e-05, 2.3745858),
    pytest.param(8, 1875, 1.1, 14062, 1e-05, 2.3816860, marks=slow),
    pytest.param(1, 100, 4.0, 10000, 1e-05, 0.9469993, marks=slow),
    (1, 1, 1.0, 1, 1e-05, 4.3771781),
    (1, 1, 10.0, 100, 1e-05, 4.3771785),
    (1, 100, 1.0, 1, 1e-05, 0.1994505),
    pytest.param(1, 100, 0.6, 1000, 1e-05, 7.4336161, marks=slow),
    pytest.param(1, 1000, 0.8, 10000, 1e-07, 1.1708540, marks=slow),
    (1, 50, 10.0, 500, 1e-06, 0.1699007),
]


def gaussian_epsilon(mu, delta):
    """The exact epsilon of a Gaussian mechanism (Balle and Wang 2018), by bisection."""
    with mpmath.workdps(50):
        low, high = mpmath.mpf(0), mpmath.mpf(mu * mu + 20 * mu)
        for _ in range(70):
            e = (low + high) / 2
            spent = mpmath.ncdf(mu / 2 - e / mu) - mpmath.exp(e) * mpmath.ncdf(-mu / 2 - e / mu)
            low, high = (e, high) if spent > delta else (low, e)
        return float(low)


@pytest.mark.parametrize(("batch", "size", "noise", "steps", "delta", "pld"), PLD)
def test_epsilon_is_just_above_an_independent_accountant(batch, size, noise, steps, delta, pld):
    found = epsilon_for(noise, delta, batch_size=batch, dataset_size=size, steps=steps)
    assert pld <= found <= pld + 0.02


@pytest.mark.parametrize(
    ("noise", "steps", "delta"),
    [
        (0.1, 1, 1e-5),
        (0.02, 1000, 1e-5),
        (1e-6, 3, 1e-5),
        (300.0, 1, 1e-5),
        (1e6, 2, 1e-5),
        (2.0, 4, 1e-30),
        (2.0, 4, 0.9),
    ],
)
def test_the_bound_holds_and_is_useful_at_the_extremes(noise, steps, delta):
    exact = gaussian_epsilon(math.sqrt(steps) / noise, delta)
    found = epsilon_for(noise, delta, batch_size=5, dataset_size=5, steps=steps)
    assert exact <= found <= 1.2 * exact + 0.003


def test_sampling_never_costs_more_than_the_full_batch_at_the_extremes():
    for noise in 1e-3, 0.05, 1e4:
        sampled, full = (
            epsilon_for(noise, 1e-5, batch_size=n, dataset_size=100, steps=200) for n in (1, 100)
        )
        assert 0 <= sampled <= full < math.inf


def test_no_steps_cost_nothing_and_no_noise_everything():
    assert epsilon_for(1.0, 1e-5, batch_size=1, dataset_size=9, steps=0) == 0
    assert epsilon_for(0, 1e-5, batch_size=1, dataset_size=9, steps=0) == 0
    assert epsilon_for(0, 1e-5, batch_size=1, dataset_size=9, steps=1) == math.inf


@pytest.mark.parametrize(("levels", "slack"), [(3, 0.02), pytest.param(200, 0.1, marks=slow)])
def test_a_changing_noise_level_composes(levels, slack):
    noises = [(3 + 3 * i / levels) * math.sqrt(levels) for i in range(levels)]
    exact = gaussian_epsilon(math.sqrt(sum(2 / noise**2 for noise in noises)), 1e-5)
    assert exact <= epsilon_of({StepKind(1.0, noise): 2 for noise in noises}, 1e-5) <= exact + slack


def test_levels_that_are_rounded_together_all_count():
    noises = [15 + i / 100 for i in range(20)] + [300]
    exact = gaussian_epsilon(math.sqrt(sum(3 / noise**2 for noise in noises)), 1e-5)
    assert exact <= epsilon_of({StepKind(1.0, noise): 3 for noise in noises}, 1e-5) <= exact + 0.05


@pytest.mark.parametrize("epsilon", [5000.0, *(pytest.param(x, marks=slow) for x in (0.05, 2.0))])
def test_the_noise_for_an_epsilon_is_the_least_that_meets_it(epsilon):
    run = {"batch_size": 10, "dataset_size": 100, "steps": 10}
    noise = noise_multiplier_for(epsilon, 1e-5, **run)
    assert epsilon_for(noise, 1e-5, **run) <= epsilon < epsilon_for(noise * 0.995, 1e-5, **run)


@pytest.mark.parametrize(
    ("name", "value"),
    [("epsilon", 0), ("delta", 1), ("delta", 0), ("steps", 0), ("batch_size", 101)],
)
def test_bad_settings_are_named(name, value):
    settings = {"epsilon": 1, "delta": 1e-5, "batch_size": 10, "dataset_size": 100, "steps": 10}
    with pytest.raises(ValueError, match=name):
        ct.privacy.noise_multiplier_for(**settings | {name: value})

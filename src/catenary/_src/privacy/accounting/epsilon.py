"""Upper bounds on the epsilon of a sequence of Poisson-subsampled Gaussian steps.

The result is the lower of two bounds from `prv-accountant`. Numerical composition (Gopi, Lee and
Wutschitz 2021) is tight, but needs a grid that fits in memory and a delta well above its rounding
errors. The Renyi bound holds everywhere.
"""

import collections
import functools
import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy

from catenary._src.base.checks import checked_count
from catenary._src.base.provenance import pickled_as
from catenary._src.privacy.settings import real, sample_rate

#: The error allowed in the tight bound, unless epsilon is very small or very large.
_TOLERANCE = 0.01
_GRID_POINTS = 1 << 21
_SMALLEST_DELTA = 1e-10
_LARGEST_EPSILON = 200.0
#: The most distinct noise levels to account for exactly. Each costs time, so any more are rounded
#: down.
_LEVELS = 16
_ORDERS = (1.01, 1.05, 1.1, 1.25, 1.5, 1.75, 2.5, 3.5, *range(2, 16), *range(16, 64, 4), 64, 128)
_HIGH_ORDERS = (256, 1024, 4096)


@pickled_as("Level")
class StepKind(NamedTuple):
    """One kind of step: its sampling rate and its noise multiplier."""

    rate: float
    noise: float


History = tuple[tuple[StepKind, int], ...]


def epsilon_for(
    noise_multiplier: float, delta: float, *, batch_size: int, dataset_size: int, steps: int
) -> float:
    """The epsilon that a `PrivateOptimizer` with these settings has spent after `steps` updates.

    Args:
        noise_multiplier: The standard deviation of the noise, in units of `max_norm`. With 0,
            any step makes epsilon infinite.
        delta: The delta of the guarantee, between 0 and 1.
        batch_size: The expected number of examples in a Poisson batch.
        dataset_size: The number of examples in the data set.
        steps: The number of updates, which may be 0.

    Returns:
        An upper bound on epsilon.

    >>> round(epsilon_for(2.15, 1e-5, batch_size=2048, dataset_size=60_000, steps=1160), 2)
    2.39
    """
    noise = real(noise_multiplier, "noise_multiplier", may_be_zero=True)
    level = StepKind(sample_rate(batch_size, dataset_size), noise)
    return epsilon_of(
        {level: checked_count("steps", steps, least=0)}, real(delta, "delta", below=1)
    )


def noise_multiplier_for(
    epsilon: float, delta: float, *, batch_size: int, dataset_size: int, steps: int
) -> float:
    """Find the least noise multiplier with which `steps` updates spend at most `epsilon`.

    Args:
        epsilon: The target epsilon, which must be positive.
        delta: The delta of the guarantee, between 0 and 1.
        batch_size: The expected number of examples in a Poisson batch.
        dataset_size: The number of examples in the data set.
        steps: The number of updates, at least 1.

    Returns:
        The `noise_multiplier` for a `PrivateOptimizer`, within 0.1% of the least that suffices.

    >>> round(noise_multiplier_for(1.0, 1e-5, batch_size=100, dataset_size=1000, steps=20), 1)
    2.1
    """
    from scipy.optimize import brentq

    target, delta = real(epsilon, "epsilon"), real(delta, "delta", below=1)
    rate, steps = sample_rate(batch_size, dataset_size), checked_count("steps", steps)

    def excess(log_noise: float) -> float:
        return epsilon_of({StepKind(rate, math.exp(log_noise)): steps}, delta) - target

    high = math.log(1e-3)
    while _renyi_bound(((StepKind(rate, math.exp(high)), steps),), delta) > target and high < 10:
        high += 0.25  # bracket the root with the cheap bound first
    while excess(high) > 0:
        if high > 20:
            raise ValueError(f"epsilon is {epsilon}, which no noise is proved to reach")
        high += 1
    low = high - 0.25
    while excess(low) <= 0:
        if low < -10:  # delta is so large that sampling alone meets the target
            return math.exp(low)
        high, low = low, low - 0.5
    log_noise = brentq(excess, low, high, xtol=2e-4)
    while excess(log_noise) > 0:
        log_noise += 4e-4
    return math.exp(log_noise)


def epsilon_of(steps: Mapping[StepKind, int], delta: float, enough: float = 0.0) -> float:
    """An upper bound on epsilon, given the number of steps at each level.

    The slow, tight bound is skipped if the Renyi bound is already at most `enough`.
    """
    taken = {level: count for level, count in steps.items() if count}
    if not taken:
        return 0.0
    if min(level.noise for level in taken) < 1e-100:
        return math.inf
    history = _coarsened(taken)
    loose = _renyi_bound(history, delta)
    return loose if loose <= enough else min(loose, _tight_bound(history, delta, loose))


def _coarsened(steps: dict[StepKind, int]) -> History:
    """Merge close noise levels by rounding down, which can only overstate epsilon."""
    noises = sorted({level.noise for level in steps})
    width = math.log(noises[-1] / noises[0]) / _LEVELS if len(noises) > _LEVELS else 0.0
    lowered, floor = {}, noises[0]
    for noise in noises:
        floor = lowered[noise] = floor if math.log(noise / floor) < width else noise
    counts: collections.Counter[StepKind] = collections.Counter()
    for level, count in steps.items():
        counts[StepKind(level.rate, lowered[level.noise])] += count
    return tuple(sorted(counts.items()))


def _renyi_bound(history: History, delta: float) -> float:
    """Epsilon from Renyi divergences, by the conversion of Canonne, Kamath and Steinke (2020)."""

    def bound(order: float) -> float:
        total = sum(count * _mechanism(level).rdp(order) for level, count in history)
        return total - math.log(delta * order) / (order - 1) + math.log1p(-1 / order)

    best = min(_ORDERS, key=bound)
    if best == _ORDERS[-1]:
        best = min((best, *_HIGH_ORDERS), key=bound)
    return max(0.0, float(bound(best)))


@functools.lru_cache(maxsize=256)
def _tight_bound(history: History, delta: float, loose: float) -> float:
    """Epsilon by numerical composition, or infinity where that method does not apply."""
    from prv_accountant import PRVAccountant
    from prv_accountant.accountant import compute_safe_domain_size

    if delta < _SMALLEST_DELTA or not 0 < loose <= _LARGEST_EPSILON:
        return math.inf
    mechanisms, counts = [_mechanism(level) for level, _ in history], [n for _, n in history]
    slack = min(delta, 1 - delta) / 1000
    with numpy.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            reach = compute_safe_domain_size(mechanisms, counts, _TOLERANCE, slack)
            # The accountant's grid has this many points for a tolerance of 1.
            points = 2 * reach * math.sqrt(sum(counts) / 2 * math.log(12 / slack))
            finest = points * math.sqrt(len(counts)) / _GRID_POINTS
            wanted = min(_TOLERANCE, max(loose / 20, 16 * finest))
            tolerance = max(finest, wanted, loose / 2000)
            if tolerance > loose / 4:
                return math.inf
            accountant = PRVAccountant(mechanisms, tolerance, slack, counts)
            upper = accountant.compute_epsilon(delta, counts)[2]
        except (RuntimeError, ValueError, IndexError):  # the accountant's grid is inadequate
            return math.inf
    return max(0.0, upper) if math.isfinite(upper) else math.inf


@functools.lru_cache(maxsize=256)
def _mechanism(level: StepKind) -> Any:
    """The privacy loss variable of one step, with its slow Renyi divergences cached."""
    from prv_accountant import PoissonSubsampledGaussianMechanism

    mechanism = PoissonSubsampledGaussianMechanism(level.rate, level.noise)
    series = mechanism.rdp

    @functools.cache
    def divergence(order: float) -> float:
        try:
            value = float(series(order))
        except (ValueError, OverflowError):  # the series for a fractional order has cancelled
            value = math.nan
        unsampled = order / (2 * level.noise * level.noise)
        return min(max(value, 0.0), unsampled) if math.isfinite(value) else unsampled

    mechanism.rdp = divergence
    return mechanism

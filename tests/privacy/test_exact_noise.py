"""The released numbers are a real Gaussian mechanism's, rounded to a grid. mpmath is the oracle."""

import collections
import math

import mpmath
import numpy as np
import pytest
from scipy import stats

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary._src.privacy.mechanism import noise as _noise
from catenary._src.privacy.mechanism import randomness
from catenary.privacy import NoisyLoss, QuantileClipping
from tests.privacy.reference import private


def real_normals(radius_bits, angle_bits, width):
    """The Box-Muller transform of `bits / 2**width`."""
    radius = mpmath.sqrt(-2 * mpmath.log(mpmath.ldexp(radius_bits, -width)))
    turns = 2 * mpmath.ldexp(angle_bits, -width) - 1
    return radius * mpmath.cospi(turns), radius * mpmath.sinpi(turns)


def scripted(*requests):
    """A source that answers each request with the next array's bytes, and then at random."""
    queue, rest = list(requests), np.random.default_rng(0).bytes
    return lambda count: queue.pop(0).tobytes() if queue else rest(count)


def hard_bits(word, count):
    """Uniform words, and words near 0, near the top, and near each quarter turn."""
    rng, width = np.random.default_rng(0), 8 * np.dtype(word).itemsize
    bits = rng.integers(0, 2**width, (2, count), word)
    small = bits >> rng.integers(1, width, bits.shape).astype(word)
    quarters = rng.integers(0, 4, count).astype(word) << (width - 2)
    radii = np.concatenate([bits[0], small[0], ~small[0]])
    return np.stack([radii, np.concatenate([bits[1], quarters + small[1], quarters - small[1]])])


@pytest.mark.parametrize(("word", "dtype"), [("u4", "f"), ("u4", "d"), ("u8", "d")])
def test_the_transform_stays_within_half_of_its_error_bound(word, dtype):
    bits, width = hard_bits(word, 150), 8 * np.dtype(word).itemsize
    native = ct.compile(lambda bits: _noise.box_muller(bits, np.dtype(dtype)))
    with np.errstate(all="ignore"):
        eagerly, _, _, natively = (native(bits) for _ in range(4))
    assert native.compilations == 1
    with mpmath.workprec(120):
        for column, (a, b) in enumerate(bits.T.tolist()):
            corners = [real_normals(a + i, b + j, width) for i in (0, 1) for j in (0, 1) if a]
            for normals, error in eagerly, natively:
                found = [float(row[column]) for row in normals]
                gaps = [abs(z - x) for pair in corners for z, x in zip(pair, found, strict=True)]
                assert max(gaps, default=math.inf) <= error[column] / 2


def known_normals(count):
    """A source whose bits are often left in doubt, and the `2 * count` real normals they give."""
    high = hard_bits("u4", count // 3) | np.array([[1 << 8], [0]], "u4")
    low = 0x80000000  # every later word is this, whichever pair asks for it

    def source(size):
        return high.tobytes() if size == high.nbytes else np.full(size // 4, low, "u4").tobytes()

    digits = low << 64 | low << 32 | low
    pairs = [real_normals(a << 96 | digits, b << 96 | digits, 128) for a, b in high.T.tolist()]
    return source, [pair[side] for side in (0, 1) for pair in pairs]


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_each_number_is_the_grid_point_nearest_to_the_real_noisy_sum(dtype, path):
    rng, count, deviation, grid = np.random.default_rng(1), 2400, 1.7, 2.0**-9
    sums = (rng.normal(size=2 * count) * 10.0 ** rng.integers(-4, 7, 2 * count)).astype(dtype)
    with mpmath.workprec(120):
        source, normals = known_normals(count)
        noisy = [x + deviation * z for x, z in zip(sums.tolist(), normals, strict=True)]
        expected = np.array([float(mpmath.nint(x / grid) * grid) for x in noisy], dtype)
    np.testing.assert_array_equal(*_noise.add_noise([sums], deviation, source), expected)


@pytest.mark.parametrize("sizes", [(7, 1000, 0, 1501, 2290, 2), (1800, 3000), (100, 3000, 1699)])
def test_several_sums_take_each_normal_once(sizes, monkeypatch):
    """The sums are on the grid and far apart, so a number in the wrong place would show."""
    monkeypatch.setattr(_noise, "_LARGE", 1000)
    monkeypatch.setattr(_noise, "_pairing", _noise._Pairing)
    sums = np.split(np.arange(sum(sizes), dtype="f"), np.cumsum(sizes)[:-1])
    with mpmath.workprec(120):
        source, normals = known_normals(2400)
        expected = collections.Counter(int(mpmath.nint(512 * z)) for z in normals)
    noisy = _noise.add_noise(sums, 1.0, source)
    steps = np.concatenate([512 * (new - old) for new, old in zip(noisy, sums, strict=True)])
    assert len(steps) == sum(sizes) and collections.Counter(steps.tolist()) <= expected


@pytest.mark.parametrize("side", [-1, 1])
def test_a_sum_on_the_edge_of_a_cell_is_settled_by_later_bits(side):
    high = np.array([[0x9ABCDEF0], [0x12345678]], "u4")
    low, last = np.array([[7], [9]], "u4"), np.array([2**63], "u8")
    with mpmath.workprec(200):
        a, b = ((int(h[0]) << 32 | int(x[0])) << 64 | 2**63 for h, x in zip(high, low, strict=True))
        steps = 512 * real_normals(a, b, 128)[0]
        edge = float(mpmath.floor(steps) + 0.5 - steps)
        total = math.nextafter(edge, side * math.inf) / 512
        expected = float(mpmath.floor(steps) + (side > 0)) / 512
    (found,) = _noise.add_noise([np.array([total, 0])], 1.0, scripted(high, low, last, last))
    assert found[0] == expected


def test_the_tails_have_no_end():
    zeros, half_turn = np.zeros(1, "u8"), np.array([[0], [2**31]], "u4")
    source = scripted(half_turn, np.zeros(2, "u4"), *[zeros] * 8, zeros + 2**63, zeros)
    (found,) = _noise.add_noise([np.zeros(2, "f")], 1.0, source)
    assert found[0] == pytest.approx(math.sqrt(2 * 321 * math.log(2)), abs=1e-3)


@pytest.mark.parametrize("word", [0, 2**32 - 1])
def test_extreme_bits_are_left_in_doubt(word):
    stage = ct.compile(_noise.rounded)
    for _ in range(4):
        with np.errstate(all="ignore"):
            _, is_doubtful = stage(np.ones((2, 9), "f"), np.full((2, 9), word, "u4"), 512.0, 1.0)
        assert is_doubtful.all()


@pytest.mark.parametrize("deviation", [1e-250, 1e-40, 1e-20, 3.0, 1e35])
@pytest.mark.parametrize("size", [5, 5000])
def test_any_size_of_noise_and_of_sum(deviation, size):
    source = np.random.default_rng(0).bytes
    (noise,) = _noise.add_noise([np.zeros(size, "f")], deviation, source)
    assert stats.kstest(noise.astype(float) / deviation, "norm").pvalue > 0.001
    sums = np.resize(np.array([1e-3, -3e38, 0], "f"), size)
    (noisy,) = _noise.add_noise([sums], deviation, source)
    assert (abs(noisy - sums) <= 7 * deviation).all()


def test_a_sum_that_overflowed_is_clamped():
    (noisy,) = _noise.add_noise([np.array([np.inf, -np.inf, np.nan], "f")], 1.0, scripted())
    assert np.isfinite(noisy).all() and noisy[0] == -noisy[1] == np.finfo("f").max


def test_a_gap_between_samples_on_the_edge_is_settled_by_later_bits():
    with mpmath.workprec(200):
        edge = int(mpmath.ldexp((1 - mpmath.mpf(0.1)) ** 3, 192))
    prefixes = np.full(13, edge >> 128, "u8")
    for change, first in (1, 2), (-1, 3):
        later = (np.array([(edge + change) >> n & 2**64 - 1], "u8") for n in (64, 0))
        assert randomness.poisson_sample(scripted(prefixes, *later), 20, 0.1)[0] == first


# The low-bit audit


def low_bit_epsilon(absent, present):
    """What an attacker learns from how many zero bits end each number, and from the sign of zero.

    It is a lower bound on epsilon from the best threshold, at 99.9% confidence for each rate.
    """

    def scores(x):
        mantissa = np.ldexp(np.frexp(x[x != 0].astype(float))[0], 53).astype(np.int64)
        lowest_bit = np.log2(mantissa & -mantissa) + np.frexp(x[x != 0])[1]
        return np.concatenate([lowest_bit, np.where(np.signbit(x[x == 0]), 999, 998)])

    def bound(hits, misses):
        least = stats.beta.ppf(0.001, hits.sum(), (~hits).sum() + 1) if hits.any() else 1e-9
        most = stats.beta.ppf(0.999, misses.sum() + 1, (~misses).sum()) if not misses.all() else 1
        return math.log(least / most)

    a, b = scores(absent), scores(present)
    tests = [(a <= t, b <= t) for t in np.unique(a)] + [(a > t, b > t) for t in np.unique(a)]
    return max(max(bound(x, y), bound(y, x)) for x, y in tests)


@pytest.mark.parametrize("clipping", ["flat", "per_layer", "automatic", "quantile"])
@pytest.mark.parametrize("dtype", ["e", "f", "d"])
def test_the_low_bits_of_a_noisy_gradient_do_not_show_an_example(dtype, clipping, path):
    """The example shifts each number by 1/512 of the noise, which is next to no evidence."""
    size = 1 << 16

    def released(signal):
        with ct.using_config("dtype", np.dtype(dtype)):
            model = L.Linear(size, 1, nobias=True, initialW=0)
        optimizer = private(model, noise_multiplier=2, batch_size=1, clipping=clipping, seed=signal)
        seen = []
        for _ in range(8):
            optimizer.max_norm = 1.0
            optimizer.update(model, np.full((1, size), -signal, dtype))
            seen.append(model.W.grad[abs(model.W.grad) < 0.02])
        return np.concatenate(seen)

    assert low_bit_epsilon(released(0), released(1)) < 0.1


def test_the_count_and_the_loss_are_on_a_grid_too(loop_only):
    model, x = L.Linear(1, 1, initialW=0.3), np.full((1, 1), 0.1, "f")
    style, loss = QuantileClipping(rate=1.0, count_noise=2.0), NoisyLoss(1.0, share=0.25)
    optimizer = private(model, noise_multiplier=1, batch_size=1, clipping=style, reports=loss)
    for _ in range(20):
        optimizer.max_norm = 1.0
        optimizer.update(lambda x: F.sum(model(x)), x)
        steps = math.log(optimizer.max_norm) * 256
        assert steps == pytest.approx(round(steps), abs=1e-9)
        assert (optimizer.noisy_loss * 256).is_integer()

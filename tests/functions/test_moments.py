"""Variances, weighted means and normalisations at the ends of each dtype's range."""

import mpmath
import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L

f16, f32, f64 = np.float16, np.float32, np.float64


def eagerly(function, *arrays):
    return function(*arrays)


def natively(function, *arrays):
    step = ct.compile(function)
    results = [step(*arrays) for _ in range(3)]
    assert step.compilations == 1
    return results[-1]


def mapped(function, *arrays):
    results = ct.func.vmap(function)(*[np.stack([x, x]) for x in arrays])
    return [y[1] for y in results]


each_mode = pytest.mark.parametrize("run", [eagerly, natively, mapped])


def with_gradients(function):
    def both(*arrays):
        xs = [ct.Variable(ct.as_array(x)) for x in arrays]
        return [y := function(*xs), *ct.grad([y], xs)]

    return both


def exact(x):
    return np.array([mpmath.mpf(float(value)) for value in x])


def assert_rounds_to(found, expected, dtype, roundings=8):
    """The error is relative to the largest element, so that one which cancels may be inexact."""
    limits, expected = np.finfo(dtype), np.array(expected, f64)
    assert found.dtype == dtype
    error = max(float(limits.eps) * abs(expected).max(), float(limits.smallest_subnormal))
    np.testing.assert_allclose(found.array.astype(f64), expected, 0, roundings * error)


@pytest.fixture(autouse=True)
def precise():
    with mpmath.workprec(2200):
        yield


VARIANCES = {
    "float16 outlier": f16([0] * 999 + [1000]),
    "float16 small": f16([1e-3, 2e-3, 9e-3]),
    "float32 outlier": f32([0] * 999 + [1e20]),
    "float32 underflow": f32([1e-30, 3e-30, 0]),
    "float32 offset": f32([1e7, 1e7 + 1, 1e7 + 3]),
    "float64 outlier": f64([0] * 999 + [1e155]),
    "float64 underflow": f64([1e-300, 3e-300, 0]),
    "float64 offset": f64([1e15, 1e15 + 1, 1e15 + 3]),
    "float64 constant": f64([1.7e308] * 7),
}
DEVIATIONS = VARIANCES | {
    "float16 wide": f16([6e4, -6e4, -6e4, -6e4]),
    "float32 wide": f32([3e38, -3e38, -3e38, -3e38]),
    "float64 wide": f64([1.7e308, -1.7e308, -1.7e308, -1.7e308]),
    "float64 subnormal": f64([1e-320, 3e-320, 0]),
}


@each_mode
@pytest.mark.parametrize("x", VARIANCES.values(), ids=VARIANCES.keys())
def test_variance(run, x):
    y, gx = run(with_gradients(lambda x: np.var(x, ddof=1)), x)
    d = exact(x) - exact(x).sum() / len(x)
    assert_rounds_to(y, (d * d).sum() / (len(x) - 1), x.dtype)
    assert_rounds_to(gx, 2 * d / (len(x) - 1), x.dtype)


@each_mode
@pytest.mark.parametrize("x", DEVIATIONS.values(), ids=DEVIATIONS.keys())
def test_standard_deviation(run, x):
    y, gx = run(with_gradients(np.std), x)
    d = exact(x) - exact(x).sum() / len(x)
    deviation = mpmath.sqrt((d * d).sum() / len(x))
    assert_rounds_to(y, deviation, x.dtype)
    assert_rounds_to(gx, d / len(x) / (deviation or 1), x.dtype)


def test_each_column_has_a_scale_of_its_own():
    x = np.array([1.0, 2.0, 6.0])[:, None] * [1e-300, 1, 1e300]
    expected = np.std([1, 2, 6]) * np.array([[1e-300, 1, 1e300]])
    np.testing.assert_allclose(np.std(ct.Variable(x), 0, keepdims=True).array, expected, 1e-15)


WEIGHTED = {
    "float16 products": (f16([6e4, 5e4]), f16([6e4, 3e4])),
    "float32 products": (f32([3e38, -1e38]), f32([3e38, 2e38])),
    "float32 tiny": (f32([1e-30, 3e-30]), f32([1e-44, 3e-44])),
    "float32 tiny share": (f32([0, 1e38]), f32([1e30, 1e-30])),
    "float32 constant": (f32([1e38] * 3), f32([1e-38, 3e-38, 7e-38])),
    "float64 products": (f64([1.7e308, -1e308]), f64([1.7e308, 1.6e308])),
    "float64 tiny": (f64([1e-300, 3e-300]), f64([1e-320, 3e-320])),
    "float64 constant": (f64([1e300] * 3), f64([1e-300, 3e-300, 7e-300])),
}


@each_mode
@pytest.mark.parametrize(
    "average",
    [lambda x, w: F.mean(x[None], 1, w)[0], lambda x, w: np.average(x[None], 1, w[None])[0]],
    ids=["mean", "average"],
)
@pytest.mark.parametrize(("x", "w"), WEIGHTED.values(), ids=WEIGHTED.keys())
def test_weighted_mean(run, average, x, w):
    y, gx, gw = run(with_gradients(average), x, w)
    total = exact(w).sum()
    mean = (exact(x) * exact(w)).sum() / total
    assert_rounds_to(y, mean, x.dtype)
    assert_rounds_to(gx, exact(w) / total, x.dtype)
    assert_rounds_to(gw, (exact(x) - mean) / total, x.dtype)


def test_plain_weights_need_not_fit_the_dtype_of_the_values():
    y = np.average(ct.Variable(f16([1, 5])), weights=[300_000, 100_000])
    assert_rounds_to(y, 2, f16)


def test_a_weighted_mean_of_infinities_is_infinite():
    assert F.mean(f32([np.inf, np.inf]), weights=f32([1, 2])).item() == np.inf


def ones(x, n):
    return np.ones(n, x.dtype), np.zeros(n, x.dtype)


SCALE_FREE = {
    "batch": lambda x: F.batch_normalization(x.reshape(4, 1), *ones(x, 1), eps=0).reshape(4),
    "layer": lambda x: F.layer_normalization(x[None], *ones(x, 4), eps=0)[0],
    "group": lambda x: F.group_normalization(x[None], 1, *ones(x, 4), eps=0)[0],
    "normalize": lambda x: F.normalize(x, 0, 0),
    "local": lambda x: F.local_response_normalization(x[None], 3, 0, 1, 0.5)[0],
}


@pytest.mark.parametrize("run", [eagerly, natively])
@pytest.mark.parametrize("function", SCALE_FREE.values(), ids=SCALE_FREE.keys())
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(f16, 2.0**13), (f32, 2.0**125), (f32, 2.0**-120), (f64, 2.0**1021), (f64, 2.0**-1000)],
)
def test_a_normalisation_is_the_same_at_any_scale(run, function, dtype, scale):
    x, first = np.array([7.0, -7.0, 6.0, 2.0]), with_gradients(lambda x: function(x)[0])
    y, gx = first(x)
    found = run(first, (x * scale).astype(dtype))
    assert_rounds_to(found[0], y.array, dtype)
    assert_rounds_to(found[1], gx.array / scale, dtype)


def test_a_running_variance_takes_in_a_batch_whose_own_is_out_of_range():
    link = L.BatchNormalization(1, decay=0.99)
    link(f32([[5e19], [-5e19]]))
    np.testing.assert_allclose(link.avg_var, 0.01 * 2 * 5e19**2, 1e-6)


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_r2_score_is_the_same_at_any_scale(scale):
    pred, true, weights = np.array([[1, 2, 4], [1, 3, 5], [1, 1, 2]]) * scale
    assert F.r2_score(pred, true, weights).item() == pytest.approx(1 - 3 / 11)

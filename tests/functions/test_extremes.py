"""Orders 0 to 5 at awkward points, for the functions that the sweep of one number cannot reach.

Each order is the gradient of the sum of the one before, and is compared element by element.
"""

import functools
import math

import mpmath as mp
import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from tests.functions.table import each, exp, log, run, softmax, sqrt

inf = math.inf
TOLERANCES = {"e": 4e-3, "f": 1e-4, "d": 1e-11}
DEPTHS = [("eager", 5), pytest.param("compiled", 5, marks=pytest.mark.slow)]


def all_orders(function, x, mode, orders, traced_at=None):
    def step(array):
        x = ct.Variable(array)
        ys = [function(x)]
        for _ in range(orders):
            ys += ct.grad(ys[-1:], [x], enable_double_backprop=True)
        return [y.array for y in ys]

    with np.errstate(over="ignore"):  # some answers are out of range; a NaN still raises
        return run(mode, step, [x if traced_at is None else traced_at], [x])


def assert_orders(found, expected, dtype):
    """Each order, until one is out of range."""
    info = np.finfo(dtype)
    for order, (y, exact) in enumerate(zip(found, expected, strict=False)):
        with np.errstate(over="ignore"):
            exact = np.array(exact, float).astype(dtype)
        assert y.dtype == dtype and y.shape == exact.shape
        np.testing.assert_allclose(
            y, exact, TOLERANCES[dtype], float(info.tiny) / 64, False, f"order {order}"
        )
        if order and np.isinf(exact).any():
            return


@functools.cache
def differences(name):
    _, reference, values, dtype = CASES[name]
    x = np.array(values, dtype).tolist()
    bits = 2 * np.finfo(dtype).maxexp + 100
    with mp.workprec(6 * bits + 200):
        h, x = mp.ldexp(1, -bits), np.array([*map(mp.mpf, x)])

        def gradient(x):
            return (
                np.array([np.sum(reference(x + h * e)) for e in np.eye(len(x))])
                - np.sum(reference(x))
            ) / h

        line = np.array([gradient(x + step * h) for step in range(5)])
        return [reference(x), *[np.diff(line, k, 0)[0] / h**k for k in range(5)]]


def spread(x):
    """Makes the direction of the derivatives uneven, since a softmax ignores a common shift."""
    return x * np.array([1.0, 2.0, 4.0, 8.0][: len(x)])


def softplus(x):
    return each(lambda v: mp.log1p(mp.exp(v)))(x)


def standardized(x, eps):
    centred = x - x.mean()
    return centred / sqrt((centred**2).mean() + eps)


def batch_norm_case(values, dtype, eps):
    def first(x):
        one, zero = np.ones(1, dtype), np.zeros(1, dtype)
        return F.batch_normalization(spread(x).reshape(-1, 1), one, zero, eps=eps)[0, 0]

    return first, lambda x: standardized(spread(x), eps)[0], values, dtype


def logsumexp_case(values, dtype):
    return lambda x: F.logsumexp(spread(x)), lambda x: log(exp(spread(x)).sum()), values, dtype


def logaddexp_case(values, dtype):
    return lambda x: F.logaddexp(*spread(x)), lambda x: log(exp(spread(x)).sum()), values, dtype


def arctan2_case(values, dtype):
    return lambda x: F.arctan2(*spread(x)), lambda x: mp.atan2(*spread(x)), values, dtype


def norm_case(values, dtype):
    return F.norm, lambda x: mp.sqrt((x * x).sum()), values, dtype


def squared_error_case(values, dtype):
    return (
        lambda x: F.mean_squared_error(x, np.zeros(4, dtype)),
        lambda x: (x * x).mean(),
        values,
        dtype,
    )


def binary_case(values, dtype):
    t = np.array([1, 0, 1, 0])
    return (
        lambda x: F.sigmoid_cross_entropy(x, t),
        lambda x: softplus(x * (1 - 2 * t)).mean(),
        values,
        dtype,
    )


def softplus_case(beta, values, dtype):
    return lambda x: F.softplus(x, beta), lambda x: softplus(x * beta) / beta, values, dtype


def both(expression, values, dtype):
    return expression, expression, values, dtype


CASES = {
    "logsumexp, confident": logsumexp_case([40, 0.5, -1], "f"),
    "logsumexp, huge": logsumexp_case([1000, 500.5, 249], "f"),
    "logsumexp, far below zero": logsumexp_case([-1000, -500.5, -249], "f"),
    "logsumexp, tied": logsumexp_case([4, 2, 1], "f"),
    "logsumexp, near zero": logsumexp_case([0, -30], "f"),
    "logsumexp, masked": logsumexp_case([0.5, -inf, 0.25], "f"),
    "logsumexp, float16": logsumexp_case([40, 20.5], "e"),
    "logaddexp, confident": logaddexp_case([50, 1], "f"),
    "logaddexp, tied": logaddexp_case([2e4, 1e4], "f"),
    "logaddexp, masked": logaddexp_case([-inf, 3], "f"),
    "logaddexp, float16": logaddexp_case([-300, -147], "e"),
    "arctan2, tiny": arctan2_case([1e-25, 3e-25], "f"),
    "arctan2, huge": arctan2_case([1e25, -3e25], "f"),
    "arctan2, on an axis": arctan2_case([1, 0], "f"),
    "arctan2, near an axis": arctan2_case([1e-12, -1], "f"),
    "arctan2, float16": arctan2_case([300, 700], "e"),
    "norm, float16 squares overflow": norm_case([300, 400, -1000], "e"),
    "norm, float16 squares underflow": norm_case([1e-4, -3e-4], "e"),
    "norm, huge": norm_case([1e25, -2e25, 0], "f"),
    "norm, tiny": norm_case([1e-25, -2e-25, 0], "f"),
    "squared error, float16": squared_error_case([500, -3, 0, 1e-3], "e"),
    "squared error, float64": squared_error_case([2e154, -3, 0, 1e-200], "d"),
    "binary, confident": binary_case([60, -60, -60, 60], "f"),
    "binary, zero and huge": binary_case([0, 0, -3e38, 3e38], "f"),
    "binary, float16": binary_case([-6e4, 6e4, 6, -7], "e"),
    "softplus, sharp": softplus_case(100, [-0.5, 0, 0.5, 1e37], "f"),
    "softplus, sharp in float16": softplus_case(50, [-0.25, 0.125, 6e4], "e"),
    "softplus, blunt": softplus_case(2**-10, [-3e4, 0, 3e4], "f"),
    "batch norm, huge": batch_norm_case([5e25, -1e25, 2e25], "f", 2e-5),
    "batch norm, large": batch_norm_case([5e15, -1e15, 2e15], "f", 2e-5),
    "batch norm, tiny": batch_norm_case([5e-25, -1e-25, 2e-25], "f", 0),
    "batch norm, constant": batch_norm_case([4, 2, 1], "f", 0.25),
    "batch norm, float16": batch_norm_case([5000, -1000, 2000], "e", 2e-5),
    "softmax, huge": (
        lambda x: F.softmax(spread(x), 0)[1],
        lambda x: softmax(spread(x), 0)[1],
        [3e4, 1.499e4, -3e37],
        "f",
    ),
    "log_softmax, float16": (
        lambda x: F.log_softmax(spread(x), 0)[0],
        lambda x: log(softmax(spread(x), 0))[0],
        [200, 97, -15000],
        "e",
    ),
    "cross entropy, sum overflows": (
        lambda x: F.softmax_cross_entropy(x.reshape(2, 2), np.array([0, 0])),
        lambda x: (softplus(x[1] - x[0]) + softplus(x[3] - x[2])) / 2,
        [0, 3e38, 0, 2e38],
        "f",
    ),
    "weighted mean, sum overflows": (
        lambda w: F.mean(np.float32([1e30, 3e30]), weights=w),
        lambda w: (w[0] * float(np.float32(1e30)) + w[1] * float(np.float32(3e30))) / w.sum(),
        [3e38, 2e38],
        "f",
    ),
    "power, factor brings it in range": both(lambda x: x**0.3, [2.04e-23], "f"),
    "power, both moving at base 1": both(lambda x: x[0] ** x[1], [1, 0], "f"),
    "power, both moving at base 0": (lambda x: x[0] ** x[1], lambda x: 0 * x[0], [0, 7], "f"),
    "power, negative base": both(lambda x: x ** np.array([3, 0, -2]), [-2, -2, -2], "f"),
    "power of a power at zero": both(lambda x: (x**2) ** 2 * x**0, [0, 1e-9], "f"),
    "a number beyond float16": both(lambda x: x / 1e5 + 1e6 / x, [3e4, 40], "e"),
    "a number below float16": both(lambda x: x * 1e-8, [6e4], "e"),
    "a base beyond float16": both(lambda x: 1e5**x, [-0.5], "e"),
    "a number below float32": both(lambda x: 1e-50 * x, [1e30], "f"),
    "quotient, huge": both(lambda x: x[0] / x[1], [3e30, 1e25], "f"),
    "quotient, float16": both(lambda x: 1000 / x, [300, 4], "e"),
    "roots, chained": (
        lambda x: F.cbrt(F.rsqrt(F.sqrt(x))),
        lambda x: x ** (mp.mpf(-1) / 12),
        [1e30, 1e-6],
        "f",
    ),
    "where, discarding NaN and infinity": (
        lambda x: F.where(
            np.array([True, False]), x**3 + np.float32([0, np.nan]), x**2 + np.float32([inf, 0])
        ),
        lambda x: x ** np.array([3, 2]),
        [2, 0],
        "f",
    ),
    "max, tied copies": (
        lambda x: F.max(F.broadcast_to(F.sin(x), 3)),
        lambda x: mp.sin(x[0]),
        [1],
        "f",
    ),
}


@pytest.mark.parametrize(("mode", "orders"), DEPTHS)
@pytest.mark.parametrize("name", CASES)
def test_awkward_points(name, mode, orders):
    function, _, values, dtype = CASES[name]
    with np.errstate(invalid="ignore"):  # in the orders after one that overflows
        found = all_orders(function, np.array(values, dtype), mode, orders)
    if name == "arctan2, tiny":  # a row of its Hessian overflows both ways, so the sum is NaN
        found[2] = np.where(np.isnan(found[2]), -inf, found[2])
    assert_orders(found, differences(name), dtype)


def product_derivatives(x, lengths):
    """Orders 1 to 5 of the sum of the products of the first `n` elements, for `n` in `lengths`."""
    rows = np.full((5, len(x)), mp.mpf(0))
    for i in range(len(x)):
        series = np.array([mp.mpf(1), 0, 0, 0, 0])  # of the product of x[j] + t over j other than i
        for j, value in enumerate(x):
            if j != i:
                series = series * value + np.array([0, *series[:-1]])
            if j >= i and j + 1 in lengths:
                rows[:, i] += series * [1, 1, 2, 6, 24]
    return list(rows)


FACTORS = [
    ([1e200, 1e200, 1e-200], "d"),
    ([1e-170, 1e-170, 0, 1e170, 1e170], "d"),
    ([3], "d"),
    ([0, 0, 0, 0, 0], "d"),
    ([2, 0, -3, 0, 5, 0, 7], "d"),
    ([1e-200, 1e-200], "d"),
    ([1e-200] * 4, "d"),
    ([1e200, 1e200, 0, 0], "d"),
    ([1e-200, 1e-200, 1e200, 1e200], "d"),
    ([1e30, 1e30, 1e-30, 1e-30], "f"),
    ([1e-30] * 12 + [1e30] * 12, "f"),
    ([1e30] * 12 + [0], "f"),
    ([300, 300, 0.002, 0.002], "e"),
]
PRODUCT_DEPTHS = [("eager", 5), pytest.param("compiled", 3, marks=pytest.mark.slow)]


@pytest.mark.parametrize(("mode", "orders"), PRODUCT_DEPTHS)
@pytest.mark.parametrize(("values", "dtype"), FACTORS)
def test_products_with_zeros_and_out_of_range_parts(values, dtype, mode, orders):
    x = np.array(values, dtype)
    exact = np.array([*map(mp.mpf, x.tolist())])
    usual = np.ones_like(x)  # products that leave float64 and return are a rare case, run eagerly
    last = [exact.prod(), *product_derivatives(exact, [len(x)])]
    assert_orders(all_orders(F.prod, x, mode, orders, usual), last, dtype)
    assert_orders(all_orders(lambda x: F.cumprod(x)[-1], x, mode, orders, usual), last, dtype)
    every = [exact.cumprod(), *product_derivatives(exact, range(len(x) + 1))]
    assert_orders(all_orders(F.cumprod, x, mode, orders, usual), every, dtype)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_a_long_product_that_leaves_the_range_and_returns(mode):
    x = np.repeat([2.0, 0.5], 5000)
    value, slopes = all_orders(F.prod, x, mode, 1)
    assert value == 1
    np.testing.assert_allclose(slopes, 1 / x, 1e-12)


def test_zero_times_a_true_infinity_is_nan():
    x = np.array([2, 0, 3, inf, 1])
    np.testing.assert_array_equal(F.cumprod(x).array, [2, 0, 0, np.nan, np.nan])
    assert np.isnan(F.prod(x).array) and np.isnan(F.prod(np.array([0, np.nan])).array)
    assert F.prod(np.array([-2, inf])).array == -inf


@pytest.mark.parametrize(("mode", "orders"), DEPTHS)
@pytest.mark.parametrize(
    ("function", "x", "value", "slopes"),
    [
        (F.logsumexp, [-inf, -inf], -inf, [0, 0]),
        (F.logsumexp, [inf, 1, inf], inf, [0.5, 0, 0.5]),
        (F.logsumexp, [3e38, -3e38], 3e38, [1, 0]),
        (lambda x: F.logaddexp(*x), [-inf, -inf], -inf, [0, 0]),
        (lambda x: F.logaddexp(*x), [inf, inf], inf, [0.5, 0.5]),
        (lambda x: F.logaddexp(*x), [3e38, -3e38], 3e38, [1, 0]),
        (lambda x: F.softmax(x, 0)[0], [-inf, -inf], 0, [0, 0]),
        (lambda x: F.exp(F.log_softmax(x, 0))[0], [-inf, -inf], 0, [0, 0]),
        (
            lambda x: F.sigmoid_cross_entropy(x, np.array([1, 0, -1])),
            [inf, -inf, np.nan],
            0,
            [0] * 3,
        ),
        (F.silu, [-inf, inf], [0, inf], [0, 1]),
        (F.gelu, [-inf, inf], [0, inf], [0, 1]),
        (lambda x: F.gelu(x, "tanh"), [-inf, inf], [0, inf], [0, 1]),
        (F.elu, [-inf, inf], [-1, inf], [0, 1]),
        (F.log_sigmoid, [-inf, inf], [-inf, 0], [1, 0]),
        (F.erf, [-inf, inf], [-1, 1], [0, 0]),
        (F.erfc, [-inf, inf], [2, 0], [0, 0]),
        (F.ndtr, [-inf, inf], [0, 1], [0, 0]),
        (F.log_ndtr, [inf], [0], [0]),
        (F.erfcx, [inf], [0], [0]),
        (lambda x: F.arctan2(*x), [1, inf], 0, [0, 0]),
    ],
)
def test_masks_and_limits_have_a_constant_slope(function, x, value, slopes, mode, orders):
    found = all_orders(function, np.float32(x), mode, orders)
    assert_orders(found, [value, slopes, *[np.zeros(len(x))] * 4], "f")


@pytest.mark.parametrize(
    "function",
    [
        F.silu,
        F.gelu,
        F.log_sigmoid,
        F.erf,
        F.erfc,
        F.erfcx,
        F.ndtr,
        F.log_ndtr,
        F.logsumexp,
        F.prod,
    ],
)
def test_nan_shows_in_the_value_and_the_gradient(function):
    with np.errstate(invalid="ignore"):
        assert all(
            np.isnan(y).any() for y in all_orders(function, np.array([np.nan, 1]), "eager", 1)
        )


def test_the_angle_of_the_origin_has_no_slope():
    with np.errstate(invalid="ignore"):
        value, slopes = all_orders(lambda x: F.arctan2(*x), np.zeros(2), "eager", 1)
    assert value == 0 and np.isnan(slopes).all()


def test_many_tied_terms_share_a_log_sum_equally():
    value, slopes = all_orders(F.logsumexp, np.zeros(10**5, np.float32), "eager", 1)
    assert value == pytest.approx(math.log(10**5))
    np.testing.assert_allclose(slopes, 1e-5, 1e-6)


def test_a_mean_keeps_subnormal_numbers():
    assert F.mean(np.full(1000, 5e-324)).array == 5e-324


def test_a_float16_running_sum_does_not_stall():
    value, slopes = all_orders(F.cumsum, np.ones(4096, np.float16), "eager", 1)
    assert value[-1] == slopes[0] == 4096

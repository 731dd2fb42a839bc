"""Smooth functions of `absolute` and `norm` in which the kinks of separate terms cancel.

The oracle is mpmath, along a line. On one side of a kink a norm is a smooth function of the line's
parameter, and a function that is smooth through the kink has the derivatives of that side.
"""

import functools
import types

import mpmath
import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from catenary import func
from tests.functions.table import MODES, run

POINT, DIRECTION = np.array([0.0, 0.0, 0.5]), np.array([1.0, 2.0, -0.75])
MPMATH = types.SimpleNamespace(
    **{name: getattr(mpmath, name) for name in ("exp", "sin", "cos", "tanh", "sqrt", "log1p")},
    sigmoid=mpmath.sigmoid,
    arctan2=mpmath.atan2,
    logaddexp=lambda a, b: mpmath.log(mpmath.exp(a) + mpmath.exp(b)),
)

#: Functions of two norms `r` and `q` that vanish together, and of a number `w` that does not.
SMOOTH = {
    "matern": lambda m, r, q, w: (1 + r / w) * m.exp(-r / w) - (r / w) ** 3 / 3 + (r / w) ** 5 / 30,
    "doubled": lambda m, r, q, w: (r + r) ** 2,
    "difference_of_squares": lambda m, r, q, w: (w + r) * (w - r),
    "two_exponentials": lambda m, r, q, w: m.exp(w * r) + m.exp(-w * r),
    "odd_times_odd": lambda m, r, q, w: m.sin(r) * m.tanh(r * w),
    "even_of_odd": lambda m, r, q, w: m.cos(m.sin(r) + r**3),
    "sigmoids": lambda m, r, q, w: m.sigmoid(r) * m.sigmoid(-r),
    "quotients": lambda m, r, q, w: w / (w + r) + w / (w - r),
    "logarithms": lambda m, r, q, w: m.log1p(r) + m.log1p(-r),
    "learnt_exponent": lambda m, r, q, w: (1 + r) ** w * (1 - r) ** w,
    "angle": lambda m, r, q, w: m.arctan2(r, w) ** 2,
    "both_arguments": lambda m, r, q, w: m.logaddexp(r, -r),
    "two_norms": lambda m, r, q, w: (r + q) ** 2 * (r - q) ** 2 + (r * q) ** 2,
    "product_of_cosines": lambda m, r, q, w: m.cos(r + w * q) + m.cos(r - w * q),
    "cosine_of_a_product": lambda m, r, q, w: m.cos(r * q + r) + m.cos(r * q - r),
}


def composed(name):
    return lambda x: SMOOTH[name](F, F.norm(x[:2]), abs(F.sin(x[0] + x[1])), x[2])


def exact(name, order):
    def along(t):
        x = [mpmath.mpf(p) + t * mpmath.mpf(d) for p, d in zip(POINT, DIRECTION, strict=True)]
        return SMOOTH[name](MPMATH, t * mpmath.sqrt(5), mpmath.sin(x[0] + x[1]), x[2])

    with mpmath.workdps(40):
        return [float(d) for d in mpmath.diffs(along, 0, order)]


def taylor(f, order):
    return lambda x: func.derivatives(f, x, order, DIRECTION)


def reverse(f, order):
    def derivatives(array):
        ys = [f(x := ct.Variable(array))]
        for k in range(order):
            (g,) = ct.grad([ys[-1]], [x], enable_double_backprop=k + 1 < order)
            ys.append(F.sum(g * DIRECTION))
        return ys

    return derivatives


def assert_close(found, expected):
    np.testing.assert_allclose([y.item() for y in found], expected, 1e-9, 1e-9)


@pytest.mark.parametrize("order", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", [taylor, reverse])
@pytest.mark.parametrize("name", SMOOTH)
def test_against_mpmath(name, method, order):
    assert_close(method(composed(name), order)(POINT), exact(name, order))


@pytest.mark.parametrize(
    "name", ["two_exponentials", pytest.param("two_norms", marks=pytest.mark.slow)]
)
def test_order_six(name):
    assert_close(taylor(composed(name), 6)(POINT), exact(name, 6))


@pytest.mark.slow
@pytest.mark.parametrize("warm_up", [POINT + 0.1, POINT * 1.25])
@pytest.mark.parametrize("name", ["matern", "quotients", "two_norms"])
def test_compiled_with_or_without_a_zero_in_the_trace(name, warm_up):
    assert_close(run("compiled", reverse(composed(name), 2), [warm_up], [POINT]), exact(name, 2))


def matern(r):
    return (1 + r) * F.exp(-r)


def scaled_matern(r, scale):
    return matern(r * scale)


def mapped_twice(f):
    return func.vmap(func.vmap(f))


#: Functions of a matrix with one row of zeros, and the multiple of the identity that is their
#: Hessian by that row.
ARRAYS = {
    "matern": (lambda x: matern(F.norm(x, 1)), -1),
    "computed_twice": (lambda x: (1 + F.norm(x, 1)) * F.exp(-F.norm(x, 1)), -1),
    "inside_vmap": (func.vmap(lambda row: matern(F.norm(row))), -1),
    "after_vmap": (lambda x: matern(func.vmap(F.norm)(x)), -1),
    "before_vmap": (lambda x: func.vmap(matern)(F.norm(x, 1)), -1),
    "two_vmaps": (mapped_twice(lambda x: matern(abs(x))), -1),
    "before_two_vmaps": (lambda x: mapped_twice(matern)(abs(x)), -1),
    "shared_in_vmap": (
        lambda x: func.vmap(functools.partial(scaled_matern, F.norm(x[0])))(x[1]),
        -5,
    ),
    "forgotten": (lambda x: F.forget(lambda x: matern(F.norm(x, 1)), x), -1),
    "clipped": (lambda x: F.clip(F.norm(x, 1), 0, 5) ** 2, 2),
    "clipped_away": (lambda x: F.clip(-F.norm(x, 1), 0, 5) ** 2, 0),
    "relu": (lambda x: F.relu(1 - (r := F.norm(x, 1))) * (1 + r) + F.relu(r - 1) ** 2, -2),
    "clipped_at_one": (lambda x: (F.clip(1 + abs(x) / 1024, 0, 1) - 1) ** 2, 0),
    "absolute_error": (lambda x: F.absolute_error(x, np.zeros((2, 2))) ** 2, 2),
    "larger_multiple": (lambda x: F.maximum(abs(x), 2 * abs(x)) ** 2, 8),
    "nearest": (lambda x: F.min(F.norm(x[:, None] - np.array([[0.0], [4.0]]), 2), 1) ** 2, 2),
    "huber": (lambda x: F.huber_loss(F.norm(x, 1, keepdims=True), np.zeros((2, 1)), 1.0), 1),
    "sum_of_one": (lambda x: F.sum(F.norm(x, 1, keepdims=True), 1) ** 2, 2),
    "mean_of_multiples": (lambda x: F.mean(F.norm(x, 1, True) * np.array([1, 5]), 1) ** 2, 18),
    "layer": (lambda x: F.cos(F.linear(F.norm(x, 1, True), np.array([[1.0], [2.0]]))), -5),
    "norm_of_norms": (lambda x: F.norm(F.norm(x, 1)) * 5**0.5, 1),
    "logsumexp": (lambda x: F.logsumexp(F.stack([r := F.norm(x[0]), -r])), 1),
    "prod": (lambda x: F.prod(F.stack([r := F.norm(x[0]), 3 * r])), 6),
    "masked": (lambda x: F.exp(F.where(x.array == 0, abs(x), -np.inf)) * (1 - abs(x)), -1),
}
MATRIX = np.array([[0.0, 0.0], [1.0, 2.0]])


@pytest.mark.parametrize("mode", [MODES[0], pytest.param(MODES[1], marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ARRAYS)
def test_through_other_functions(name, mode):
    f, curvature = ARRAYS[name]
    hessian = run(mode, func.hessian(lambda x: F.sum(f(x))), [MATRIX * 1.5], [MATRIX])
    np.testing.assert_allclose(hessian.array[0, :, 0], curvature * np.eye(2), atol=1e-12)
    assert np.isfinite(hessian.array).all()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "laplacian",
    [
        func.laplacian,
        lambda f: lambda x: F.sum(F.diagonal(func.hessian(f)(x))),
        lambda f: lambda x: F.sum(F.diagonal(func.jacobian(func.jacobian(f))(x))),
    ],
)
def test_the_laplacian_of_a_kernel_at_its_centre(laplacian, dtype):
    each, x = laplacian(lambda x: matern(F.norm(x))), MATRIX[::-1].astype(dtype)
    r = 5**0.5
    expected = [(r - 2) * np.exp(-r), -2]
    np.testing.assert_allclose([each(row).item() for row in x], expected, atol=3e-3)
    np.testing.assert_allclose(func.vmap(each)(x).array, expected, atol=3e-3)


def test_a_graph_may_be_extended_and_differentiated_again():
    r = abs(x := ct.Variable(np.zeros(())))
    decay = F.exp(-r)
    for y, curvature in (r * r, 2), (decay * (1 + r), -1), (decay * decay * (1 + 2 * r), -4):
        for _ in range(2):
            slopes = ct.grad([y], [x], enable_double_backprop=True)
            assert [slopes[0].item(), ct.grad(slopes, [x])[0].item()] == [0, curvature]


def test_many_norms_in_both_arguments():
    def f(x):
        total = F.add(*[abs(element) for element in x])
        return F.logaddexp(total, -total)

    np.testing.assert_allclose(func.hessian(f)(np.zeros(5)).array, np.eye(5), atol=1e-12)


@pytest.mark.slow
def test_the_work_for_a_chain_of_norms_grows_with_its_length():
    def applied(length):
        seen, h = [], (x := ct.Variable(np.zeros(1)))
        for _ in range(length):
            h = abs(F.tanh(h) * 0.9)
        with logging_hook(seen):
            slopes = ct.grad([h**2], [x], enable_double_backprop=True)
        assert ct.grad(slopes, [x])[0].item() == pytest.approx(2 * 0.81**length)
        return len(seen)

    assert applied(24) < 3 * applied(12)


def logging_hook(seen):
    return type("Log", (ct.FunctionHook,), {"forward_preprocess": lambda *a: seen.append(a[1])})()


@pytest.mark.parametrize("method", [taylor, reverse])
def test_a_fractional_power_is_flat_below_its_exponent(method):
    assert_close(method(lambda x: 3 * abs(2 * x[0]) ** 4.5, 4)(POINT), [0] * 5)


def test_where_no_derivative_exists_the_odd_part_adds_nothing():
    slopes = func.derivatives(lambda x: F.exp(abs(x)), 0.0, 4)
    assert [y.item() for y in slopes] == [1, 0, 1, 0, 1]


def test_first_derivatives_apply_no_extra_function():
    def labels(array):
        seen = []
        with logging_hook(seen):
            F.sum(matern(abs(ct.Variable(array)))).backward()
        return [function.label for function in seen if function.label != "Kink"]

    assert labels(np.zeros(2)) == labels(np.ones(2))

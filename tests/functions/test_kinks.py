"""Even powers of `absolute` and `norm` have the derivatives of the polynomials that they are."""

import tracemalloc

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from catenary import func
from tests.functions.table import MODES, run

EXPONENTS = np.array([[2.0, 4.0], [2.0, 2.0]])
CENTRES = np.array([[0.0, 0.0], [1.0, 0.5]])


def squares(x, axis=None):
    return F.sum(x * x, axis)


#: A function of a 2 by 2 matrix, and the same without a kink.
PAIRS = {
    "norm": (lambda x: F.norm(x) ** 2, squares),
    "fourth_power": (lambda x: F.norm(x) ** 4.0, lambda x: squares(x) ** 2),
    "square": (lambda x: F.square(F.norm(x, 1)), lambda x: squares(x, 1)),
    "numpy": (lambda x: np.power(np.linalg.norm(x, axis=0), 2), lambda x: squares(x, 0)),
    "absolute": (lambda x: F.absolute(x) ** 2, lambda x: x * x),
    "builtin_abs": (lambda x: abs(x) ** 4, lambda x: x**4),
    "product": (lambda x: 0.5 * F.norm(x, 1) * F.norm(x, 1), lambda x: 0.5 * squares(x, 1)),
    "opposite_signs": (lambda x: -abs(x) * abs(x), lambda x: -x * x),
    "odd_times_odd": (lambda x: abs(x) ** 3 * abs(x), lambda x: x**4),
    "even_times_two_odd": (lambda x: abs(x) ** 2 * abs(x) * abs(x), lambda x: x**4),
    "square_of_a_square": (lambda x: (F.norm(x, 1) ** 2) ** 2, lambda x: squares(x, 1) ** 2),
    "gaussian_kernel": (
        lambda x: F.exp(-((F.norm(x, 1) / (2 + x[1, 1])) ** 2)),
        lambda x: F.exp(-squares(x, 1) / (2 + x[1, 1]) ** 2),
    ),
    "broadcast": (
        lambda x: (F.norm(x, 1, keepdims=True) * np.array([1.0, 3.0])) ** 2,
        lambda x: squares(x, 1)[:, None] * np.array([1.0, 9.0]),
    ),
    "two_bases": (
        lambda x: (abs(x[1]) * abs(x[0])) ** 2,
        lambda x: (x[1] * x[0]) ** 2,
    ),
    "indexed": (lambda x: abs(x)[0, 1] * abs(x)[0, 1], lambda x: x[0, 1] ** 2),
    "different_elements": (
        lambda x: (abs(x)[0, 1] * abs(x)[1, 1]) ** 2,
        lambda x: F.prod(x[:, 1]) ** 2,
    ),
    "stacked": (
        lambda x: F.stack([F.norm(x[0]), x[1, 1], F.norm(x[:, 0])]) ** 2,
        lambda x: F.stack([squares(x[0]), x[1, 1] ** 2, squares(x[:, 0])]),
    ),
    "iterated": (lambda x: F.add(*[n**2 for n in F.norm(x, 1)]), squares),
    "selected": (
        lambda x: F.where(np.array([True, False]), abs(x), 0) ** 2,
        lambda x: F.where(np.array([True, False]), x * x, 0),
    ),
    "tree": (
        lambda x: ct.full_norm([x[0], {"b": x[0, 1]}]) ** 2,
        lambda x: squares(x[0]) + x[0, 1] ** 2,
    ),
    "mapped": (lambda x: func.vmap(F.norm)(x) ** 2, lambda x: squares(x, 1)),
    "inside_vmap": (func.vmap(lambda row: F.norm(row) ** 2), lambda x: squares(x, 1)),
    "less_zero": (lambda x: (0 - (F.norm(x, 1) + 0.0)) ** 2, lambda x: squares(x, 1)),
    "squared_error": (
        lambda x: F.mean_squared_error(F.norm(x, 1), np.array([0.0, 0.0])),
        lambda x: squares(x) / 2,
    ),
    "sum_of_squares": (lambda x: F.batch_l2_norm_squared(abs(x)), lambda x: squares(x, 1)),
    "into_vmap": (lambda x: func.vmap(F.square)(abs(x)), lambda x: x * x),
    "computed_twice": (
        lambda x: 0.5 * F.norm(F.sin(x) * 2 - CENTRES, 1) * F.norm(F.sin(x) * 2 - CENTRES, 1),
        lambda x: 0.5 * squares(F.sin(x) * 2 - CENTRES, 1),
    ),
    "indexed_twice": (lambda x: abs(x - CENTRES)[0] * abs(x - CENTRES)[0], lambda x: x[0] ** 2),
    "computed_four_times": (
        lambda x: abs(x * 2) * abs(x * 2) * abs(x * 2) * abs(x * 2),
        lambda x: 16 * x**4,
    ),
    "square_of_computed_twice": (lambda x: (abs(x * 2) * abs(x * 2)) ** 2, lambda x: 16 * x**4),
    "computed_twice_in_vmap": (
        func.vmap(lambda row: F.norm(row * 3) * F.norm(row * 3)),
        lambda x: 9 * squares(x, 1),
    ),
    "norm_of_absolute": (lambda x: F.norm(abs(x), 1) ** 2, lambda x: squares(x, 1)),
    "norm_of_a_norm": (lambda x: F.norm(F.norm(x[:1], 1)) ** 2, lambda x: squares(x[0])),
    "dot": (lambda x: abs(x[0]) @ (abs(x[0]) * x[1]), lambda x: F.sum(x[0] ** 2 * x[1])),
    "numpy_dot": (lambda x: np.dot(F.norm(x, 1), F.norm(x, 1)), squares),
    "einsum": (lambda x: F.einsum("ij,ij->j", abs(x), abs(x)), lambda x: squares(x, 0)),
    "einsum_of_three": (
        lambda x: F.einsum("ij,j,ij", abs(x), x[1], abs(x)),
        lambda x: F.sum(x * x * x[1]),
    ),
    "tensordot": (lambda x: F.tensordot(abs(x), abs(x)), squares),
    "cosine": (lambda x: F.cos(abs(x) * x[1]), lambda x: F.cos(x * x[1])),
    "cosh": (lambda x: np.cosh(2 * F.norm(x[:, :1], 1)), lambda x: F.cosh(2 * x[:, 0])),
    "cosine_of_a_norm": (
        lambda x: F.cos(F.norm(x[0])),
        lambda x: 1 - squares(x[0]) / 2 + squares(x[0]) ** 2 / 24,
    ),
    "array_exponent": (lambda x: abs(x) ** EXPONENTS, lambda x: x**EXPONENTS),
}


def orders(f, x):
    """The Hessian by reverse mode, and four orders along a line by Taylor mode."""
    direction = np.array([[1.0, -2.0], [0.5, 3.0]])
    return [func.hessian(lambda x: F.sum(f(x)))(x), *func.derivatives(f, x, 4, direction)]


@pytest.mark.parametrize("mode", [MODES[0], pytest.param(MODES[1], marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PAIRS)
def test_where_some_bases_are_zero(mode, name):
    f, polynomial = PAIRS[name]
    x = np.array([[0.0, 0.0], [-1.5, 2.0]])
    found = run(mode, lambda x: orders(f, x), [x * 1.5], [x])
    for got, want in zip(found, orders(polynomial, x), strict=True):
        np.testing.assert_allclose(got.array, want.array, 1e-11, 1e-11)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_hessian_of_a_squared_norm_at_zero(mode, dtype):
    hessian, x = func.hessian(lambda x: F.norm(x) ** 2), np.zeros(2, dtype)
    for warm_up in x + 1, x:
        assert run(mode, hessian, [warm_up], [x]).array.tolist() == [[2, 0], [0, 2]]


@pytest.mark.parametrize("name", ["norm", "fourth_power", "tree", "gaussian_kernel"])
def test_where_all_are_zero(name):
    f, polynomial = PAIRS[name]
    x = np.zeros((2, 2))
    for got, want in zip(orders(f, x), orders(polynomial, x), strict=True):
        np.testing.assert_allclose(got.array, want.array, 1e-11, 1e-11)


def test_an_odd_power_keeps_the_convention():
    slopes = func.derivatives(lambda x: abs(x) ** 3, 0.0, 3)
    assert [y.item() for y in slopes] == [0, 0, 0, 0]


def test_a_scale_whose_square_overflows_changes_no_value():
    x = ct.Variable(np.float32([0, 1e-30]))
    assert ((abs(x) * 1e30) ** 2).array.tolist() == pytest.approx([0, 1])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize(
    ("dtype", "width", "n", "seed"), [("e", 0.003, 2, 1), ("e", 0.1, 2, 1024), ("f", 0.01, 20, 1)]
)
def test_a_curvature_that_overflows_leaves_the_slope(mode, is_recorded, dtype, width, n, seed):
    def slopes(array):
        x, w = ct.Variable(array), ct.Variable(array * 0 + width)
        y = F.sum((abs(x) / w) ** n)
        return ct.grad([y], [x, w], enable_double_backprop=is_recorded, loss_scale=seed)

    point = np.array([0, 0.01], dtype)
    with np.errstate(over="ignore"):
        by_x, by_width = run(mode, slopes, [point], [point])
    slope = seed * n * (0.01 / width) ** (n - 1) / width
    assert by_x.array.tolist() == pytest.approx([0, slope], rel=0.01)
    assert by_width.array.tolist() == pytest.approx([0, -slope * 0.01 / width], rel=0.01)


@pytest.mark.parametrize("zero", [0, -0.0, np.zeros(1), -np.zeros(1)])
@pytest.mark.parametrize(
    "f", [lambda r, z: z - r, lambda r, z: -r + z, lambda r, z: -r - z, lambda r, z: r + z]
)
def test_adding_zero_to_a_base_gives_numpys_signs_in_new_memory(f, zero):
    base = abs(x := ct.Variable(np.zeros(1)))
    y = f(base, zero)
    assert np.signbit(y.array) == np.signbit(f(base.array, zero))
    assert not np.shares_memory(y.array, base.array) and curvature(y**2, x) == 2


def curvature(y, x):
    return ct.grad(ct.grad([y], [x], enable_double_backprop=True), [x])[0].item()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("other", [lambda x, y: x - 1.0, lambda x, y: y - 0.0])
def test_bases_that_only_look_alike_are_not_one(mode, other):
    def step(a, b):
        x, y = ct.Variable(a), ct.Variable(b)
        product = abs(x - 0.0) * abs(other(x, y))
        return ct.grad(ct.grad([product], [x], enable_double_backprop=True), [x])[0]

    assert run(mode, step, [np.full(1, 3.0), np.ones(1)], [np.zeros(1), np.zeros(1)]).item() == 0


def test_a_scale_that_changes_before_the_power_is_taken():
    x, buffer, w = ct.Variable(np.zeros(1)), np.array([3.0]), ct.Parameter(np.array([2.0]))
    scaled = abs(x) * buffer * w
    buffer[...] = 7
    w.copydata(w * 5)
    assert curvature(scaled**2, x) == 2 * 6**2


def test_a_base_that_has_been_unchained_is_a_constant():
    base = abs(x := ct.Variable(np.zeros(1)))
    assert curvature(base**2, x) == 2
    base.unchain()
    assert curvature(base**2 + x**3, x) == 0


def test_long_chains_of_products():
    base = scaled = power = abs(x := ct.Variable(np.zeros(1)))
    for _ in range(2000):
        scaled = scaled * 1.0
    for _ in range(200):
        power = power * base
    assert curvature(scaled**2 + power, x) == 2


def test_truncated_backpropagation_frees_a_base():
    h, w = abs(ct.Variable(np.zeros(10000))), ct.Parameter(np.ones(10000))
    tracemalloc.start()
    try:
        for _ in range(100):
            h = h * F.sigmoid(w)
            F.square(h)
            h.unchain_backward()
        assert tracemalloc.get_traced_memory()[0] < 20 * h.array.nbytes
    finally:
        tracemalloc.stop()

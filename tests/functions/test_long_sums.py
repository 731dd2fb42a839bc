import math

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from tests.functions.long_sums import CASES, TOLERANCES, check

N = 100_300
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES)
single_and_double = pytest.mark.parametrize("dtype", ["float32", "float64"])


def natively(function, *arrays):
    step = ct.compile(function)
    results = [step(*arrays) for _ in range(4)]
    assert step.compilations == 1
    assert "call" not in step.graph()
    np.testing.assert_allclose(results[0].array, results[-1].array, 2e-3)
    return results[-1]


def eagerly(function, *arrays):
    return function(*arrays)


each_mode = pytest.mark.parametrize("run", [eagerly, natively])


@each_case
@each_dtype
def test_eagerly(case, dtype):
    check(case, N, dtype)


@each_case
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_compiled(case, dtype):
    check(case, N, dtype, natively)


@each_case
def test_while_a_step_is_traced(case):
    check(case, N, "float32", lambda function, x: ct.compile(function)(x))


@each_case
def test_under_vmap(case):
    check(case, N, "float32", lambda f, x: ct.func.vmap(lambda x: f(x.array))(np.stack([x, x])))


@pytest.mark.parametrize("name", ["middle axis", "cumsum", "small embedding", "large embedding"])
def test_compiled_in_float64(name):
    check(CASES[name], N, "float64", natively)


def test_a_compiled_product_of_millions_of_terms():
    check(CASES["stack of products"], 2**22 + 3, "float32", natively)


@single_and_double
@each_mode
def test_the_gradient_of_a_weight_that_many_examples_share(dtype, run):
    def gradient(x, ids):
        W = ct.Variable(ct.backend.get_array_module(x).ones((2, 1), dtype))
        losses = ct.func.vmap(lambda x, i: F.sum(F.embed_id(i, W) * x) + W[0, 0] * x)(x, ids)
        return ct.grad([F.sum(losses)], [W])[0]

    tenths = np.full(N, 0.1, dtype)
    found = run(gradient, tenths, np.ones((N, 1), "i")).array
    np.testing.assert_allclose(found, N * float(tenths[0]), TOLERANCES[dtype])


@single_and_double
def test_any_axes_and_strides_give_the_exact_sum_to_rounding(dtype):
    rng = np.random.default_rng(0)
    for _ in range(40):
        shape = rng.permutation([rng.integers(1, 9000), *rng.integers(1, 5, 2)])
        x = rng.normal(size=shape).astype(dtype).transpose(rng.permutation(3))
        x = x[tuple(slice(None, None, rng.choice([1, 1, -1, 2])) for _ in range(3))]
        axes = tuple(rng.permutation(3)[: rng.integers(1, 4)].tolist())
        lines = np.moveaxis(x, axes, range(len(axes)))
        exact = np.apply_along_axis(math.fsum, 0, lines.reshape(-1, *lines.shape[len(axes) :]))
        error = abs(F.sum(x, axes).array - exact) / abs(x).sum(axes)
        assert error.max() < 4 * np.finfo(dtype).eps


@pytest.mark.parametrize(("rows", "terms", "columns"), [(1, 2049, 1), (3, 9001, 2), (20, 6007, 30)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_in_blocks_counts_each_term_once(rows, terms, columns, transposed):
    a, b = np.random.randint(-9, 9, (2, rows, terms)), np.random.randint(-9, 9, (terms, columns))
    left = a.swapaxes(1, 2).astype("f", order="C") if transposed else a.astype("f")
    np.testing.assert_array_equal(F.matmul(left, b.astype("f"), transposed).array, a @ b)


@single_and_double
@each_mode
@pytest.mark.parametrize("height", [7, 50_000])
def test_a_scatter_sends_each_value_to_its_own_row(dtype, run, height):
    ids = np.random.choice([0, 0, 0, 2, -1, -3], 12_000).astype("i")
    values, table = np.random.randint(-9, 9, (len(ids), 2)), np.random.randint(9, size=(height, 2))
    found = run(F.scatter_add, table.astype(dtype), ids, values.astype(dtype)).array
    np.add.at(table, ids, values)
    np.testing.assert_array_equal(found, table)


@single_and_double
@each_mode
@pytest.mark.parametrize("name", ["first axis", "cumsum", "small embedding", "large embedding"])
def test_infinity_and_nan_stay_what_they_are_and_in_their_own_sum(dtype, run, name):
    x = np.ones((20_000, 3), dtype)
    x[5, 1:] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        found = run(CASES[name].function, x).array
    np.testing.assert_array_equal(found, [len(x), np.inf, np.nan])


@each_mode
def test_thousands_of_windows_over_one_element(run):
    n, tenth = 2500, float(np.float32(0.1))
    y = run(lambda x: F.unpooling_1d(x, n, 1), np.full((1, 1, n), tenth, "f")).array
    np.testing.assert_allclose(y[0, 0, n - 1], n * tenth, 1e-6)


@each_mode
def test_a_long_softmax_keeps_confident_and_masked_rows_exact(run):
    def value_and_gradient(x):
        x = ct.Variable(x)
        y = F.log_softmax(x)[:, 0]
        return F.stack([y, ct.grad([F.sum(y[:2])], [x])[0][:, 0], F.softmax(x)[:, 0]])

    n = 20_000
    x = np.zeros((3, n), "f")
    x[0, 0], x[1, 2:], x[2] = 40, -np.inf, -np.inf
    rest = (n - 1) * math.exp(-40)
    expected = [[-rest, -math.log(2), -np.inf], [rest, 0.5, 0], [1, 0.5, 0]]
    np.testing.assert_allclose(run(value_and_gradient, x).array, expected, 1e-5)


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
def test_a_long_softmax_has_derivatives_of_higher_orders(function):
    # Along this direction the first probability is the sigmoid of a shifted argument.
    n = 20_000
    direction = np.eye(1, n)
    found = ct.func.derivatives(lambda t: function(t * direction)[0, 0], np.array(0.5), 3)
    logistic = F.sigmoid if function is F.softmax else F.log_sigmoid
    expected = ct.func.derivatives(lambda t: logistic(t - math.log(n - 1)), np.array(0.5), 3)
    np.testing.assert_allclose([y.item() for y in found], [y.item() for y in expected], 1e-10)


@single_and_double
@pytest.mark.parametrize(("examples", "positions"), [(2, N), (3 * N, 1)])
def test_clipped_gradients_of_long_examples_and_of_many(dtype, examples, positions):
    with ct.using_config("dtype", np.dtype(dtype)):
        model = ct.Chain(embed=L.EmbedID(2, 2), linear=L.Linear(2, 2))
    ids, x = np.ones((examples, positions), "i"), np.full((examples, positions, 2), 0.1, dtype)

    def loss(ids, x):
        return F.sum((model.embed(ids) + model.linear(x * 0 + 1, n_batch_axes=2)) * x)

    optimizer = ct.privacy.PrivateOptimizer(
        ct.optimizers.SGD().setup(model),
        max_norm=0.125,
        noise_multiplier=0,
        batch_size=examples,
        dataset_size=examples,
    )
    optimizer.update(loss, ids, x)
    for gradient in model.embed.W.grad[1], model.linear.W.grad, model.linear.b.grad:
        np.testing.assert_allclose(gradient, 0.125 / 8**0.5, TOLERANCES[dtype])


@pytest.mark.parametrize(("dtype", "count"), [("float16", 3001), ("float32", 10001)])
def test_adding_many_arrays(dtype, count):
    x = ct.Variable(np.array([0.1], dtype))
    total = F.add(x, *[x.array] * (count - 2), 0.1)
    assert total.dtype == dtype
    assert total.item() == pytest.approx(count * x.item(), rel=4 * float(np.finfo(dtype).eps))

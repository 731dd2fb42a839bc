"""What is exactly zero in eager code, since equal values cancel, is so in native code too."""

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.ir.interpreter import interpret
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.passes.cancellation import cancelling_sums
from catenary._src.compiler.passes.products import join_products
from catenary._src.compiler.passes.sums import reuse_sums
from tests.compiler.ir.nodes import given


def gradient(loss_of, x):
    x = ct.Variable(x)
    return ct.grad([F.sum(loss_of(x))], [x])[0].array


def check_zeros(case, *arrays):
    """It gives zeros, and may give other work to plan around as a second result."""
    native = ct.compile(case)
    for result in case(*arrays), [native(*arrays) for _ in range(3)][-1]:
        np.testing.assert_array_equal(result[0] if isinstance(result, tuple) else result, 0)
    assert native.compilations == 1


#: `b` equals `a`, and `c` is `a * a`.
ELEMENTWISE = {
    "root of squares": lambda a, b, c, two: np.sqrt(a**2 - b**2),
    "product passed in": lambda a, b, c, two: a * b - c,
    "product stored by another kernel": lambda a, b, c, two: (a * 0.3).T - b.T * 0.3,
    "large products": lambda a, b, c, two: (a * 1e20) * 1e10 + (b * -1e20) * 1e10,
    "quotient": lambda a, b, c, two: c / 3 - a * b / 3,
    "exponent passed in": lambda a, b, c, two: a**two - c,
    "cube whose exponent is passed in": lambda a, b, c, two: a ** (two + 1) - b**3,
    "fourth power whose exponent is passed in": lambda a, b, c, two: a ** (two * 2) - b**4,
    "reciprocal by a power": lambda a, b, c, two: a ** (1 - two) - 1 / b,
    "sum of differences": lambda a, b, c, two: (a * a - b * b).sum(),
    "gradient of a norm": lambda a, b, c, two: gradient(lambda v: F.norm(v * 0.3 - b * 0.3), a),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_equal_products_cancel(name, dtype):
    a = np.random.default_rng(0).normal(size=(37, 21)).astype(dtype)
    check_zeros(ELEMENTWISE[name], a, a.copy(), a * a, 2.0)


#: Besides, `V` is `-W`.
SUMS = {
    "one side is tiled with more work": lambda a, b, c, W, V: (
        (a * a).sum() - (b * b).sum(),
        np.tanh((a * a) @ W),
    ),
    "columns": lambda a, b, c, W, V: (
        np.sqrt((a * a).sum(0)) - np.sqrt(c.sum(0)),
        np.tanh((a * a) @ W),
    ),
    "expanded square": lambda a, b, c, W, V: (a * a).sum() + (b * b).sum() - 2 * (a * b).sum(),
    "products": lambda a, b, c, W, V: a @ W - b @ W,
    "sign in a weight": lambda a, b, c, W, V: a @ W + b @ V,
    "sign in a factor": lambda a, b, c, W, V: a.T @ c + b.T @ -c,
    "one side could be factored": lambda a, b, c, W, V: (
        (a @ W + c @ W) - (b @ W + (b * b) @ W),
        b @ W,
    ),
    "three terms": lambda a, b, c, W, V: (a @ W + b @ V + c @ W) - (b * b) @ W,
    "gradient of a twin network": lambda a, b, c, W, V: gradient(lambda W: a @ W - b @ W, W),
}


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize(("shape", "dtype"), [((3000, 20), "f4"), ((40, 2000), "f8")])
def test_equal_sums_cancel(name, shape, dtype):
    rng = np.random.default_rng(0)
    a, W = rng.normal(size=shape).astype(dtype), rng.normal(size=(shape[1], 20)).astype(dtype)
    check_zeros(SUMS[name], a, a.copy(), a * a, W, -W)


A, B, C, D, W = (given(i, (4, 4)) for i in range(5))


def add(*terms):
    return build.total(terms)


@pytest.mark.parametrize("merge", [join_products, reuse_sums])
def test_brackets_stay_when_products_are_taken_out_of_a_sum(merge):
    factors = D, build.apply(Op.ABSOLUTE, D)
    first, second = (build.matmul(x, W) for x in factors)
    graph = merge(Graph((add(A, first, add(B, C), second), add(*factors))))
    assert str(graph).count("matmul") == 1
    inputs = [np.full((4, 4), x, "f4") for x in (1, 1e9, -1e9, 0, 1)]
    np.testing.assert_array_equal(interpret(graph, inputs)[0], 1)


def test_sums_that_only_add_up_or_differ_in_their_formula_are_left_free():
    a, b = (build.reduce(Op.ADD, x, [1]) for x in (A, B))
    free = add(a, b), build.apply(Op.SUBTRACT, build.apply(Op.LOG, a), b)
    assert cancelling_sums(Graph(free)) == set()
    assert cancelling_sums(Graph((*free, build.apply(Op.LESS, a, b)))) == {a, b}


def test_a_sum_that_is_reached_by_many_paths_is_walked_once():
    y = build.matmul(A, W)
    for _ in range(200):
        half = build.apply(Op.MULTIPLY, y, 0.5)
        y = add(half, build.transpose(half))
    assert cancelling_sums(Graph((y,))) == set()

"""Compiled loops inside other loops and transforms, against the same program in plain Python."""

import functools
import itertools
import math
import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import catenary as ct
import catenary.functions as F
from catenary.func import grad, laplacian
from tests.transforms.test_control_flow import OURS, PYTHON, natively

RNG = np.random.default_rng(0)


def test_an_outer_product_in_a_branch_that_also_feeds_another_gradient():
    def slopes(loops, u, v, x):
        def product(w):
            return F.sum(F.tanh(x @ w))

        def loss(u, v):
            return loops.cond(x.sum() > 0, lambda: product(u * v), lambda: F.sum(u)) + loops.cond(
                x.sum() > 0, lambda: product(u + F.sin(v)), lambda: F.sum(v)
            )

        return grad(loss, argnums=(0, 1))(u, v)

    step = natively(lambda *args: slopes(OURS, *args))
    for sign in 1, -1, 1:
        args = *RNG.normal(size=(2, 6, 6)), sign * RNG.uniform(size=(2, 6))
        for found, expected in zip(step(*args), slopes(PYTHON, *args), strict=True):
            assert_allclose(found.array, expected.array)


@pytest.mark.parametrize("name", ["scan", "cond"])
def test_the_gradient_of_a_laplacian(name):
    def slope(loops, a, xs):
        def f(a):
            if name == "cond":
                return F.sum(loops.cond(xs.sum() > 0, F.sin, F.tanh, a * xs[0]))
            return F.sum(loops.scan(lambda h, x: (F.sin(h * a + x), None), np.ones(2), xs)[0])

        return grad(laplacian(f))(a)

    step = natively(lambda *args: slope(OURS, *args))
    for sign in 1, -1:
        args = RNG.normal(size=2), sign * RNG.uniform(size=(4, 2))
        assert_allclose(step(*args).array, slope(PYTHON, *args).array)


@pytest.mark.parametrize("is_in_branch", [False, True])
def test_a_while_loop_in_a_scan_has_room_for_max_steps_only_once(is_in_branch):
    most, width = 997, 3

    def slope(loops, w, xs):
        def settle(h, x, w):
            is_large = lambda h: abs(h.array).max() > 0.1  # noqa: E731
            return loops.while_loop(is_large, lambda h: F.sin(h * w), h + x, most)

        def loss(w):
            def body(h, x):
                if is_in_branch:
                    return loops.cond(x.array[0] > 0, settle, lambda h, x, w: h * w, h, x, w), None
                return settle(h, x, w), None

            return F.sum(loops.scan(body, np.zeros(width), ct.as_variable(xs))[0])

        return grad(loss)(w)

    step = ct.compile(lambda *args: slope(OURS, *args))
    for _ in range(3):
        args = RNG.uniform(0.3, 0.7, width), RNG.normal(size=(5, width))
        assert_allclose(step(*args).array, slope(PYTHON, *args).array)
    shapes = re.findall(r"\[([\d, ]+)\]", step.graph())
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) == most * width


def counting(values):
    def advance():
        values[0] += 1
        return values[0]

    return advance


@pytest.mark.parametrize(
    "make",
    [
        lambda: iter(range(9)).__next__,
        lambda: functools.partial(next, (i * i for i in range(9))),
        lambda: functools.partial(next, itertools.cycle([1, 2])),
        lambda: (rng := np.random.default_rng(0)) and (lambda: rng.normal()),
        lambda: counting(bytearray(1)),
        lambda: counting(np.array([0], object)),
    ],
    ids=["range", "generator", "cycle", "random", "bytes", "objects"],
)
def test_state_that_the_step_makes_advances_in_each_iteration(make):
    def sums(loops, xs):
        advance = make()
        return loops.scan(lambda h, x: (h + x * advance(), h), np.zeros(()), ct.as_variable(xs))[1]

    step = ct.compile(lambda xs: sums(OURS, xs))
    with pytest.warns(ct.CompileWarning, match="inside scan"):
        found = [(step(xs), xs) for xs in RNG.normal(size=(3, 5))]
    for ys, xs in found:
        assert_allclose(ys.array, sums(PYTHON, xs).array)


@pytest.mark.parametrize("cut", [ct.Variable.unchain, ct.Variable.unchain_backward])
def test_a_body_that_unchains_its_carry(cut):
    def slope(loops, xs):
        w = ct.Variable(np.array(0.7))

        def body(h, x):
            cut(h)
            return F.sin(h * w + x), h * w

        ys = loops.scan(body, ct.Variable(np.ones(())), ct.as_variable(xs))[1]
        return ct.grad([F.sum(ys)], [w])[0]

    step = ct.compile(lambda xs: slope(OURS, xs))
    with pytest.warns(ct.CompileWarning, match="unchains a carry inside scan"):
        found = [(step(xs), xs) for xs in RNG.normal(size=(3, 5))]
    for gradient, xs in found:
        assert_allclose(gradient.array, slope(PYTHON, xs).array)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives address space beyond memory")
@pytest.mark.parametrize("most", [10**7, sys.maxsize])
def test_room_for_max_steps_may_exceed_the_memory(most):
    def slope(loops, x):
        is_small = lambda h: h.array.max() < 20  # noqa: E731
        return grad(lambda x: F.sum(loops.while_loop(is_small, lambda h: h * h + 1, x, most)))(x)

    step = natively(lambda x: slope(OURS, x))
    for x in RNG.uniform(size=(2, 10_000)):
        assert_allclose(step(x).array, slope(PYTHON, x).array)

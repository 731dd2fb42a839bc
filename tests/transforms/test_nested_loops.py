"""Compiled loops inside other loops and transforms, against the same program in plain Python."""

import math
import re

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

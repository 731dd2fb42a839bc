"""Debug mode names the function and the user's line, in a compiled step too."""

import inspect

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from tests.functions.table import MODES

FIX = "F.where(ok, f(F.where(ok, x, 1)), 0)"


@pytest.fixture(params=MODES)
def complaint(request):
    """The message for the derivative of `function`, a lambda, at `bad`, after calls at `good`."""

    def provoke(function, good, bad, order=1):
        def step(array):
            x = ct.Variable(array)
            y = function(x)
            for _ in range(order):
                (y,) = ct.grad([y], [x], enable_double_backprop=True)
            return y

        if request.param == "compiled":
            step = ct.compile(step)
        with ct.using_config("debug", True), np.errstate(all="ignore"):
            for _ in range(4):
                step(np.array(good, float))
            assert getattr(step, "compilations", 1)
            with pytest.raises(RuntimeError) as caught:
                step(np.array(bad, float))
        message = str(caught.value)
        assert f"test_debug.py:{inspect.getsourcelines(function)[1]}" in message
        return message

    return provoke


def test_zero_times_an_infinite_slope(complaint):
    assert "the gradient of sqrt is NaN" in complaint(lambda x: F.sqrt(x) ** 2, [1, 4], [0, 4])


def test_a_discarded_infinite_slope_is_no_fault():
    with ct.using_config("debug", True):
        hessian = ct.func.hessian(lambda x: F.sum(F.where(x.array > 0, F.sqrt(x), 0)))
        assert hessian(np.array([0.0, 4.0])).array.tolist() == [[0, 0], [0, -1 / 32]]


def test_a_discarded_branch_outside_its_domain(complaint):
    message = complaint(lambda x: F.where(x.array > 0, F.log(x), 0), [1, 4], [-1, 4])
    assert "log computed a NaN" in message and FIX in message


def test_a_higher_order_is_blamed_on_the_function_that_the_user_applied(complaint):
    message = complaint(lambda x: (x * x) ** 1.5, [1, 4], [0, 4], order=2)
    assert "the gradient of power is NaN" in message


def test_a_true_singularity_gets_no_advice_about_where(complaint):
    message = complaint(lambda x: F.arctan2(x, x), [1], [0])
    assert "the gradient of arctan2 is NaN" in message and FIX not in message


def test_infinite_gradients_that_cancel(complaint):
    message = complaint(lambda x: F.sqrt(x) - F.sqrt(x), [1], [0])
    assert "the gradient of sqrt cancels an infinite one" in message


def test_a_part_of_a_function_names_the_whole(complaint):
    assert "in F.softmax" in complaint(lambda x: F.softmax(x, 0), [1, 2], [1, np.inf])


def summed(function):
    return lambda x: F.sum(function(x))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: ct.func.hessian(summed(f)),
        lambda f: ct.func.grad(summed(ct.func.grad(summed(ct.func.vmap(f))))),
        lambda f: lambda x: ct.func.derivatives(f, x, 3),
        lambda f: lambda x: ct.func.derivatives(ct.func.vmap(f), x, 3),
        lambda f: ct.func.grad(summed(lambda x: ct.func.derivatives(f, x, 1)[1])),
        ct.func.laplacian,
    ],
)
def test_transforms_blame_the_function_that_the_user_applied(transform):
    def function(x):
        return (x * x) ** 1.5

    with ct.using_config("debug", True), np.errstate(all="ignore"):
        transform(function)(np.array([1.0, 2.0]))
        place = f"test_debug.py:{inspect.getsourcelines(function)[1] + 1}"
        with pytest.raises(RuntimeError, match=f"of power is NaN; it was applied at .*{place}"):
            transform(function)(np.array([1.0, 0.0]))


def test_the_advice_works():
    x = ct.Variable(np.array([-1.0, 0, 4]))
    ok = x.array > 0
    with ct.using_config("debug", True):
        (slopes,) = ct.grad([F.where(ok, F.sqrt(F.where(ok, x, 1)), 0)], [x])
    assert slopes.array.tolist() == [0, 0, 0.25]

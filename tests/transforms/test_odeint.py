"""`odeint` and its derivatives, against exact solutions and SciPy's solver."""

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
from numpy.testing import assert_allclose

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary.func import derivatives, grad, hessian, jacobian, odeint, vmap
from tests.transforms.test_control_flow import natively

slow = pytest.mark.slow
TIGHT = {"rtol": 1e-9, "atol": 1e-11}


@pytest.fixture(params=["eager", pytest.param("native", marks=slow)])
def run(request):
    return natively if request.param == "native" else lambda f: f


def pendulum(t, y):
    return {"angle": y["speed"], "speed": F.cos(2 * t) - F.sin(y["angle"])}


@pytest.mark.parametrize("times", [[0, 0.1, 4.0], [3.0, 1.0, 1.0, 2.5], [2.0]], ids=str)
def test_a_forced_pendulum_agrees_with_scipy(times):
    with ct.no_backprop_mode():
        found = odeint(pendulum, {"angle": 1.0, "speed": 0.0}, times, **TIGHT)

    def exact(end):
        slope = lambda t, y: [y[1], np.cos(2 * t) - np.sin(y[0])]  # noqa: E731
        span = times[0], end
        return scipy.integrate.solve_ivp(slope, span, [1, 0], "DOP853", rtol=1e-12, atol=1e-13).y[
            :, -1
        ]

    assert_allclose(
        np.c_[found["angle"].array, found["speed"].array], [*map(exact, times)], atol=1e-7
    )


def test_the_error_and_the_work_follow_the_tolerance():
    errors, calls = [], []

    def slope(t, y):
        calls[-1] += 1
        return y * F.cos(t)

    for rtol in 1e-3, 1e-8:
        calls.append(0)
        with ct.no_backprop_mode():
            end = odeint(slope, 1.0, [0, 10], rtol=rtol, atol=rtol / 100)[-1]
        errors.append(abs(end.item() / np.exp(np.sin(10)) - 1) / rtol)
    assert max(errors) < 10
    assert 3 < calls[1] / calls[0] < 10  # the fifth root of the tolerances' ratio is 10


def test_gradients_reach_the_start_the_times_and_the_closure(run):
    def end(y0, times, rate):
        return odeint(lambda t, y: -rate * t * y, y0, times, **TIGHT)[1:].sum()

    y0, times, rate = np.array(2.0), np.array([0.5, 1.0, 1.5]), np.array(0.7)
    found = run(grad(end, (0, 1, 2)))(y0, times, rate)
    exact = grad(lambda y, t, k: F.sum(y * F.exp(-k * (t[1:] ** 2 - t[0] ** 2) / 2)), (0, 1, 2))
    for ours, theirs in zip(found, exact(y0, times, rate), strict=True):
        assert_allclose(ours.array, theirs.array, 1e-7)


def test_a_solution_at_rest_has_the_right_jacobian(run):
    a = np.array([[-0.1, 3.0], [-3.0, -0.2]])
    found = run(jacobian(lambda y0: odeint(lambda t, y: a @ y, y0, [0, 4])[-1]))(np.zeros(2))
    assert_allclose(found.array, scipy.linalg.expm(4 * a), atol=3e-3)


def test_a_forcing_that_starts_at_zero_has_the_right_gradient(run):
    def end(amplitude):
        return odeint(lambda t, y: amplitude * F.sin(20 * t), 0.0, [0, 3])[-1]

    assert_allclose(run(grad(end))(np.array(0.0)).item(), (1 - np.cos(60)) / 20, 1e-3)


def logistic(rate):
    return odeint(lambda t, y: rate * y * (1 - y), 0.1, [0, 1], rtol=1e-8)[-1]


@slow
def test_higher_orders_in_taylor_and_reverse_mode(run):
    rate = np.array(1.5)
    exact = [x.item() for x in derivatives(lambda k: 1 / (1 + 9 * F.exp(-k)), rate, 3)]
    assert_allclose(
        [x.item() for x in run(lambda k: derivatives(logistic, k, 3))(rate)], exact, 1e-4
    )
    assert_allclose(run(grad(grad(logistic)))(rate).item(), exact[2], 1e-5)
    assert_allclose(run(hessian(logistic))(rate).item(), exact[2], 1e-5)


def test_each_example_of_a_vmap_takes_its_own_steps(run):
    rates = np.array([0.01, 1.0, 9.0])
    exact = 1 / (1 + 9 * np.exp(-rates))
    values, slopes = run(vmap(ct.func.value_and_grad(logistic)))(rates)
    assert_allclose(values.array, exact, 1e-6)
    assert_allclose(slopes.array, exact * (1 - exact), 1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_rejected_step_that_leaves_the_domain_adds_no_nan(run):
    def end(y0, note=lambda y: None):
        def slope(t, y):
            note(y)
            return -F.exp(F.log(y)) * 30 * t**8

        return odeint(slope, y0, [0, 1], rtol=1e-3)[-1]

    seen = []
    end(1.0, seen.append)
    assert any(y.item() < 0 for y in seen)
    assert_allclose(run(grad(end))(np.array(1.0)).item(), np.exp(-30 / 9), 1e-2)


@slow
def test_a_neural_ode_trains_natively_as_it_does_eagerly():
    def losses(wrap):
        np.random.seed(0)
        net = ct.Sequential(L.Linear(2, 8), F.tanh, L.Linear(8, 2))
        optimizer = ct.optimizers.SGD(0.1).setup(net)

        @wrap
        def step(y0, times):
            loss = F.mean(odeint(lambda t, y: net(y), y0, times, rtol=1e-5) ** 2)
            net.cleargrads()
            loss.backward()
            optimizer.update()
            return loss

        y0 = np.random.randn(16, 2).astype("f")
        return [step(y0, np.linspace(0, end, 4)).item() for end in (1, 1, 1, 2, 0.1, 3)], step

    (eager, _), (native, step) = losses(lambda f: f), losses(ct.compile)
    assert_allclose(native, eager, 1e-4)
    assert step.compilations == 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_solution_that_blows_up_raises(run):
    solve = run(lambda end: odeint(lambda t, y: y * y, 1.0, end * np.arange(2.0), max_steps=60))
    assert_allclose(solve(np.array(0.5)).array, [1, 2], 1e-5)
    with pytest.raises(RuntimeError, match="60 steps did not reach the next time"):
        solve(np.array(2.0))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"f": lambda t, y: y[:1]}, TypeError, r"y is float64\[2\] in y0, but float64\[1\]"),
        ({"y0": np.arange(2)}, TypeError, "must be floating-point"),
        ({"y0": ()}, ValueError, "holds no arrays"),
        ({"times": []}, ValueError, "times must be a vector"),
        ({"times": 1.0}, ValueError, "times must be a vector"),
        ({"times": [0, np.inf]}, ValueError, "times must be finite"),
        ({"atol": 0}, ValueError, "atol > 0"),
        ({"rtol": np.nan}, ValueError, "rtol >= 0"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        odeint(**{"f": lambda t, y: -y, "y0": np.ones(2), "times": [0, 1]} | change)

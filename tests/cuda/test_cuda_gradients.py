"""On a GPU too, retained arrays keep their values and discarded elements add zero."""

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
both = pytest.mark.parametrize("wrap", [lambda f: f, ct.compile], ids=["eager", "compiled"])


@both
def test_backward_after_an_update(cupy, wrap):
    model = L.Linear(1, 1, initialW=3.0, nobias=True)
    model.to_gpu()
    optimizer = ct.optimizers.SGD(1.0).setup(model)
    step = wrap(lambda x: optimizer.update(lambda: F.sum(model(x))))
    for weight in 3, 2, 1, 0, -1:
        x = ct.Variable(cupy.ones((1, 1), np.float32))
        y = x @ model.W.T
        step(cupy.ones((1, 1), np.float32))
        assert ct.grad([y], [x])[0].item() == weight


@pytest.mark.parametrize("size", [2, 5000])
def test_a_buffer_that_is_refilled(cupy, size):
    w, buffer, loss = ct.Variable(cupy.ones(size)), cupy.empty(size), 0
    for value in 1, 1, 5:
        buffer[...] = value
        loss = loss + F.sum(w * F.flip(buffer, 0) * cupy.broadcast_to(buffer[:1], (size,)))
    buffer[...] = 0
    assert (ct.grad([loss], [w])[0].array.get() == 27).all()


@both
def test_discarded_rows_branches_and_scores(cupy, wrap):
    def gradients(x, w, t):
        w, t = ct.Variable(w), ct.Variable(t)
        scores = F.sqrt(x @ w)[1:] + cupy.asarray([0, -np.inf, 0])
        loss = F.softmax(scores / t)[0, 0] + F.sum(F.norm(w - w.array) ** 2)
        (slope,) = ct.grad([loss], [t], enable_double_backprop=True)
        return slope, ct.grad([slope], [w])[0]

    x, w, t = np.array([[np.nan, 1], [1, 2]]), np.array([[1.0, 2, 3], [0, 1, 3]]), np.array(2.0)

    def slope(w):
        a, _, b = np.sqrt(x[1] @ w)
        p = 1 / (1 + np.exp((b - a) / t))
        return p * (1 - p) * (b - a) / t**2

    steps = np.eye(6).reshape(6, 2, 3) * 1e-6
    expected = np.reshape([(slope(w + h) - slope(w - h)) / 2e-6 for h in steps], (2, 3))
    step = wrap(gradients)
    for _ in range(4):
        first, second = step(*map(cupy.asarray, (x, w, t)))
        np.testing.assert_allclose(first.array.get(), slope(w), 1e-12)
        np.testing.assert_allclose(second.array.get(), expected, 1e-6, 1e-10)
    assert getattr(step, "compilations", 1) == 1


def test_an_element_that_is_discarded_on_another_device(cupy):
    x = ct.Variable(np.array([0.0, 4.0]))
    assert ct.grad([F.copy(F.sqrt(x), 0)[1:]], [x])[0].array.tolist() == [0, 0.25]


@both
def test_the_curvature_of_a_kernel_at_its_centre(cupy, wrap):
    def curvature(array):
        r = F.clip(F.norm(x := ct.Variable(array), 1) / 16, 0, 5)
        (slope,) = ct.grad([(1 + r) * F.exp(-r)], [x], enable_double_backprop=True)
        return ct.grad([slope[0]], [x])[0].array

    step = wrap(curvature)
    for _ in range(3):
        found = step(cupy.asarray([[0, 0], [1, 2]], np.float32))
    np.testing.assert_allclose(found.get()[0], [-1 / 256] * 2, 1e-6)

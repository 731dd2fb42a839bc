"""What a program discards adds exactly zero to each derivative, and a NaN that it uses shows."""

import mpmath as mp
import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary import func
from tests.functions.table import MODES, TABLE, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
both = pytest.mark.parametrize("mode", MODES)
INF = np.inf


def cases(**named):
    return pytest.mark.parametrize("case", named.values(), ids=named.keys())


def by_reverse(f, x, order):
    y, found = f(x := ct.Variable(x)), []
    for _ in range(order):
        (y,) = ct.grad([y], [x], enable_double_backprop=True)
        found.append(y)
    return found


def by_taylor(f, x, order):
    return func.derivatives(f, x, order)[1:]


def by_nested_jvp(f, x, order):
    found = []
    for _ in range(order):
        f = lambda x, f=f: func.jvp(f, (x,), (np.ones(x.shape),))[1]  # noqa: E731
        found.append(f(x))
    return found


def by_reverse_over_taylor(f, x, order):
    lower = [lambda x, k=k: F.sum(func.derivatives(f, x, k)[k]) for k in range(order)]
    return [func.grad(g)(x) for g in lower]


def by_taylor_over_reverse(f, x, order):
    return func.derivatives(func.grad(lambda x: F.sum(f(x))), x, order - 1)


def by_reverse_over_vmap(f, x, order):
    return by_reverse(lambda x: func.vmap(lambda row: f(row[None])[0])(x), x, order)


def by_taylor_over_vmap(f, x, order):
    return by_taylor(lambda x: func.vmap(lambda row: f(row[None])[0])(x), x, order)


def by_vmap_over_reverse(f, x, order):
    return func.vmap(lambda row: [y[0] for y in by_reverse(f, row.array[None], order)])(x)


WAYS = [
    by_reverse,
    by_taylor,
    by_nested_jvp,
    by_reverse_over_taylor,
    by_taylor_over_reverse,
    by_reverse_over_vmap,
    by_taylor_over_vmap,
    by_vmap_over_reverse,
]


def scores(t):
    """Three for each element of `t`, of which one is masked, at the temperature `t`."""
    return np.array([1.0, -INF, 2.0]) / F.expand_dims(t, 1)


#: A function of each element, the same in mpmath near each point, and the points.
ELEMENTWISE = {
    "where": (
        lambda x: F.where(x.array > 0, F.sqrt(x), F.sin(x)),
        lambda x, at: mp.sqrt(x) if at > 0 else mp.sin(x),
        [-1, 0, 4],
    ),
    "where_of_a_product": (
        lambda x: F.where(x.array != 0, F.sin(x) / x * F.log(x * x), 1 + x**3),
        lambda x, at: mp.sin(x) / x * mp.log(x * x) if at else 1 + x**3,
        [0, 2, -1],
    ),
    "finite_first_derivative": (
        lambda x: F.where(x.array > 0, x**1.5, x * x),
        lambda x, at: x**1.5 if at > 0 else x * x,
        [0, 4, 1],
    ),
    "overflow": (
        lambda x: F.where(x.array < 20, F.log1p(F.exp(x)), x),
        lambda x, at: mp.log1p(mp.exp(x)) if at < 20 else x,
        [1000, 1, -2],
    ),
    "maximum": (
        lambda x: F.maximum(F.log(x), -5.0) * x,
        lambda x, at: mp.log(x) * x if at else -5 * x,
        [0, 2, 3],
    ),
    "clip": (
        lambda x: F.clip(1 / x, -9, 9) * x * x,
        lambda x, at: x if at else 9 * x * x,
        [0, 2, 3],
    ),
    "root_of_a_relu": (
        lambda x: F.sqrt(F.relu(x)),
        lambda x, at: mp.sqrt(x) if at > 0 else 0,
        [-1, 4, 1],
    ),
    "slice": (
        lambda x: F.stack([F.log(x - x), F.exp(x)], 1)[:, 1],
        lambda x, at: mp.exp(x),
        [0, 1, 2],
    ),
    "unused_piece": (
        lambda x: F.separate(F.sqrt(F.stack([-x, x])))[1],
        lambda x, at: mp.sqrt(x),
        [1, 2, 3],
    ),
    "max": (
        lambda x: F.max(F.log(F.stack([x - x, x])), 0),
        lambda x, at: mp.log(x),
        [1, 2, 3],
    ),
    "row_of_a_product": (
        lambda x: (F.expand_dims(x, 1) @ np.array([[np.nan, 3.0, INF]]))[:, 1] ** 3,
        lambda x, at: 27 * x**3,
        [1, 2, 3],
    ),
    "softmax": (
        lambda t: F.softmax(scores(t))[:, 0],
        lambda t, at: 1 / (1 + mp.exp(1 / t)),
        [0.5, 2, 3],
    ),
    "log_softmax": (
        lambda t: F.log_softmax(scores(t))[:, 0],
        lambda t, at: -mp.log1p(mp.exp(1 / t)),
        [0.5, 2, 3],
    ),
    "logsumexp": (
        lambda t: F.logsumexp(scores(t), 1),
        lambda t, at: mp.log(mp.exp(1 / t) + mp.exp(2 / t)),
        [0.5, 2, 3],
    ),
    "logaddexp": (
        lambda t: F.logaddexp(scores(t)[:, 1], t * t),
        lambda t, at: t * t,
        [0.5, 2, 3],
    ),
    "added_mask": (
        lambda t: F.softmax((F.stack([t, t, t * t], 1) + np.array([0, -INF, 0])) * t[:, None])[
            :, 0
        ],
        lambda t, at: 1 / (1 + mp.exp(t**3 - t * t)),
        [0.5, 2, 1.5],
    ),
    "cross_entropy": (
        lambda t: F.softmax_cross_entropy(scores(t), np.zeros(len(t), int), reduce="no"),
        lambda t, at: mp.log1p(mp.exp(1 / t)),
        [0.5, 2, 3],
    ),
    "sigmoid": (
        lambda t: F.sum(F.sigmoid(scores(t)), 1),
        lambda t, at: mp.sigmoid(1 / t) + mp.sigmoid(2 / t),
        [0.5, 2, 3],
    ),
}


def elementwise_settings():
    for name, case in ELEMENTWISE.items():
        for way in WAYS:
            for mode in MODES:
                is_quick = mode == "eager" or way is by_reverse or name == "where"
                marks = [] if is_quick else [pytest.mark.slow]
                yield pytest.param(case, way, mode, marks=marks, id=f"{name}-{way.__name__}-{mode}")


@pytest.mark.parametrize(("case", "way", "mode"), list(elementwise_settings()))
def test_three_orders_in_every_mode(case, way, mode):
    f, exact, points = case
    x = np.array(points, float)
    found = run(mode, lambda x: way(f, x, 3), [x[::-1].copy()], [x])
    for order, y in enumerate(found, 1):
        with mp.workdps(40):
            expected = [float(mp.diff(lambda t, at=at: exact(t, at), at, order)) for at in points]
        np.testing.assert_allclose(y.array, expected, 1e-9, 1e-12, err_msg=f"order {order}")


@both
def test_the_other_rows_of_a_jacobian_and_a_hessian(mode):
    def step(x):
        total = lambda x: F.sum(F.sqrt(x))  # noqa: E731
        return func.jacobian(F.sqrt)(x), func.hessian(total)(x), func.laplacian(F.sqrt)(x)

    x = np.array([0.0, 4.0])
    jacobian, hessian, laplacian = run(mode, step, [x], [x])
    assert jacobian.array.tolist() == [[INF, 0], [0, 0.25]]
    assert hessian.array.tolist() == [[-INF, 0], [0, -1 / 32]]
    assert laplacian.array.tolist() == [-INF, -1 / 32]


def test_the_zeros_of_a_direction_or_a_cotangent():
    x, v = np.array([0.0, 4.0]), np.array([0.0, 2.0])
    assert func.jvp(F.sqrt, (x,), (v,))[1].array.tolist() == [0, 0.5]
    assert func.vjp(F.sqrt, x)[1](v)[0].array.tolist() == [0, 0.5]
    assert func.hvp(lambda x: F.sum(F.sqrt(x)), x, v).array.tolist() == [0, -1 / 16]
    y = F.sqrt(x := ct.Variable(x))
    y.grad = v
    y.backward()
    assert x.grad.tolist() == [0, 0.5]


def test_a_cotangent_of_zero_can_still_be_differentiated_by():
    x, v = ct.Variable(np.array([0.0, 4.0, 1.0])), ct.Variable(np.zeros(3))
    (pulled,) = ct.grad([F.sqrt(x)], [x], [v], enable_double_backprop=True)
    assert pulled.array.tolist() == [0, 0, 0]
    assert ct.grad([pulled], [v])[0].array.tolist() == [INF, 0.25, 0.5]


def networks():
    dense = ct.Sequential(L.Linear(12, 5), F.tanh, L.Linear(5, 4), F.relu, L.Linear(4, 2))
    convolutional = ct.Sequential(
        L.Convolution2D(1, 2, 2, pad=1),
        F.gelu,
        lambda x: F.max_pooling_2d(x, 2),
        L.Linear(12, 3),
        L.LayerNormalization(3),
    )
    return {"dense": dense, "convolutional": convolutional}


@both
@pytest.mark.parametrize("kind", ["dense", "convolutional"])
@pytest.mark.parametrize("filler", [np.nan, INF])
def test_discarded_examples_give_the_weights_no_gradient(mode, kind, filler):
    with ct.using_config("dtype", np.float64):
        model = networks()[kind]
    x, valid = np.random.randn(4, 1, 3, 4), np.array([True, False, True, True])

    def step(x, valid):
        y = model(x := ct.Variable(x))
        (slope,) = ct.grad([F.sum(F.sin(y), 1)], [x], enable_double_backprop=True)
        losses = F.sum(y * y, 1) + F.sum(slope**2, (1, 2, 3))
        return ct.grad([F.sum(F.where(valid, losses, 0))], list(model.params()))

    expected = step(x[valid], valid[valid])
    x[1] = filler
    for got, want in zip(run(mode, step, [x, valid], [x, valid]), expected, strict=True):
        np.testing.assert_allclose(got.array, want.array, 1e-9, 1e-12)


@both
@pytest.mark.parametrize("clip", [F.gradient_clip, F.gradient_clip_norm])
def test_through_a_clip_in_the_graph(mode, clip):
    def step(x):
        return by_reverse(lambda x: F.where(x.array > 0, clip(F.sqrt(x), 0.5), 0), x, 2)

    x = np.array([0.0, 4.0])
    first, second = run(mode, step, [x], [x])
    np.testing.assert_allclose([first.array, second.array], [[0, 1 / 8], [0, -1 / 64]])


def test_through_a_users_node_and_under_forget():
    class Root(ct.FunctionNode):
        def forward(self, inputs):
            self.retain_outputs((0,))
            return (np.sqrt(inputs[0]),)

        def backward(self, indexes, grads):
            return (0.5 * grads[0] / self.get_retained_outputs()[0],)

    for root in lambda x: Root().apply((x,))[0], lambda x: F.forget(F.sqrt, x):
        found = by_reverse(lambda x, root=root: root(x)[1:], np.array([0.0, 4.0]), 2)
        assert [y.array.tolist() for y in found] == [[0, 0.25], [0, -1 / 32]]


def test_retained_gradients_and_float16():
    x = ct.Variable(np.float16([0, 4]))
    h = x * 1
    F.sum(F.sqrt(h)[1:] + F.sqrt(h)[1:]).backward(retain_grad=True)
    assert x.grad.tolist() == h.grad.tolist() == [0, 0.5]


def test_a_compiled_step_that_first_meets_such_an_element_later():
    step = ct.compile(lambda x: by_reverse(lambda x: F.where(x.array > 0, F.sqrt(x), x), x, 1)[0])
    for first in [1] * 4 + [0, 1, -1, 0, 1] * 8:
        assert step(np.array([first, 4.0])).array.tolist() == [0.5 if first > 0 else 1, 0.25]
    assert step.compilations == 2 and "discarded" in step.reasons[1]
    with ct.profile() as profile:
        step(np.array([0, 4.0]))
    assert profile.calls == 1


def test_one_true_nan_does_not_slow_a_compiled_step_for_good():
    step = ct.compile(lambda x: by_reverse(lambda x: F.sqrt(x)[1:], x, 1)[0])
    for last in [4] * 4 + [-1] + [4] * 20:
        np.testing.assert_array_equal(step(np.array([1.0, last])).array, [0, 0.5 / np.sqrt(last)])
    assert step.compilations == 1


def test_private_training_with_a_masked_score():
    def trained(lossfun):
        model = L.Linear(1, 1, initialW=2.0, nobias=True)
        optimizer = ct.privacy.PrivateOptimizer(
            ct.optimizers.SGD(0.5).setup(model),
            max_norm=10.0,
            noise_multiplier=0,
            batch_size=4,
            dataset_size=4,
        )
        x = np.float32([[1, -INF, 2], [0, -INF, 3], [2, -INF, 1], [1, -INF, 0]])
        for _ in range(3):
            optimizer.update(lambda x: lossfun(x, model.W), x)
        return model.W.item()

    masked = trained(lambda x, t: F.softmax(x / t)[0, 0])
    assert masked == pytest.approx(trained(lambda x, t: F.softmax(x[:, ::2] / t)[0, 0]), 1e-6)
    assert masked != 2


@pytest.mark.filterwarnings("error")
def test_numpy_warns_only_of_a_nan_that_is_left():
    x = ct.Variable(np.array([0.0, 4.0]))
    with np.errstate(invalid="raise"):
        assert ct.grad([F.sqrt(x)[1]], [x])[0].array.tolist() == [0, 0.25]
        with pytest.raises(FloatingPointError):
            ct.grad([F.sqrt(x) ** 2], [x])


@both
@pytest.mark.parametrize("way", [by_reverse, by_taylor])
@cases(
    square_of_a_root=lambda x: F.sqrt(x) ** 2,
    selected=lambda x: F.where(x.array >= 0, F.sqrt(x) ** 2, 0),
    exp_of_log=lambda x: F.exp(F.log(x)),
    exp_of_scaled_log=lambda x: F.exp((F.log(x)[:, None] @ np.ones((1, 1)))[:, 0] + 0.0),
    softmax_of_log=lambda x: F.softmax(F.log(F.stack([x, 1 - x], 1)))[:, 0],
    logsumexp_of_log=lambda x: F.logsumexp(F.log(F.stack([x, x * 0 + 1], 1)), 1),
    logaddexp_of_log=lambda x: F.logaddexp(F.log(x), 0.0),
    sigmoid_of_log=lambda x: F.sigmoid(F.log(x)),
    mapped_log=lambda x: F.exp(func.vmap(F.log)(x)),
)
def test_a_zero_that_was_computed_hides_no_pole(mode, way, case):
    """Each has the slope 1 at zero, which the chain rule cannot find."""
    x = np.zeros(1)
    (slope,) = run(mode, lambda x: way(case, x, 1), [x], [x])
    assert np.isnan(slope.item()) or slope.item() == 1


def test_a_zero_derivative_is_not_structural():
    assert by_reverse(lambda x: F.sin(x) ** 2, np.zeros(1), 2)[1].item() == 2


def several(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def table_point(case):
    random = np.random.default_rng(1)
    return [random.uniform(*d, shape) for d, shape in zip(case.domains, case.shapes, strict=True)]


ROWS = pytest.mark.parametrize(
    "case", [c for c in TABLE if c.differentiable and not c.large], ids=lambda c: f"{c.name}_"
)


@ROWS
def test_every_function_passes_on_that_its_result_was_discarded(case):
    """The inputs come through a pole, and the function's result is kept nowhere."""
    for index in range(len(case.shapes)):
        t, xs = ct.Variable(np.zeros(())), table_point(case)
        xs = [x + F.sqrt(t) if i == index else ct.Variable(x) for i, x in enumerate(xs)]
        y = F.add(*[F.sum(F.where(np.False_, y, 0)) for y in several(case.call(*xs))]) + F.exp(t)
        for _ in range(2):
            (y,) = ct.grad([y], [t], enable_double_backprop=True)
            assert y.item() == 1


@ROWS
def test_every_function_shows_a_nan_that_reaches_its_result(case):
    for index in range(len(case.shapes)):
        xs, t = table_point(case), ct.Variable(np.array(-1.0))
        if not xs[index].size:
            continue
        is_first = np.arange(xs[index].size).reshape(xs[index].shape) == 0
        xs[index] = F.where(is_first, F.sqrt(t), xs[index])
        others = [x if i == index else ct.Variable(x) for i, x in enumerate(xs)]
        y = F.add(*map(F.sum, several(case.call(*others))))
        if np.isnan(y.item()) and case.name not in ("sign", "floor", "ceil", "floordiv", "fix"):
            assert np.isnan(ct.grad([y], [t])[0].item())


def gradient(y, x):
    return ct.grad([y], [x])[0].array


@pytest.mark.parametrize("hand_on", [lambda g: g, lambda g: g.array, lambda g: g.array[::-1]])
def test_the_chain_rule_in_two_calls_hides_no_pole(hand_on):
    h = F.sqrt(x := ct.Variable(np.zeros(1)))
    (outer,) = ct.grad([h**2], [h])
    assert np.isnan(ct.grad([h], [x], [hand_on(outer)])[0].item())


@pytest.mark.parametrize("product", [F.prod, lambda x: F.cumprod(x)[-1]])
def test_a_product_of_many_hides_no_pole(product):
    (slope,) = by_taylor(lambda x: product(F.stack([F.sqrt(x), F.sqrt(x)])), np.array(0.0), 1)
    assert np.isnan(slope.item())


@both
@cases(
    lowest_float=lambda t: np.float32([[np.finfo("f").min, 1, 2]]) / t,
    matrix_product=lambda t: F.einsum("ij,i->ij", np.float32([[-INF, 1, 2]]), 1 / t),
)
def test_other_ways_to_mask_a_score(mode, case):
    t = np.float32([0.5])
    found = run(mode, lambda t: by_reverse(lambda t: F.softmax(case(t))[:, 1], t, 2), [t], [t])
    expected = [float(mp.diff(lambda t: 1 / (1 + mp.exp(1 / t)), 0.5, n)) for n in (1, 2)]
    np.testing.assert_allclose([y.item() for y in found], expected, 1e-4)


def tempered(p, t):
    return F.softmax(F.log(p) / t[:, None])[:, 1]


@pytest.mark.parametrize("mode", [MODES[0], pytest.param(MODES[1], marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", WAYS)
@cases(
    softmax=tempered,
    inverse=lambda p, t: F.exp(F.log_softmax(F.log(p) * (1 / t[:, None]))[:, 1]),
    powers=lambda p, t: (w := F.exp(F.log(p) / t[:, None]))[:, 1] / F.sum(w, 1),
)
def test_a_learnt_probability_of_zero_is_a_mask_for_the_temperature(mode, way, case):
    def step(p, t):
        p = ct.Variable(p)
        return way(lambda t: case(p, t), t, 3)

    p, t = np.array([[0, 0.25, 0.75]]), np.array([0.5])
    found = run(mode, step, [p, t * 3], [p, t])
    expected = [float(mp.diff(lambda t: 1 / (1 + 3 ** (1 / t)), 0.5, n)) for n in (1, 2, 3)]
    np.testing.assert_allclose([y.item() for y in found], expected, 1e-10)


@both
def test_only_the_derivatives_by_that_probability_are_nan(mode):
    def step(p, t):
        f = lambda x: F.sum(tempered(x[None, :3], x[3:]))  # noqa: E731
        x = np.concatenate([p, t])
        return func.grad(f)(x), func.hessian(f)(x)

    p, t = np.array([0, 0.25, 0.75]), np.ones(1)
    gradient, hessian = run(mode, step, [p, t * 3], [p, t])
    assert np.isnan(gradient.array[0]) and not np.isfinite(hessian.array[0, [0, 3]]).any()

    def exact(*orders):
        f = lambda a, b, t: 1 / (1 + (b / a) ** (1 / t))  # noqa: E731
        return float(mp.diff(f, (0.25, 0.75, 1), tuple(sum(orders).tolist())))

    units = np.eye(3, dtype=int)
    np.testing.assert_allclose(gradient.array[1:], [exact(i) for i in units], 1e-10)
    expected = [[exact(i, j) for j in units] for i in units]
    np.testing.assert_allclose(hessian.array[1:, 1:], expected, 1e-10, 1e-12)


@both
def test_elements_that_dropout_drops(mode):
    def step(x):
        y = F.dropout(F.sqrt(x := ct.Variable(x)) + 1)
        return y, gradient(y, x)

    y, slopes = run(mode, step, [np.zeros(50)], [np.zeros(50)])
    assert set(slopes) == {0, INF} and ((slopes == 0) == (y.array == 0)).all()


class ExpMinusX(ct.Function):
    """Its backward works on arrays, and uses up what its forward stored."""

    def __init__(self):
        self.stack = []

    def forward(self, inputs):
        self.exp = np.exp(inputs[0])
        self.stack.append(1)
        return (self.exp - inputs[0],)

    def backward(self, inputs, grads):
        self.exp -= self.stack.pop()
        return (self.exp * grads[0],)


@both
@cases(
    before=lambda x: ExpMinusX()(F.where(x.array > 0, F.sqrt(x), 0)),
    after=lambda x: ExpMinusX()(F.sqrt(x))[1:],
)
def test_a_users_function_in_a_pass_that_is_repeated(mode, case):
    x = np.array([0.0, 4.0])
    found = run(mode, lambda x: gradient(case(x := ct.Variable(x)), x), [x], [x])
    np.testing.assert_allclose(found, [0, (np.exp(2) - 1) / 4])


def test_a_users_function_that_rejects_nan():
    class Strict(ct.Function):
        def forward(self, inputs):
            return inputs

        def backward(self, inputs, grads):
            return (np.asarray_chkfinite(grads[0]),)

    x = ct.Variable(np.array([0.0, 4.0]))
    assert gradient(F.sqrt(x)[1:] + Strict()(x)[1:], x).tolist() == [0, 1.25]

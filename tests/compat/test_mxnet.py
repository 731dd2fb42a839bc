"""The MXNet front gives real MXNet's answers, and right ones where MXNet has none."""

import gzip
import json
import pathlib

import mpmath
import numpy as np
import pytest

import catenary as ct
from tests.compat import mxnet_cases

ANSWERS = json.loads(
    gzip.decompress(pathlib.Path(__file__).with_name("mxnet_answers.json.gz").read_bytes())
)


@pytest.mark.parametrize("name", mxnet_cases.CASES, ids=str)
def test_agrees_with_mxnet(mx, name):
    for actual, (dtype, values) in zip(mxnet_cases.run(mx, name), ANSWERS[name], strict=True):
        expected = np.array(values, dtype)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-5, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def derivatives(mx, function, values, order):
    x = mx.nd.array(values)
    x.attach_grad()
    with mx.autograd.record():
        y = function(x)
        for _ in range(order):
            y = mx.autograd.grad(y, x, create_graph=True, retain_graph=True)[0]
    return y.asnumpy()


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("name", "exact"),
    [("arcsinh", mpmath.asinh), ("arccosh", mpmath.acosh), ("rcbrt", lambda x: x ** (-1 / 3))],
)
def test_derivatives_of_any_order(mx, name, exact, order):
    expected = [float(mpmath.diff(exact, x, order)) for x in (1.5, 3)]
    np.testing.assert_allclose(
        derivatives(mx, getattr(mx.nd, name), [1.5, 3], order), expected, 1e-4
    )


def test_a_second_derivative_that_vanishes_is_zeros(mx):
    nd = mx.nd
    for function in nd.relu, nd.abs, nd.radians, nd.Dropout, lambda x: nd.clip(x, 0, 1):
        np.testing.assert_array_equal(derivatives(mx, function, [-1, 0.5], 2), [0, 0])


def test_a_logarithm_has_its_derivative_where_its_value_is_nan(mx):
    np.testing.assert_allclose(derivatives(mx, mx.nd.log, [-2], 2), [-0.25])
    np.testing.assert_allclose(derivatives(mx, mx.nd.log1p, [-3], 2), [-0.25])


def test_dense_rounds_as_dot_does_and_conversions_keep_the_leaf(mx):
    nd, dense = mx.nd, mx.gluon.nn.Dense(3)
    dense.initialize()
    x, seed = nd.random.normal(shape=(7, 4, 5)), nd.random.normal(shape=(7, 3))
    x.attach_grad()
    with mx.autograd.record():
        y = dense.forward(x.as_np_ndarray()).as_nd_ndarray()
    weight = dense.weight.data().as_nd_ndarray()
    by_x, by_weight = mx.autograd.grad(y, [x, weight], seed)
    assert mx.test_utils.same(by_x.flatten(), nd.dot(seed, weight))
    assert mx.test_utils.same(by_weight, nd.dot(seed, x, transpose_a=True).flatten())


def test_modes_nest_and_decide_dropout(mx):
    autograd, ones = mx.autograd, mx.nd.ones(1000)

    def state():
        return autograd.is_recording(), autograd.is_training(), mx.nd.Dropout(ones).min() == 0

    assert state() == (False, False, False)
    with autograd.record():
        assert state() == (True, True, True)
        with autograd.predict_mode():
            assert state() == (True, False, False)
        with autograd.pause(train_mode=True):
            assert state() == (False, True, True)
    assert ct.config.train


def test_overwriting_a_constant_does_not_change_a_gradient(mx):
    x, mask = mx.nd.array([1, 2]), mx.nd.array([3, 4])
    x.attach_grad()
    with mx.autograd.record():
        y = x * mask
        mask[:] = 0
        y += x.exp()
    y.backward()
    np.testing.assert_allclose(x.grad.asnumpy(), np.exp([1, 2]) + np.array([3, 4]), 1e-6)


def test_misuse_of_autograd_raises(mx):
    x, other = mx.nd.ones(2), mx.nd.ones(2)
    x.attach_grad()
    other.attach_grad()
    with pytest.raises(mx.MXNetError, match="record"):
        (x * 2).backward()
    with mx.autograd.record():
        y = x * 2
        with pytest.raises(mx.MXNetError, match="cannot be differentiated"):
            y[0] = 1
    with pytest.raises(mx.MXNetError, match="not computed from variable 1"):
        mx.autograd.grad(y, [x, other])
    with pytest.raises(mx.MXNetError, match="runs on the CPU"):
        mx.nd.ones(2, ctx=mx.gpu())


def test_arrays_that_do_not_fit_raise_mxnets_error(mx):
    a, layer = mx.nd.ones((2, 3)), mx.gluon.nn.Dense(2, in_units=5)
    layer.initialize()
    for call in lambda: a + a.T, lambda: a.reshape(4, 4), lambda: a.sum(axis=5), lambda: layer(a):
        with pytest.raises(mx.MXNetError, match=r"shape|axis 5|3 features"):
            call()


def test_a_users_gradient_takes_zeros_for_an_unused_output_and_has_one_order(mx):
    class Pair(mx.autograd.Function):
        def forward(self, x):
            return x * x, x * 3

        def backward(self, by_square, by_triple):
            return by_square + 3 * by_triple

    assert derivatives(mx, lambda x: Pair()(x)[1], [1, 2], 1).tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="Pair is an old-style Function"):
        derivatives(mx, lambda x: Pair()(x)[0], [1, 2], 2)
    (pair := Pair())(mx.nd.ones(1))
    with pytest.raises(mx.MXNetError, match="can be called once"):
        pair(mx.nd.ones(1))


def test_selu_has_the_derivative_of_its_values(mx):
    """MXNet's own is wrong below 0."""
    selu = mx.gluon.nn.SELU()
    slope = (selu(mx.nd.array([-1.99])) - selu(mx.nd.array([-2.01]))).asnumpy() / 0.02
    np.testing.assert_allclose(derivatives(mx, selu, [-2], 1), slope, 1e-3)


def test_samples_of_classes_and_of_waiting_times(mx):
    mx.random.seed(0)
    chances = np.array([[0.2, 0, 0.8], [0.5, 0.5, 0]])
    classes = mx.nd.random.multinomial(mx.nd.array(chances), 4000).asnumpy()
    shares = np.array([np.bincount(row, minlength=3) / 4000 for row in classes])
    np.testing.assert_allclose(shares, chances, rtol=0.1)
    assert mx.nd.sample_multinomial(mx.nd.array(chances)).shape == (2,)
    times = mx.nd.random.exponential(3, 4000).asnumpy()
    np.testing.assert_allclose([times.mean(), np.median(times)], [3, 3 * np.log(2)], rtol=0.08)


def test_random_arrays_follow_the_seed_and_their_distribution(mx):
    def draw():
        mx.random.seed(3)
        random = mx.nd.random
        return [random.normal(1, 2, 4000), random.uniform(2, 4, 4000), random.randint(0, 4, 4000)]

    arrays = [x.asnumpy() for x in draw()]
    assert all(map(mx.test_utils.same, draw(), arrays))
    assert [x.dtype for x in arrays] == [np.float32, np.float32, np.int32]
    np.testing.assert_allclose([x.mean() for x in arrays], [1, 3, 1.5], atol=0.1)
    np.testing.assert_allclose([x.std() for x in arrays], [2, 0.577, 1.118], rtol=0.05)
    assert sorted(mx.nd.shuffle(mx.nd.arange(9)).asnumpy()) == list(range(9))


@pytest.mark.parametrize(
    ("make", "deviation"),
    [
        (lambda init: None, 0.07 / 3**0.5),
        (lambda init: init.Normal(0.5), 0.5),
        (lambda init: init.Xavier(), (1 / 125) ** 0.5),
        (lambda init: init.MSRAPrelu("in", 0), (2 / 200) ** 0.5),
        (lambda init: init.Orthogonal(1), (1 / 200) ** 0.5),
    ],
)
def test_initializers_fill_weights_and_leave_biases_zero(mx, make, deviation):
    dense = mx.gluon.nn.Dense(50, in_units=200)
    dense.initialize(make(mx.init))
    assert dense.weight.data().asnumpy().std() == pytest.approx(deviation, rel=0.03)
    assert not dense.bias.data().asnumpy().any()


def test_a_users_block_gets_its_parameters_and_shares_them(mx):
    class Scaled(mx.gluon.HybridBlock):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            with self.name_scope():
                self.embed = mx.gluon.nn.Embedding(5, 2)
                self.gain = self.params.get("gain", shape=(2,), init=mx.init.Constant(3))

        def hybrid_forward(self, F, x, gain):
            return F.broadcast_mul(self.embed(x), gain)

    first = Scaled(prefix="first_")
    second = Scaled(params=first.collect_params())
    with pytest.raises(RuntimeError, match="initialize"):
        first(mx.nd.array([1]))
    first.initialize(mx.init.One())
    first.hybridize()
    assert list(second.collect_params()) == ["first_gain", "first_embedding0_weight"]
    np.testing.assert_array_equal(second(mx.nd.array([1, 4])).asnumpy(), np.full((2, 2), 3))


def test_a_shape_that_no_layer_function_implies_is_asked_for(mx):
    class Gain(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__(prefix="")
            self.gain = self.params.get("gain", shape=(0,), init="ones", allow_deferred_init=True)

        def hybrid_forward(self, F, x, gain):
            return x * gain

    block = Gain()
    block.initialize()
    with pytest.raises(mx.MXNetError, match=r"shape of gain cannot be .* Gain\.infer_shape"):
        block(mx.nd.ones(2))


def test_the_trial_run_for_shapes_leaves_the_statistics_alone(mx):
    layer = mx.gluon.nn.BatchNorm(momentum=0.5)
    layer.initialize()
    with mx.autograd.record():
        layer(mx.nd.array([[2], [6]]))
    assert layer.running_mean.data().asscalar() == 2


def test_a_stale_gradient_stops_the_whole_step(mx):
    net = mx.gluon.nn.Sequential()
    net.add(mx.gluon.nn.Dense(1, in_units=1), mx.gluon.nn.Dense(1, in_units=1))
    net.initialize(mx.init.One())
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1})
    with mx.autograd.record():
        net[0](mx.nd.ones((1, 1))).backward()
    with pytest.raises(UserWarning, match=net[1].weight.name):
        trainer.step(1)
    assert net[0].weight.data().asscalar() == 1
    trainer.step(1, ignore_stale_grad=True)
    assert [layer.weight.data().asscalar() for layer in net] == [0, 1]


def test_clip_global_norm_keeps_its_bound(mx):
    arrays = [mx.nd.array([3e20]), mx.nd.array([4e20])]
    assert mx.gluon.utils.clip_global_norm(arrays, 1) == pytest.approx(5e20)
    assert 1 - 1e-6 < ct.full_norm([x.asnumpy() for x in arrays]) <= 1
    arrays[0][:] = np.inf
    with pytest.warns(UserWarning, match="nothing was clipped"):
        mx.gluon.utils.clip_global_norm(arrays, 0.1)
    assert arrays[1].asscalar() == pytest.approx(0.8)


def test_a_loader_with_workers_gives_each_example_once(mx):
    loader = mx.gluon.data.DataLoader(np.arange(50), 4, shuffle=True, num_workers=2)
    seen = np.concatenate([batch.asnumpy() for batch in loader]).tolist()
    assert seen != sorted(seen) == list(range(50))


def test_default_tolerances_follow_the_dtype(mx):
    check = mx.test_utils.assert_almost_equal
    check(np.float32([100, 0]), mx.nd.array([100.01, 0.0009]))
    for a, b in (np.float32([0]), np.float32([0.002])), (np.float64([0]), np.float64([1e-9])):
        with pytest.raises(AssertionError):
            check(a, b)


def test_a_gluon_step_compiles(mx):
    def train(wrap):
        np.random.seed(0)
        net = mxnet_cases.convolutional_net(mx)
        net.initialize(mx.init.Xavier())
        options = {"learning_rate": 0.1, "momentum": 0.9, "clip_gradient": 0.5}
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd", options)

        @wrap
        def step(x, t):
            with mx.autograd.record():
                loss = mx.gluon.loss.SoftmaxCELoss()(net(x), t)
            loss.backward()
            trainer.step(len(x))
            return loss

        losses = []
        for i in range(8):
            trainer.set_learning_rate(0.1 / (i + 1))
            batch = mx.nd.random.normal(shape=(6, 2, 5, 5)), mx.nd.array([0, 1, 2] * 2)
            losses.append(step(*batch).asnumpy())
        assert getattr(step, "compilations", 1) == 1
        return losses, net[1].running_var.data().asnumpy()

    for actual, expected in zip(train(ct.compile), train(lambda step: step), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("name", ["sym", "symbol", "mod", "module", "kv", "kvstore"])
def test_what_is_out_of_scope_says_so(mx, name):
    with pytest.raises(AttributeError, match=f"does not offer mxnet.{name}.*migrating.md"):
        getattr(mx, name)
    with pytest.raises(ImportError, match=r"migrating\.md"):
        exec(f"from mxnet import {name}")


def test_multi_precision_rescales_the_gradient_in_float32(mx):
    weight = mx.gluon.Parameter("weight", shape=(1,), dtype="float16", init="zeros")
    weight.initialize()
    trainer = mx.gluon.Trainer([weight], "sgd", {"learning_rate": 2.0**20, "multi_precision": True})
    with mx.autograd.record():
        (weight.data() * 2.0**-10).backward()
    trainer.step(2**16)
    assert weight.data().asnumpy().tolist() == [-(2.0**-6)]


def test_a_small_rate_works_in_float16_and_a_huge_gradient_stops_the_whole_step(mx):
    def step(trainer, weights, gradients):
        with mx.autograd.record():
            pairs = zip(weights, gradients, strict=True)
            mx.autograd.backward([weight.data() * gradient for weight, gradient in pairs])
        trainer.step(1)

    weights = [mx.gluon.Parameter(t, shape=(1,), dtype=t, init="ones") for t in ("e", "f")]
    for weight in weights:
        weight.initialize()
    trainer = mx.gluon.Trainer(weights, "adam", {"learning_rate": 1e-4})
    for _ in range(50):
        step(trainer, weights, [1.0, 1.0])
    with pytest.raises(FloatingPointError, match="gradient of f"):
        step(trainer, weights, [1.0, 1e30])
    assert trainer.optimizer.num_update == 50
    assert [w.data().asscalar() for w in weights] == pytest.approx([0.995] * 2, abs=3e-4)


def test_overwriting_a_result_or_a_weight_does_not_change_a_gradient(mx):
    x = mx.nd.array([1.0])
    x.attach_grad()
    with mx.autograd.record():
        h = mx.nd.exp(x - 1)
        y = h * h * x
    h.detach()[:] = 5
    x[:] = 7
    y.backward()
    assert x.grad.asscalar() == 3

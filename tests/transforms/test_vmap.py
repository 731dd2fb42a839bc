import concurrent.futures
import copy
import functools
import pickle
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary.func import derivatives, grad, vmap
from tests.functions.table import MODES, run

ONE = np.ones(1)


@pytest.fixture(autouse=True)
def doubles():
    with ct.using_config("dtype", np.float64):
        yield


def loop(f):
    return lambda *xs: F.stack([f(*row) for row in zip(*map(F.separate, xs), strict=True)])


def test_axes_follow_the_trees():
    a, b, c = np.random.randn(2, 4), np.random.randn(4, 2), np.random.randn(2)

    def f(pair, name, *, scale):
        assert (name, pair["c"] is c) == ("shared", True)
        return pair["a"] * pair["b"][0] * scale, {"c": c, "none": None}

    mapped = vmap(f, [{"a": -1, "b": 0, "c": None}, None], (1, 0))
    y, rest = mapped({"a": a, "b": [b], "c": c}, "shared", scale=2)
    assert_allclose(y.array, a * b.T * 2)
    assert_array_equal(rest["c"].array, np.tile(c, (4, 1)))
    assert y.array.flags.writeable


def test_nesting_with_both_levels_in_reach():
    a, b, w = (ct.Variable(np.random.randn(*shape)) for shape in [(3, 2), (4, 2), (2, 2)])
    found, expected = (
        m(lambda p, m=m: m(lambda q: F.sum(F.tanh(w @ p) * q))(b * p))(a) for m in (vmap, loop)
    )
    assert_allclose(found.array, expected.array)
    for g, h in zip(*[ct.grad([F.sin(y)], [a, b, w]) for y in (found, expected)], strict=True):
        assert_allclose(g.array, h.array)


@pytest.mark.parametrize("mode", MODES)
def test_gradients_for_each_example_with_ids_and_labels(mode):
    model = L.Classifier(ct.Sequential(L.EmbedID(5, 3), F.tanh, L.Linear(6, 4)))
    weights = list(model.params())

    def slopes(ids, label):
        found = ct.grad([model(ids[None], label[None])], weights, enable_double_backprop=True)
        model.y = model.loss = model.accuracy = None
        return F.concat([F.flatten(g) for g in ct.clip_gradient(found, 0.9)], 0)

    def step(ids, labels, mapper=vmap):
        rows = mapper(slopes)(ids, labels)
        return rows, *ct.grad([F.sin(rows)], weights)

    data = [[np.random.randint(5, size=(7, 2)), np.random.randint(4, size=7)] for _ in range(2)]
    for y, expected in zip(run(mode, step, *data), step(*data[1], loop), strict=True):
        assert_allclose(y.array, expected.array, atol=1e-13)


def test_the_gradient_of_a_shared_weight_is_one_product():
    W, E = ct.Variable(np.random.randn(5, 7)), ct.Variable(np.random.randn(13, 7))

    def step(ids, mapper=vmap):
        return ct.grad([mapper(lambda i: F.tanh(F.linear(E[i], W)))(ids)], [W, E])

    compiled, ids = ct.compile(step), np.random.randint(13, size=(11, 2))
    for _ in range(4):
        for g, h in zip(compiled(ids), step(ids, loop), strict=True):
            assert_allclose(g.array, h.array)
    assert "[11, 5, 7]" not in compiled.graph()
    assert "[143, 7]" not in compiled.graph()


def test_a_gradient_inside_follows_the_example_out():
    w = ct.Variable(np.array(3.0))
    h = w * np.array([1.0, 2.0])
    assert vmap(lambda h: ct.grad([h * w], [w])[0])(h).array.tolist() == [6, 12]


def test_a_gradient_clip_acts_on_each_example():
    w = ct.Variable(np.array(1.0))
    y = vmap(lambda x: F.gradient_clip(w, 1) * x)(np.array([0.5, 30, 40]))
    assert ct.grad([y], [w])[0].item() == 2.5


def test_taylor_mode_of_high_order_from_outside():
    x, w = np.random.randn(3, 2), ct.Variable(np.random.randn(2))
    found, expected = (
        derivatives(lambda x, m=m: m(lambda row: F.tanh(row * x[0]) @ w)(F.sin(x)), x, 6)[6]
        for m in (vmap, loop)
    )
    assert_allclose(found.array, expected.array)
    assert_allclose(*[ct.grad([y], [w])[0].array for y in (found, expected)])


def test_each_example_draws_its_own_randomness_and_differentiates_with_it():
    def step(x):
        x = ct.Variable(x)
        y = vmap(vmap(lambda row: F.dropout(row) + 0 * ct.random.normal(size=64)))(x)
        return y.array, ct.grad([y], [x])[0].array

    runs = []
    for function in step, ct.compile(step):
        np.random.seed(1)
        runs.append([function(np.ones((5, 5, 64))) for _ in range(4)])
    assert_array_equal(*runs)
    masks, slopes = np.array(runs[0]).swapaxes(0, 1)
    assert_array_equal(masks, slopes)
    assert len(np.unique(masks.reshape(-1, 64), axis=0)) == 100
    assert masks.mean() == pytest.approx(1, abs=0.05)


def test_numpys_own_randomness_raises():
    with pytest.raises(ct.CompileError, match="every example the same numbers"):
        vmap(lambda x: F.dropout(x + np.random.rand()))(np.ones(3))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x if x.array.sum() > 0 else -x,
        lambda x: x * float(x.array[0]),
        lambda x: x * np.arange(3.0)[x.array.argmax()],
        lambda x: x[x.array > 0],
        lambda x: F.batch_normalization(x[:, None], ONE, ONE, running_mean=ONE, running_var=ONE),
    ],
)
def test_needing_one_value_of_many_raises(f):
    with pytest.raises(ct.CompileError, match=r"vmap: .*test_vmap.py:\d+ .* differs between"):
        vmap(f)(np.random.randn(3, 2))
    assert vmap(F.square)(np.arange(3.0)).array.tolist() == [0, 1, 4]


def test_a_leaked_example_raises_and_so_does_backward():
    kept = []
    vmap(lambda x: kept.append(x * 2))(np.ones(3))
    with pytest.raises(ct.CompileError, match="after the call has ended"):
        kept[0] + 1
    with pytest.raises(ct.CompileError, match="vmap"):
        vmap(lambda x: x + kept[0])(np.ones(3))
    with pytest.raises(RuntimeError, match="backward under vmap"):
        vmap(lambda x: (x * x).backward())(ct.Variable(np.ones(3)))


def test_a_link_that_keeps_its_outputs_is_mapped_in_a_compiled_step():
    model = L.Classifier(L.Linear(3, 2))  # it keeps `y`, `loss` and `accuracy`

    def slope(x, t, losses):
        return ct.grad([F.sum(losses(x[:, None], t[:, None]) ** 2)], [model.predictor.W])[0]

    step = ct.compile(functools.partial(slope, losses=vmap(model)))
    for _ in range(20):
        x, t = np.random.randn(4, 3), np.random.randint(2, size=4)
        expected = slope(x, t, lambda x, t: F.stack(list(map(model, x, t))))
        model.y = model.loss = model.accuracy = None
        assert_allclose(step(x, t).array, expected.array)
        with pytest.raises(ct.CompileError, match="after the call has ended"):
            float(model.loss)
    assert step.compilations == 1


@pytest.mark.parametrize("use", ["returned", "stored", "an index"])
def test_an_example_that_is_used_after_vmap_raises_in_a_compiled_step(use):
    total, table, kept = ct.Variable(np.zeros(())), ct.Variable(np.arange(3.0)), {}

    def step(x, is_used):
        vmap(lambda x: kept.update(x=x * 2) or x)(x)
        x = kept["x"].array if is_used else x[0]
        if use == "stored":
            total.array[...] += x
        elif use == "an index":
            table[x.astype(int)]  # only the check of its range is left
        return x + 1 if use == "returned" else None

    compiled = ct.compile(step)
    compiled(np.ones(3), False)
    before = float(total)
    with pytest.raises(ct.CompileError, match=r"test_vmap.py:\d+ gives an array of one example"):
        compiled(np.ones(3), True)
    assert float(total) == before


ON_AN_EDGE = np.array([[1.0, 0.0], [3.0, 4.0], [0.0, 2.0]])  # clipping at 5 takes a rare path


@pytest.mark.parametrize(("in_size", "limit"), [(None, 9.0), (2, 5.0)], ids=["lazy", "rare"])
@pytest.mark.parametrize("wrap", [lambda f: f, ct.compile], ids=["eager", "compiled"])
def test_no_state_passes_from_one_example_to_another(in_size, limit, wrap):
    def output(row, resets):
        if resets:
            lstm.reset_state()
        return lstm(ct.clip_gradient(row, limit)[None])[0]

    lstm, step = L.LSTM(in_size, 2), wrap(lambda x: vmap(output, (0, None))(x, True))
    for x in ON_AN_EDGE, ON_AN_EDGE / 2, ON_AN_EDGE / 3, ON_AN_EDGE / 4, ON_AN_EDGE:
        y = step(x)
        lstm.reset_state()
        assert_allclose(y.array, lstm(x).array)
    lstm = L.LSTM(None, 2)
    with pytest.raises(ct.CompileError, match="reset a recurrent link's state"):
        vmap(output, (0, None))(ON_AN_EDGE, False)


@pytest.mark.parametrize("kept", [lambda x: x, lambda x: x.array], ids=["Variable", "array"])
def test_what_an_example_on_a_rare_path_stores_does_not_reach_the_others(kept):
    cell = types.SimpleNamespace(last=None)

    def f(row):
        row = ct.clip_gradient(row, 5.0)
        y, cell.last = row if cell.last is None else row + cell.last, kept(row)
        return y

    rows = ON_AN_EDGE[[1, 0, 2]]
    assert_array_equal(vmap(f)(rows).array, rows)


@pytest.mark.parametrize("limit", [9.0, 5.0], ids=["usual", "rare"])
@pytest.mark.parametrize("wrap", [lambda f: f, ct.compile], ids=["eager", "compiled"])
def test_reports_are_averaged_for_a_reporter_that_the_step_enters(limit, wrap):
    def f(row):
        ct.report({"sum": F.sum(row), "name": "f", "more": {"first": row[0]}})
        return ct.clip_gradient(row, limit)

    @wrap
    def step(x):
        with ct.Reporter().scope(observation := {}):
            vmap(f)(x)
        return observation

    for x in ON_AN_EDGE / 2, ON_AN_EDGE, ON_AN_EDGE / 3, ON_AN_EDGE / 4, ON_AN_EDGE:
        means = pytest.approx(x.sum(1).mean()), pytest.approx(x[:, 0].mean())
        assert step(x) == {"sum": means[0], "name": "f", "more": {"first": means[1]}}


@pytest.mark.parametrize("wrap", [lambda f: f, ct.compile], ids=["eager", "compiled"])
def test_a_link_that_has_kept_an_example_can_be_copied_and_pickled(wrap):
    model, x, t = L.Classifier(L.Linear(3, 2)), np.random.randn(4, 1, 3), np.zeros((4, 1), int)
    step = wrap(vmap(model))
    for _ in range(4):
        losses = step(x, t)
        for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.copy("copy"):
            assert_allclose(twin(x[1], t[1]).array, losses.array[1])


@pytest.mark.parametrize("rows", [ON_AN_EDGE, ON_AN_EDGE[:0]], ids=["rare", "empty"])
def test_the_slow_paths_leave_weights_gradients_and_caches_usable(rows):
    layer, cache = L.Linear(None, 1, initialW=2.0), {}

    def f(row):
        offset = cache.setdefault(len(row), np.arange(2.0))
        y = layer((ct.clip_gradient(row, 5.0) + offset)[None])
        layer.W.array = np.clip(layer.W.array, -9, 9)
        return y

    layer.zerograds()
    F.sum(vmap(f)(rows)).backward()
    assert_allclose(layer.W.grad[0], (rows + cache[2]).sum(0))
    assert layer.W.array.tolist() == [[2, 2]]


def test_each_example_of_a_rare_path_starts_from_the_same_arrays():
    layer = L.Linear(2, 2).add_hook(ct.link_hooks.SpectralNormalization())
    y = vmap(lambda row: layer(ct.clip_gradient(row, 5.0)[None]))(ON_AN_EDGE[[1, 1, 1]]).array
    assert_array_equal(y[1:], y[:-1])


def test_an_empty_batch_gives_zero_gradients_and_moves_no_statistics():
    model = ct.Sequential(L.Linear(2, 2), L.BatchNormalization(2, initial_avg_mean=5))
    y = vmap(lambda x: model(x / F.sqrt(F.sum(x * x))))(np.ones((0, 3, 2)))
    (slope,) = ct.grad([F.sum(y)], [model[0].W])
    assert (y.shape, slope.array.any(), model[1].avg_mean.tolist()) == ((0, 3, 2), False, [5, 5])


def test_a_forgotten_vmap_is_repeated_under_another():
    x = np.random.randn(3)
    found = ct.func.jacobian(lambda x: F.forget(lambda x: F.sin(vmap(F.tanh)(x)), x))(x)
    assert_allclose(found.array, np.diag(np.cos(np.tanh(x)) / np.cosh(x) ** 2))


def test_lazy_parameters_are_made_and_the_rest_is_vectorised():
    layer, x, calls = L.Linear(2), np.random.randn(4, 5, 1, 3), []
    y = vmap(vmap(lambda x: calls.append(None) or layer(x)))(x)
    assert len(calls) < 5
    assert type(layer.W.array) is np.ndarray
    assert_allclose(y.array, x @ layer.W.array.T)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("row", [0, 2])
def test_an_index_out_of_range_in_any_example_raises(mode, row):
    table, wrong = np.random.randn(3, 4), np.where(np.arange(3) == row, 4, 0)
    with pytest.raises(IndexError):
        run(mode, lambda ids: vmap(F.get_item)(table, ids), [np.arange(3)], [wrong])


@pytest.mark.parametrize("mode", MODES)
def test_an_example_at_an_edge_gets_the_exact_answer(mode):
    def step(x):
        return vmap(lambda x: ct.clip_gradient(x, 5.0))(x)

    found = run(mode, step, [np.ones((2, 2))], [np.array([[6.0, 8.0], [3.0, 4.0]])]).array
    assert_allclose(found[0], [3, 4])
    assert found[1].tolist() == [3, 4]


def test_a_compiled_step_that_writes_to_the_weights_first():
    def make():
        w = ct.Variable(np.array([1.0, 2.0]))

        def step(x, rate):
            before = w * 1
            w.array[...] += rate
            return vmap(lambda x: x * before + w * rate)(x).array

        return step

    eager, compiled = make(), ct.compile(make())
    for rate in 0.5, 1.5, 2.0, 3.0, 0.25:
        x = np.random.randn(3, 2)
        assert_allclose(compiled(x, rate), eager(x, rate))
    assert compiled.compilations == 1


def test_a_compiled_step_that_goes_on_eagerly_between_the_passes():
    def step(x, limit):
        x = ct.Variable(x)
        y = vmap(F.sin)(x)
        ct.clip_gradient(np.array([3.0, 4.0]) + 0 * x.array[0], limit)  # undecided at 5
        return ct.grad([y * vmap(F.exp)(x)], [x])[0].array

    compiled = ct.compile(step)
    for limit in 5.0, 5.0, 1.0, 5.0, 1.0, 1.0, 5.0:
        x = np.random.randn(3)
        assert_allclose(compiled(x, limit), np.exp(x) * (np.sin(x) + np.cos(x)))


class Sorted(ct.FunctionNode):
    """It calls a function that the compiler's graph has no operation for."""

    def forward(self, inputs):
        self.order = np.argsort(inputs[0])
        return (inputs[0][self.order],)

    def backward(self, indexes, grads):
        return (grads[0][np.argsort(self.order)],)


class OldCube(ct.Function):
    def forward(self, inputs):
        return (inputs[0] ** 3,)

    def backward(self, inputs, grads):
        return (3 * inputs[0] ** 2 * grads[0],)


@pytest.mark.parametrize("mode", MODES)
def test_users_nodes_need_no_rule(mode):
    def f(x):
        return OldCube()(Sorted().apply((x,))[0]) @ np.arange(4.0)

    def step(x, mapper=vmap):
        return mapper(grad(f))(x), grad(lambda x: F.sum(mapper(f)(x)))(x)

    x = np.random.randn(3, 4)
    for y in run(mode, step, [-x], [x], native=False):
        assert_allclose(y.array, step(x, loop)[0].array)


def test_a_report_gives_the_mean():
    def f(x):
        ct.report({"square": x * x, "name": 7})
        return x

    observation = {}
    with ct.Reporter().scope(observation):
        vmap(vmap(f))(np.array([[1.0, 3.0], [1.0, 5.0]]))
    assert observation == {"square": 9, "name": 7}


@pytest.mark.parametrize("shape", [(0, 2), (2, 0), (1, 2)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_small_batches(shape, dtype):
    x, w = ct.Variable(np.ones(shape, dtype)), ct.Variable(np.ones((), dtype))
    y = vmap(lambda x: F.sum(x * w))(x)
    gx, gw = ct.grad([y], [x, w])
    assert (y.shape, y.dtype, gx.shape, gw.item()) == (shape[:1], dtype, shape, x.size)


def test_threads_do_not_meet():
    def work(n):
        x = np.arange(n + 1.0)
        return all((vmap(grad(F.square))(x).array == 2 * x).all() for _ in range(20))

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, range(3)))


@pytest.mark.parametrize(
    ("axes", "error", "message"),
    [
        ((0,), ValueError, r"lengths \[2, 3\]"),
        ((None,), ValueError, "nothing is mapped"),
        (((0,),), ValueError, "does not fit"),
        (((2, None),), Exception, "axis 2 is out of range"),
        (("0",), TypeError, "integers or None"),
        ((1, None), TypeError, "out_axes must hold integers"),
    ],
)
def test_bad_axes(axes, error, message):
    with pytest.raises(error, match=message):
        vmap(lambda a, b: a, *axes)(np.ones((2, 4)), np.ones((3, 4)))


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_second_pass_clips_the_whole_gradient(is_nested):
    def slopes(m):
        def f(x):
            return F.sin(F.gradient_clip(x, 1.9) * 2)

        def loss(x):
            value, g = ct.func.value_and_grad(lambda x: F.sum(m(m(f) if is_nested else f)(x)))(x)
            return value + F.sum(g * g) / 5

        return grad(loss)(np.array([[0.5, 1.0], [2.0, -1.0]])).array

    assert_allclose(slopes(vmap), slopes(loop))
    assert abs(slopes(vmap)).max() == 1.9

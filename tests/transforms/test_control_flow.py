"""`scan`, `while_loop` and `cond`, against plain Python loops and finite differences."""

import contextlib
import functools
import inspect
import re
import tracemalloc
import types
import warnings

import numpy as np
import optree
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary.func import cond, derivatives, grad, jacobian, jvp, scan, vmap, while_loop
from tests.compiler.capture.twins import assert_same, hidden, plain

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def doubles():
    with ct.using_config("dtype", np.float64):
        yield


def python_scan(body, carry, xs=None, length=None, reverse=False, checkpoint=False):
    times = range(length or len(optree.tree_leaves(xs)[0]))
    ys = {}
    for t in reversed(times) if reverse else times:
        carry, ys[t] = body(carry, optree.tree_map(lambda x, t=t: x[t], xs))
    return carry, optree.tree_map(lambda *rows: F.stack(rows), *[ys[t] for t in times])


def python_while(condition, body, state, max_steps=None):
    while ct.as_array(condition(state)):
        state = body(state)
    return state


def python_cond(predicate, if_true, if_false, *operands):
    return (if_true if ct.as_array(predicate) else if_false)(*operands)


def python_vmap(f):
    return lambda xs: optree.tree_map(lambda *rows: F.stack(rows), *map(f, F.separate(xs)))


OURS = types.SimpleNamespace(scan=scan, while_loop=while_loop, cond=cond, vmap=vmap)
PYTHON = types.SimpleNamespace(
    scan=python_scan, while_loop=python_while, cond=python_cond, vmap=python_vmap
)


def natively(function):
    """Compile `function`, and check that each call with settled code runs no Python of it."""
    calls = hidden([])

    def counted(*args):
        calls().append(None)
        return function(*args)

    step = ct.compile(counted)

    def run(*args):
        for _ in range(8):
            before, result = len(calls()), step(*args)
            if len(calls()) == before:
                return result
        raise AssertionError("the step does not run natively")

    run.step = step
    return run


# Programs map `w` of shape (3, 3) and `x` of shape (5, 3) to a number.


def recurrent(m, w, x, **options):
    def body(carry, row):
        h = F.tanh(w @ carry["h"] + row[0]) * carry["gain"]
        return {"h": h, "gain": carry["gain"] * 0.9, "n": carry["n"] + 1}, (F.sin(h) * row[1], None)

    init = {"h": np.zeros(3), "gain": np.ones(()), "n": np.zeros((), "i")}
    last, (ys, _) = m.scan(body, init, (x, x[:, 0]), **options)
    return F.sum(last["h"] ** 2) + F.sum(ys * np.arange(5.0)[:, None])


def swapping(m, w, x):
    """The carries trade places, so a derivative reaches each only after some iterations."""
    init = np.ones(3), np.zeros(3), x[0]
    (a, _, _), _ = m.scan(lambda c, _: ((F.sin(c[1]), c[2] @ w.T, c[0]), None), init, length=4)
    return F.sum(a * a)


def without_carry(m, w, x):
    return F.sum(m.scan(lambda _, row: (None, F.tanh(row @ w)), None, x)[1] ** 2)


def clipped(m, w, x):
    def body(h, row):
        h = F.tanh(F.gradient_clip(w @ h + row, 0.3))
        return h, h * h

    h, ys = m.scan(body, x[0], x)
    return F.sum(h) + F.sum(ys)


def nested_scans(m, w, x):
    def outer(h, row):
        h, ys = m.scan(lambda h, a: (F.tanh(w @ h + a), F.sum(h)), h, row, reverse=True)
        return h, F.sum(ys**2)

    h, ys = m.scan(outer, x[0], x)
    return F.sum(h) + F.sum(F.sin(ys))


def growing(m, w, x):
    def body(state):
        h, total = state
        return F.tanh(w @ h + x[1]), total + F.sum(h * h) + 0.2

    h, total = m.while_loop(lambda s: ct.as_array(s[1]) < 4, body, (x[0], 0.0), max_steps=30)
    return F.sum(h) * total


def branching(m, w, x):
    """The branch that is not taken would be NaN."""
    s = F.sum(x)
    y = m.cond(
        s.array > 0, lambda v: F.sqrt(s) * (w @ v), lambda v: F.log(-s) * F.tanh(v @ w), x[0]
    )
    return F.sum(F.sin(y))


def all_three(m, w, x):
    def shrink(h):
        return m.while_loop(
            lambda v: F.sum(v * v).array > 0.5, lambda v: F.sin(v) * 0.7, h, max_steps=9
        )

    def body(h, row):
        h = m.cond(row.array[0] > 0, shrink, lambda h: F.tanh(w @ h), h + row)
        return h, h[0]

    h, ys = m.scan(body, x[0], x)
    return F.sum(h) + F.sum(ys**2)


def scan_in_branch(m, w, x):
    return m.cond(x.array.sum() > 0, lambda: recurrent(m, w, x), lambda: F.sum(w**3))


def transforms_inside(m, w, x):
    def body(h, row):
        force = grad(lambda q: F.sum(F.tanh(w @ q + h)))(row)
        return h + 0.3 * force + m.vmap(lambda line: F.sum(F.sin(line * h)))(w), None

    return F.sum(m.scan(body, x[0], x)[0] ** 2)


def mapped(program):
    def run(m, w, x):
        scales = np.array([1.0, -0.6, 0.2]).reshape(3, 1, 1)
        return F.sum(F.sin(m.vmap(lambda x: program(m, w, x))(x * scales)))

    return run


PROGRAMS = {
    "recurrent": recurrent,
    "reverse": functools.partial(recurrent, reverse=True),
    "checkpoint": functools.partial(recurrent, checkpoint=True),
    "reverse checkpoint": functools.partial(recurrent, reverse=True, checkpoint=True),
    "swapping": swapping,
    "without carry": without_carry,
    "clipped": clipped,
    "nested scans": nested_scans,
    "while": growing,
    "cond": branching,
    "all three": all_three,
    "scan in a branch": scan_in_branch,
    "transforms inside": transforms_inside,
    "vmap of scan": mapped(recurrent),
    "vmap of while": mapped(growing),
    "vmap of cond": mapped(branching),
    "vmap of all three": mapped(all_three),
}


def program(name, m):
    return lambda w, x: PROGRAMS[name](m, ct.as_variable(w), ct.as_variable(x))


def first_order(f, w, x):
    return ct.func.value_and_grad(f, (0, 1))(w, x)


def third_order(f, w, x):
    def size_of_gradient(f):
        return lambda w, x: sum(F.sum(F.sin(g)) for g in grad(f, (0, 1))(w, x))

    return first_order(size_of_gradient(size_of_gradient(f)), w, x)


def taylor(f, w, x):
    return derivatives(lambda p: f(*p), (w, x), 3, (x[:3], x[::-1]))


def reverse_of_taylor(f, w, x):
    return grad(lambda w: derivatives(lambda x: f(w, x), x, 2)[2])(w)


def forward_of_reverse(f, w, x):
    return jvp(grad(f, (0, 1)), (w, x), (w.T, x[::-1]))


def hessian(f, w, x):
    return jacobian(grad(f))(w, x)


DERIVATIVES = first_order, third_order, taylor, reverse_of_taylor, forward_of_reverse, hessian
QUICK = {
    ("recurrent", first_order),
    ("while", first_order),
    ("cond", first_order),
    ("swapping", taylor),
}


def points():
    rng = np.random.default_rng(0)
    w, x = rng.normal(0, 0.6, (3, 3)), rng.normal(0, 0.7, (5, 3))
    return [(w, x), (w.T.copy(), -x), (w / 2, x / 3)]


@pytest.mark.parametrize(
    ("name", "derivative"),
    [
        pytest.param(name, d, marks=() if (name, d) in QUICK else slow)
        for name in PROGRAMS
        for d in DERIVATIVES
    ],
)
def test_derivatives_are_those_of_python_loops(name, derivative):
    ours, python = program(name, OURS), program(name, PYTHON)
    compiled = natively(lambda w, x: derivative(ours, w, x))
    for w, x in points():
        expected = derivative(python, w, x)
        assert_same(derivative(ours, w, x), expected, rtol=1e-8, atol=1e-10)
        assert_same(compiled(w, x), expected, rtol=1e-8, atol=1e-10)
    assert compiled.step.compilations == 1


@pytest.mark.parametrize("name", ["recurrent", "all three"])
@slow
def test_gradients_match_finite_differences(name):
    f, (w, x) = program(name, OURS), points()[0]
    found = natively(grad(f))(w, x).array
    for index in np.ndindex(w.shape):
        step = np.zeros_like(w)
        step[index] = 1e-6
        above, below = (f(w + s, x).array for s in (step, -step))
        assert found[index] == pytest.approx((above - below) / 2e-6, abs=1e-6)


def clipped_branch(m, w, x):
    return m.cond(
        x.array[0, 0] < 9, lambda: F.sum(F.sin(F.gradient_clip(x @ w, 0.3) * 2)), lambda: w[0, 0]
    )


@pytest.mark.parametrize("f", [clipped, clipped_branch])
def test_clipping_acts_on_the_whole_gradient_of_each_iteration_in_every_pass(f):
    w, x = points()[0]

    def penalty(m):
        def loss(w, x):
            value, slope = ct.func.value_and_grad(functools.partial(f, m), 1)(w, x)
            return value + F.sum(slope**2) * 9

        return loss

    assert_same(natively(grad(penalty(OURS)))(w, x), grad(penalty(PYTHON))(w, x), rtol=1e-9)


def is_native(step):
    return step.compilations >= 1 and " loop " in step.graph()


def run_in_both_modes(make, calls=5):
    """Call the step of `make()` eagerly and compiled. Return the compiled one, and its warnings."""
    results = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ct.CompileWarning)
        for wrap in (lambda step: step), ct.compile:
            np.random.seed(0)
            step, state = make()
            step = wrap(step)
            results.append([plain((step(np.random.randn(4, 2, 3)), state())) for _ in range(calls)])
    assert_same(results[1], results[0], rtol=1e-8, atol=1e-12)
    return step, [str(each.message) for each in caught]


@pytest.mark.parametrize("inputs", [None, 7])
def test_training_a_link_that_the_body_may_initialise(inputs):
    def make():
        cell = L.Linear(inputs, 4)
        optimizer = ct.optimizers.Adam().setup(cell)

        def step(xs):
            def body(h, x):
                h = F.tanh(cell(F.concat([h, x])))
                return h, h

            loss = F.mean(scan(body, np.zeros((2, 4)), xs)[1] ** 2)
            cell.cleargrads()
            loss.backward()
            optimizer.update()
            return loss

        return step, lambda: cell.W

    step, warned = run_in_both_modes(make)
    assert is_native(step)
    assert not warned


@slow
def test_the_graph_does_not_grow_with_the_length():
    def lines(length):
        def loss(w, xs):
            return F.sum(scan(lambda h, x: (F.tanh(h @ w + x), None), xs[0], xs)[0])

        compiled = natively(grad(loss))
        compiled(np.eye(3), np.ones((length, 2, 3)))
        return compiled.step.graph().count("\n")

    assert lines(200) <= lines(20) + 10


def test_the_weight_gradient_is_one_product_over_time():
    def loss(w, xs):
        return F.sum(scan(lambda h, x: (F.tanh(h @ w + x), None), xs[0], xs)[0])

    compiled = natively(grad(loss))
    compiled(np.eye(7), np.ones((11, 2, 7)))
    graph = compiled.step.graph()
    assert re.search(r"^%\d+ = float64\[7, 7\] matmul", graph, re.MULTILINE)
    assert "[11, 7, 7]" not in graph


@pytest.mark.parametrize("wrap", [lambda f: f, natively])
def test_dropout_is_fresh_in_each_iteration_and_its_gradient_uses_the_same_mask(wrap):
    def masks(x):
        def body(_, row):
            return None, scan(lambda _, v: (None, F.dropout(v)), None, row)[1]

        ys, pullback = ct.func.vjp(lambda x: scan(body, None, x)[1], x)
        return ys, pullback(np.ones(x.shape))[0]

    step = wrap(masks)
    (ys, slopes), (others, _) = (plain(step(np.ones((3, 4, 200)))) for _ in range(2))
    assert_array_equal(ys, slopes)
    assert len(np.unique(np.concatenate([ys, others]).reshape(24, 200), axis=0)) == 24
    assert ys.mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("wrap", [lambda f: f, natively])
def test_a_branch_not_taken_hides_a_nan_from_before_the_branch(wrap):
    def f(x, w):
        root = F.sqrt(x)
        return cond(x.array[0] > 0, lambda: F.sum(w @ root), lambda: F.sum(x * 3))

    step, w = wrap(grad(f)), np.array([[1.0, 2.0]])
    with np.errstate(all="ignore"):
        assert_allclose(step(np.array([-1.0, 0.0]), w).array, [3, 3])
        assert_allclose(step(np.array([4.0, 1.0]), w).array, [0.25, 1])


@pytest.mark.parametrize("wrap", [lambda f: f, natively])
def test_a_discarded_carry_adds_nothing_from_any_iteration(wrap):
    def f(x):
        def body(h, _):
            return F.sqrt(h), None

        return scan(body, x, length=3)[0][0]

    with np.errstate(all="ignore"):
        assert_allclose(wrap(grad(f))(np.array([1.0, 0.0])).array, [0.125, 0])


def test_checks_hold_only_for_the_iterations_that_run():
    def pick(table, i):
        return cond(i < 3, lambda: F.embed_id(i[None], table), lambda: table[:1] * 0)

    step, table = natively(pick), np.arange(6.0).reshape(3, 2)
    assert_array_equal(step(table, np.array(2, "i")).array, [[4, 5]])
    assert_array_equal(step(table, np.array(9, "i")).array, [[0, 0]])
    with pytest.raises((IndexError, ValueError)):
        step(table, np.array(-7, "i"))


def test_a_bad_label_in_a_late_iteration_raises():
    def total(ys, ts):
        return scan(lambda s, row: (s + F.softmax_cross_entropy(*row), None), 0.0, (ys, ts))[0]

    step, ys, ts = natively(total), np.zeros((4, 2, 3)), np.zeros((4, 2), "i")
    assert step(ys, ts).array == pytest.approx(4 * np.log(3))
    ts[3, 1] = 3
    with pytest.raises((IndexError, ValueError)):
        step(ys, ts)


@pytest.mark.parametrize("wrap", [lambda f: f, natively, lambda f: lambda x: vmap(f)(x[None])[0]])
def test_while_loop_raises_if_max_steps_is_not_enough(wrap):
    halved = wrap(lambda x: while_loop(lambda x: x.array > 1, lambda x: x / 2, x, max_steps=3))
    assert [halved(np.array(x)).array for x in (8.0, 0.5)] == [1, 0.5]
    with pytest.raises(RuntimeError, match="after 3 steps"):
        halved(np.array(9.0))


def test_results_that_the_first_iteration_cannot_stand_for():
    """The rows' Gram matrix would be singular if they were all the first one."""

    def f(x):
        rows = scan(lambda h, _: (F.sin(h * 3), h), x, length=3)[1]
        return F.inv(rows @ rows.T)

    x = np.array([0.3, 0.9, -0.5])
    assert_same(natively(f)(x), f(x), rtol=1e-9)


def test_a_loop_of_constants_gives_its_true_value_to_python():
    def f(x):
        return x * int(scan(lambda n, _: (n + 2, None), 0, length=5)[0].array)

    assert natively(f)(np.array(3.0)) == 30


def test_reports_keep_the_last_iteration():
    def make():
        observation = {}

        def step(xs):
            def body(h, x):
                ct.report({"h": F.sum(h), "x": x.array.max(), "name": 1})
                return h + x, None

            return scan(body, xs[0], xs, reverse=True)[0]

        return step, observation.copy

    with (reporter := ct.Reporter()):
        step, warned = run_in_both_modes(lambda: (make()[0], reporter.observation.copy))
    assert is_native(step)
    assert not warned


def with_running_statistics():
    norm = L.BatchNormalization(3)
    return norm, lambda: norm.avg_mean


def with_recurrent_link():
    lstm = L.LSTM(3, 3)
    return lstm, lambda: lstm.h


def with_counter():
    count = 0

    def effect(x):
        nonlocal count
        count += 1
        return x * count

    return effect, lambda: count


def with_list():
    seen = []
    return lambda x: seen.append(x) or x, lambda: len(seen)


def with_backward():
    w = ct.Parameter(np.ones(3))
    return lambda x: F.sum(x * w).backward() or x, lambda: w.grad


def with_gradient_of_history():
    w = ct.Parameter(np.ones(3))
    return lambda x: x * w + ct.grad([F.sum(F.sin(x * w))], [w])[0], lambda: w


@pytest.mark.parametrize(
    "effects",
    [
        with_running_statistics,
        with_recurrent_link,
        with_counter,
        with_list,
        with_backward,
        with_gradient_of_history,
    ],
)
@pytest.mark.parametrize("name", ["scan", "while_loop", "cond"])
def test_side_effects_keep_a_step_eager_and_right(name, effects):
    def make():
        effect, state = effects()

        def step(xs):
            if name == "scan":
                return scan(lambda h, x: (effect(h) + x, None), xs[0], xs)[0]
            if name == "cond":
                return cond(xs.sum() > 0, effect, F.sin, xs[0])
            return while_loop(
                lambda s: s[0].array < 3, lambda s: (s[0] + 1, effect(s[1])), (0, xs[0])
            )

        return step, state

    _, warned = run_in_both_modes(make)
    if (name, effects) != ("cond", with_gradient_of_history):
        assert re.search(
            rf"runs eagerly while .*test_control_flow.py:\d+ .* inside {name}", warned[0]
        )


def test_print_runs_in_each_iteration(capsys):
    step = ct.compile(lambda xs: scan(lambda h, x: (print("row") or h + x, None), 0.0, xs)[0])
    with pytest.warns(ct.CompileWarning):
        assert [step(np.ones(3)).array for _ in range(4)] == [3] * 4
    assert capsys.readouterr().out == "row\n" * 12


def test_under_vmap_each_example_has_the_effects_of_its_own_branch():
    seen = []

    def f(x):
        return cond(x.array > 0, lambda: seen.append(1) or x * len(seen), lambda: -x)

    assert_array_equal(vmap(f)(np.array([-1.0, 2.0, -3.0])).array, [1, 2, 3])


def test_a_python_branch_in_a_compiled_body_points_to_cond():
    def f(xs):
        return scan(lambda h, x: (h + x if h.array > 0 else h - x, None), xs[0], xs)[0]

    with pytest.raises(ct.CompileError, match=r"scan: .*test_control_flow.py:\d+ .*ct.func.cond"):
        natively(f)(np.ones(3))


@pytest.mark.parametrize("wrap", [lambda f: f, natively])
def test_empty_loops(wrap):
    def f(xs):
        h, ys = scan(lambda h, x: (h + x, F.tile(h, 2)), np.ones(3), xs)
        return h, ys, scan(lambda h, _: (h, h), xs, length=2)[1]

    h, ys, stack = wrap(f)(np.zeros((0, 3)))
    assert_array_equal(h.array, np.ones(3))
    assert (ys.shape, stack.shape) == ((0, 6), (2, 0, 3))


ONES = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: scan(lambda c, x: ({"h": x}, None), {"h": 0.0}, ONES),
            r"carry\['h'\] is float64\[\] in init, but float64\[3\] after the body",
        ),
        (
            lambda: while_loop(lambda s: True, lambda s: [s[0], F.cast(s[1], "f")], [1, ONES]),
            r"state\[1\] is float64\[2, 3\] in init, but float32\[2, 3\]",
        ),
        (lambda: scan(lambda c, x: ((c, c), None), 0.0, ONES), "carry has the structure"),
        (lambda: scan(lambda c, x: c, 0.0, ONES), "must return a pair"),
        (lambda: scan(lambda c, x: (c, "a"), 0.0, ONES), "y is a str"),
        (lambda: scan(F.add, 0.0, (ONES, ONES.T)), r"lengths differ: {'xs\[0\]': 2, 'xs\[1\]': 3}"),
        (lambda: scan(F.add, 0.0, ONES, length=3), "lengths differ"),
        (lambda: scan(F.add, 0.0), "pass xs or length"),
        (lambda: scan(F.add, 0.0, 1.0), "xs has no axis"),
        (lambda: scan(F.add, 0.0, length=-1), "length"),
        (lambda: scan(F.add, 0.0, ONES, np.array(3)), "between 0 and the 2 rows of xs, not 3"),
        (lambda: scan(F.add, 0.0, length=np.array(-1)), "0 or more, not -1"),
        (lambda: scan(F.add, 0.0, length=2.0), "one integer, but has the dtype float64"),
        (lambda: scan(None, 0.0, ONES), "body must be a function"),
        (lambda: cond(ONES > 0, F.sin, F.cos, 1.0), r"one boolean, but has the shape \(2, 3\)"),
        (lambda: cond(1.0, F.sin, F.cos, 1.0), "one boolean, but has the dtype float64"),
        (
            lambda: vmap(lambda x: cond(x.array[0] > 0, F.sin, F.sum, x))(ONES),
            r"result is float64\[3\] from if_true, but float64\[\] from if_false",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@slow
def test_smooth_functions_of_a_zero_norm_keep_their_curvature():
    def within(x):
        return scan(lambda s, row: (s + F.cos(F.norm(row)), None), 0.0, x)[0]

    def across(x):
        return scan(lambda s, row: (s * s + F.norm(row), None), 0.0, x)[0]

    x = np.array([[0.0, 0.0], [3.0, 4.0]])
    expected = np.zeros((2, 2))
    assert_allclose(natively(ct.func.hessian(within))(x).array[0, :, 0], expected - np.eye(2))
    step = ct.compile(ct.func.hessian(across))
    for _ in range(5):
        assert_allclose(step(x).array[0, :, 0], expected + 2 * np.eye(2))


class Cube(ct.FunctionNode):
    def forward(self, inputs):
        self.saved = inputs[0] * 3
        self.retain_inputs((0,))
        return (inputs[0] ** 3,)

    def backward(self, indexes, grads):
        return (self.get_retained_inputs()[0] * self.saved * grads[0],)


CELLS = {
    "own node": lambda h, w: Cube().apply((F.sin(h @ w),))[0],
    "callback": lambda h, w: h @ F.inv(w + 3 * np.eye(3, dtype=w.dtype) + F.sum(h) / 9),
    "forget": lambda h, w: F.forget(lambda h: F.tanh(h @ w), h),
    "compiled": ct.compile(lambda h, w: F.tanh(h @ w)),
    "norm clip": lambda h, w: F.tanh(F.gradient_clip_norm(h @ w, 0.4)),
    "tied weight": lambda h, w: F.tanh(F.linear(h, w * w) + w[0]),
    "layer norm": lambda h, w: F.layer_normalization(F.relu(h @ w) + h, w[0], w[1]),
    "softmax": lambda h, w: F.softmax(h @ w) + F.max(h, axis=0),
    "index": lambda h, w: w[F.argmax(h, axis=1).array] * h,
}


@slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("d", 1e-9), ("f", 2e-4), ("e", 0.05)])
@pytest.mark.parametrize("name", CELLS)
def test_other_features_in_a_body(name, dtype, tolerance):
    def training(m):
        w = ct.Parameter(points()[0][0].astype(dtype))
        cell = CELLS[name] if m is OURS else inspect.unwrap(CELLS[name])

        def body(h, row):
            h = cell(h + row, w)
            return h, m.cond(row.array[0] > 0, lambda: cell(h, w), lambda: h)

        def step(x):
            h, ys = m.scan(body, x[:2], x)
            count = np.zeros((), "i")
            _, h = m.while_loop(
                lambda s: ct.as_array(s[0]) < 2,
                lambda s: (s[0] + 1, cell(s[1], w)),
                (count, h),
            )
            w.cleargrad()
            (F.mean(h) + F.mean(ys)).backward(loss_scale=4)
            return h, w.grad

        return step

    compiled = natively(training(OURS))
    for _, x in points():
        x = ct.Variable(x.astype(dtype), requires_grad=False)
        assert_same(compiled(x), training(PYTHON)(x), tolerance, tolerance)


@pytest.mark.parametrize(("setting", "value"), [("debug", True), ("enable_backprop", False)])
@slow
def test_settings(setting, value):
    ours, python = (functools.partial(first_order, program("cond", m)) for m in (OURS, PYTHON))
    with ct.using_config(setting, value):
        assert_same(natively(ours)(*points()[0]), python(*points()[0]), rtol=1e-9)


@slow
@pytest.mark.parametrize("wrap", [lambda f: f, natively])
def test_a_checkpointed_scan_keeps_few_states(wrap):
    def peak(checkpoint):
        def loss(x):
            return F.sum(
                scan(lambda h, _: (F.sin(h), None), x, None, 400, checkpoint=checkpoint)[0]
            )

        step, x = wrap(grad(loss)) if wrap is natively else first_gradient(loss), np.ones(4000)
        tracemalloc.start()
        try:
            step(x)
            size = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        if wrap is natively:
            shapes = re.findall(r"float64\[([\d, ]+)\] result", step.step.graph())
            size = max(8 * np.prod(list(map(int, shape.split(",")))) for shape in shapes)
        return size / x.nbytes

    assert peak(True) < 130 < 400 <= peak(False)


def first_gradient(loss):
    return lambda x: loss(ct.Variable(x)).backward()


@pytest.mark.parametrize("is_inside", [False, True])
def test_an_opaque_function_sees_only_true_values(is_inside):
    seen = hidden([])
    record = ct.opaque(lambda x: seen().append(float(x)) or x)

    def f(xs):
        total = scan(lambda s, x: (s + (record(x.array) if is_inside else x), None), 0.0, xs)[0]
        return total.array if is_inside else record(total.array)

    step = ct.compile(f)
    with pytest.warns(ct.CompileWarning) if is_inside else contextlib.nullcontext():
        assert [step(np.arange(3.0) + i) for i in range(6)] == [3, 6, 9, 12, 15, 18]
    expected = np.add.outer(range(6), range(3)) if is_inside else np.arange(3, 19, 3)
    assert seen() == expected.ravel().tolist()
    assert step.compilations == (not is_inside)


def test_no_call_of_a_training_step_runs_each_iteration_in_python():
    runs, cell = hidden([]), L.Linear(3, 3)
    optimizer = ct.optimizers.Adam().setup(cell)

    def body(h, x):
        runs().append(None)
        return F.tanh(cell(h) + x), None

    step = ct.compile(lambda xs: optimizer.update(lambda: F.sum(scan(body, xs[0], xs)[0])))
    for _ in range(4):
        step(np.ones((100, 2, 3)))
    assert len(runs()) < 100
    assert (optimizer.t, cell.W.update_rule.t, step.compilations) == (4, 4, 1)


@pytest.mark.parametrize("is_inside", [False, True])
@slow
def test_dropout_with_forget_around_or_inside_a_scan(is_inside):
    def drop_rows(x):
        drop = functools.partial(F.forget, F.dropout) if is_inside else F.dropout
        return F.dropout(scan(lambda _, row: (None, drop(row)), None, x)[1])

    def masks(x):
        x = ct.Variable(x)
        y = drop_rows(x) if is_inside else F.forget(drop_rows, x)
        return y, ct.grad([F.sum(y)], [x])[0]

    assert_array_equal(*plain(natively(masks)(np.ones((3, 50)))))


@pytest.mark.parametrize("checkpoint", [False, True])
@slow
def test_a_scan_draws_the_numbers_of_a_python_loop(checkpoint):
    def loss(m, w, x):
        def body(h, row):
            h = F.dropout(w @ h + row)
            h, _ = m.scan(lambda h, _: (F.sin(F.dropout(h)) + 1, None), h, length=2)
            return h, F.dropout(h)

        ys = m.scan(body, np.zeros(3), F.dropout(x), reverse=True, checkpoint=checkpoint)[1]
        return F.sum(F.dropout(ys) ** 2)

    compiled, results = natively(grad(functools.partial(loss, OURS))), []
    compiled(*points()[0])
    for f in compiled.step, grad(functools.partial(loss, PYTHON)):
        np.random.seed(3)
        results.append([f(*point) for point in points()])
    assert_same(*results, rtol=1e-9, atol=1e-12)


def test_a_branch_may_give_integers_and_booleans():
    def f(x):
        return cond(x.array > 0, lambda: (2, np.ones(2, bool)), lambda: (3, np.zeros(2, bool)))

    numbers, flags = vmap(f)(np.array([1.0, -1.0]))
    assert (numbers.array.tolist(), flags.array.tolist()) == ([2, 3], [[True] * 2, [False] * 2])

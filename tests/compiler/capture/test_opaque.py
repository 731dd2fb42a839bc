"""`ct.opaque`: functions that a native step calls once on every call."""

import contextlib
import copy
import pickle
import time
import warnings

import numpy as np
import pytest
import scipy.optimize

import catenary as ct
import catenary.functions as F
import catenary.links as L
from catenary._src.base.modes import using_modes
from catenary._src.compiler.capture.variant import FIRST_AUDIT
from tests.compiler.capture.twins import (
    SETTLE,
    Net,
    assert_same,
    batches,
    like_eager,
    marked_line,
    state_of,
    warnings_like_eager,
)

X = np.linspace(0.5, 2, 4)


@ct.opaque
def cube_root(a):
    x = np.ones_like(a)
    while np.abs(x**3 - a).max() > 1e-12:
        x -= (x**3 - a) / (3 * x**2)
    return x


class CubeRoot(ct.FunctionNode):
    def forward(self, inputs):
        self.retain_outputs((0,))
        return (cube_root(inputs[0]),)

    def backward(self, indexes, grad_outputs):
        (y,) = self.get_retained_outputs()
        return (grad_outputs[0] / (3 * y**2),)


def root(x):
    return CubeRoot().apply((x,))[0]


def counting(function=np.copy):
    """An opaque function, and the list of its first arguments."""
    seen = []

    @ct.opaque
    def counted(*args):
        seen.append(args[0] if args else None)
        return function(*args)

    return counted, seen


def learner(function):
    """An optimizer, and a step that weights its loss by `function` of the inputs."""
    model = Net()
    optimizer = ct.optimizers.Adam().setup(model)

    def step(x, t):
        model.cleargrads()
        y = model(x)
        weight = function(y.array)  # here
        F.softmax_cross_entropy(y * weight, t).backward()
        optimizer.update()

    return optimizer, step


def test_a_node_with_a_solver_has_implicit_derivatives_of_second_order():
    @ct.compile
    def step(a):
        a = ct.Variable(a)
        (slope,) = ct.grad([F.sum(root(a))], [a], enable_double_backprop=True)
        return slope, ct.grad([F.sum(slope)], [a])[0]

    for a in (X * n for n in range(1, 7)):
        assert_same(step(a), (a ** (-2 / 3) / 3, -2 / 9 * a ** (-5 / 3)), rtol=1e-10)
    assert step.compilations == 1
    assert "call cube_root" in step.graph()


def test_what_it_reads_is_never_stale_and_never_recompiles(tmp_path):
    path, options = tmp_path / "gain.txt", {"shift": 0}

    @ct.opaque
    def read():
        return np.array(float(path.read_text()) + options["shift"] + 0 * time.time())

    step = ct.compile(lambda x: x * read())
    for i in range(FIRST_AUDIT + SETTLE):
        path.write_text(str(i))
        options["shift"] = -2 * i
        assert_same(step(X), X * -i)
    assert step.compilations == 1


@pytest.mark.parametrize("is_repeatable", [False, True])
def test_it_is_called_once_in_order_even_if_unused_or_given_the_same(is_repeatable):
    counted, seen = counting()

    @ct.compile
    def step(x):
        counted(x), counted(x), counted(3.0), counted(np.zeros(2)), counted(x + 1)
        return x

    for i in range(FIRST_AUDIT + SETTLE):
        seen.clear()
        with using_modes(is_repeatable=is_repeatable):
            step(X + i)
        assert_same(seen, [X + i, X + i, 3.0, np.zeros(2), X + i + 1])
    assert step.compilations == 1


@pytest.mark.parametrize("at", range(1, SETTLE))
@pytest.mark.parametrize("is_before", [False, True])
def test_it_is_called_once_when_a_check_fails(at, is_before):
    counted, seen = counting(lambda x: x + len(seen))

    @ct.compile
    def step(x, index):
        x = np.tanh(x)
        y = x if is_before else counted(x)
        try:
            y = y * x[index]
        except IndexError:
            y = -y
        return counted(y) if is_before else y

    for i in range(SETTLE + 2):
        factor, x = -1 if i == at else np.tanh(X[1]), np.tanh(X)
        expected = x * factor + i + 1 if is_before else (x + i + 1) * factor
        assert_same(step(X, np.array([9 if i == at else 1])), expected, rtol=1e-12)
        assert len(seen) == i + 1
    assert step.compilations == 1


def test_it_is_called_once_when_a_first_call_that_was_traced_is_redone_eagerly():
    counted, seen = counting()
    scales = {}

    @ct.compile
    def step(x):
        x = counted(x)
        if not scales:
            scales["x"] = float(x.max())  # a trace is refused here
        return x / scales["x"]

    for i in range(1, SETTLE):
        with using_modes(is_repeatable=True):
            assert_same(step(X * i), X * i / 2)
        assert len(seen) == i
    assert step.compilations == 1


@pytest.mark.parametrize("at", range(1, SETTLE))
def test_an_exception_leaves_the_state_unchanged(at):
    counted, seen = counting(lambda y: np.ones_like(y) / (1 // (len(seen) != at + 1)))
    optimizer, function = learner(counted)
    step = ct.compile(function)
    for i, batch in enumerate(batches(SETTLE + 2)):
        if i == at:
            before = state_of(optimizer)
            with pytest.raises(ZeroDivisionError):
                step(*batch)
            assert_same(state_of(optimizer), before)
        else:
            step(*batch)
        assert len(seen) == i + 1
    assert (optimizer.t, step.compilations) == (SETTLE + 1, 1)


@pytest.mark.parametrize("other", [lambda y: y[:1], lambda y: y.astype("d"), lambda y: (y,)])
def test_a_result_of_another_form_raises_and_leaves_the_state_unchanged(other):
    counted, seen = counting(lambda y: other(y) if len(seen) == SETTLE + 1 else y)
    optimizer, function = learner(counted)
    step, batch = ct.compile(function), next(batches(1))
    for _ in range(SETTLE):
        step(*batch)
    before = state_of(optimizer)
    with pytest.raises(ct.CompileError, match=marked_line(learner) + r".* gave float32\[5, 3\]"):
        step(*batch)
    assert_same(state_of(optimizer), before)
    step(*batch)
    assert (len(seen), optimizer.t, step.compilations) == (SETTLE + 2, SETTLE + 1, 1)


@pytest.mark.parametrize("write", [lambda xs: xs[0].fill(1), lambda xs: xs.append("more")])
def test_a_write_to_an_argument_is_refused(write):
    clobber = ct.opaque(write)

    def step(x):
        clobber([x])  # here

    compiled, x = ct.compile(step), np.zeros(2)
    compiled(x.copy())
    with pytest.raises(ct.CompileError, match=marked_line(step) + ".*writes to an argument"):
        compiled(x)
    assert x.tolist() == [0, 0]


def test_nests_and_python_numbers_pass_both_ways():
    @ct.opaque
    def solve(terms, *, tolerance, method):
        assert type(tolerance) is float and method == "brent"
        found, info = scipy.optimize.brentq(
            lambda v: v**3 - terms["a"].sum(), 0, 9, xtol=tolerance, full_output=True
        )
        return {"root": found, "rest": (info.converged, None, "done", np.fft.rfft(terms["a"]))}

    def scenario(wrap):
        @wrap
        def step(x, tolerance):
            result = solve({"a": x}, tolerance=tolerance, method="brent")
            converged, nothing, word, spectrum = result["rest"]
            assert nothing is None and word == "done"
            scaled = np.where(converged, x * (2 * result["root"]), result["root"])
            return scaled, abs(spectrum), F.sum(ct.Variable(x) * result["root"])

        for i in range(1, SETTLE + 1):
            yield step(X.astype("f") * i, 1e-9 / i)

    like_eager(scenario, compilations=1)


def test_it_sees_real_arrays_and_settings_where_the_step_shares_them():
    def scenario(wrap):
        class Model(ct.Chain):
            def __init__(self):
                super().__init__()
                self.solves = 0
                with self.init_scope():
                    self.layer = L.Linear(4, 4)

            @ct.opaque
            def solve(self, b):
                self.solves += 1
                matrix = self.layer.W.array
                assert memoryview(matrix).ndim == 2
                return np.linalg.solve(matrix + 3 * np.eye(4), b.T).T.astype("f") * ct.config.train

        model = Model()
        optimizer = ct.optimizers.SGD(0.1).setup(model)

        @wrap
        def step(x):
            model.cleargrads()
            with ct.using_config("train", False):
                zero = model.solve(x)
            F.mean_squared_error(model.layer(x), model.solve(x) + zero).backward()
            optimizer.update()

        for x, _ in batches(SETTLE + 1):
            step(x)
            yield model.layer.W, model.solves

    like_eager(scenario, compilations=1)


def test_each_variant_calls_it_with_its_own_settings():
    read = ct.opaque(lambda x: x * ct.config.train)
    step = ct.compile(lambda x: read(x))
    for train in [True, False] * SETTLE:
        with ct.using_config("train", train):
            assert_same(step(X), X * train)


@pytest.mark.parametrize("change", ["array", "view", "item", "attribute"])
def test_state_that_the_step_has_changed_is_seen(change):
    def scenario(wrap):
        class Box:
            gain = 1.0

        array, options, box = np.zeros(4), {"shift": 0.0}, Box()
        view = array[:2]
        read = ct.opaque(lambda: view.sum() + options["shift"] + box.gain)

        @wrap
        def step(x):
            if change in ("array", "view"):
                (array if change == "array" else view)[...] += x[0]
            elif change == "item":
                options["shift"] = x[0]
            else:
                box.gain = x[1]
            return x * read()

        for i in range(SETTLE + 2):
            yield step(X * i)

    (message,) = warnings_like_eager(scenario)
    assert "after changing that" in message


def test_state_that_it_can_reach_only_later_is_seen():
    def scenario(wrap):
        array, sources = np.zeros(4), {"shift": np.ones(4)}
        read = ct.opaque(lambda: sources["shift"].sum())

        @wrap
        def step(x):
            array[...] += x
            return x * read()

        for i in range(SETTLE + 4):
            sources["shift"] = array[:] if i > SETTLE else np.full(4, i, float)
            yield step(X)

    (message,) = warnings_like_eager(scenario)
    assert "after changing that" in message


@pytest.mark.parametrize("use", ["addgrads", "cleargrads", "deepcopy", "caught"])
def test_a_changed_gradient_that_it_reaches_through_other_code_is_refused(use):
    model, total, calls = L.Linear(4, 1), L.Linear(4, 1), []

    @ct.opaque
    def collect():
        calls.append(None)
        if len(calls) != SETTLE + 1:
            return
        if use == "caught":
            with contextlib.suppress(Exception):
                copy.deepcopy(model)
        else:
            uses = {"addgrads": total.addgrads, "cleargrads": L.Linear.cleargrads}
            uses.get(use, copy.deepcopy)(model)

    def step(x):
        model.cleargrads()
        F.sum(model(x)).backward()
        collect()  # here

    compiled, x = ct.compile(step), X[None].astype("f")
    for _ in range(SETTLE):
        compiled(x)
    with pytest.raises(ct.CompileError, match=marked_line(step) + ".*the gradient of model"):
        compiled(2 * x)
    assert_same(model.W.grad, x)
    assert compiled.compilations == 1


@pytest.mark.parametrize("source", ["argument", "buffer", "state"])
def test_its_results_share_no_memory_in_any_mode(source):
    def scenario(wrap):
        buffer, state = np.zeros(4), np.zeros(4)

        @ct.opaque
        def give(x):
            buffer[...] = x
            return {"y": [x if source == "argument" else buffer if source == "buffer" else state]}

        @wrap
        def step(x):
            z = 2 * x
            (first,), (second,) = give(z)["y"], give(x)["y"]
            first += 1
            z *= 3
            state[...] += 1
            return first, second, z

        for i in range(SETTLE + 2):
            yield step(X * i), state

    if source == "argument":
        assert_same(next(scenario(lambda f: f))[0], (np.ones(4), np.zeros(4), np.zeros(4)))
    like_eager(scenario, compilations=1)


def test_its_python_numbers_have_pythons_arithmetic_and_stay_python_numbers():
    solve = ct.opaque(lambda x: (int(x), bool(x > 2), float(x)))

    def step(x):
        count, flag, residual = solve(x)
        assert isinstance(count, int) and isinstance(flag, bool)
        total = flag + flag + (residual > 1) + (residual > 2)
        return total, -flag, count**21, 1 / (residual - 8), (6.5 - residual) ** 0.5, flag

    compiled = ct.compile(step)
    for x in map(np.array, [1.0, 2, 3, 4, 5, 6, 7, 9, 3]):
        assert repr(compiled(x)) == repr(step(x))
    with pytest.raises(ZeroDivisionError):
        compiled(np.array(8.0))
    assert compiled.compilations == 1


@pytest.mark.parametrize("first", [0, SETTLE])
@pytest.mark.parametrize("change", ["array", "item"])
def test_state_that_it_changes_is_seen_by_the_rest_of_the_step(first, change):
    def scenario(wrap):
        array, options, calls = np.zeros(4), {"shift": 0.0}, []

        @ct.opaque
        def write(x):
            calls.append(None)
            if len(calls) > first and change == "array":
                array[...] += x
            elif len(calls) > first:
                options["shift"] += 1

        @wrap
        def step(x):
            before = x + array + options["shift"]
            write(x)
            return before, x + array + options["shift"]

        for i in range(SETTLE + 4):
            yield step(X * i), len(calls)

    warnings_like_eager(scenario)


@pytest.mark.parametrize("is_repeatable", [False, True])
def test_it_may_draw_random_numbers(is_repeatable):
    noise = ct.opaque(lambda: np.random.rand(4))

    def scenario(wrap):
        step = wrap(lambda x: x + noise())
        for _ in range(FIRST_AUDIT + SETTLE):
            with using_modes(is_repeatable=is_repeatable):
                y = step(X)
            yield y

    like_eager(scenario, compilations=1)


def test_it_may_draw_random_numbers_between_the_steps_own():
    noise = ct.opaque(lambda: np.random.rand(4))

    def scenario(wrap):
        step = wrap(lambda x: F.dropout(x + noise()))
        return (step(X) for _ in range(SETTLE))

    assert len(warnings_like_eager(scenario)) == 1


def test_another_object_as_an_argument_is_another_variant():
    class Mesh:
        def __init__(self, size):
            self.size = size

    assemble = ct.opaque(lambda mesh, x: x * mesh.size)
    step, meshes = ct.compile(lambda mesh, x: assemble(mesh, x)), [Mesh(2), Mesh(3)]
    for i in range(2 * SETTLE):
        meshes[i % 2].size += 1
        assert_same(step(meshes[i % 2], X), X * meshes[i % 2].size)
    assert step.compilations == 2


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: ct.opaque(lambda: x * 2)(), "made inside the step"),
        (lambda x: apply(lambda: x * 2), "passes a function"),
        (lambda x: unwrap(ct.Variable(x)), "passes a Variable"),
        (lambda x: minimise(x).x, "gets a OptimizeResult"),
    ],
)
def test_what_cannot_be_a_callback_runs_eagerly(function, cause):
    def scenario(wrap):
        step = wrap(function)
        return (step(X * i) for i in range(SETTLE))

    (message,) = warnings_like_eager(scenario)
    assert cause in message


apply, unwrap = ct.opaque(lambda function: function()), ct.opaque(lambda v: v.array * 2)
minimise = ct.opaque(lambda x: scipy.optimize.minimize(lambda v: ((v - x) ** 2).sum(), x))


def test_it_may_call_compiled_steps_and_other_opaque_functions():
    inner = ct.compile(lambda x: cube_root(x) * 2)
    outer = ct.opaque(lambda x: inner(x) if x.sum() > 7 else cube_root(x))

    def scenario(wrap):
        step = wrap(lambda x: outer(x) + 1)
        return (step(X * (1 + i % 2)) for i in range(SETTLE + 2))

    like_eager(scenario, compilations=1)


@pytest.mark.parametrize("wrap", [lambda f: f, ct.compile])
def test_under_vmap_it_is_called_once_for_each_example(wrap):
    counted, seen = counting()
    step = wrap(lambda a: ct.func.vmap(lambda v: v * counted(v.array))(counted(a)))
    for a in (X.reshape(4, 1) * [i, 2] for i in range(1, SETTLE + 1)):
        seen.clear()
        assert_same(step(a), a * a)
        assert_same(seen, [a, *a])
    assert getattr(step, "compilations", 1) == 1


@pytest.mark.parametrize("wrap", [lambda f: f, ct.compile])
def test_implicit_derivatives_can_be_mapped(wrap):
    step = wrap(lambda a: ct.func.vmap(ct.func.grad(lambda v: F.sum(root(v))))(a))
    for a in (X.reshape(4, 1) * [i, 2] for i in range(1, SETTLE + 1)):
        assert_same(step(a), a ** (-2 / 3) / 3, rtol=1e-10)
    assert getattr(step, "compilations", 1) == 1


def test_per_example_gradients_have_the_exact_norms():
    link, x = L.Scale(W_shape=(1,)), X.reshape(4, 1)
    link.W.array = np.array([2.0])
    norms = ct.privacy.per_example_norms(link, lambda x: F.sum(root(link(x))), x)
    assert_same(norms, np.cbrt(2 * X) / 6, rtol=1e-10)


def privately(link, noise=0):
    optimizer = ct.optimizers.SGD(1.0).setup(link)
    sizes = {"batch_size": 4, "dataset_size": 4}
    return ct.privacy.PrivateOptimizer(optimizer, max_norm=0.2, noise_multiplier=noise, **sizes)


def test_a_private_update_clips_each_implicit_gradient():
    link = L.Scale(W_shape=(1,))
    link.W.array, optimizer = np.array([2.0]), privately(link)
    for _ in range(3):
        w = link.W.item()
        optimizer.update(lambda x: F.sum(root(link(x))), X.reshape(4, 1))
        step = np.minimum(np.cbrt(w * X) / (3 * w), 0.2).mean()
        assert link.W.item() == pytest.approx(w - step, rel=1e-5)


def test_it_cannot_carry_one_private_example_to_another():
    link, last = L.Scale(W_shape=(1,)), [0.05]
    link.W.array = np.array([2.0])

    @ct.opaque
    def previous(x):
        found, last[0] = np.array([last[0]]), x.item()
        return found

    with pytest.warns(ct.CompileWarning, match="one example to another"):
        privately(link, 1e-9).update(lambda x: F.sum(link(x) * previous(x)), X.reshape(4, 1))
    assert link.W.item() == pytest.approx(2 - 0.05 * X.mean(), rel=1e-5)


def test_it_is_the_plain_function_eagerly_and_can_be_pickled():
    x = object()
    assert ct.opaque(lambda v: v)(x) is x
    assert pickle.loads(pickle.dumps(cube_root)) is cube_root is copy.deepcopy(cube_root)
    assert pickle.loads(pickle.dumps(ct.opaque(np.cbrt)))(8) == 2
    with pytest.raises(TypeError, match="takes a function, not int"):
        ct.opaque(3)


def test_it_is_called_once_with_true_values_after_a_loop():
    def scenario(wrap):
        counted, seen = counting()
        step = wrap(lambda a: counted(ct.func.scan(lambda y, x: (y + x, None), a[0], a)[0].array))
        for i in range(SETTLE + 2):
            yield step(X * i), seen

    like_eager(scenario, compilations=1)


def test_a_loop_that_calls_it_runs_eagerly():
    def scenario(wrap):
        step = wrap(lambda a: ct.func.scan(lambda y, x: (root(y + x), None), a[0], a)[0])
        return (step(X * i) for i in range(1, SETTLE))

    (message,) = warnings_like_eager(scenario)
    assert "calls an opaque function inside scan" in message


@pytest.mark.parametrize("from_call", [0, 6])
def test_the_later_report_of_a_key_wins(from_call):
    @ct.opaque
    def solve(x):
        if x[0] >= from_call:
            ct.report({"value": -x[0]})
        return x * 2

    def function(x):
        ct.report({"value": x[0], "other": x[1]})
        return solve(x)

    step = ct.compile(function)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ct.CompileWarning)
        for i in range(9):
            with ct.Reporter().scope(observation := {}):
                step(np.array([i, 1.0]))
            assert observation == {"value": -i if i >= from_call else i, "other": 1}
    assert step.compilations == (from_call > 0)


def test_a_returned_float_beyond_the_range_of_float32_keeps_its_value():
    factor = ct.opaque(lambda power: 10.0 ** int(power))
    step = ct.compile(lambda x, power: (ct.Variable(x) * factor(power)).array)
    for power in [0, 1, 2, 3, -50]:
        found = step(np.full(2, 1e30, "f"), np.array(power))
        np.testing.assert_allclose(found, np.full(2, 10.0 ** (30 + power)), 1e-6)

import copy
import math

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from catenary.optimizer_hooks import GradientClipping, GradientHardClipping, WeightDecay
from tests.clipping.oracle import (
    CALLS,
    DTYPES,
    anywhere,
    assert_clipped,
    compiled_once,
    each_wrapper,
    eager,
    exact_norm,
    random_array,
)
from tests.optim.hooks.tools import model_of, singles, stepper


class TestGradientClipping:
    @each_wrapper
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_the_guarantees_hold_anywhere_in_the_range(self, wrap, dtype):
        rng, hook = np.random.default_rng(0), GradientClipping(1.0)
        step = stepper(wrap, model_of(dtype, a=(4, 5), b=()), hook)
        for trial in range(200):
            ordinary = trial < CALLS or trial % 2
            magnitude = 2.0 if ordinary else anywhere(rng, dtype)
            hook.threshold = rng.uniform(0.1, 9) if ordinary else anywhere(rng, dtype)
            gradients = [random_array(rng, shape, dtype, magnitude) for shape in [(4, 5), ()]]
            assert_clipped(gradients, step(*gradients), hook.threshold)
            assert type(hook.norm) is np.float64
            assert hook.norm == pytest.approx(float(exact_norm(gradients)), rel=1e-14, abs=5e-324)
        assert compiled_once(step.step)

    @each_wrapper
    @pytest.mark.parametrize(
        ("values", "dtype", "threshold", "expected"),
        [
            ([3e20, 4e20], np.float32, 1, [0.6, 0.8]),
            ([300, 400], np.float16, 1, [0.6, 0.8]),
            ([3e-7, 4e-7], np.float32, 1e-6, [3e-7, 4e-7]),
            ([3, 4], np.float32, math.inf, [3, 4]),
            ([0, 0], np.float32, 1, [0, 0]),
        ],
    )
    def test_where_other_libraries_fail(self, wrap, values, dtype, threshold, expected):
        step = stepper(wrap, model_of(dtype, w=2), GradientClipping(threshold))
        for _ in range(CALLS):
            (moved,) = step(np.array(values, dtype))
            np.testing.assert_allclose(moved, expected, rtol=3 * np.finfo(dtype).eps)

    @each_wrapper
    def test_a_tied_parameter_is_counted_clipped_and_updated_once(self, wrap):
        first, second, hook = model_of(w=2), ct.Link(), GradientClipping(1)
        with second.init_scope():
            second.w = first.w
        optimizer = ct.optimizers.SGD(1.0).setup(ct.ChainList(first, second))
        optimizer.add_hook(hook)
        step = wrap(lambda: optimizer.update(lambda: 3 * first.w[0] + 4 * second.w[1]))
        for count in range(1, CALLS + 1):
            step()
            np.testing.assert_allclose(first.w.array / -count, [0.6, 0.8], rtol=1e-6)
            assert hook.norm == 5

    @each_wrapper
    def test_a_loss_scale_is_divided_out_first(self, wrap):
        model, hook = model_of(w=2), GradientClipping(1)
        optimizer = ct.optimizers.SGD(1.0).setup(model)
        optimizer.add_hook(hook)

        @wrap
        def step():
            model.cleargrads()
            (3 * model.w[0] + 4 * model.w[1]).backward(loss_scale=128)
            optimizer.update()

        for count in range(1, CALLS + 1):
            step()
            np.testing.assert_allclose(model.w.array / -count, [0.6, 0.8], rtol=1e-6)
            assert hook.norm == 5

    def test_one_array_as_two_gradients_is_scaled_once_and_not_written_to(self):
        (shared,) = singles(3)
        moved = stepper(eager, model_of(a=1, b=1), GradientClipping(1))(shared, shared)
        assert_clipped(singles(3, 3), moved, 1)
        assert shared == 3

    def test_frozen_and_uninitialised_parameters_do_not_count(self):
        model = model_of(a=1, b=1)
        with model.init_scope():
            model.lazy = ct.Parameter()
        optimizer = ct.optimizers.SGD(1.0).setup(model)
        optimizer.add_hook(GradientClipping(1))
        model.b.update_rule.enabled = False
        model.a.grad, model.b.grad = singles(3, 4)
        optimizer.update()
        assert (model.a.item(), model.b.item()) == (pytest.approx(-1), 0)

    @each_wrapper
    def test_on_a_rule_it_clips_that_parameter_alone(self, wrap):
        model, hook = model_of(a=1, b=1), GradientClipping(1)
        step = stepper(wrap, model, None)
        model.a.update_rule.add_hook(hook)
        for _ in range(CALLS):
            np.testing.assert_allclose(step(*singles(-3, 4)), [[-1], [4]], rtol=1e-6)
            assert hook.norm == 3

    @each_wrapper
    @pytest.mark.parametrize("on_rule", [False, True])
    @pytest.mark.parametrize("action", ["raise", "skip"])
    @pytest.mark.parametrize("bad", [np.inf, np.nan])
    def test_a_non_finite_step_leaves_no_trace(self, wrap, on_rule, action, bad):
        def train(spoil):
            model, hook = model_of(a=1, b=1), GradientClipping(1, nonfinite=action)
            optimizer = ct.optimizers.Adam().setup(model)
            (model.b.update_rule if on_rule else optimizer).add_hook(hook)
            step = stepper(wrap, model, None, optimizer).step
            for index in range(CALLS + 2):
                if spoil and index in (0, CALLS):
                    if action == "skip":
                        step(*singles(7, bad))
                    else:
                        with pytest.raises(FloatingPointError, match=r"gradient of /?b holds"):
                            step(*singles(7, bad))
                    if action == "skip" or wrap is eager:  # a compiled call that raises is undone
                        np.testing.assert_equal([hook.norm, model.a.grad[0]], [bad, 7])
                step(*singles(index, 4))
            assert hook.skipped == (2 if spoil and action == "skip" else 0)
            rules = [(p.array, p.update_rule.t, p.update_rule.state) for p in model.params()]
            return optimizer.t, rules

        (t, rules), (expected_t, expected_rules) = train(spoil=True), train(spoil=False)
        assert t == expected_t
        for (array, t, state), expected in zip(rules, expected_rules, strict=True):
            assert t == expected[1]
            np.testing.assert_allclose(
                [array, *state.values()], [expected[0], *expected[2].values()], rtol=1e-6
            )

    @pytest.mark.parametrize("threshold", [0, -1, math.nan])
    def test_a_bad_threshold_is_refused_and_the_old_one_kept(self, threshold):
        with pytest.raises(ValueError, match="threshold must be positive"):
            GradientClipping(threshold)
        hook = GradientClipping(2)
        with pytest.raises(ValueError, match="threshold must be positive"):
            hook.threshold = threshold
        assert (hook.threshold, hook.norm, hook.skipped) == (2, None, 0)
        assert copy.deepcopy(hook).threshold == 2

    def test_an_unknown_action_is_refused(self):
        with pytest.raises(ValueError, match="not 'ignore'"):
            GradientClipping(1, nonfinite="ignore")

    def test_it_catches_what_passed_a_clip_in_the_graph(self):
        model, hook = model_of(w=2), GradientClipping(1, nonfinite="skip")
        optimizer = ct.optimizers.SGD().setup(model)
        optimizer.add_hook(hook)
        y = F.gradient_clip_norm(model.w, 1)
        model.cleargrads()
        ct.backward([y], [np.array([np.inf, 1], np.float32)])
        optimizer.update()
        assert (hook.skipped, model.w.grad.tolist()) == (1, [np.inf, 1])


class TestGradientHardClipping:
    @each_wrapper
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_no_element_passes_bounds_that_keep_changing(self, wrap, dtype):
        rng, hook = np.random.default_rng(1), GradientHardClipping(-1, 1)
        step = stepper(wrap, model_of(dtype, w=5), hook)
        for _ in range(30):
            hook.lower_bound, hook.upper_bound = -rng.uniform(0.1, 9), rng.uniform(0.1, 9)
            (moved,) = step(np.array([-np.inf, -10, 0.0625, 10, np.nan], dtype))
            assert moved[0] == moved[1] and moved[2] == 0.0625 and np.isnan(moved[4])
            assert float(np.nextafter(moved[1], -np.inf)) < hook.lower_bound <= float(moved[1])
            assert float(moved[3]) <= hook.upper_bound < float(np.nextafter(moved[3], np.inf))
        assert compiled_once(step.step)

    @each_wrapper
    @pytest.mark.parametrize(
        ("bounds", "expected"),
        [((None, 1), [-5, 1]), ((2, None), [2, 5]), ((np.array([-1, 0]), 3), [-1, 3])],
    )
    def test_a_bound_may_be_missing_or_an_array(self, wrap, bounds, expected):
        step = stepper(wrap, model_of(w=2), GradientHardClipping(*bounds))
        for _ in range(CALLS):
            assert step(np.array([-5, 5], np.float32))[0].tolist() == expected

    @pytest.mark.parametrize(
        ("bounds", "message"),
        [
            ((1, -1), "between the bounds 1.0 and -1.0"),
            ((math.nan, 1), "lower_bound must not be NaN"),
        ],
    )
    def test_bad_bounds_are_refused_when_given_and_when_used(self, bounds, message):
        with pytest.raises(ValueError, match=message):
            GradientHardClipping(*bounds)
        model, hook = model_of(w=1), GradientHardClipping(0, 1)
        hook.lower_bound, hook.upper_bound = bounds
        with pytest.raises(ValueError, match=message):
            stepper(eager, model, hook)(*singles(1))
        assert model.w.array == 0


class TestWeightDecay:
    @each_wrapper
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_it_adds_the_current_rate_times_the_parameter(self, wrap, dtype):
        model, hook = model_of(dtype, w=()), WeightDecay(0.5)
        step = stepper(wrap, model, hook).step
        for rate in range(CALLS + 2):
            model.w.array[...], hook.rate = 2, rate / 4
            step(np.array(1, dtype))
            assert model.w.array == 2 - (1 + rate / 2)
        assert compiled_once(step)


def test_hooks_describe_themselves_as_chainer_s_do():
    hooks = GradientClipping(1), GradientHardClipping(0, 1), WeightDecay(1)
    assert [(hook.name, hook.timing, hook.call_for_each_param) for hook in hooks] == [
        ("GradientClipping", "pre", False),
        ("GradientHardClipping", "pre", True),
        ("WeightDecay", "pre", True),
    ]


def with_gradients(*arrays):
    model = ct.ChainList(*[ct.Link() for _ in arrays])
    for link, array in zip(model, arrays, strict=True):
        with link.init_scope():
            link.W = ct.Parameter(np.zeros_like(array))
        link.W.cleargrad()
        ct.backward([F.identity(link.W)], [array])
    return ct.optimizers.SGD().setup(model)


def memory_of_gradient(parameter):
    return parameter._grad._array.ctypes.data  # reading `grad` would hand the memory out


@pytest.mark.parametrize(
    "hold",
    [
        lambda p: p.grad,
        lambda p: p.grad[:],
        lambda p: p.grad_var,
        lambda p: memoryview(p.grad),
        lambda p: (setattr(p, "grad", p.grad[:]), p.grad.base)[1],
        lambda p: (setattr(p, "grad", given := np.float32([3, 0])), given)[1],
        lambda p: copy.copy(p).grad,
        lambda p: ct.grad([p * np.float32([3, 0])], [p], set_grad=True)[0],
    ],
)
def test_clipping_leaves_a_gradient_that_is_held_elsewhere_as_it_was(hold):
    optimizer = with_gradients(np.float32([3, 0]), np.float32([0, 4]))
    first, second = optimizer.target.params()
    held, address = hold(first), memory_of_gradient(second)
    optimizer.add_hook(GradientClipping(1.0))
    optimizer.update()
    assert ct.as_array(held).tolist() == [3, 0]
    np.testing.assert_allclose([first.grad, second.grad], [[0.6, 0], [0, 0.8]], rtol=1e-6)
    assert second.grad.ctypes.data == address


def test_clipping_leaves_a_gradient_that_a_native_step_gave_out_as_it_was():
    optimizer = with_gradients(np.float32([3, 4]))
    weight = optimizer.target[0].W
    step = ct.compile(lambda: (weight.grad, weight.array + 1))
    for _ in range(5):
        weight.cleargrad()
        F.sum(weight * np.float32([3, 4])).backward()
        held, _ = step()
        GradientClipping(1.0)(optimizer)
        assert held.tolist() == [3, 4]
    assert step.compilations == 1


def test_millions_of_values_are_clipped_alike_on_every_call():
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(n, "f") * 1e20 for n in (2**21, 100_003, 1, 0)]
    exact = math.sqrt(math.fsum(np.sum(x.astype(float) ** 2) for x in arrays))
    hook, results = ct.optimizer_hooks.GradientClipping(0.1), []
    for _ in range(6):  # the later ones are native
        optimizer = with_gradients(*[x.copy() for x in arrays])
        hook(optimizer)
        results += [[p.grad for p in optimizer.target.params()], ct.clip_gradient(arrays, 0.1)]
        assert hook.norm == pytest.approx(exact, rel=1e-12)
    assert 0.1 * (1 - 1e-6) < ct.full_norm(results[0]) <= 0.1
    assert all(all(map(np.array_equal, result, results[0])) for result in results)
    arrays[1][-1] = np.nan
    with pytest.raises(FloatingPointError, match="/1/W holds NaN"):
        hook(with_gradients(*arrays))

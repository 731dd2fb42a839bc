"""A step follows NumPy's error handling and print options, as they are at each call."""

import io

import numpy as np
import pytest

import catenary as ct
from tests.compiler.capture.twins import SETTLE, assert_same, like_eager, warnings_like_eager

SMALL, LARGE = np.ones(2), np.full(2, 1e4)


def settled(function):
    step = ct.compile(function)
    for _ in range(SETTLE):
        step(SMALL)
    assert step.compilations == 1
    return step


def test_a_native_step_raises_under_an_errstate_that_raises_and_is_undone():
    total = np.zeros(2)
    step = settled(lambda x: (np.add(total, 1, out=total), np.exp(x))[1])
    with np.errstate(over="raise"), pytest.warns(ct.CompileWarning, match="errstate"):
        for _ in range(SETTLE):
            assert_same(step(SMALL), np.exp(SMALL))
            with pytest.raises(FloatingPointError):
                step(LARGE)
    assert_same(total, np.full(2, 2.0 * SETTLE))
    with ct.profile() as profile, np.errstate(over="ignore"):
        assert np.isinf(step(LARGE)).all()
    assert profile.calls == 1 and step.compilations == 1


@pytest.mark.parametrize("action", ["call", "log"])
def test_a_handler_hears_of_each_overflow(action):
    step, heard = settled(np.exp), io.StringIO()
    handler = heard if action == "log" else lambda kind, _: heard.write(kind)
    with np.errstate(over=action, call=handler), pytest.warns(ct.CompileWarning, match="errstate"):
        for _ in range(SETTLE):
            step(LARGE)
    assert heard.getvalue().count("overflow") == SETTLE


@pytest.mark.parametrize("action", ["raise", "call"])
def test_an_errstate_inside_a_step_traps_on_each_call(action):
    def refuse(kind, _):
        raise FloatingPointError(kind)

    def scenario(wrap):
        @wrap
        def step(x, scale):
            try:
                with np.errstate(over=action, call=refuse):
                    return np.exp(x * scale)
            except FloatingPointError:
                return -x

        yield [step(x, 1.0) for x in [SMALL] * SETTLE + [LARGE, SMALL, LARGE]]

    (warning,) = warnings_like_eager(scenario)
    assert "errstate" in warning


TEXTS = {
    "a scalar": (lambda: repr(np.float64(0.5)), {"legacy": "1.25"}),
    "a scalar, by a method": (lambda: np.float64(0.5).__repr__(), {"legacy": "1.25"}),
    "an array": (lambda: str(np.array([1j / 3])), {"precision": 2}),
    "by a function": (lambda: np.array2string(np.array([None] * 9)), {"threshold": 2}),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_follows_the_print_options(name):
    text, options = TEXTS[name]

    def scenario(wrap):
        step, before = wrap(lambda x: x * len(text())), text()
        yield [step(SMALL) for _ in range(SETTLE)]
        with np.printoptions(**options):
            assert len(text()) != len(before)
            results = [step(SMALL) for _ in range(SETTLE)]
        yield results, step(SMALL)

    warnings_like_eager(scenario)


def test_settings_that_do_not_matter_leave_a_step_native():
    def scenario(wrap):
        step = wrap(lambda x: x * 2)
        for i in range(40):
            with np.printoptions(precision=i), np.errstate(all=["warn", "ignore"][i % 2]):
                result = step(SMALL)
            yield result

    like_eager(scenario, compilations=1)

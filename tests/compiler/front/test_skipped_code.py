"""The part of a line that does not run leaves a step native, and counts as soon as it runs."""

import io
import types

import numpy as np
import pytest

import catenary as ct
from catenary._compiler.front.observer import SEES_INSTRUCTIONS
from tests.compiler.front.twins import SETTLE

X = np.arange(3, dtype="f")


def spellings(state):
    def statement(x):
        if state.is_verbose: print(f"{x.sum().item():.1f}", file=state.log)  # noqa: E701  # fmt: skip
        return x * 2

    def expression(x):
        return (state.log.write("3.0\n") if state.is_verbose else None, x * 2)[1]

    def recursion(x, depth=1):
        _ = depth and recursion(x, 0) is not None and state.is_verbose and state.log.write("3.0\n")
        return x * 2

    def last_turn_of_a_loop(x):
        [
            each.log.write("3.0\n")
            for each in (ct.Variable(x), state)
            if getattr(each, "is_verbose", 0)
        ]
        return x * 2

    def generator(x):
        def parts():
            _ = (yield x) or (state.is_verbose and state.log.write("3.0\n"))

        return sum(parts()) * 2

    return {
        f.__name__: f for f in (statement, expression, recursion, last_turn_of_a_loop, generator)
    }


def check(function, state):
    step = ct.compile(function)
    for _ in range(SETTLE):
        np.testing.assert_array_equal(step(X), X * 2)
    assert step.compilations == 1
    state.is_verbose = True
    with pytest.warns(ct.CompileWarning):
        for _ in range(SETTLE):
            np.testing.assert_array_equal(step(X), X * 2)
    assert state.log.getvalue() == "3.0\n" * SETTLE


pytestmark = pytest.mark.skipif(not SEES_INSTRUCTIONS, reason="a line counts as a whole")


@pytest.mark.parametrize("name", spellings(None))
def test_output_that_is_turned_off_is_native_until_it_is_turned_on(name):
    state = types.SimpleNamespace(is_verbose=False, log=io.StringIO())
    check(spellings(state)[name], state)


def test_a_function_with_many_names_loads_them_with_a_prefix():
    state = types.SimpleNamespace(is_verbose=False, log=io.StringIO())
    namespace = {"state": state, "log": state.log, **{f"name{i}": 0 for i in range(300)}}
    names = ", ".join(f"name{i}" for i in range(300))
    source = f"""def step(x):
        {names}
        state.is_verbose and log.write("3.0\\n")
        return x * 2"""
    exec(source, namespace)
    check(namespace["step"], state)

"""A change to library code that a step reaches only indirectly is seen on the next call."""

import abc
import collections
import collections.abc
import functools
import inspect
import numbers
import sys
import types

import numpy as np
import pytest
import scipy.linalg

import catenary as ct
import catenary.functions as F
import catenary.links as L
from tests.compiler.capture.twins import (
    SETTLE,
    Net,
    batches,
    like_eager,
    training_step,
    warnings_like_eager,
)

X = np.linspace(-1, 2, 6)


def scaling(method, factor):
    return lambda *args, **kwargs: method(*args, **kwargs) * factor


def repeating(method, factor):
    def patched(*args, **kwargs):
        for _ in range(factor):
            method(*args, **kwargs)

    return patched


def replacing(function):
    return lambda *_: function


#: Given the model: the owner, the name, and a function from the original and a factor to the patch.
PATCHES = {
    "forward": lambda _: (L.Linear, "forward", scaling),
    "call of the base": lambda _: (ct.Link, "__call__", scaling),
    "call that hides the base's": lambda _: (L.Linear, "__call__", scaling),
    "call that hides it in between": lambda _: (ct.Chain, "__call__", scaling),
    "operator": lambda _: (ct.Variable, "__mul__", replacing(ct.Variable.__add__)),
    "update of a parameter": lambda _: (ct.Parameter, "update", repeating),
    "rule without a name": lambda m: (type(m.out.W.update_rule), "update_core", repeating),
    "numpy": lambda _: (np, "exp", replacing(np.exp2)),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_is_seen_when_it_comes_changes_and_goes(name):
    def scenario(wrap):
        model, batch = Net(), next(batches(1))
        step = wrap(training_step(model, ct.optimizers.MomentumSGD(0.05).setup(model)))
        yield [step(*batch) for _ in range(SETTLE)]
        owner, attribute, patch = PATCHES[name](model)
        original = getattr(owner, attribute)
        with pytest.MonkeyPatch.context() as patcher:
            for factor in 2, 3:
                patcher.setattr(owner, attribute, patch(original, factor))
                yield [step(*batch) for _ in range(SETTLE)]
        yield [step(*batch) for _ in range(SETTLE)]

    assert like_eager(scenario).compilations > 1


def test_the_closure_of_a_second_patch_is_guarded_too(monkeypatch):
    def patch(gains):
        return lambda self, x: x * gains[0]

    def scenario(wrap):
        model = ct.Sequential(L.Bias(shape=6))
        step = wrap(lambda x: model(x[None]))
        for gains in [2], [2]:
            monkeypatch.setattr(L.Bias, "forward", patch(gains))
            yield [step(X) for _ in range(SETTLE)]
        gains[0] = 3
        yield [step(X) for _ in range(SETTLE)]

    like_eager(scenario)


INDIRECT = {
    "in a formula": (lambda x: F.sigmoid(x) + F.softplus(x), np, "log1p", np.sin),
    "not in a method": (lambda x: x.sum(), np, "sum", np.max),
    "in SciPy": (
        lambda x: x * scipy.linalg.hankel([1.0, 2.0]).sum(),
        np,
        "zeros_like",
        np.ones_like,
    ),
    "in the standard library": (
        lambda x: x * collections.Counter("aab")["a"],
        collections.Counter,
        "update",
        lambda self, _: None,
    ),
}


@pytest.mark.parametrize("name", INDIRECT)
def test_a_patch_of_another_library_counts_where_it_does_eagerly(name):
    function, *patch = INDIRECT[name]

    def scenario(wrap):
        step = wrap(function)
        yield [step(X) for _ in range(SETTLE)]
        with pytest.MonkeyPatch.context() as patcher:
            patcher.setattr(*patch)
            results = [step(X) for _ in range(SETTLE)]
        yield results

    like_eager(scenario)


def dispatching(abstract):
    function = functools.singledispatch(lambda _: False)
    function.register(abstract, lambda _: True)
    return lambda value: function(value)


QUESTIONS = {
    "isinstance": lambda abstract: lambda value: isinstance(value, (str, abstract)),
    "issubclass": lambda abstract: lambda value: issubclass(type(value), abstract),
    "singledispatch": dispatching,
}


@pytest.mark.parametrize("is_standard", [False, True])
@pytest.mark.parametrize("name", QUESTIONS)
def test_a_class_that_is_registered_late_is_seen(name, is_standard):
    def scenario(wrap):
        abstract = numbers.Real if is_standard else abc.ABCMeta("Abstract", (), {})
        value, ask = type("Plain", (), {})(), QUESTIONS[name](abstract)
        step = wrap(lambda x: x * 2 if ask(value) else x)
        yield [step(X) for _ in range(SETTLE)]
        abstract.register(type(value))
        yield [step(X) for _ in range(SETTLE)]

    assert not warnings_like_eager(scenario) or name == "singledispatch"  # it refills its cache


def test_a_match_statement_sees_a_class_that_is_registered_late():
    def scenario(wrap):
        value = type("Plain", (), {"__len__": lambda _: 0})()

        def function(x):
            match value:
                case []:
                    return x * 2
            return x

        step = wrap(function)
        yield [step(X) for _ in range(SETTLE)]
        collections.abc.Sequence.register(type(value))
        yield [step(X) for _ in range(SETTLE)]

    like_eager(scenario, compilations=2)


def test_an_unrelated_registration_leaves_a_step_native():
    step = ct.compile(lambda x: x if isinstance(x, numbers.Real) else x * 2)
    for _ in range(40):
        numbers.Real.register(type("Other", (), {}))
        step(X)
    assert step.compilations == 1


LIBRARY = """
_GAIN, _TABLE, _ORDER, _calls, _cache = 2.0, {'a': 1.0}, [1.0], 0, {}

def _helper(x, power=1, *, shift=0.0):
    return x**power * _GAIN + shift + _TABLE['a'] * _TABLE.get('b', 1) * _ORDER[0]

class _Base:
    _offset = 1.0

    def _apply(self, x):
        return _helper(x) + self._offset

class _Derived(_Base):
    def run(self, x):
        return self._apply(x)

def decorated(function):
    return functools.wraps(function)(lambda *args: function(*args))

@decorated
def public(x, scale=1.0):
    global _calls
    _calls += 1
    _cache[_calls] = None
    return _Derived().run(x) * scale
"""
PRIVATE_PATCHES = [
    "lib._helper = lambda x: x * 5",
    "lib._GAIN = 3.0",
    "lib._TABLE['a'] = 3.0",
    "lib._TABLE['b'] = 3.0",
    "lib._ORDER[0] = 3.0",
    "lib._Base._offset = 4.0",
    "lib._Base._apply = lambda self, x: x * 5",
    "lib._Derived._apply = lambda self, x: x * 5",
    "lib._Derived = type('Other', (), {'run': lambda self, x: x * 5})",
    "lib._helper.__defaults__ = (2,)",
    "lib._helper.__kwdefaults__ = {'shift': 1.0}",
    "lib._helper.__kwdefaults__['shift'] = 1.0",
    "lib._helper.__code__ = (lambda x, power=1, *, shift=0: x * 5).__code__",
    "lib.public.__wrapped__.__defaults__ = (3.0,)",
]


@pytest.mark.parametrize("patch", PRIVATE_PATCHES)
def test_a_patch_of_a_private_name_or_a_default_is_seen_at_once(patch, monkeypatch):
    def scenario(wrap):
        lib = types.ModuleType("scipy.special._made_up")
        lib.__file__, lib.functools = "made_up.py", functools
        monkeypatch.setitem(sys.modules, lib.__name__, lib)
        exec(LIBRARY, vars(lib))
        public = lib.public
        step = wrap(lambda x: public(x))
        for _ in range(SETTLE):
            yield (before := step(X)), public(X)
        assert getattr(step, "compilations", 1) == 1
        exec(patch, {"lib": lib, "__name__": __name__})
        assert not np.allclose(public(X), before)
        yield [step(X) for _ in range(SETTLE)]

    like_eager(scenario)


def test_a_new_default_of_a_real_function_is_seen_at_once(monkeypatch):
    step = ct.compile(lambda x: F.leaky_relu(x))
    for _ in range(SETTLE):
        step(X)
    monkeypatch.setattr(inspect.unwrap(F.leaky_relu), "__defaults__", (0.5,))
    np.testing.assert_allclose(step(X).array, np.where(X < 0, X / 2, X))

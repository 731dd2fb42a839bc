"""An elementwise formula gives a trace just what its single operations would."""

import itertools

import numpy as np
import pytest

import catenary as ct
from catenary._src.autograd.families import Elementwise
from catenary._src.base.modes import modes
from catenary._src.base.tracing_hooks import tracing
from catenary._src.compiler import backends
from tests.compiler.capture.twins import SETTLE, hidden

FORMULAS = [
    kind
    for kind in Elementwise.__subclasses__()
    if getattr(kind.compute, "__code__", None) is tracing.formula(len).__code__
]


def traced(function, arrays, patch):
    """The graph of a step before it is optimised, and the results of its calls."""
    graphs, make = [], backends.Compilation
    patch.setattr(backends, "Compilation", lambda g, *a, **k: graphs.append(g) or make(g, *a, **k))
    step = ct.compile(lambda *xs: function(*xs))
    results = [step(*[x.copy("K") for x in arrays]) for _ in range(SETTLE)]
    patch.undo()
    return graphs[-1], results


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_each_formula_makes_the_nodes_of_its_operations(dtype, monkeypatch):
    assert len(FORMULAS) > 20
    x, y = np.random.default_rng(0).uniform(0.1, 0.9, (2, 3, 5)).astype(dtype)
    kinds = [kind for kind in FORMULAS if kind.__name__ != "polygamma"]  # it takes an integer

    def step(pick):
        return lambda *xs: [pick(kind.compute)(*xs[: len(kind._input_indexes)]) for kind in kinds]

    graph, results = traced(step(lambda f: f), (x, y), monkeypatch)
    plain, expected = traced(step(lambda f: f.__wrapped__), (x, y), monkeypatch)
    assert graph == plain
    np.testing.assert_array_equal(results, expected)


def test_a_formula_is_looked_into_once_and_each_operation_gets_the_line(monkeypatch):
    looks = hidden(itertools.count())

    @tracing.formula
    def formula(x):
        if modes.trace is not None:
            next(looks())
        return np.exp(-x) + 1

    graph, _ = traced(lambda x: formula(formula(x)), [np.ones(3)], monkeypatch)
    assert next(looks()) == 1
    lines = [graph.lines.get(node) for node in graph.nodes() if node.varies and node.inputs]
    assert len(lines) == 6 and {line.path for line in lines} == {__file__}


def overwrite(x):
    x *= 2
    return x + 1


@pytest.mark.parametrize(
    "function",
    [
        overwrite,
        lambda x: x,
        lambda x: x - x.sum(),
        lambda x: x[::-1] + 1,
        lambda x: np.sort(x) + 1,
        lambda x: x + 1 if tracing.expect((x > 0).all()) else x,
    ],
)
def test_a_function_that_is_more_than_a_formula_is_traced_in_full(function, monkeypatch):
    x = np.array([3.0, 1.0, 2.0])
    formula = tracing.formula(function)
    assert traced(formula, [x], monkeypatch)[0] == traced(function, [x], monkeypatch)[0]


@pytest.mark.parametrize("shapes", [[(), ()], [(0, 2), (0, 2)], [(3, 1), (4,)], [(1,), (1,)]])
def test_operands_of_any_shapes(shapes, monkeypatch):
    def function(a, b):
        return (a - 2) * b

    arrays = [np.full(shape, 5.0 + i) for i, shape in enumerate(shapes)]
    for y in traced(tracing.formula(function), arrays, monkeypatch)[1]:
        np.testing.assert_array_equal(y, function(*arrays), strict=True)

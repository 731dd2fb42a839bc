"""The promises that let other modes of differentiation be derived from the families."""

import gc

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from catenary._src.autograd import families
from catenary._src.autograd.reverse.backward import ancestors
from tests.functions.table import TABLE
from tests.functions.test_table import all_orders, direction, oracle, phases, point, several

CASES = [case for case in TABLE if case.differentiable]


def tangents_of(node, tangents):
    """Forward mode through one node, by its family's rule alone."""
    shape = node.outputs[0]() and node.outputs[0]().shape
    moving = [(i, tangents[x]) for i, x in enumerate(node.inputs) if x in tangents]
    match node:
        case families.Elementwise():
            return [sum(g for i, v in moving for g in node.backward((i,), (v,)) if g is not None)]
        case families.Linear():
            fixed = dict(zip(node._input_indexes, node.get_retained_inputs(), strict=True))
            given = fixed | dict(moving)
            inputs = [given.get(i, np.zeros(x.shape, x.dtype)) for i, x in enumerate(node.inputs)]
            return node.clone().apply(inputs)
        case families.Bilinear():
            a, b = node.get_retained_inputs()
            return [sum(node.clone()(*((a, v) if i else (v, b))) for i, v in moving)]
        case families.Select():
            return [sum(F.sum_to(node.gate(i, v), shape) for i, v in moving)]
        case families.Matrix():
            return [node.tangent(moving[0][1], *node.get_retained_outputs())]
        case families.BackwardOnly():
            return [moving[0][1]]
    pytest.fail(f"{node.label} belongs to no family")


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name}_")
def test_forward_mode_follows_from_the_families(case):
    xs = [ct.Variable(x.astype(float)) for x in point(case)]
    ys = several(case.call(*xs))
    objective = F.add(*[F.sum(F.sin(y + phases(i, y.shape))) for i, y in enumerate(ys)])
    vs = [v.astype(float) for v in direction(case)]
    tangents = {x.node: ct.Variable(v) for x, v in zip(xs, vs, strict=True)}
    for node in ancestors([objective.node]):
        for output, tangent in zip(node.outputs, tangents_of(node, tangents), strict=True):
            if output() is not None:
                tangents[output()] = ct.as_variable(np.zeros(output().shape)) + tangent
    expected = sum((g * v).sum() for g, v in zip(oracle(case)[1][0], vs, strict=True))
    assert tangents[objective.node].item() == pytest.approx(expected, abs=1e-11)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name}_")
def test_four_orders_make_no_cycle(case):
    arrays = [x.astype(float) for x in point(case)]
    gc.disable()
    try:
        gc.collect(0)
        all_orders(case, *arrays)
        assert gc.collect(0) == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("function", [F.tanh, F.sigmoid])
def test_nested_passes_share_one_evaluation_of_each_derivative(function):
    x = ct.Variable(np.array(0.3))
    y = function(x)
    for _ in range(5):
        (y,) = ct.grad([y], [x], enable_double_backprop=True)
    labels = [n.label for n in ancestors([y.node]) if isinstance(n, families.Elementwise)]
    assert len(labels) == len(set(labels)) > 1


def test_a_backward_only_node_acts_on_every_pass_that_crosses_it():
    class Halve(families.BackwardOnly):
        def transform(self, gy):
            return gy / 2

    x = ct.Variable(np.array(2.0))
    y = Halve()(x) ** 3
    (slope,) = ct.grad([y], [x], enable_double_backprop=True)
    assert (y.array, slope.array, ct.grad([slope], [x])[0].array) == (8, 6, 3)

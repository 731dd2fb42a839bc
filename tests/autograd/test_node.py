"""Users' own nodes, of the new style and the old."""

import gc
import weakref

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from tests.functions.table import MODES, run


def variable(*values):
    return ct.Variable(np.array(values, float))


class Hyperbolic(ct.FunctionNode):
    """sinh and cosh together. Each derivative needs the other output."""

    def __init__(self):
        pass

    def forward_cpu(self, inputs):
        self.retain_outputs((0, 1))
        return np.sinh(inputs[0]), np.cosh(inputs[0])

    def backward(self, indexes, grads):
        pairs = zip(grads, reversed(self.get_retained_outputs()), strict=True)
        return (F.add(*[g * y for g, y in pairs if g is not None]),)


class Product(ct.FunctionNode):
    def forward(self, inputs):
        self.retain_inputs((0, 1))
        return (inputs[0] * inputs[1],)

    def backward(self, indexes, grads):
        a, b = self.get_retained_inputs()
        return grads[0] * b, grads[0] * a


class OldProduct(ct.Function):
    def __init__(self):
        pass

    def forward_cpu(self, inputs):
        return (inputs[0] * inputs[1],)

    def backward_cpu(self, inputs, grads):
        return grads[0] * inputs[1], grads[0] * inputs[0]


class OldSquare(ct.Function):
    """Retains nothing, and keeps what it needs as an attribute."""

    def forward(self, inputs):
        self.retain_inputs(())
        self.slope = 2 * inputs[0]
        return (inputs[0] ** 2,)

    def backward(self, inputs, grads):
        assert inputs == (None,)
        return (grads[0] * self.slope,)


def node(forward=lambda inputs: inputs, backward=None):
    members = {"forward": lambda self, inputs: forward(inputs)}
    if backward is not None:
        members["backward"] = lambda self, indexes, grads: backward(grads)
    return type("Mine", (ct.FunctionNode,), members)()


@pytest.mark.parametrize("mode", MODES)
def test_a_retained_output_stays_in_the_graph_after_its_variable_is_gone(mode):
    def step(array):
        x = ct.Variable(array)
        ys = [Hyperbolic().apply((x,))[0]]
        for _ in range(4):
            ys += ct.grad(ys[-1:], [x], enable_double_backprop=True)
        return ys

    ys = run(mode, step, [np.array(2.0)], [np.array(0.5)])
    sinh, cosh = np.sinh(0.5), np.cosh(0.5)
    np.testing.assert_allclose([y.array for y in ys], [sinh, cosh, sinh, cosh, sinh])


def test_a_node_may_return_a_gradient_for_every_input():
    x = variable(2)
    (y,) = Product().apply((np.array([3.0]), x))
    (y,) = Product().apply((y, x))
    (slope,) = ct.grad([y], [x], enable_double_backprop=True)
    assert (slope.array, ct.grad([slope], [x])[0].array) == (12, 6)


@pytest.mark.parametrize(
    "make",
    [lambda: lambda x, node=Product(): node.apply((x, x))[0], OldSquare],  # noqa: B008
)
def test_one_instance_may_be_applied_again(make):
    square, x = make(), variable(3)
    square(square(x)).backward()
    assert x.grad == 4 * 27


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"forward": lambda xs: xs[0]}, TypeError, "Mine.forward must return a tuple"),
        ({"forward": lambda xs: (1.0,)}, TypeError, "Mine.forward must return arrays"),
        ({}, NotImplementedError, "Mine has no backward"),
        ({"backward": lambda gs: gs[0]}, TypeError, "Mine.backward must return a tuple"),
        ({"backward": lambda gs: gs * 2}, ValueError, "returned 2 gradients"),
        ({"backward": lambda gs: (gs[0].array,)}, TypeError, "must be a Variable"),
        ({"backward": lambda gs: (gs[0][0],)}, ValueError, r"Mine gave its input 0 has shape \(\)"),
        ({"backward": lambda gs: (F.cast(gs[0], "f"),)}, TypeError, "has dtype float32"),
    ],
)
def test_a_faulty_node_is_named(options, error, message):
    with pytest.raises(error, match=message):
        node(**options).apply([variable(1)])[0].backward()


@pytest.mark.parametrize("mode", MODES)
def test_an_old_style_function_gives_first_derivatives(mode):
    def step(*arrays):
        a, b = map(ct.Variable, arrays)
        return ct.grad([OldProduct()(OldSquare()(a), b)], [a, b])

    gradients = run(mode, step, [np.array(1.0), np.array(7.0)], [np.array(3.0), np.array(5.0)])
    assert [g.item() for g in gradients] == [30, 9]


def test_an_old_style_function_is_the_creator():
    function, x = OldProduct(), variable(2)
    y = function(x, x * 1)
    assert y.creator is function
    assert y.creator_node is function.node
    assert (function.rank, function.inputs[0], function.outputs[0]()) == (1, x.node, y.node)
    assert function.forward((x.array, x.array))[0] == 4
    function.unchain()
    assert y.creator is None


def test_an_old_style_function_may_retain_its_output():
    class Exp(ct.Function):
        def forward(self, inputs):
            self.retain_outputs((1,))
            return -inputs[0], np.exp(inputs[0])

        def backward(self, inputs, grads):
            assert grads[0] is self.output_data[0] is None
            return (grads[1] * self.output_data[1],)

    x = variable(2)
    Exp()(x)[1].backward()
    assert x.grad == np.exp(2)


@pytest.mark.parametrize("by", ["input", "factor"])
@pytest.mark.parametrize("function", [lambda x: OldSquare()(x), lambda x: OldProduct()(x, x)])
def test_an_old_style_function_refuses_a_second_derivative(function, by):
    variables = {"input": variable(2), "factor": variable(3)}
    y = function(variables["input"]) * variables["factor"]
    (slope,) = ct.grad([y], [variables["input"]], enable_double_backprop=True)
    assert slope.array == 12
    with pytest.raises(RuntimeError, match=r"Old\w+ is an old-style Function"):
        ct.grad([slope], [variables[by]])


def test_an_old_style_function_is_freed_without_the_collector():
    gc.disable()
    try:
        x = variable(2)
        y = OldSquare()(x)
        function = weakref.ref(y.creator)
        ct.grad([y], [x], enable_double_backprop=True)
        del y
        assert function() is None
    finally:
        gc.enable()


class TestDebugMode:
    @pytest.fixture(autouse=True)
    def debug(self):
        with ct.using_config("debug", True), np.errstate(all="ignore"):
            yield

    def test_a_nan_names_the_function_and_the_line(self):
        with pytest.raises(RuntimeError, match=r"log computed a NaN, at .*test_node.py:\d+"):
            F.log(variable(-1))
        with pytest.raises(RuntimeError, match="OldProduct computed a NaN"):
            OldProduct()(variable(0), variable(np.inf))

    def test_infinity_and_integers_pass(self):
        assert F.log(variable(0)).array == -np.inf
        assert (ct.Variable(np.array(1)) + 1).array == 2

    def test_a_nan_gradient_names_the_function_that_was_differentiated(self):
        x = variable(0, 4)
        y = F.sum(F.sqrt(x) ** 2)
        with pytest.raises(RuntimeError, match=r"of sqrt is NaN.*test_node.py:\d+"):
            y.backward()

    def test_a_nan_gradient_from_an_old_style_function(self):
        y = OldSquare()(variable(1))
        y.creator.slope = np.nan
        with pytest.raises(RuntimeError, match="the gradient of OldSquare is NaN"):
            y.backward()

    def test_it_is_off_by_default(self):
        with ct.using_config("debug", ct.global_config.debug):
            assert np.isnan(F.log(variable(-1)).array)

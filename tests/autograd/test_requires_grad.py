"""Setting `requires_grad`."""

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F


def test_a_gradient_that_is_turned_off_is_not_computed():
    asked = []

    class Product(ct.FunctionNode):
        def forward(self, inputs):
            return (inputs[0] * inputs[1],)

        def backward(self, indexes, gradients):
            asked.append(indexes)
            return gradients * len(indexes)

    w, x = ct.Variable(np.ones(1)), ct.Variable(np.ones(1))
    w.requires_grad = False
    Product().apply((w, x))[0].backward()
    assert (asked, w.grad) == ([(1,)], None)


def test_only_the_uses_while_it_was_on_count():
    w, x = ct.Variable(np.array([2.0])), ct.Variable(np.array([1.0]))
    before = w * x
    w.requires_grad = False
    during = 10 * w * x
    w.requires_grad = True
    (before + during + 100 * w * x).backward()
    assert (w.grad.item(), x.grad.item()) == (101, 222)


def test_a_result_of_constants_becomes_a_leaf():
    y = F.exp(np.zeros(1))
    y.requires_grad = True
    (3 * y * y).backward()
    assert y.grad.item() == 6


def test_what_cannot_be_set_is_refused():
    with pytest.raises(RuntimeError, match="result of exp"):
        F.exp(ct.Variable(np.ones(1))).requires_grad = False
    with pytest.raises(TypeError, match="floating-point"):
        ct.Variable(np.arange(2)).requires_grad = True
    with pytest.raises(TypeError, match="True or False"):
        ct.Variable(np.ones(1)).requires_grad = "no"

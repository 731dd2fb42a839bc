"""The hidden state of Variables and nodes, for the library's other packages.

These are functions, because a method would show in the public classes, and could clash with an
attribute of a user's subclass. The getters are `attrgetter`s, which cost less than a Python call.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter

import numpy

from catenary._src.autograd.function_node import FunctionNode
from catenary._src.autograd.variable import Variable
from catenary._src.autograd.variable_node import Writer
from catenary._src.autograd.vmap_scope import Scope
from catenary._src.base.arrays import Array

#: A Variable's array, for code that only reads it. Unlike `array`, this does not note that the user
#: may now hold the memory.
raw_array: Callable[[Variable], Array] = attrgetter("_array")
#: The loss scale that a Variable's stored gradient is multiplied by, or None.
loss_scale_of: Callable[[Variable], float | None] = attrgetter("_loss_scale")

#: The arrays that a node keeps for its derivative: those of its inputs, and those of its outputs.
retained_arrays: Callable[[FunctionNode], tuple[Sequence[Array], Sequence[Array]]] = attrgetter(
    "_retained_inputs", "_retained_outputs"
)
#: A number that rises in the order in which nodes join a graph.
serial_of: Callable[[FunctionNode], float] = attrgetter("_serial")
#: Whether a derivative pass applied a node.
is_derivative: Callable[[FunctionNode], bool] = attrgetter("_is_derivative")
#: Whether a node marks a norm that may be zero, or encloses a graph that does.
has_kink: Callable[[FunctionNode], bool] = attrgetter("_has_kink")
#: The `vmap` call that applied a node, or None.
scope_of: Callable[[FunctionNode], Scope | None] = attrgetter("_scope")
#: In debug mode, the name of the function that the user applied to make a node, and the line.
origin_of: Callable[[FunctionNode], tuple[str, str] | None] = attrgetter("_origin")

#: `connect(function, input_nodes, outputs)` adds a node to the graph without running its `forward`.
connect = FunctionNode._connect
#: In debug mode, `check_unwritten(function)` raises if an array that it retains was written to.
check_unwritten = FunctionNode._check_unwritten
#: `protect_retained(function, outputs)` keeps its retained arrays safe from later writes.
protect_retained = FunctionNode._protect_retained
#: `array_to_overwrite(x)` returns the array, after making sure that no graph reads its memory.
array_to_overwrite = Variable._array_to_overwrite


def has_gradient(x: Variable) -> bool:
    """Whether `x.grad` is not None. Unlike that test, this leaves `owns_gradient` true."""
    return x._grad is not None


def owns_gradient(x: Variable) -> bool:
    """Whether nothing but `x` can refer to its gradient, so that overwriting it cannot be seen.

    That holds from the backward pass that stored the gradient until `grad` or `grad_var` is read.
    """
    if (grad := x._grad) is None:
        return False
    return grad.node.writer is Writer.OWNER and type(grad._array) is numpy.ndarray


def set_raw_array(x: Variable, array: Array) -> None:
    """Replace a Variable's array by one that stands for it, such as a tracer's real array."""
    x._array = array


def set_gradient(x: Variable, gradient: Variable | None, loss_scale: float | None) -> None:
    """Store a gradient and the loss scale that it is multiplied by, with no checks."""
    x._grad, x._loss_scale = gradient, loss_scale


def swap_gradient(x: Variable, gradient: Variable | None) -> Variable | None:
    """Store a gradient with no checks, and return the one that it replaces."""
    old, x._grad = x._grad, gradient
    return old


def set_loss_scale(x: Variable, loss_scale: float | None) -> None:
    """Record the loss scale that the stored gradient is multiplied by."""
    x._loss_scale = loss_scale


def set_serial(function: FunctionNode, serial: float) -> None:
    """Move a node to another place in the order of its graph."""
    function._serial = serial


def set_retained_arrays(
    function: FunctionNode, inputs: Sequence[Array], outputs: Sequence[Array]
) -> None:
    """Replace a node's `retained_arrays`."""
    function._retained_inputs, function._retained_outputs = inputs, outputs

"""The families of built-in nodes. A node states its derivative once, in its family's terms.

With `x[k]` for the k-th derivative of an input along some curve:

| Family         | Its author writes | Reverse mode      | Derivative k of the output, k > 0     |
|----------------|-------------------|-------------------|---------------------------------------|
| `Elementwise`  | `derivative`, d   | `g * d`           | `(x[1] * d)[k-1]`                     |
| `Linear`       | `transpose`       | the transpose     | `clone(x[k])`                         |
| `Bilinear`     | two transposes    | those             | `sum(C(k, j) * clone(a[j], b[k-j]))`  |
| `Select`       | `gate`            | `gate(g)`         | `gate(x[k])`, summed to the output    |
| `Matrix`       | `tangent` as well | the transpose     | `tangent(x[1], y)[k-1]`               |
| `BackwardOnly` | `transform`       | `transform(g)`    | `x[k]`                                |
| `Annotated`    | nothing           | `g`               | `x[k]`                                |
| `Fixed`        | nothing           | none              | zero                                  |

Whatever depends on data, masks and indices included, is an input of a node and never an attribute.
An input that requires a gradient is broadcast by a node of its own; only constants broadcast
implicitly.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy

from catenary._src.autograd import retention
from catenary._src.autograd.function_node import FunctionNode
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, force_array
from catenary._src.base.config import config
from catenary._src.base.devices import check_devices
from catenary._src.base.dtypes import carries_gradient
from catenary._src.base.modes import modes
from catenary._src.base.tracing_hooks import tracing

#: The attributes that tie a node to a graph, as opposed to its own settings and state.
GRAPH_ATTRIBUTES = {*FunctionNode.__annotations__, *vars(FunctionNode), "_partials", "_adapter"}


class Operation(FunctionNode):
    """A built-in node: a pure function of its inputs and of its constructor's settings.

    A subclass declares the arrays that it retains in `_input_indexes` and `_output_indexes`.
    """

    _is_builtin = True
    #: Computes the output from the input arrays.
    compute: Callable[..., Array]
    #: Whether this is a product or a quotient, in which a structural zero absorbs infinity and NaN.
    _absorbs = False
    #: Whether each element of the output is computed from the same element of each input.
    is_pointwise = False

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        return (self.compute(*inputs),)

    def __call__(self, *inputs: Variable) -> Variable:
        """A fast `apply`, for a node with one output and inputs that are known to be valid."""
        arrays = []
        nodes = []
        requires_grad = has_writer = False
        for x in inputs:
            arrays.append(x._array)
            node = x.node
            nodes.append(node)
            if node.requires_grad:
                requires_grad = self._differentiable
            if node.writer is not None:
                has_writer = True
        if has_writer and modes.replay_inputs is not None:
            arrays = modes.replay_inputs(arrays, nodes)
        if (scope := modes.vmap_scope) is not None:
            arrays = scope.lift(arrays)
        if is_watched := config.debug or modes.function_hooks:
            self._notify("forward_preprocess", tuple(arrays))
        try:
            if self._absorbs and modes.absorber is not None:
                array = modes.absorber.product(self, arrays, nodes)
            else:
                array = self.compute(*arrays)
        except (TypeError, ValueError):
            check_devices(self.label, arrays)
            raise
        except RuntimeError as error:
            gpu.raise_if_out_of_memory(error)
            raise
        if type(array) is not numpy.ndarray:
            if "cupy" in gpu.loaded:
                check_devices(self.label, arrays)
            array = force_array(array)
        writer = None
        if has_writer and (
            type(array) is not numpy.ndarray or array.base is not None or array is arrays[0]
        ):
            writer = retention.inherited_writer(array, arrays, nodes)
        y = wrap(array, requires_grad and carries_gradient(array.dtype), None, writer)
        if is_watched:
            self._after_forward(tuple(arrays), (array,))
        if config.enable_backprop:
            self._connect(nodes, (y,))
            if indexes := self._input_indexes:
                is_all = len(indexes) == len(arrays)  # they are in rising order
                self._retained_inputs = arrays if is_all else [arrays[i] for i in indexes]
            if self._output_indexes:
                self._retained_outputs = (array,)
            if is_watched and config.debug and requires_grad:
                self._write_detector = retention.WriteDetector(self, arrays, (y,))
            if has_writer and indexes and (requires_grad or self._is_derivative):
                self._protect_retained((y,))
        return y

    def settings(self) -> dict[str, Any]:
        """The attributes that this node was made with."""
        return {name: x for name, x in vars(self).items() if name not in GRAPH_ATTRIBUTES}

    def clone(self) -> Self:
        """Copy this node's settings into a new node, which can be applied to other inputs."""
        node = object.__new__(type(self))
        vars(node).update(vars(self))
        node._leave_graph()
        return node


def is_unobserved() -> bool:
    """Whether a new node would join no graph, call no hook, and be no part of a `vmap`."""
    is_seen = config.enable_backprop or config.debug or modes.function_hooks
    return not is_seen and modes.vmap_scope is None


def wrap_result(result: Array) -> Variable:
    """Wrap the result of a step that skipped its node, as a pass may while it `is_unobserved`."""
    return wrap(result if type(result) is numpy.ndarray else force_array(result), False, None, None)


class Reciprocal(NamedTuple):
    """The derivative `1 / divisor`, kept as a division because the reciprocal could overflow."""

    divisor: Variable


#: A partial derivative. None is zero.
Partial: TypeAlias = Variable | float | Reciprocal | None
#: What `elementwise` makes.
Primitive: TypeAlias = Callable[..., Variable]


class Elementwise(Operation):
    """Each element of the output is a smooth function of the same element of each input.

    Repeated derivatives may form a cycle, as from sin to cos and back, through ever new nodes.
    Taylor mode closes the cycle by merging nodes that have the same class, settings and inputs.
    """

    _input_indexes: Sequence[int] = (0,)
    _output_indexes: Sequence[int] = (0,)
    is_pointwise = True
    #: Whether an output of zero for an infinite first input counts as masked out.
    vanishes_at_infinity = False
    _partials: dict[int, tuple[weakref.ref[VariableNode], Array]] | None = None

    def derivative(self, index: int, *values: Variable) -> Partial:
        """The partial derivative by input `index`, from the inputs followed by the output."""
        raise NotImplementedError

    def partial(self, index: int) -> Partial:
        """Evaluate `derivative` at this node's retained inputs and output.

        Passes that record a graph share one cached result, which keeps nested derivatives small.
        The cache holds the result's node weakly, since that node refers back to this one.
        """
        if self._partials is not None and index in self._partials:
            reference, array = self._partials[index]
            node = reference()
            if node is not None and node.creator_node is not None:
                return wrap(array, node=node)
        values, nodes, arrays = [], self.inputs, iter(self._retained_inputs)
        for i in self._input_indexes:  # `get_retained_inputs` and `_outputs`, in half the time
            values.append(wrap(next(arrays), False, nodes[i]))
        for array in self._retained_outputs:
            values.append(self._output_variable(0, array))
        d = self.derivative(index, *values)
        is_lasting = config.enable_backprop and self._scope is modes.vmap_scope
        if is_lasting and isinstance(d, Variable):
            self._partials = (self._partials or {}) | {index: (weakref.ref(d.node), d._array)}
        return d

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> list[Variable | None]:
        return [self._times_partial(index, grads[0]) for index in indexes]

    def jvp(self, tangents: tuple[Any, ...]) -> list[Variable | None]:
        return [_total(self._times_partial(i, t) for i, t in enumerate(tangents) if t is not None)]

    def _times_partial(self, index: int, v: Variable) -> Variable | None:
        d = self.partial(index)
        if type(d) is Variable and d._array.dtype is v._array.dtype and is_unobserved():
            return wrap_result(v._array * d._array)
        return None if d is None else v / d.divisor if isinstance(d, Reciprocal) else v * d

    def _leave_graph(self) -> None:
        super()._leave_graph()
        self._partials = None


def _total(terms: Iterable[Variable | None]) -> Variable | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def elementwise(
    name: str,
    function: Callable[..., Array],
    *partials: Callable[..., Partial] | None,
    vanishes_at_infinity: bool = False,
    discards: bool = False,
) -> Primitive:
    """Define an elementwise function of Variables.

    Args:
        name: The label of its nodes.
        function: Computes the output from arrays, as a `tracing.formula` may.
        partials: For each input, its `Elementwise.derivative`, or None if no gradient flows there.
        vanishes_at_infinity: Whether its zero for an infinite first input masks that input out.
        discards: Whether its derivatives are made of such a function.
    """

    def derivative(self: Elementwise, index: int, *values: Variable) -> Partial:
        formula = partials[index]
        return None if formula is None else formula(*values)

    compute = function if isinstance(function, numpy.ufunc) else tracing.formula(function)
    members = {
        "compute": staticmethod(compute),
        "derivative": derivative,
        "_input_indexes": tuple(range(len(partials))),
        "_discards": discards or vanishes_at_infinity,
        "vanishes_at_infinity": vanishes_at_infinity,
    }
    node_type = type(name, (Elementwise,), members)
    return lambda *inputs: node_type()(*inputs)


class Linear(Operation):
    """The outputs are linear in the floating-point inputs together. Other inputs are held fixed.

    A node with several such inputs, or several outputs, writes its transpose as `backward`.
    """

    #: Whether an element of an output may depend on no element of an input, as under a mask.
    _makes_zeros = False
    #: Whether each element of an output is a copy of one element of an input, or else zero.
    moves_elements = False
    stays_on_device = True
    _discards = True

    def transpose(self, gy: Variable) -> Variable:
        """The transposed map, for a node that is linear in its first input."""
        raise NotImplementedError

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> Sequence[Variable]:
        return (self.transpose(grads[0]),)


class Bilinear(Operation):
    """The output is linear in each of two inputs."""

    _input_indexes = (0, 1)
    _absorbs = is_pointwise = True

    def reached(self, index: int, mask: Array) -> Array:
        """Mark the output elements that depend on a marked element of input `index`."""
        return mask

    def _needs_input(self, index: int) -> bool:
        return self.inputs[1 - index].requires_grad

    def transpose_left(self, gy: Variable, b: Variable) -> Variable:
        """The transpose of `a -> self(a, b)`."""
        raise NotImplementedError

    def transpose_right(self, gy: Variable, a: Variable) -> Variable:
        """The transpose of `b -> self(a, b)`."""
        raise NotImplementedError

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> list[Variable]:
        (g,) = grads
        arrays, nodes = self._retained_inputs, self.inputs
        gradients = []
        if 0 in indexes:
            gradients.append(self.transpose_left(g, wrap(arrays[1], False, nodes[1])))
        if 1 in indexes:
            gradients.append(self.transpose_right(g, wrap(arrays[0], False, nodes[0])))
        return gradients


class Select(Operation):
    """The output is piecewise linear: the values of the inputs decide which of them get through."""

    _input_indexes: Sequence[int] = (0,)
    _discards = True

    def gate(self, index: int, v: Variable) -> Variable:
        """Apply the slope between input `index` and the output to a tangent or a cotangent `v`.

        The result is linear in `v`, is computed element by element, and has the input's shape. The
        gate must be open where the input is NaN, or the NaN would count as discarded.
        """
        raise NotImplementedError

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> list[Variable]:
        return [self.gate(index, grads[0]) for index in indexes]

    def jvp(self, tangents: tuple[Any, ...]) -> list[Variable | None]:
        """Gate each tangent. Taylor mode sums the result down to the shape of the output."""
        return [_total(self.gate(i, t) for i, t in enumerate(tangents) if t is not None)]


class Matrix(Operation):
    """A smooth function of one matrix, whose derivative is written in terms of its output."""

    _output_indexes = (0,)

    def tangent(self, dx: Variable, y: Variable) -> Variable:
        """The change of the output `y` that goes with the change `dx` of the input."""
        raise NotImplementedError

    def transpose(self, gy: Variable, y: Variable) -> Variable:
        """The transpose of `dx -> self.tangent(dx, y)`."""
        raise NotImplementedError

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> tuple[Variable]:
        return (self.transpose(grads[0], *self.get_retained_outputs()),)

    def jvp(self, tangents: tuple[Any, ...]) -> tuple[Variable]:
        return (self.tangent(tangents[0], *self.get_retained_outputs()),)


class BackwardOnly(Operation):
    """The identity on one input, which changes the gradient of each backward pass across it."""

    def compute(self, x: Array) -> Array:
        return x

    def transform(self, gy: Variable) -> Variable:
        """The gradient to pass on."""
        raise NotImplementedError

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> tuple[Variable]:
        gradient = self.transform(grads[0])
        return (SameZeros()(gradient, grads[0]) if config.enable_backprop else gradient,)

    def jvp(self, tangents: tuple[Any, ...]) -> Sequence[Variable]:
        return tangents


class Annotated(Operation):
    """The identity on the first input. The subclass and the other inputs are marks for analyses."""

    #: Whether the other inputs add nothing to any derivative.
    passes_first_only = True

    def compute(self, x: Array, *others: Array) -> Array:
        return x

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> list[Variable | None]:
        return [grads[0] if index == 0 else None for index in indexes]


class SameZeros(Annotated):
    """Marks the first input's zeros as structural: all, or those that a second input shares."""

    _input_indexes = (0,)


class Fixed(Operation):
    """A value that differentiation treats as a constant, such as a mask: `Fixed(function)(x)`."""

    _differentiable = False

    def __init__(self, function: Callable[..., Array]) -> None:
        self.function = function

    def compute(self, *arrays: Array) -> Array:
        return self.function(*arrays)

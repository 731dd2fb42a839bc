"""Old-style functions, whose `backward` works on arrays and so gives first derivatives only."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable
from typing import Any

from catenary._src.autograd.function_base import FunctionBase
from catenary._src.autograd.function_node import FunctionNode, no_backward, sparse_tuple
from catenary._src.autograd.variable import Variable, as_array, wrap
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.base import gpu
from catenary._src.base.arrays import Array
from catenary._src.base.config import config


class Function(FunctionBase):
    """The base class of functions that state their gradient on arrays.

    Such a gradient cannot be differentiated, and trying raises a `RuntimeError`. Derive from
    `FunctionNode` for higher orders.

    >>> class Cube(Function):
    ...     def forward(self, inputs):
    ...         return (inputs[0] ** 3,)
    ...
    ...     def backward(self, inputs, grad_outputs):
    ...         return (3 * inputs[0] ** 2 * grad_outputs[0],)
    >>> x = Variable(numpy.array([2.0]))
    >>> ct.grad([Cube()(x)], [x])
    [variable([12.])]
    """

    # The node owns the function, so this reference is weak. Subclasses need not call `__init__`.
    _adapter: weakref.ref[Adapter] | None = None

    def __call__(self, *inputs: Variable | Array) -> Any:
        """Apply the function to Variables or arrays, giving one Variable or a tuple of several."""
        earlier = self._live_adapter()
        if earlier is not None:  # that call's backward needs what its `forward` stored
            earlier.serve(copy.copy(self))
        outputs = Adapter(self).apply(inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    @property
    def node(self) -> FunctionNode:
        """The node that stands for the latest call in the graph."""
        return self._live_adapter() or Adapter(self)

    def _live_adapter(self) -> Adapter | None:
        return None if self._adapter is None else self._adapter()

    @property
    def inputs(self) -> tuple[VariableNode, ...]:
        """The graph nodes of the latest call's inputs."""
        return self.node.inputs

    @property
    def outputs(self) -> tuple[weakref.ref[VariableNode], ...]:
        """Weak references to the graph nodes of the latest call's outputs."""
        return self.node.outputs

    @property
    def rank(self) -> int:
        """The depth of the latest call in the graph."""
        return self.node.rank

    @property
    def output_data(self) -> tuple[Array | None, ...]:
        """The output arrays, with None for those that `retain_outputs` did not name."""
        node = self.node
        return sparse_tuple(len(node.outputs), node._output_indexes, node._retained_outputs)

    def backward(self, inputs: tuple[Array, ...], grad_outputs: tuple[Array, ...]) -> Any:
        """Compute the inputs' gradients. By default this calls `backward_cpu` or `backward_gpu`.

        Args:
            inputs: The input arrays, with None for those that were not retained.
            grad_outputs: The gradient of each output, or None for an output that has none.

        Returns:
            A tuple with an array for each input, in that input's shape and dtype. None is zero.
        """
        on_gpu = gpu.holds_any((*inputs, *grad_outputs))
        return (self.backward_gpu if on_gpu else self.backward_cpu)(inputs, grad_outputs)

    def backward_cpu(self, inputs: tuple[Array, ...], grad_outputs: tuple[Array, ...]) -> Any:
        """`backward` for NumPy arrays, with the same arguments and result."""
        raise no_backward(self.label)

    def backward_gpu(self, inputs: tuple[Array, ...], grad_outputs: tuple[Array, ...]) -> Any:
        """`backward` for GPU arrays, with the same arguments and result."""
        raise no_backward(self.label)

    def retain_inputs(self, indexes: Iterable[int]) -> None:
        """Keep only the inputs at `indexes` for `backward`, not all. Call this in `forward`."""
        self.node.retain_inputs(indexes)

    def retain_outputs(self, indexes: Iterable[int], retain_after_backward: bool = False) -> None:
        """Keep some outputs in `output_data`. Call this in `forward`.

        Args:
            indexes: The positions of the outputs to keep.
            retain_after_backward: Has no effect, since the outputs always outlast a backward pass.
        """
        self.node.retain_outputs(indexes)

    def unchain(self) -> None:
        """Take the latest call out of the graph."""
        self.node.unchain()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_adapter"}


class Adapter(FunctionNode):
    """The graph node for one call of a `Function`."""

    def __init__(self, function: Function) -> None:
        self.serve(function)

    def serve(self, function: Function) -> None:
        self.function = function
        function._adapter = weakref.ref(self)

    @property
    def label(self) -> str:
        return self.function.label

    @property
    def _public(self) -> Function:
        return self.function

    @property
    def _local_hooks(self) -> dict[str, Any] | None:  # type: ignore[override]
        return self.function._local_hooks

    def _own_hooks(self) -> dict[str, Any]:
        return self.function._own_hooks()

    def check_type_forward(self, in_types: Any) -> None:
        self.function.check_type_forward(in_types)

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        self.retain_inputs(range(len(inputs)))
        return self.function.forward(inputs)

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> list[Variable | None]:
        inputs = self._input_arrays()
        arrays = self.function.backward(inputs, tuple(map(as_array, grads)))
        if not isinstance(arrays, tuple | list) or len(arrays) != len(inputs):
            raise ValueError(
                f"{self.label}.backward must return a tuple of {len(inputs)} gradients"
            )
        found = [
            None if arrays[i] is None else self._as_array(arrays[i], "backward") for i in indexes
        ]
        gradients = [None if g is None else wrap(g, True) for g in self._to_device_of(grads, found)]
        if config.enable_backprop:
            # A gradient may depend on any input, retained or not, through what `forward` stored.
            sources = [*self.inputs, *[g.node for g in grads if g is not None]]
            OnceDifferentiable(self.label)._connect(
                sources, [g for g in gradients if g is not None]
            )
        return gradients


class OnceDifferentiable(FunctionNode):
    """The creator of the gradients that a `Function` computed. Differentiating them raises."""

    def __init__(self, name: str) -> None:
        self.name = name

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> list[Variable | None]:
        raise RuntimeError(
            f"{self.name} is an old-style Function, which cannot be differentiated twice. "
            "Derive it from FunctionNode, and write its backward on Variables."
        )

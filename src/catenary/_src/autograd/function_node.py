"""`FunctionNode`: one application of a function, as a node of the graph."""

from __future__ import annotations

import copy
import itertools
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy

from catenary._src.autograd import retention, type_check
from catenary._src.autograd.function_base import FunctionBase
from catenary._src.autograd.variable import Variable, as_variable, wrap
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.autograd.vmap_scope import Scope
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, force_array, is_array
from catenary._src.base.config import config
from catenary._src.base.devices import check_devices, get_device
from catenary._src.base.dtypes import carries_gradient, is_floating
from catenary._src.base.modes import modes
from catenary._src.base.tracing_hooks import tracing
from catenary._src.base.user_frames import called_function, user_line


class NaNError(RuntimeError):
    """Debug mode's error for a NaN in a result."""


class GradientNaNError(NaNError):
    """A `NaNError` whose message already names the function whose derivative is at fault."""


WHERE_ADVICE = (
    "If F.where discards these elements, they do no harm. To keep debug mode from stopping here, "
    "keep them out of the function too: F.where(ok, f(F.where(ok, x, 1)), 0)"
)


#: Returns the next number of the order in which nodes join a graph, in any thread.
next_serial = itertools.count(1).__next__
_serial_of = operator.attrgetter("_serial")


def in_order(functions: Iterable[FunctionNode]) -> list[FunctionNode]:
    """Sort functions by when they were applied, which is a topological order.

    A backward pass in the reverse of this order holds few gradients at a time. In order of `rank`,
    every broadcast or transpose of a parameter would keep its gradient until the pass ends.
    """
    return sorted(functions, key=_serial_of)


def all_true(mask: Array) -> bool:
    """Whether all of `mask` is true; under `vmap`, for every example."""
    condition, scope = mask.all(), modes.vmap_scope
    return not (scope is not None and scope.is_broken(condition)) and tracing.expect(condition)


def has_nan(array: Array) -> bool:
    """Whether any element is NaN."""
    return is_floating(array.dtype) and not all_true(array == array)


def no_backward(label: str) -> NotImplementedError:
    """The error for a missing `backward`, which would otherwise pass for a gradient of zero."""
    return NotImplementedError(
        f"{label} has no backward, so it cannot be differentiated. To stop the gradient there, "
        "write one that returns None for each input."
    )


def sparse_tuple(count: int, indexes: Sequence[int], arrays: Sequence[Array]) -> tuple[Array, ...]:
    """Make a tuple of length `count` with `arrays` at `indexes`, and None elsewhere."""
    items = [None] * count
    for index, array in zip(indexes, arrays, strict=False):  # no arrays are kept without a graph
        items[index] = array
    return tuple(items)


class FunctionNode(FunctionBase):
    """The base class of differentiable functions.

    A subclass computes on arrays in `forward` (or `forward_cpu` and `forward_gpu`), and states its
    gradient in `backward`. That works on Variables, so it can be differentiated in turn.

    >>> class Cube(FunctionNode):
    ...     def forward(self, inputs):
    ...         self.retain_inputs((0,))
    ...         return (inputs[0] ** 3,)
    ...
    ...     def backward(self, target_input_indexes, grad_outputs):
    ...         (x,) = self.get_retained_inputs()
    ...         return (3 * x**2 * grad_outputs[0],)
    >>> Cube().apply((numpy.array([2.0]),))
    (variable([8.]),)

    Attributes:
        inputs: The graph nodes of the inputs.
        outputs: Weak references to the graph nodes of the outputs.
        rank: The highest rank among the inputs.
    """

    # Class-level defaults, since subclasses need not call `__init__`.
    inputs: tuple[VariableNode, ...] = ()
    outputs: tuple[weakref.ref[VariableNode], ...] = ()
    rank = 0
    _serial: float = 0  # rises in the order in which nodes join a graph
    _input_indexes: Sequence[int] = ()
    _output_indexes: Sequence[int] = ()
    _retained_inputs: Sequence[Array] = ()
    _retained_outputs: Sequence[Array] = ()
    _checks_types = False
    _differentiable = True
    _origin: tuple[str, str] | None = None  # in debug mode, what the user applied, and where
    _write_detector: retention.WriteDetector | None = None  # in debug mode
    _discards = False  # whether the derivative can mask elements out (`structural_zeros.py`)
    _has_kink = False  # whether this node, or one inside it, marks a norm that may be zero
    _is_builtin = False
    _set_by_forward: list[str] | None = None  # the attributes that a user's `forward` assigned
    _is_derivative = False  # whether a derivative pass applied this node
    _scope: Scope | None = None  # the `vmap` call that applied this node

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._checks_types = cls.check_type_forward is not FunctionNode.check_type_forward

    @property
    def _public(self) -> Any:
        """What `Variable.creator` shows."""
        return self

    def apply(self, inputs: Iterable[Variable | Array]) -> tuple[Variable, ...]:
        """Compute the outputs, and add this node to the graph.

        Args:
            inputs: The inputs, as Variables or arrays. An array is a constant.

        Returns:
            A tuple with a Variable for each array that `forward` returned.
        """
        if self.outputs:
            self._detach_for_reuse()
        variables = [x if type(x) is Variable else as_variable(x) for x in inputs]
        arrays = tuple([x._array for x in variables])
        requires_grad = False
        for x in variables:
            if x._array is None:
                raise ValueError(f"{self.label}: {x.name or 'an input'} is not initialised")
            if x.node.requires_grad:
                requires_grad = self._differentiable
        if self._checks_types and config.type_check:
            type_check.run(self.check_type_forward, self.label, variables)
        if "cupy" in gpu.loaded:
            check_devices(self.label, arrays)
        nodes = [x.node for x in variables]
        has_writer = any(node.writer is not None for node in nodes)
        if has_writer and modes.replay_inputs is not None:
            arrays = tuple(modes.replay_inputs(arrays, nodes))
        if modes.vmap_scope is not None:
            arrays = tuple(modes.vmap_scope.lift(arrays))

        if is_watched := config.debug or modes.function_hooks or self._local_hooks:
            self._notify("forward_preprocess", arrays)
        try:
            results = self.forward(arrays) if self._is_builtin else self._users_forward(arrays)
        except RuntimeError as error:
            gpu.raise_if_out_of_memory(error)
            raise
        if not isinstance(results, tuple):
            kind = results.__class__.__name__
            raise TypeError(f"{self.label}.forward must return a tuple of arrays, not {kind}")
        ys = [y if type(y) is numpy.ndarray else self._as_array(y, "forward") for y in results]
        if "cupy" in gpu.loaded:
            ys = self._to_device_of(arrays, ys)
        outputs = tuple(
            [wrap(y, requires_grad and carries_gradient(y.dtype), None, None) for y in ys]
        )

        if is_watched:
            self._after_forward(arrays, ys)
        if config.enable_backprop:
            self._connect(nodes, outputs)
            if self._input_indexes:
                self._retained_inputs = [arrays[i] for i in self._input_indexes]
            if self._output_indexes:
                self._retained_outputs = [ys[i] for i in self._output_indexes]
            if is_watched and config.debug and requires_grad:
                self._write_detector = retention.WriteDetector(self, arrays, outputs)
        if has_writer:
            for y in outputs:
                y.node.writer = retention.inherited_writer(y._array, arrays, nodes)
            if config.enable_backprop and (requires_grad or self._is_derivative):
                self._protect_retained(outputs)
                retention.protect_attributes(self._public, self._set_by_forward, arrays, nodes)
        return outputs

    def _users_forward(self, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        """Run a user's `forward`, and note the attributes it assigns, which may hold inputs."""
        attributes = vars(self._public)
        before = dict(attributes)
        results = self.forward(arrays)
        self._set_by_forward = [name for name, x in attributes.items() if before.get(name) is not x]
        return results

    def _needs_input(self, index: int) -> bool:
        """Whether a derivative can read the retained input `index`."""
        return True

    def _protect_retained(self, outputs: Sequence[Variable]) -> None:
        """Keep the retained arrays safe from later writes to the memory of the inputs."""
        if self._input_indexes:
            nodes, writers, is_exposed = self.inputs, [], False
            for index in self._input_indexes:
                writer = nodes[index].writer
                if writer is not None and not self._needs_input(index):
                    writer = None
                writers.append(writer)
                is_exposed = is_exposed or writer is not None
            if is_exposed:
                self._retained_inputs = retention.protected(self._retained_inputs, writers)
        if self._output_indexes:
            writers = [outputs[i].node.writer for i in self._output_indexes]
            if writers.count(None) < len(writers):
                self._retained_outputs = retention.protected(self._retained_outputs, writers)

    def _check_unwritten(self) -> None:
        """In debug mode, raise if an array that this node retained has been written to."""
        if self._write_detector and not all(map(all_true, self._write_detector.comparisons())):
            name, line = self._origin or (self.label, "an unknown line")
            raise RuntimeError(
                f"an array that {name} needs for its derivative was written to after {name} was "
                f"applied at {line}. The graph does not see a write through `.array`: use "
                "`copydata`, or assign a new array to `.array`."
            )

    def _detach_for_reuse(self) -> None:
        """Leave a copy of this node in the graph, so that the node can be applied again."""
        successor = copy.copy(self)
        for reference in self.outputs:
            node = reference()
            if node is not None and node.creator_node is self:
                node.creator_node = successor
        self._leave_graph()

    def _as_array(self, y: Any, method: str) -> Array:
        if not (isinstance(y, numpy.generic) or is_array(y)):
            kind = y.__class__.__name__
            raise TypeError(f"{self.label}.{method} must return arrays, but one is a {kind}")
        return force_array(y)

    def _to_device_of(self, inputs: Sequence[Array], results: list[Array]) -> list[Array]:
        """Send `results` to the GPU of `inputs`. A trace runs `forward_cpu` even for GPU arrays."""
        number = None if tracing.current() is None else gpu.number_of(*inputs)
        return results if number is None else get_device(number).send(results)

    def _input_arrays(self) -> tuple[Array, ...]:
        """The input arrays, with None for those that were not retained."""
        return sparse_tuple(len(self.inputs), self._input_indexes, self._retained_inputs)

    def _after_forward(self, inputs: tuple[Array, ...], outputs: Iterable[Array]) -> None:
        """Run the forward hooks and the checks of debug mode."""
        self._notify("forward_postprocess", inputs)
        if config.debug:
            self._debug(outputs)

    def _debug(self, arrays: Iterable[Array]) -> None:
        called, name = called_function(), self.label
        if called is not None and called != f"F.{name}":
            name = f"{name} in {called}"
        # Errors in a derivative's nodes are reported against the function being differentiated.
        self._origin = modes.debug_origin or (name, str(user_line()))
        # A derivative pass may mask a NaN out later. So its nodes are checked only when the pass
        # is being repeated because its result has a NaN.
        is_searched = modes.is_locating_nan or not modes.is_differentiating
        if is_searched and any(map(has_nan, arrays)):
            raise NaNError(f"{name} computed a NaN, at {user_line()}. {WHERE_ADVICE}")

    def _connect(self, inputs: Sequence[VariableNode], outputs: Sequence[Variable]) -> None:
        rank = 0
        for node in inputs:
            creator = node.creator_node
            if creator is not None and creator.rank >= rank:
                rank = creator.rank + 1
        self.rank = rank
        self._serial = next_serial()
        self._scope = modes.vmap_scope
        self._is_derivative = modes.is_differentiating
        self.inputs = tuple(inputs)
        references = []
        for y in outputs:
            y.node.creator_node = self
            references.append(weakref.ref(y.node))
        self.outputs = tuple(references)

    def backward(
        self, target_input_indexes: tuple[int, ...], grad_outputs: tuple[Any, ...]
    ) -> Sequence[Variable | None]:
        """Compute the gradients of the inputs, with differentiable functions on Variables.

        Args:
            target_input_indexes: The positions of the inputs that need a gradient, in rising order.
            grad_outputs: The gradient of each output, or None for an output that has none.

        Returns:
            A gradient for each target, or else for each input, with that input's shape and dtype.
            None stands for zero.
        """
        raise no_backward(self.label)

    def jvp(self, tangents: tuple[Any, ...]) -> Sequence[Variable | None]:
        """Compute the Jacobian-vector product, which forward and Taylor mode need.

        Write the method on Variables, with the retained inputs and outputs as in `backward`. The
        derivatives of every higher order then follow.

        Args:
            tangents: The tangent of each input, or None where it is zero.

        Returns:
            The tangent of each output, or None for zero.
        """
        raise NotImplementedError(
            f"{self.label} has no jvp, which forward and Taylor mode need. Write that method, on a "
            "FunctionNode, or differentiate it in reverse mode with grad."
        )

    def retain_inputs(self, indexes: Iterable[int]) -> None:
        """Keep the inputs at the positions `indexes` for `backward`. Call this in `forward`."""
        self._input_indexes = tuple(indexes)

    def retain_outputs(self, indexes: Iterable[int]) -> None:
        """Keep the outputs at the positions `indexes` for `backward`. Call this in `forward`."""
        self._output_indexes = tuple(indexes)

    def get_retained_inputs(self) -> tuple[Variable, ...]:
        """Return the inputs that `retain_inputs` named, as Variables in the graph."""
        retained = zip(self._input_indexes, self._retained_inputs, strict=True)
        return tuple([wrap(array, node=self.inputs[i]) for i, array in retained])

    def get_retained_outputs(self) -> tuple[Variable, ...]:
        """Return the outputs that `retain_outputs` named, as Variables in the graph."""
        retained = zip(self._output_indexes, self._retained_outputs, strict=True)
        return tuple([self._output_variable(i, array) for i, array in retained])

    def _output_variable(self, index: int, array: Array) -> Variable:
        node = self.outputs[index]()
        if node is not None:
            return wrap(array, node=node)
        # Nothing used this output, but the backward pass may make something depend on it.
        variable = wrap(array, carries_gradient(array.dtype), None, None)
        variable.node.creator_node = self
        outputs = list(self.outputs)
        outputs[index] = weakref.ref(variable.node)
        self.outputs = tuple(outputs)
        return variable

    def unchain(self) -> None:
        """Take this node out of the graph."""
        for reference in self.outputs:
            node = reference()
            if node is not None:
                node.creator_node = None
        self._leave_graph()

    def _leave_graph(self) -> None:
        self.inputs = self.outputs = self._retained_inputs = self._retained_outputs = ()
        self._write_detector = None

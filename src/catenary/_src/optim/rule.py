"""`UpdateRule`, the base class that updates one parameter and holds its optimizer state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from catenary._src.autograd.internals import loss_scale_of, set_loss_scale
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, is_array
from catenary._src.base.copy_on_write import before_write
from catenary._src.base.dtypes import at_least_single, is_half
from catenary._src.base.tracing_hooks import tracing
from catenary._src.io.protocol.base import AbstractSerializer
from catenary._src.nn.parameter import Parameter
from catenary._src.optim.hookable import Hookable
from catenary._src.optim.hyperparameter import Hyperparameter
from catenary._src.optim.markers import built_in
from catenary._src.optim.overflow import check_gradient_overflow
from catenary._src.optim.rollback import SkipStep, rollback_on_error
from catenary._src.optim.serialize import serialize_rule


@built_in
class UpdateRule(Hookable):
    """The base class of update rules. A rule updates one parameter, and holds the state for it.

    A subclass defines `update_core` or `update_core_cpu`, and `init_state` if it has state.

    Args:
        parent_hyperparam: The hyperparameters to inherit, usually the optimizer's `hyperparam`.

    Attributes:
        enabled: Whether `update` does anything. Setting it to False freezes the parameter for every
            optimizer, as `Link.disable_update` does.
        hyperparam: The rule's hyperparameters. Setting one affects only this parameter.
        t: The number of updates so far.

    Example:
        >>> class SignRule(UpdateRule):
        ...     def update_core(self, param):
        ...         param.array -= numpy.sign(param.grad)
        >>> p = ct.Parameter(numpy.zeros(2))
        >>> p.grad, p.update_rule = numpy.array([0.3, -5.0]), SignRule()
        >>> p.update()
        >>> p
        variable([-1.,  1.])
    """

    def __init__(self, parent_hyperparam: Hyperparameter | None = None) -> None:
        self._reset()
        self.enabled = True
        self.hyperparam = Hyperparameter(parent_hyperparam)
        self._state: dict[str, Array] | None = None
        self._use_fp32_update = False
        self._master: Array = None  # a float16 parameter's value in float32
        self._begun = False  # whether an optimizer has called `_begin` for the coming `update`

    @property
    def state(self) -> Any:
        """The dict of arrays that `init_state` fills, or None before the first update."""
        return self._state

    def init_state(self, param: Parameter) -> None:
        """Fill the dict `state` with initial arrays. Override this in a rule that has state.

        Args:
            param: The parameter, at the first update in which it has an array.
        """

    def update_core(self, param: Parameter) -> None:
        """Update `param.array` in place, from `param.grad`.

        By default this calls `update_core_cpu` or `update_core_gpu`, depending on the device.

        Args:
            param: The parameter, whose gradient is not None.
        """
        (self.update_core_gpu if gpu.is_gpu_array(param.array) else self.update_core_cpu)(param)

    def update_core_cpu(self, param: Parameter) -> None:
        """Update `param` in place when it holds a NumPy array. See `update_core`."""
        kind = type(self).__name__
        raise NotImplementedError(f"{kind} defines neither update_core nor update_core_cpu")

    def update_core_gpu(self, param: Parameter) -> None:
        """Update `param` in place when it holds a GPU array. See `update_core`."""
        kind = type(self).__name__
        raise NotImplementedError(f"{kind} defines neither update_core nor update_core_gpu")

    def use_fp32_update(self, flag: bool = True) -> None:
        """Update a float16 parameter through a float32 master copy, so that small steps add up.

        Hooks and `update_core` then see the value and the gradient in float32. The built-in rules
        always keep a master copy, so for them this changes only what hooks see.

        Args:
            flag: Whether to use the master copy.
        """
        self._use_fp32_update = flag

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load `t`, `state`, the hooks' state and any float32 master copy.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        serialize_rule(self, serializer)

    def update(self, param: Parameter) -> None:
        """Run the 'pre' hooks, update `param` if it has a gradient, and run the 'post' hooks."""
        if not self.enabled:
            return
        if self._begun:
            self._finish(param)
        else:
            with contextlib.suppress(SkipStep):
                apply_rules([(param.name or "a parameter", param, self)], unscale_gradient)

    def _begin(self, param: Parameter, undo: contextlib.ExitStack) -> None:
        """Count the step, create the state and run the 'pre' hooks. `undo` gets the rollback."""
        undo.callback(vars(self).update, t=self.t, _state=self._state)
        if self._has_stale_state(param):
            self.t, self._state = 0, None
        self.t += 1
        if self._state is None and param.array is not None:
            tracing.abandon()
            self._state = {}
            self.init_state(param)
        self._move_state_to(param)
        before_write(param.array)
        if self._hooks["pre"]:
            for hook in self._hooks_at("pre"):
                hook(self, param)

    def _has_stale_state(self, param: Parameter) -> bool:
        """Whether the shape of `param` has changed since `state` was created."""
        return False

    def _largest_gradient(self, param: Parameter) -> float | Array | None:
        """Return the largest gradient that cannot overflow `state`, or None for no limit.

        The limit is one number, or an array with a limit for each element.
        """
        return None

    def _arrays(self) -> list[Array]:
        """Return the rule's arrays, which move between devices with the parameter."""
        return [x for x in (*(self._state or {}).values(), self._master) if is_array(x)]

    def _move_arrays(self, sent: Callable[[Array], Array]) -> None:
        """Replace each of `_arrays` by its copy on another device."""
        state = self._state or {}
        state.update({key: sent(x) for key, x in state.items() if is_array(x)})
        self._master = sent(self._master)

    def _move_state_to(self, param: Parameter) -> None:
        """Move the state to the device of `param`. It may have been loaded before `param` was."""
        if "cupy" in gpu.loaded and param.array is not None:
            number = gpu.number_of(param)
            if any(gpu.number_of(x) != number for x in self._arrays()):
                tracing.abandon()
                self._move_arrays(param.device.send)

    def _finish(self, param: Parameter) -> None:
        if param.grad is not None:
            self.update_core(param)
        if self._hooks["post"]:
            for hook in self._hooks_at("post"):
                hook(self, param)

    def _needs_master(self, param: Parameter) -> bool:
        return self._use_fp32_update and param.grad is not None and is_half(param.dtype)

    @contextlib.contextmanager
    def _in_float32(self, param: Parameter) -> Iterator[None]:
        """Return a context in which a float16 parameter holds its float32 master copy."""
        if self._master is None or self._master.shape != param.shape:
            tracing.abandon()
            self._master = param.xp.zeros(param.shape, numpy.float32)
        self._move_state_to(param)
        value, master = param.array, self._master
        before_write(value)
        before_write(master)  # a graph built by a hook may refer to the master copy
        # Where the master copy does not round to the value, the parameter was changed externally.
        master[...] = param.xp.where(master.astype(value.dtype) == value, master, value)
        param.array, param.grad = master, param.grad.astype(master.dtype)
        try:
            yield
        finally:
            self._master, gradient = param.array, param.grad
            value[...] = self._master
            param.array = value
            param.grad = None if gradient is None else gradient.astype(value.dtype)


def apply_rules(
    due: list[tuple[str, Parameter, UpdateRule]], prepare: Callable[[Parameter], None]
) -> None:
    """Update parameters without an optimizer. If a 'pre' hook or a check raises, none changes.

    Args:
        due: Each parameter's name for error messages, the parameter, and its rule.
        prepare: Adjusts a parameter's gradient before the hooks. It sees any float32 master copy.
    """
    with contextlib.ExitStack() as step:
        with rollback_on_error() as undo:
            for _, param, rule in due:
                if rule._needs_master(param):
                    step.enter_context(rule._in_float32(param))
                prepare(param)
                rule._begin(param, undo)
            check_gradient_overflow(due)
        for _, param, rule in due:
            rule._finish(param)


def unscale_gradient(param: Parameter) -> None:
    """Divide out the `loss_scale` of the backward pass that gave the gradient."""
    if loss_scale_of(param) is not None and param.grad is not None:
        # The scale itself may be too large for float16.
        wide = at_least_single(param.dtype)
        param.grad[...] = param.grad.astype(wide, copy=False) / loss_scale_of(param)
        set_loss_scale(param, None)

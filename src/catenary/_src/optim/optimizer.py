"""`Optimizer` and `GradientMethod`, the base classes that define the order of an update."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy

from catenary._src.autograd.internals import has_gradient
from catenary._src.autograd.variable import Variable
from catenary._src.base import gpu
from catenary._src.base.arrays import Array
from catenary._src.base.copy_on_write import before_write
from catenary._src.base.devices import check_devices
from catenary._src.base.tracing_hooks import tracing
from catenary._src.io.protocol.base import AbstractSerializer
from catenary._src.nn.aliasing.overlap import refuse_overlap
from catenary._src.nn.aliasing.ties import TiedGroup, tied_groups
from catenary._src.nn.link import Link
from catenary._src.nn.parameter import Parameter, is_frozen, rule_owner, set_rule_owner
from catenary._src.nn.unregistered import PlainContainers, refuse_unregistered
from catenary._src.optim.hookable import Hook, Hookable
from catenary._src.optim.hyperparameter import Hyperparameter
from catenary._src.optim.loss_scale import LossScale
from catenary._src.optim.overflow import check_gradient_overflow
from catenary._src.optim.ownership import OwnedRules, rules_of
from catenary._src.optim.rollback import SkipStep, rollback_on_error
from catenary._src.optim.rule import UpdateRule, unscale_gradient
from catenary._src.optim.saved_hyperparameters import record_initial_settings
from catenary._src.optim.serialize import serialize_optimizer
from catenary._src.optim.tied_groups import is_trained

#: An upper bound on the parameter-sized temporary arrays that a built-in rule holds at once.
_TEMPORARIES = 6


class Optimizer(Hookable):
    """The base class of optimizers. To write one, derive from `GradientMethod` in most cases.

    Attributes:
        target: The link that `setup` was given.
        t: The number of updates so far.
        epoch: The number of calls of `new_epoch`.
        use_auto_new_epoch: Whether an updater calls `new_epoch`, rather than the user.
    """

    target: Any = None
    epoch = 0
    use_auto_new_epoch = False
    _scaling: LossScale | None = None
    _starting_settings: str | None = None  # the hyperparameters at the first update

    def setup(self, link: Link) -> Self:
        """Attach the optimizer to a model, and reset its hooks, counters and state.

        Layers added to `link` later are trained too, and frozen parameters stay frozen. Other
        optimizers of the same parameters keep their own settings and state.

        Args:
            link: The model to train.

        Returns:
            This optimizer.

        Raises:
            TypeError: `link` is not a `ct.Link`, or holds layers that it has not registered.
        """
        if not isinstance(link, Link):
            raise TypeError(f"an optimizer's target must be a Link, not {type(link).__name__}")
        refuse_unregistered(link)
        self._reset()
        self.target, self.epoch, self._starting_settings = link, 0, None
        return self

    def _require_target(self) -> Link:
        if self.target is None:
            raise RuntimeError(f"this {type(self).__name__} has no target: call setup(model) first")
        return self.target

    def _set_up(self, parameters: list[Parameter]) -> None:
        """Create in advance what the first update of `parameters` would."""
        record_initial_settings(self)

    def _own_rules(self, parameters: Iterable[Parameter] | None = None) -> contextlib.ExitStack:
        """Return a context in which each parameter's `update_rule` is this optimizer's rule.

        Args:
            parameters: The target's parameters, if the caller has already listed them.
        """
        return contextlib.ExitStack()

    def update(
        self, lossfun: Callable[..., Variable] | None = None, *args: Any, **kwds: Any
    ) -> None:
        """Update the parameters once. A subclass must define this method.

        Args:
            lossfun: A function that returns the loss, or None to use the existing gradients.
            args: Positional arguments for `lossfun`.
            kwds: Keyword arguments for `lossfun`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define update")

    def new_epoch(self, auto: bool = False) -> None:
        """Increment `epoch`.

        Args:
            auto: True when an updater makes the call.

        Raises:
            RuntimeError: `auto` differs from `use_auto_new_epoch`.
        """
        if bool(auto) != bool(self.use_auto_new_epoch):
            raise RuntimeError(
                f"new_epoch got auto={auto} while use_auto_new_epoch is {self.use_auto_new_epoch}: "
                "either an updater counts the epochs or the user does"
            )
        self.epoch += 1

    def loss_scaling(self, interval: int = 1000, scale: float | None = None) -> None:
        """Scale the loss in `update(lossfun)`, so that small float16 gradients do not underflow.

        The gradients are unscaled before any hook runs. A step whose gradients are not all finite
        is skipped with a warning, also before any hook. See Micikevicius et al. (2018).

        Args:
            interval: The number of steps in which a dynamic scale doubles, after the first
                overflow. Until then it doubles in every step. The scale starts at 1, never exceeds
                65504, and is halved by each overflow.
            scale: A static scale. With None the scale is dynamic.
        """
        self._scaling = LossScale(interval, scale)

    def set_loss_scale(self, loss_scale: float) -> None:
        """Turn on `loss_scaling` with the static scale `loss_scale`."""
        self.loss_scaling(scale=loss_scale)

    @property
    def _loss_scale(self) -> float | None:
        """The loss scale for the next backward pass, or None without loss scaling."""
        return None if self._scaling is None else self._scaling.value

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load the counters, the state of rules and hooks, and changed hyperparameters.

        Args:
            serializer: A `ct.Serializer` to save, or a `ct.Deserializer` to load in place.
        """
        with self._own_rules():
            serialize_optimizer(self, serializer)

    def add_hook(self, hook: Hook, name: str | None = None, timing: str = "auto") -> None:
        self._require_target()
        super().add_hook(hook, name, timing)

    def remove_hook(self, name: str) -> None:
        self._require_target()
        super().remove_hook(name)

    def call_hooks(self, timing: str = "pre") -> None:
        """Call the optimizer's hooks. A per-parameter hook skips frozen parameters.

        Args:
            timing: 'pre' or 'post', to select the hooks.
        """
        target = self._require_target()
        for hook in self._hooks_at(timing):
            if getattr(hook, "call_for_each_param", False):
                groups = tied_groups(target)
                with self._own_rules([p for group in groups for _, p in group]):
                    for (_, parameter), *_ in filter(is_trained, groups):
                        hook(parameter.update_rule, parameter)
            else:
                hook(self)


class GradientMethod(Optimizer):
    """The base class of optimizers that update each parameter with its own `UpdateRule`.

    A subclass defines `create_update_rule`, and keeps its hyperparameters in `hyperparam`.

    Attributes:
        hyperparam: The hyperparameters that every rule inherits.

    Example:
        >>> class SignRule(ct.UpdateRule):
        ...     def update_core(self, param):
        ...         param.array -= self.hyperparam.lr * numpy.sign(param.grad)
        >>> class SignSGD(GradientMethod):
        ...     def __init__(self, lr):
        ...         super().__init__()
        ...         self.hyperparam.lr = lr
        ...
        ...     def create_update_rule(self):
        ...         return SignRule(self.hyperparam)
        >>> layer = L.Linear(1, 1, initialW=3.0, nobias=True)
        >>> SignSGD(0.5).setup(layer).update(lambda: F.sum(layer.W**2))
        >>> layer.W
        variable W([[2.5]])
    """

    _use_cleargrads = True
    _use_fp32_update = False
    _owned: OwnedRules | None = None
    _plain_containers: PlainContainers | None = None
    #: While a trainer repeats an interrupted update: one item for each upcoming step to skip,
    #: because it has already been applied.
    _steps_to_skip = range(0)

    def __init__(self) -> None:
        super().__init__()
        self.hyperparam = Hyperparameter()

    def create_update_rule(self) -> UpdateRule:
        """Return a new `UpdateRule` for one parameter. A subclass must define this method."""
        raise NotImplementedError(f"{type(self).__name__} does not define create_update_rule")

    def setup(self, link: Link) -> Self:
        super().setup(link)
        self._owned, self._plain_containers = OwnedRules(), PlainContainers(link)
        for parameter in link.params():
            self._owned.install(parameter, self._new_rule())
        return self

    def _new_rule(self) -> UpdateRule:
        rule = self.create_update_rule()
        if self._use_fp32_update:
            rule.use_fp32_update()
        return rule

    def _set_up(self, parameters: list[Parameter]) -> None:
        """Create in advance what the first update of `parameters` would."""
        record_initial_settings(self)

    def _own_rules(self, parameters: Iterable[Parameter] | None = None) -> contextlib.ExitStack:
        target = self._require_target()
        if self._owned is None:  # a pickle of version 0.1, or a subclass that made the rules itself
            tracing.abandon()
            self._owned = OwnedRules()
            for parameter in target.params():
                if parameter.update_rule is not None:
                    set_rule_owner(parameter, self._owned.owner)
        listed = target.params() if parameters is None else parameters
        owner = self._owned.owner
        if not (others := [p for p in listed if rule_owner(p) is not owner]):
            return contextlib.ExitStack()
        with contextlib.ExitStack() as undo:
            if any(parameter not in self._owned.displaced for parameter in others):
                refuse_unregistered(target)  # layers have been added since `setup`
                tracing.abandon()
                known, self._plain_containers = self._plain_containers, PlainContainers(target)
                if known is not None and known.model is not target:  # `target` was reassigned
                    self._owned.claim_copies(others, type(self.create_update_rule()))
            self._owned.activate(others, self._new_rule, undo)
            return undo.pop_all()

    def use_cleargrads(self, use: bool = True) -> None:
        """Make `update(lossfun)` call `cleargrads` if `use` is true, and otherwise `zerograds`."""
        self._use_cleargrads = use

    def use_fp32_update(self, flag: bool = True) -> None:
        """Call `UpdateRule.use_fp32_update(flag)` on all current and future rules."""
        self._use_fp32_update = flag
        if self.target is not None:
            with self._own_rules():
                for rule in rules_of(self.target):
                    rule.use_fp32_update(flag)

    def reallocate_cleared_grads(self) -> None:
        """Replace each gradient that is None by zeros, so that weight decay and momentum apply.

        Parameters that are uninitialised or have `requires_grad=False` are skipped.
        """
        for parameter in self._require_target().params():
            if not has_gradient(parameter) and parameter.is_initialized and parameter.requires_grad:
                parameter.zerograd()

    def update(
        self, lossfun: Callable[..., Variable] | None = None, *args: Any, **kwds: Any
    ) -> None:
        """Update the parameters once.

        A tied parameter is updated once, and a frozen one is skipped. The order is:

        1. If `lossfun` is given, compute the loss, clear the gradients and backpropagate.
        2. Replace missing gradients by zeros, and divide out any loss scale.
        3. Run the optimizer's 'pre' hooks, and then those of every rule.
        4. For each parameter, apply its rule and run that rule's 'post' hooks.
        5. Run the optimizer's 'post' hooks.

        Args:
            lossfun: A function that returns the loss as a scalar Variable, or None to use the
                gradients that the parameters already have.
            args: Positional arguments for `lossfun`.
            kwds: Keyword arguments for `lossfun`.

        Raises:
            FloatingPointError: A finite gradient would overflow its rule's state, as one above
                4.6e18 would for Adam in float32. Nothing has been updated.
        """
        target = self._require_target()
        if lossfun is not None:
            self._differentiate(lossfun, args, kwds)
        self.reallocate_cleared_grads()
        if self._steps_to_skip:
            tracing.abandon()
            self._steps_to_skip = self._steps_to_skip[1:]
            return
        if self._plain_containers is not None:
            self._plain_containers.check()
        groups = tied_groups(target)
        refuse_overlap([group[0] for group in groups])
        with gpu.MemoryErrors(), self._own_rules([p for group in groups for _, p in group]) as step:
            named = []
            seen_rules: set[int] = set()
            for group in groups:
                if is_trained(group):
                    _unshare_rule(group[0][1], seen_rules)
                    named.append((group[0][0], _sum_tied_gradients(group, step)))
                else:
                    for _, parameter in group:
                        unscale_gradient(parameter)
            if self._starting_settings is None:
                tracing.abandon(functools.partial(self._set_up, [p for _, p in named]))
                record_initial_settings(self)
            # A hook with `_watch_update` wraps the whole step, and is called back once the 'pre'
            # hooks have passed.
            watchers = [
                step.enter_context(hook._watch_update(named))
                for hook in self._hooks["post"].values()
                if hasattr(hook, "_watch_update")
            ]
            if self._scaling is not None and not self._scaling.check_finite(named):
                return
            try:
                begun = self._begin(named)
            except SkipStep:
                return
            for before_update in watchers:
                before_update()
            for parameter in begun:
                rule = parameter.update_rule
                rule._begun = True
                try:
                    parameter.update()
                finally:
                    rule._begun = False
            if self._scaling is not None:
                self._scaling.grow()
            self.call_hooks("post")

    def _skip_steps(self, count: int) -> None:
        """Make the next `count` updates skip their step. Optimizer wrappers forward this call."""
        vars(self).pop("_steps_to_skip", None)
        if count:
            self._steps_to_skip = range(count)

    def _differentiate(self, lossfun: Callable[..., Variable], args: Any, kwds: Any) -> None:
        """Replace the gradients by those of `lossfun(*args, **kwds)`."""
        loss = lossfun(*args, **kwds)
        if not isinstance(loss, Variable):
            raise TypeError(f"lossfun must return a Variable, not {loss.__class__.__name__}")
        if self._use_cleargrads:
            self.target.cleargrads()
        else:
            self.target.zerograds()
        if self._scaling is None:
            loss.backward()
        else:
            with numpy.errstate(over="ignore", invalid="ignore"):  # `update` checks for overflow
                loss.backward(loss_scale=self._loss_scale)

    def _begin(self, named: list[tuple[str, Parameter]]) -> list[Parameter]:
        """Run all 'pre' hooks, count the step, and return the parameters to update.

        If a hook raises, the counters and any new state are rolled back.
        """
        for _, parameter in named:
            before_write(parameter.array)  # both hooks and the rule may write to the array
        with rollback_on_error() as undo:
            last_hooks = self._hooks_at("pre")[-1:]
            bound = getattr(last_hooks[0], "_element_bound", None) if last_hooks else None
            self.call_hooks("pre")
            # A hook may have frozen some parameters.
            due = [(path, p, p.update_rule) for path, p in named if not is_frozen(p)]
            undo.callback(setattr, self, "t", self.t)
            self.t += 1
            for _, parameter, rule in due:
                rule._begin(parameter, undo)
            check_gradient_overflow(due, bound)
            trained = [parameter for _, parameter, _ in due]
            if "cupy" in gpu.loaded:
                _reserve_gpu_memory(trained)
        return trained


def _reserve_gpu_memory(parameters: list[Parameter]) -> None:
    """Raise before any rule runs if the GPU lacks the memory for the rules' temporary arrays.

    The memory allocated here returns to CuPy's pool, from which the rules then take it.
    """
    arrays = [parameter.array for parameter in parameters if gpu.is_gpu_array(parameter.array)]
    if arrays:
        check_devices("update", arrays)
        size = max(x.size * max(x.itemsize, 4) for x in arrays)
        _held = [gpu.namespace().empty(size, numpy.uint8) for _ in range(_TEMPORARIES)]


def _unshare_rule(parameter: Parameter, seen_rules: set[int]) -> None:
    """Give a parameter a fresh rule, if an earlier parameter in this step has the same rule.

    A copy made by `Link.copy('share')` has its original's rule, and keeps that rule even after it
    is given another array.
    """
    if id(parameter.update_rule) in seen_rules:
        tracing.abandon()
        parameter.update_rule = rule = copy.copy(parameter.update_rule)
        rule.t, rule._state, rule._master = 0, None, None
    seen_rules.add(id(parameter.update_rule))


def _sum_tied_gradients(group: TiedGroup, step: contextlib.ExitStack) -> Parameter:
    """Sum a tied group's unscaled gradients into its first parameter, and return that parameter.

    If the rule uses a float32 master copy, the group holds that copy until `step` closes.
    """
    first = group[0][1]
    rule = first.update_rule
    if rule._needs_master(first):
        step.enter_context(rule._in_float32(first))
    unscale_gradient(first)
    for _, other in group[1:]:
        if other.array is not first.array:  # share the master copy, so hooks see the tie
            step.callback(_restore_array, other, other.array)
            other.array, other.grad = first.array, other.grad.astype(first.dtype)
        unscale_gradient(other)
        first.grad = first.grad + other.grad
        other.zerograd()
    return first


def _restore_array(parameter: Parameter, array: Array) -> None:
    parameter.array = array
    parameter.zerograd()

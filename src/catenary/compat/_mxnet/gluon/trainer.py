"""Gluon's Trainer, which applies an optimizer to parameters."""

from typing import Any, NoReturn

from catenary._src.base.tracing_hooks import tracing
from catenary._src.exports import unsupported_names
from catenary._src.nn.parameter import Parameter as Weight
from catenary._src.optim.rollback import rollback_on_error
from catenary._src.optim.rule import apply_rules
from catenary.compat._mxnet import optimizer as optimizers
from catenary.compat._mxnet.base import MXNetError
from catenary.compat._mxnet.gluon.parameter import Parameter, ParameterDict
from catenary.optimizer import UpdateRule


class Trainer(tracing.StateOwner):
    """Updates parameters from their gradients, with an optimizer.

    Args:
        params: A ParameterDict, or a dict or list of parameters.
        optimizer: "sgd", "adam", or an optimizer.
        optimizer_params: The arguments of an optimizer that is given by name.
        kvstore: "device", "local" or None, which are equivalent since there is only one context.
        update_on_kvstore: Ignored, since there is only one context.
    """

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: Any = None,
        kvstore: Any = "device",
        *,
        update_on_kvstore: bool | None = None,
    ) -> None:
        if kvstore not in ("device", "local", None):
            raise MXNetError(unsupported_names.message(f"the KVStore {kvstore!r}"))
        listed = params.values() if isinstance(params, dict | ParameterDict) else params
        self._params: list[Parameter] = list(dict.fromkeys(listed))
        if not all(isinstance(parameter, Parameter) for parameter in self._params):
            raise ValueError("a Trainer takes a ParameterDict, or a dict or list of Parameters")
        if isinstance(optimizer, str):
            optimizer = optimizers.create(optimizer, **(optimizer_params or {}))
        elif optimizer_params:
            raise ValueError("optimizer_params go with the name of an optimizer, not with one")
        self._optimizer: optimizers.Optimizer = optimizer
        self._rules: list[UpdateRule] = [
            optimizer._method.create_update_rule() for _ in self._params
        ]
        for rule in self._rules:
            rule.use_fp32_update()

    @property
    def optimizer(self) -> optimizers.Optimizer:
        return self._optimizer

    @property
    def learning_rate(self) -> float:
        return self.optimizer.learning_rate

    def set_learning_rate(self, lr: float) -> None:
        self.optimizer.set_learning_rate(lr)

    def allreduce_grads(self) -> None:
        """Do nothing: with only one context, there are no gradients to sum."""

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Update each parameter from its gradient divided by `batch_size`."""
        optimizer, due = self._optimizer, []
        for parameter, rule in zip(self._params, self._rules, strict=True):
            if parameter.grad_req == "null":
                continue
            attachment = parameter.data()._attachment
            if attachment is not None and attachment.is_fresh:
                due.append((parameter, rule, attachment))
            elif not ignore_stale_grad:
                raise UserWarning(
                    f"no backward pass has reached {parameter.name} since the last step, so "
                    "nothing was updated. If that is intended, pass ignore_stale_grad=True."
                )
        scale = optimizer.rescale_grad / batch_size
        weights: list[tuple[str, Weight, UpdateRule]] = []
        decays: dict[Weight, float] = {}

        def prepare(weight: Weight) -> None:
            scaled = weight.grad * scale
            weight.grad = optimizer._full_gradient(scaled, weight.array, decays[weight])

        with rollback_on_error() as undo:
            undo.callback(setattr, optimizer, "num_update", optimizer.num_update)
            optimizer.num_update += 1
            for parameter, rule, attachment in due:
                weight = Weight(parameter.data()._variable.array)
                weight.grad, decays[weight] = attachment.grad._variable.array, parameter.wd_mult
                rate = self.learning_rate * parameter.lr_mult
                setattr(rule.hyperparam, optimizer._rate_name, rate)
                weights.append((parameter.name, weight, rule))
            apply_rules(weights, prepare)
        for _, _, attachment in due:
            attachment.is_fresh = False

    update = step

    def save_states(self, fname: Any) -> NoReturn:
        raise MXNetError(
            unsupported_names.message("the files of a Trainer's state, which are pickles")
        )

    load_states = save_states

"""`create_multi_node_optimizer`: an optimizer that averages the gradients of all ranks."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any, Self

from catenary._src.autograd.internals import loss_scale_of, set_loss_scale
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, force_array
from catenary._src.base.dtypes import at_least_single
from catenary._src.base.tracing_hooks import tracing
from catenary._src.data.convert import batch_length
from catenary._src.distributed.communicator import Communicator, checked_communicator
from catenary._src.distributed.privacy import join_ranks
from catenary._src.distributed.replicas import Replica
from catenary._src.distributed.sums import mean_over_ranks
from catenary._src.distributed.trainers import RankCoordinator
from catenary._src.nn.link import Link
from catenary._src.nn.parameter import Parameter
from catenary._src.optim.control import compute_gradients, current_loss_scale, require_target
from catenary._src.optim.optimizer import GradientMethod
from catenary._src.privacy.optimizer import PrivateOptimizer


def create_multi_node_optimizer(
    actual_optimizer: Any,
    communicator: Communicator,
    double_buffering: bool = False,
    zero_fill: bool = True,
) -> Any:
    """Wrap an optimizer, so that the ranks together step as one process would on all their batches.

    Every rank must call this function. `setup` may come before or after the call. Once both are
    done, the ranks' models are compared, and rank 0's model is copied to the others.

    The wrapper's `update(lossfun, *batch, batch_size=None)` takes the mean of the ranks' gradients,
    weighted by `batch_size`. The default weight is the length of the first array or list in the
    batch; with no such argument the ranks count equally. Then the loss scale is divided out, the
    hooks run and the parameters are updated.

    Args:
        actual_optimizer: A `GradientMethod`, or a `privacy.PrivateOptimizer`, which keeps its own
            `update`. A `PrivateOptimizer` may instead be put around the result.
        communicator: The communicator from `create_communicator`.
        double_buffering: Must be False, the default. ChainerMN's double buffering would step with
            the gradients of an earlier step.
        zero_fill: Ignored, and accepted for compatibility with ChainerMN. A missing gradient always
            counts as zeros.

    Returns:
        A wrapper with the attributes and methods of `actual_optimizer`. A `PrivateOptimizer` is
        instead changed in place and returned.
    """
    channel = checked_communicator(communicator)._channel
    with channel.sharing_errors():
        if double_buffering:
            raise ValueError("double_buffering is not offered: it steps with stale gradients")
        if hasattr(actual_optimizer, "_replica"):
            raise TypeError("this is a multi-node optimizer already")
        if not isinstance(actual_optimizer, GradientMethod | PrivateOptimizer):
            kind = type(actual_optimizer).__name__
            raise TypeError(f"expected a GradientMethod or a PrivateOptimizer, not a {kind}")
    if isinstance(actual_optimizer, PrivateOptimizer):
        return join_ranks(actual_optimizer, communicator)
    return MultiNodeOptimizer(actual_optimizer, communicator)


class MultiNodeOptimizer:
    """The wrapper that `create_multi_node_optimizer` returns for a `GradientMethod`.

    Attributes that the wrapper lacks, and all assignments, are forwarded to `actual_optimizer`.
    """

    actual_optimizer: GradientMethod
    communicator: Communicator
    _replica: Replica

    def __init__(self, optimizer: GradientMethod, communicator: Communicator) -> None:
        replica = Replica(communicator._channel, optimizer)
        vars(self).update(actual_optimizer=optimizer, communicator=communicator, _replica=replica)

    def __getattr__(self, name: str) -> Any:
        if name == "actual_optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.actual_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.actual_optimizer, name, value)

    def setup(self, link: Link) -> Self:
        """Set the optimizer up on every rank, and copy rank 0's model to the others.

        Args:
            link: This rank's copy of the model.

        Returns:
            This wrapper.
        """
        with self._replica.channel.sharing_errors():
            self.actual_optimizer.setup(link)
        self._replica.set_up()
        return self

    def _hand_over(self, optimizer: PrivateOptimizer) -> None:
        """Make distributed a `PrivateOptimizer` that was given this wrapper and replaces it."""
        join_ranks(optimizer, self.communicator)

    def new_coordinator(self) -> RankCoordinator:
        return RankCoordinator(self._replica.channel)

    def update(
        self,
        lossfun: Callable[..., Variable] | None = None,
        *args: Any,
        batch_size: Any = None,
        **kwds: Any,
    ) -> None:
        """Average the ranks' gradients and update the parameters. Every rank must call this.

        Args:
            lossfun: Computes this rank's loss. With the default, None, the gradients that are
                already on the parameters are used.
            *args: The positional arguments of `lossfun`.
            batch_size: This rank's weight in the mean, a finite number of at least 0. The default
                is the length of the first array or list among the arguments of `lossfun`, or an
                equal weight for all ranks if there is none.
            **kwds: The keyword arguments of `lossfun`.
        """
        optimizer, replica, channel = self.actual_optimizer, self._replica, self._replica.channel
        target = require_target(optimizer)
        if replica.begin_update() and lossfun is None:
            warnings.warn(
                "skipped the first update, as the ranks computed its gradients at different "
                "weights. All now have rank 0's. Set the optimizer up before the backward pass, "
                "and call bcast_data after changing the weights of one rank.",
                stacklevel=2,
            )
            return
        with channel.sharing_errors():
            length = batch_length([*args, *kwds.values()])
            weight = length if batch_size is None else _checked_size(batch_size)
            if lossfun is not None:
                # An empty batch has no gradient, but its forward pass may have to shape parameters.
                if length != 0 or any(parameter.array is None for parameter in target.params()):
                    compute_gradients(optimizer, lossfun, args, kwds)
                else:
                    target.cleargrads()
            optimizer.reallocate_cleared_grads()
        weights = "with no batch size" if weight is None else "by batch size"
        operation = f"averaging the gradients of {replica.name} {weights}"
        parameters = [p for p in target.params(include_uninit=False) if p.requires_grad]
        scales = [
            current_loss_scale(optimizer),
            *map(loss_scale_of, parameters),
        ]
        scale = next((scale for scale in scales if scale is not None), None)
        gradients = [*map(_true_gradient, parameters)]
        means = mean_over_ranks(channel, operation, 1 if weight is None else weight, gradients)
        for parameter, mean in zip(parameters, means, strict=True):
            _set_gradient(parameter, mean, scale)
        optimizer.update()
        replica.end_update(parameters)


def _checked_size(size: Any) -> Any:
    is_array = getattr(size, "shape", None) == () and not isinstance(size, Variable)
    if isinstance(size, bool) or not (is_array or isinstance(size, int | float)):
        raise TypeError(f"batch_size must be one number, not a {size.__class__.__name__}")
    if not (tracing.expect(size >= 0) and tracing.expect(size < math.inf)):
        raise ValueError(f"batch_size must be finite and at least 0, not {size}")
    return size


def _true_gradient(parameter: Parameter) -> Array:
    """Return the gradient in at least float32, without the loss scale, which may differ by rank."""
    gradient = parameter.grad.astype(at_least_single(parameter.dtype), copy=False)
    return gradient if (scale := loss_scale_of(parameter)) is None else gradient / scale


def _set_gradient(parameter: Parameter, gradient: Array, scale: float | None) -> None:
    """Store the mean gradient. Scale a float16 one again, so that it does not underflow."""
    scale = None if gradient.dtype == parameter.dtype else scale
    set_loss_scale(parameter, scale)
    parameter.grad = force_array(gradient if scale is None else gradient * scale, parameter.dtype)

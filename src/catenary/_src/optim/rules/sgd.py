"""Stochastic gradient descent, with and without momentum."""

from catenary._src.base.provenance import picklable
from catenary._src.nn.parameter import Parameter
from catenary._src.optim.hyperparameter import HyperparameterProxy
from catenary._src.optim.markers import built_in
from catenary._src.optim.rules.builtin import BuiltinOptimizer, BuiltinRule


@picklable
@built_in
class SGDRule(BuiltinRule):
    """The update rule of `SGD`."""

    def update_core_cpu(self, param: Parameter) -> None:
        param.array -= self.hyperparam.lr * param.grad


class SGD(BuiltinOptimizer):
    """Stochastic gradient descent: `w -= lr * g`, for each weight `w` with gradient `g`.

    Args:
        lr: The learning rate.

    Example:
        >>> layer = L.Linear(1, 1, initialW=3.0, nobias=True)
        >>> SGD(lr=0.25).setup(layer).update(lambda: F.sum(layer.W**2))
        >>> layer.W
        variable W([[1.5]])
    """

    _rule_class = SGDRule
    lr = HyperparameterProxy("lr")

    def __init__(self, lr: float = 0.01) -> None:
        super().__init__(lr=lr)


class _WithMomentum(BuiltinOptimizer):
    lr = HyperparameterProxy("lr")
    momentum = HyperparameterProxy("momentum")

    def __init__(self, lr: float = 0.01, momentum: float = 0.9) -> None:
        super().__init__(lr=lr, momentum=momentum)


@picklable
@built_in
class MomentumSGDRule(BuiltinRule):
    """The update rule of `MomentumSGD`. Its state is the velocity `v`."""

    def init_state(self, param: Parameter) -> None:
        self._init_moments(param, "v")

    def update_core_cpu(self, param: Parameter) -> None:
        velocity = self.state["v"]
        velocity *= self.hyperparam.momentum
        velocity -= self.hyperparam.lr * param.grad
        param.array += velocity


class MomentumSGD(_WithMomentum):
    """Stochastic gradient descent with classical momentum.

    For each weight `w` with gradient `g`:

        v = momentum * v - lr * g
        w += v

    Args:
        lr: The learning rate.
        momentum: The decay rate of the velocity `v`, which starts at 0.

    Example:
        >>> layer = L.Linear(1, 1, initialW=3.0, nobias=True)
        >>> optimizer = MomentumSGD(lr=1.0, momentum=0.5).setup(layer)
        >>> for _ in range(2):  # steps of 1 and 1.5
        ...     optimizer.update(lambda: F.sum(layer.W))
        >>> layer.W
        variable W([[0.5]])
    """

    _rule_class = MomentumSGDRule


@picklable
@built_in
class CorrectedMomentumSGDRule(MomentumSGDRule):
    """The update rule of `CorrectedMomentumSGD`."""

    def _largest_gradient(self, param: Parameter) -> float | None:
        """Leave room for the velocity, which sums about 1,000 gradients at a momentum of 0.999."""
        return {4: 2.0**117, 8: 2.0**1013}.get(param.dtype.itemsize)

    def update_core_cpu(self, param: Parameter) -> None:
        velocity = self.state["v"]
        velocity *= self.hyperparam.momentum
        velocity -= param.grad
        param.array += self.hyperparam.lr * velocity


class CorrectedMomentumSGD(_WithMomentum):
    """Momentum SGD with the learning rate outside the velocity (Goyal et al. 2017).

    A change of `lr` therefore takes full effect at once. For each weight `w` with gradient `g`:

        v = momentum * v - g
        w += lr * v

    Args:
        lr: The learning rate.
        momentum: The decay rate of the velocity `v`, which starts at 0.
    """

    _rule_class = CorrectedMomentumSGDRule


@picklable
@built_in
class NesterovAGRule(MomentumSGDRule):
    """The update rule of `NesterovAG`."""

    def update_core_cpu(self, param: Parameter) -> None:
        momentum, velocity = self.hyperparam.momentum, self.state["v"]
        descent = self.hyperparam.lr * param.grad
        velocity *= momentum
        velocity -= descent
        param.array += momentum * momentum * velocity - (1 + momentum) * descent


class NesterovAG(_WithMomentum):
    """Nesterov's accelerated gradient, after Bengio et al. (2013), in Chainer's form.

    For each weight `w` with gradient `g`:

        v = momentum * v - lr * g
        w += momentum**2 * v - (1 + momentum) * lr * g

    Args:
        lr: The learning rate.
        momentum: The decay rate of the velocity `v`, which starts at 0.
    """

    _rule_class = NesterovAGRule

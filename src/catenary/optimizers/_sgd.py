"""Stochastic gradient descent, with and without momentum."""

from catenary.links._parameter import Parameter
from catenary.optimizers._builtin import BuiltinRule
from catenary.optimizers._hyperparameter import HyperparameterProxy
from catenary.optimizers._optimizer import GradientMethod
from catenary.optimizers._rule import UpdateRule


class SGDRule(BuiltinRule):
    """The rule of `SGD`."""

    def update_core_cpu(self, param: Parameter) -> None:
        param.array -= self.hyperparam.lr * param.grad


class SGD(GradientMethod):
    """Stochastic gradient descent: `w -= lr * g`.

    >>> layer = L.Linear(1, 1, initialW=3.0, nobias=True)
    >>> SGD(lr=0.25).setup(layer).update(lambda: F.sum(layer.W**2))
    >>> layer.W
    variable W([[1.5]])
    """

    lr = HyperparameterProxy("lr")

    def __init__(self, lr: float = 0.01) -> None:
        super().__init__()
        self.lr = lr

    def create_update_rule(self) -> UpdateRule:
        return SGDRule(self.hyperparam)


class _WithMomentum(GradientMethod):
    lr = HyperparameterProxy("lr")
    momentum = HyperparameterProxy("momentum")

    def __init__(self, lr: float = 0.01, momentum: float = 0.9) -> None:
        super().__init__()
        self.lr, self.momentum = lr, momentum


class MomentumSGDRule(BuiltinRule):
    """The rule of `MomentumSGD`. Its state is the velocity `v`."""

    def init_state(self, param: Parameter) -> None:
        self._init_moments(param, "v")

    def update_core_cpu(self, param: Parameter) -> None:
        velocity = self.state["v"]
        velocity *= self.hyperparam.momentum
        velocity -= self.hyperparam.lr * param.grad
        param.array += velocity


class MomentumSGD(_WithMomentum):
    """Gradient descent with classical momentum: `v = momentum * v - lr * g`, then `w += v`."""

    def create_update_rule(self) -> UpdateRule:
        return MomentumSGDRule(self.hyperparam)


class CorrectedMomentumSGDRule(MomentumSGDRule):
    """The rule of `CorrectedMomentumSGD`."""

    def _largest_gradient(self, param: Parameter) -> float | None:
        """The velocity is a sum of gradients: of a thousand, at a momentum of 0.999."""
        return {4: 2.0**117, 8: 2.0**1013}.get(param.dtype.itemsize)

    def update_core_cpu(self, param: Parameter) -> None:
        velocity = self.state["v"]
        velocity *= self.hyperparam.momentum
        velocity -= param.grad
        param.array += self.hyperparam.lr * velocity


class CorrectedMomentumSGD(_WithMomentum):
    """Momentum with the rate outside the velocity, so that a change of rate acts at once.

    That is `v = momentum * v - g`, then `w += lr * v` (Goyal et al. 2017).
    """

    def create_update_rule(self) -> UpdateRule:
        return CorrectedMomentumSGDRule(self.hyperparam)


class NesterovAGRule(MomentumSGDRule):
    """The rule of `NesterovAG`."""

    def update_core_cpu(self, param: Parameter) -> None:
        momentum, velocity = self.hyperparam.momentum, self.state["v"]
        descent = self.hyperparam.lr * param.grad
        velocity *= momentum
        velocity -= descent
        param.array += momentum * momentum * velocity - (1 + momentum) * descent


class NesterovAG(_WithMomentum):
    """Nesterov's accelerated gradient, after Bengio et al. (2013), in Chainer's form.

    That is `v = momentum * v - lr * g`, then `w += momentum**2 * v - (1 + momentum) * lr * g`.
    """

    def create_update_rule(self) -> UpdateRule:
        return NesterovAGRule(self.hyperparam)

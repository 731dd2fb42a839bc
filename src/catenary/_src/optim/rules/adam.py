"""Adam and its variants."""

import math

from catenary._src.base.provenance import picklable
from catenary._src.nn.parameter import Parameter
from catenary._src.optim.hyperparameter import Hyperparameter, HyperparameterProxy, flattened_view
from catenary._src.optim.markers import built_in
from catenary._src.optim.rules.builtin import BuiltinOptimizer, SquaringRule, update_average


def _corrected_rate(hyperparam: Hyperparameter, t: int) -> float:
    if t == 0:
        raise RuntimeError("Adam has no learning rate before its first update: read `alpha`")
    return hyperparam.alpha * (1 - hyperparam.beta2**t) ** 0.5 / (1 - hyperparam.beta1**t)


@picklable
@built_in
class AdamRule(SquaringRule):
    """The update rule of `Adam`. Its state is the moments `m` and `v`, and AMSGrad's `vhat`."""

    def __init__(self, parent_hyperparam: Hyperparameter) -> None:
        super().__init__(parent_hyperparam)
        self.initial_alpha = self.hyperparam.alpha

    @property
    def alpha_t(self) -> float:
        """`alpha` with the bias correction of this rule's last step."""
        return _corrected_rate(flattened_view(self.hyperparam), self.t)

    lr = alpha_t

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest rate that AdaBound allowed in this rule's last step."""
        if self.t == 0:
            raise RuntimeError("AdaBound has no bounds before its first update")
        hyperparam = self.hyperparam
        final = hyperparam.final_lr * hyperparam.alpha / self.initial_alpha
        progress = hyperparam.gamma * self.t
        return final * (1 - 1 / (progress + 1)), final * (1 + 1 / progress)

    def init_state(self, param: Parameter) -> None:
        self._check_decays("beta1", "beta2")
        self._init_moments(param, "m", "v", *["vhat"] * bool(self.hyperparam.amsgrad))

    def update_core_cpu(self, param: Parameter) -> None:
        hyperparam, xp, state = flattened_view(self.hyperparam), param.xp, self.state
        beta2, eta, m, v = hyperparam.beta2, hyperparam.eta, state["m"], state["v"]
        gradient = param.grad.astype(m.dtype, copy=False)
        update_average(m, hyperparam.beta1, gradient)
        v *= beta2
        v += (1 - beta2) * gradient * gradient
        if hyperparam.amsgrad:
            v = xp.maximum(state["vhat"], v, out=state["vhat"])
        root = xp.sqrt(v)
        root += hyperparam.eps
        rate = _corrected_rate(hyperparam, self.t) if type(self) is AdamRule else self.alpha_t
        if hyperparam.adabound:
            step = xp.clip(rate / root, *self.bounds) * m
            step *= eta
        else:
            step = m / root
            step *= eta * rate
        if hyperparam.weight_decay_rate != 0:
            step += eta * hyperparam.weight_decay_rate * param.array
        if (decay := getattr(hyperparam, "weight_decay", 0)) != 0:  # only `AdamW` has it
            step += eta * hyperparam.alpha * decay * param.array
        param.array -= step


class Adam(BuiltinOptimizer):
    """The Adam optimizer (Kingma and Ba 2015).

    For each weight `w` with gradient `g`, in step `t`:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        alpha_t = alpha * sqrt(1 - beta2**t) / (1 - beta1**t)
        w -= eta * (alpha_t * m / (sqrt(v) + eps) + weight_decay_rate * w)

    Args:
        alpha: The learning rate, which PyTorch calls `lr`.
        beta1: The decay rate of `m`, at least 0 and below 1.
        beta2: The decay rate of `v`, at least 0 and below 1.
        eps: Added to the denominator to avoid division by zero.
        eta: A multiplier for the whole step, for use by schedules.
        weight_decay_rate: Decoupled weight decay in Chainer's convention, which `alpha` does not
            scale. See `AdamW`.
        amsgrad: Divide by the root of the largest `v` so far. See `AMSGrad`.
        adabound: Clip each weight's rate to bounds that converge. See `AdaBound`.
        final_lr: The rate that AdaBound's bounds converge to. It scales with later changes of
            `alpha`.
        gamma: The speed at which AdaBound's bounds converge.

    Example:
        >>> layer = L.Linear(1, 1, initialW=3.0, nobias=True)
        >>> Adam(alpha=0.5, eps=0).setup(layer).update(lambda: F.sum(layer.W**2))
        >>> layer.W
        variable W([[2.5]])
    """

    _rule_class = AdamRule
    alpha = HyperparameterProxy("alpha")
    beta1 = HyperparameterProxy("beta1")
    beta2 = HyperparameterProxy("beta2")
    eps = HyperparameterProxy("eps")
    eta = HyperparameterProxy("eta")
    weight_decay_rate = HyperparameterProxy("weight_decay_rate")
    amsgrad = HyperparameterProxy("amsgrad")
    adabound = HyperparameterProxy("adabound")
    final_lr = HyperparameterProxy("final_lr")
    gamma = HyperparameterProxy("gamma")

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        eta: float = 1.0,
        weight_decay_rate: float = 0,
        amsgrad: bool = False,
        adabound: bool = False,
        final_lr: float = 0.1,
        gamma: float = 0.001,
    ) -> None:
        super().__init__()
        self.alpha, self.beta1, self.beta2, self.eps = alpha, beta1, beta2, eps
        self.eta, self.weight_decay_rate, self.amsgrad = eta, weight_decay_rate, amsgrad
        self.adabound, self.final_lr, self.gamma = adabound, final_lr, gamma

    @property
    def alpha_t(self) -> float:
        """`alpha` with the bias correction of the last step. It exists after the first update."""
        return _corrected_rate(self.hyperparam, self.t)

    @property
    def lr(self) -> float:
        """A read-only alias of `alpha_t`. To change the learning rate, set `alpha`."""
        return self.alpha_t

    @lr.setter
    def lr(self, value: float) -> None:
        raise AttributeError("Adam's lr follows from alpha and the step count: set `alpha`")


class AdamW(Adam):
    """`Adam` with decoupled weight decay (Loshchilov and Hutter 2019).

    The decay can be given in either of two conventions, but not in both. At the default `alpha` of
    0.001, a number is a thousand times stronger as `weight_decay_rate` than as `weight_decay`.

    Args:
        alpha: The learning rate.
        beta1: The decay rate of `m`, the moving average of the gradient.
        beta2: The decay rate of `v`, the moving average of the squared gradient.
        eps: Added to the denominator to avoid division by zero.
        eta: A multiplier for the whole step, for use by schedules.
        weight_decay_rate: The decay in Chainer's convention. Each step subtracts
            `eta * weight_decay_rate * w`.
        weight_decay: The decay in the convention of PyTorch and Optax. Each step subtracts
            `eta * alpha * weight_decay * w`, so the decay follows a schedule on `alpha`. The
            default is 0, as for `weight_decay_rate`.

    Raises:
        ValueError: Both decays are nonzero, or `weight_decay` is negative or not finite.

    Example:
        >>> layer = L.Linear(1, 1, initialW=8.0, nobias=True)
        >>> AdamW(alpha=0.5, weight_decay=0.25).setup(layer).update(lambda: F.sum(0 * layer.W))
        >>> layer.W
        variable W([[7.]])
    """

    weight_decay = HyperparameterProxy("weight_decay")

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        eta: float = 1.0,
        weight_decay_rate: float = 0,
        *,
        weight_decay: float = 0,
    ) -> None:
        if weight_decay and weight_decay_rate:
            raise ValueError(
                "give AdamW either weight_decay or weight_decay_rate, which is alpha times that"
            )
        if not 0 <= weight_decay < math.inf:
            raise ValueError(f"weight_decay must be finite and at least 0, not {weight_decay}")
        super().__init__(alpha, beta1, beta2, eps, eta, weight_decay_rate)
        self.weight_decay = weight_decay


class AMSGrad(Adam):
    """AMSGrad (Reddi et al. 2018): `Adam` with the running maximum of `v` in the denominator.

    With `m`, `v` and `alpha_t` as in `Adam`:

        vhat = max(vhat, v)
        w -= eta * alpha_t * m / (sqrt(vhat) + eps)

    Args:
        alpha: The learning rate.
        beta1: The decay rate of `m`, the moving average of the gradient.
        beta2: The decay rate of `v`, the moving average of the squared gradient.
        eps: Added to the denominator to avoid division by zero.
        eta: A multiplier for the whole step, for use by schedules.
    """

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        eta: float = 1.0,
    ) -> None:
        super().__init__(alpha, beta1, beta2, eps, eta, amsgrad=True)


class _Bounded(Adam):
    """The base class of `AdaBound` and `AMSBound`."""

    _amsgrad: bool

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        final_lr: float = 0.1,
        gamma: float = 0.001,
        eps: float = 1e-8,
        eta: float = 1.0,
    ) -> None:
        super().__init__(alpha, beta1, beta2, eps, eta, 0, self._amsgrad, True, final_lr, gamma)


class AdaBound(_Bounded):
    """AdaBound (Luo et al. 2019): `Adam` with each weight's rate clipped to converging bounds.

    The method starts like Adam and ends like SGD. With `m`, `v` and `alpha_t` as in `Adam`, in step
    `t`:

        lower = final_lr * (1 - 1 / (gamma * t + 1))
        upper = final_lr * (1 + 1 / (gamma * t))
        w -= eta * clip(alpha_t / (sqrt(v) + eps), lower, upper) * m

    Args:
        alpha: The learning rate.
        beta1: The decay rate of `m`, the moving average of the gradient.
        beta2: The decay rate of `v`, the moving average of the squared gradient.
        final_lr: The rate that both bounds converge to. It scales with later changes of `alpha`.
        gamma: The speed at which the bounds converge.
        eps: Added to the denominator to avoid division by zero.
        eta: A multiplier for the whole step, for use by schedules.
    """

    _amsgrad = False


class AMSBound(_Bounded):
    """AMSBound (Luo et al. 2019): `AdaBound` with the running maximum of `v`, as in `AMSGrad`.

    Args:
        alpha: The learning rate.
        beta1: The decay rate of `m`, the moving average of the gradient.
        beta2: The decay rate of `v`, the moving average of the squared gradient.
        final_lr: The rate that both bounds converge to. It scales with later changes of `alpha`.
        gamma: The speed at which the bounds converge.
        eps: Added to the denominator to avoid division by zero.
        eta: A multiplier for the whole step, for use by schedules.
    """

    _amsgrad = True

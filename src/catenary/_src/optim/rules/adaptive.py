"""Adaptive optimizers other than Adam: AdaGrad, AdaDelta, RMSprop, SMORMS3 and M-SVAG."""

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.provenance import picklable
from catenary._src.nn.parameter import Parameter
from catenary._src.optim.hyperparameter import HyperparameterProxy
from catenary._src.optim.markers import built_in
from catenary._src.optim.rules.builtin import BuiltinOptimizer, SquaringRule, update_average


@picklable
@built_in
class AdaGradRule(SquaringRule):
    """The update rule of `AdaGrad`."""

    def init_state(self, param: Parameter) -> None:
        self._init_moments(param, "h")

    def _largest_gradient(self, param: Parameter) -> Array | None:
        """Return a limit for each element, which shrinks as the sum `h` approaches overflow."""
        if super()._largest_gradient(param) is None:
            return None
        total = self.state["h"]
        return param.xp.sqrt(numpy.finfo(total.dtype).max - total) / 4

    def update_core_cpu(self, param: Parameter) -> None:
        hyperparam, total = self.hyperparam, self.state["h"]
        gradient = param.grad.astype(total.dtype, copy=False)
        total += gradient * gradient
        param.array -= hyperparam.lr * gradient / (param.xp.sqrt(total) + hyperparam.eps)


class AdaGrad(BuiltinOptimizer):
    """AdaGrad (Duchi et al. 2011), which divides by the root of the sum of squared gradients.

    For each weight `w` with gradient `g`:

        h += g**2
        w -= lr * g / (sqrt(h) + eps)

    Args:
        lr: The learning rate.
        eps: Added to the denominator to avoid division by zero.
    """

    _rule_class = AdaGradRule
    lr = HyperparameterProxy("lr")
    eps = HyperparameterProxy("eps")

    def __init__(self, lr: float = 0.001, eps: float = 1e-8) -> None:
        super().__init__(lr=lr, eps=eps)


@picklable
@built_in
class AdaDeltaRule(SquaringRule):
    """The update rule of `AdaDelta`."""

    def init_state(self, param: Parameter) -> None:
        self._init_moments(param, "msg", "msdx")

    def update_core_cpu(self, param: Parameter) -> None:
        rho, eps = self.hyperparam.rho, self.hyperparam.eps
        gradients, steps = self.state["msg"], self.state["msdx"]
        gradient = param.grad.astype(gradients.dtype, copy=False)
        update_average(gradients, rho, gradient * gradient)
        step = param.xp.sqrt((steps + eps) / (gradients + eps)) * gradient
        update_average(steps, rho, step * step)
        param.array -= step


class AdaDelta(BuiltinOptimizer):
    """AdaDelta (Zeiler 2012), an adaptive method with no learning rate.

    For each weight `w` with gradient `g`:

        msg = rho * msg + (1 - rho) * g**2
        dx = sqrt((msdx + eps) / (msg + eps)) * g
        msdx = rho * msdx + (1 - rho) * dx**2
        w -= dx

    Args:
        rho: The decay rate of both moving averages.
        eps: Added to both averages. It sets the size of the first steps.
    """

    _rule_class = AdaDeltaRule
    rho = HyperparameterProxy("rho")
    eps = HyperparameterProxy("eps")

    def __init__(self, rho: float = 0.95, eps: float = 1e-6) -> None:
        super().__init__(rho=rho, eps=eps)


@picklable
@built_in
class RMSpropRule(SquaringRule):
    """The update rule of `RMSprop`."""

    def init_state(self, param: Parameter) -> None:
        self._init_moments(param, "ms")

    def update_core_cpu(self, param: Parameter) -> None:
        hyperparam, xp, squares = self.hyperparam, param.xp, self.state["ms"]
        gradient = param.grad.astype(squares.dtype, copy=False)
        update_average(squares, hyperparam.alpha, gradient * gradient)
        if hyperparam.eps_inside_sqrt:
            root = xp.sqrt(squares + hyperparam.eps)
        else:
            root = xp.sqrt(squares) + hyperparam.eps
        param.array -= hyperparam.lr * gradient / root


class RMSprop(BuiltinOptimizer):
    """RMSprop (Tieleman and Hinton 2012), which divides by the gradient's root mean square.

    For each weight `w` with gradient `g`:

        ms = alpha * ms + (1 - alpha) * g**2
        w -= lr * g / (sqrt(ms) + eps)

    Args:
        lr: The learning rate.
        alpha: The decay rate of the moving average `ms`.
        eps: Added to the denominator to avoid division by zero.
        eps_inside_sqrt: Divide by `sqrt(ms + eps)` instead.
    """

    _rule_class = RMSpropRule
    lr = HyperparameterProxy("lr")
    alpha = HyperparameterProxy("alpha")
    eps = HyperparameterProxy("eps")
    eps_inside_sqrt = HyperparameterProxy("eps_inside_sqrt")

    def __init__(
        self,
        lr: float = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
    ) -> None:
        super().__init__(lr=lr, alpha=alpha, eps=eps, eps_inside_sqrt=eps_inside_sqrt)


@picklable
@built_in
class RMSpropGravesRule(SquaringRule):
    """The update rule of `RMSpropGraves`."""

    def init_state(self, param: Parameter) -> None:
        self._init_moments(param, "n", "g", "delta")

    def update_core_cpu(self, param: Parameter) -> None:
        hyperparam, xp = self.hyperparam, param.xp
        squares, mean, step = self.state["n"], self.state["g"], self.state["delta"]
        gradient = param.grad.astype(mean.dtype, copy=False)
        update_average(squares, hyperparam.alpha, gradient * gradient)
        update_average(mean, hyperparam.alpha, gradient)
        variance = xp.maximum(squares - mean * mean, 0)  # a steady gradient can round it below 0
        step *= hyperparam.momentum
        step -= hyperparam.lr * gradient / xp.sqrt(variance + hyperparam.eps)
        param.array += step


class RMSpropGraves(BuiltinOptimizer):
    """Centred RMSprop with momentum (Graves 2013).

    The gradient is divided by its standard deviation. For each weight `w` with gradient `g`:

        n = alpha * n + (1 - alpha) * g**2
        mean = alpha * mean + (1 - alpha) * g
        delta = momentum * delta - lr * g / sqrt(n - mean**2 + eps)
        w += delta

    Args:
        lr: The learning rate.
        alpha: The decay rate of the moving averages `n` and `mean`.
        momentum: The decay rate of the step `delta`.
        eps: Added to the variance to avoid division by zero.
    """

    _rule_class = RMSpropGravesRule
    lr = HyperparameterProxy("lr")
    alpha = HyperparameterProxy("alpha")
    momentum = HyperparameterProxy("momentum")
    eps = HyperparameterProxy("eps")

    def __init__(
        self, lr: float = 1e-4, alpha: float = 0.95, momentum: float = 0.9, eps: float = 1e-4
    ) -> None:
        super().__init__(lr=lr, alpha=alpha, momentum=momentum, eps=eps)


@picklable
@built_in
class SMORMS3Rule(SquaringRule):
    """The update rule of `SMORMS3`."""

    def init_state(self, param: Parameter) -> None:
        self._init_moments(param, "mem", "g", "g2")
        self.state["mem"] += 1

    def update_core_cpu(self, param: Parameter) -> None:
        hyperparam, xp = self.hyperparam, param.xp
        memory, mean, squares = self.state["mem"], self.state["g"], self.state["g2"]
        gradient = param.grad.astype(mean.dtype, copy=False)
        kept = memory / (memory + 1)
        update_average(mean, kept, gradient)
        update_average(squares, kept, gradient * gradient)
        agreement = mean * mean / (squares + hyperparam.eps)
        rate = xp.minimum(agreement, hyperparam.lr)
        param.array -= rate * gradient / (xp.sqrt(squares) + hyperparam.eps)
        memory *= 1 - agreement
        memory += 1


class SMORMS3(BuiltinOptimizer):
    """SMORMS3 (Funk 2015), a variant of RMSprop that adapts the memory of its moving averages.

    For each weight `w` with gradient `g`, with `mem` starting at 1:

        r = 1 / (mem + 1)
        m = (1 - r) * m + r * g
        v = (1 - r) * v + r * g**2
        x = m**2 / (v + eps)
        w -= min(lr, x) * g / (sqrt(v) + eps)
        mem = 1 + mem * (1 - x)

    Args:
        lr: The upper limit of the learning rate.
        eps: Added to the denominators to avoid division by zero.
    """

    _rule_class = SMORMS3Rule
    lr = HyperparameterProxy("lr")
    eps = HyperparameterProxy("eps")

    def __init__(self, lr: float = 0.001, eps: float = 1e-16) -> None:
        super().__init__(lr=lr, eps=eps)


@picklable
@built_in
class MSVAGRule(SquaringRule):
    """The update rule of `MSVAG`."""

    def init_state(self, param: Parameter) -> None:
        self._check_decays("beta")
        self._init_moments(param, "m", "v")

    def update_core_cpu(self, param: Parameter) -> None:
        hyperparam, xp, m, v = self.hyperparam, param.xp, self.state["m"], self.state["v"]
        gradient, beta = param.grad.astype(m.dtype, copy=False), hyperparam.beta
        update_average(m, beta, gradient)
        update_average(v, beta, gradient * gradient)
        power = beta**self.t
        mean = m / (1 - power)
        signal = mean * mean
        # The variance of `mean`, relative to that of one gradient.
        rho = min((1 - beta) * (1 + power) / ((1 + beta) * (1 - power)), 0.9999)
        total = signal + xp.maximum(v / (1 - power) - signal, 0) * (rho / (1 - rho))
        step = hyperparam.lr * mean * (signal / xp.where(total == 0, 1, total))
        if hyperparam.weight_decay_rate != 0:
            step += hyperparam.weight_decay_rate * param.array.astype(m.dtype, copy=False)
        param.array -= hyperparam.eta * step


class MSVAG(BuiltinOptimizer):
    """M-SVAG (Balles and Hennig 2018), which shrinks a momentum step where it is mostly noise.

    For each weight `w`, let `m` be the bias-corrected moving average of the gradient, and `s` an
    estimate of the variance of `m`:

        w -= eta * (lr * m * m**2 / (m**2 + s) + weight_decay_rate * w)

    Args:
        lr: The learning rate.
        beta: The decay rate of the moving averages of the gradient and its square, at least 0 and
            below 1.
        eta: A multiplier for the whole step, for use by schedules.
        weight_decay_rate: Decoupled weight decay, which `lr` does not scale.
    """

    _rule_class = MSVAGRule
    lr = HyperparameterProxy("lr")
    beta = HyperparameterProxy("beta")
    eta = HyperparameterProxy("eta")
    weight_decay_rate = HyperparameterProxy("weight_decay_rate")

    def __init__(
        self, lr: float = 0.1, beta: float = 0.9, eta: float = 1.0, weight_decay_rate: float = 0
    ) -> None:
        super().__init__(lr=lr, beta=beta, eta=eta, weight_decay_rate=weight_decay_rate)

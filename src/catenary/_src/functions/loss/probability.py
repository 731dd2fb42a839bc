"""Reparameterised sampling, and the likelihood and KL terms of a variational autoencoder's loss."""

import math
from typing import Any

import numpy

from catenary._src.autograd.families import Fixed, elementwise
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.base.arrays import Array
from catenary._src.base.checks import check_choice
from catenary._src.base.random import distributions
from catenary._src.functions.array.shape import SumTo, broadcast_to
from catenary._src.functions.math.arithmetic import matched
from catenary._src.functions.math.casting import as_dtype, widened
from catenary._src.functions.math.elementary import exp, expm1
from catenary._src.functions.math.power import square
from catenary._src.functions.math.selection import drop
from catenary._src.functions.nn.activation import softplus
from catenary._src.functions.nn.softmax import softmax
from catenary._src.functions.operands import Operand, matching_floats, plain_number, typed
from catenary._src.functions.reductions.reduction import mean as average


def _compute_exp_excess(x: Array) -> Array:
    small, series = numpy.clip(x, -0.25, 0.25), 0
    for k in range(13 if x.dtype == numpy.float64 else 7, 1, -1):
        series = series * small + 1 / math.factorial(k)
    return numpy.where(small == x, series * small * small, numpy.expm1(x) - x)


#: `exp(x) - 1 - x`, computed by its Taylor series near zero, where the subtraction would cancel.
_exp_excess = elementwise("exp_excess", _compute_exp_excess, lambda x, y: expm1(x))


def gaussian(
    mean: Operand, ln_var: Operand, *, eps: Array | None = None, return_eps: bool = False
) -> Any:
    """Draw a differentiable sample from a normal distribution (Kingma and Welling 2013).

    The sample is `mean + exp(ln_var / 2) * eps`, where `eps` is standard normal noise.

    Args:
        mean: Means, of any shape.
        ln_var: Logarithms of the variances, with the shape and dtype of `mean`.
        eps: Noise that broadcasts to the shape of `mean`, as returned by an earlier call. By
            default new noise is drawn.
        return_eps: Also return the array of noise.

    Returns:
        A sample with the shape and dtype of `mean`, or `(sample, eps)` with `return_eps`.

    Example:
        >>> F.gaussian(numpy.array([1.0, 2.0]), numpy.zeros(2), eps=numpy.array([0.5, -0.5]))
        variable([1.5, 1.5])
    """
    mean, ln_var = matching_floats("gaussian", mean=mean, ln_var=ln_var)
    if eps is None:
        eps = distributions.normal(size=mean.shape, dtype=mean.dtype, device=mean.device)
    deviation = exp(widened(ln_var) * 0.5)
    noise = broadcast_to(as_dtype(typed("gaussian", eps, role="eps"), deviation.dtype), mean.shape)
    y = as_dtype(widened(mean) + deviation * noise, mean.dtype)
    return (y, eps) if return_eps else y


def gumbel_softmax(log_pi: Operand, tau: float = 0.1, axis: int = 1) -> Variable:
    """Draw a differentiable, relaxed sample of a category (Jang, Gu and Poole 2016).

    The sample is `softmax((log_pi + g) / tau)`, where `g` is standard Gumbel noise.

    Args:
        log_pi: Log-probabilities or logits of the classes. A 0-d input is one class, and gives 1.
        tau: Positive temperature, as a number or a Variable. The sample tends to a one-hot vector
            as `tau` falls to 0.
        axis: Axis of the classes, 1 by default.

    Returns:
        A Variable with the shape and dtype of `log_pi`, which sums to 1 along `axis`.
    """
    log_pi, tau = typed("gumbel_softmax", log_pi), plain_number(tau)
    if isinstance(tau, int | float) and not tau > 0:
        raise ValueError(f"gumbel_softmax: tau must be positive, not {tau}")
    if not log_pi.ndim:
        return wrap(log_pi.xp.ones((), log_pi.dtype))
    scores = widened(log_pi)
    tiny = float(numpy.finfo(scores.dtype).tiny)
    uniform = distributions.uniform(tiny, 1, scores.shape, scores.dtype, device=scores.device)
    noise = -numpy.log(-numpy.log(uniform))
    temperature = widened(tau) if isinstance(tau, Variable) else tau
    return as_dtype(softmax((scores + noise) / temperature, axis), log_pi.dtype)


def _terms(name: str, reduce: str, *xs: Any) -> tuple[numpy.dtype[Any], list[Variable]]:
    """Return the dtype of a loss, and its inputs in at least float32.

    Arrays and numbers first take the dtype of the first Variable among `xs`.
    """
    check_choice(f"{name}: reduce", reduce, "sum", "mean", "no")
    leader = typed(name, next((x for x in xs if isinstance(x, Variable)), xs[0]))
    return leader.dtype, [widened(matched(name, leader, x)[1]) for x in xs]


def _reduced(losses: Variable, reduce: str, dtype: numpy.dtype[Any]) -> Variable:
    if reduce != "no":
        losses = average(losses) if reduce == "mean" else SumTo(())(losses)
    return as_dtype(losses, dtype)


def bernoulli_nll(x: Operand, y: Operand, reduce: str = "sum") -> Variable:
    """Compute the negative log-likelihood of `x` under `Bernoulli(sigmoid(y))`.

    The loss of each element is `softplus(y) - x * y`.

    Args:
        x: Observations, between 0 and 1.
        y: Logits, which broadcast with `x`.
        reduce: "sum" (the default), "mean", or "no" for the value of each element.

    Returns:
        A scalar, or a Variable with the broadcast shape of the inputs with `reduce="no"`.
    """
    dtype, (y, x) = _terms("bernoulli_nll", reduce, y, x)
    # Write the loss relative to the likelier outcome, so nothing cancels for a confident
    # prediction.
    likelier = Fixed(lambda y: (y > 0).astype(y.dtype))(y)
    miss = likelier - x
    certain = Fixed(lambda miss, y: (miss == 0) & numpy.isinf(y))(miss, y)
    losses = softplus(y * (1 - likelier * 2)) + miss * drop(certain, broadcast_to(y, miss.shape))
    return _reduced(losses, reduce, dtype)


def gaussian_nll(x: Operand, mean: Operand, ln_var: Operand, reduce: str = "sum") -> Variable:
    """Compute the negative log-likelihood of `x` under a normal distribution.

    The loss of each element is `((x - mean)**2 / exp(ln_var) + ln_var + log(2 * pi)) / 2`.

    Args:
        x: Observations, which broadcast with `mean` and `ln_var`.
        mean: Means of the distribution.
        ln_var: Logarithms of the variances of the distribution.
        reduce: "sum" (the default), "mean", or "no" for the value of each element.

    Returns:
        A scalar, or a Variable with the broadcast shape of the inputs with `reduce="no"`.
    """
    dtype, (mean, ln_var, x) = _terms("gaussian_nll", reduce, mean, ln_var, x)
    z = (x - mean) * exp(ln_var * -0.5)
    return _reduced(z * 0.5 * z + (ln_var + math.log(math.tau)) * 0.5, reduce, dtype)


def gaussian_kl_divergence(mean: Operand, ln_var: Operand, reduce: str = "sum") -> Variable:
    """Compute the KL divergence `KL(N(mean, exp(ln_var)) || N(0, 1))`.

    The divergence of each element is `(mean**2 + exp(ln_var) - ln_var - 1) / 2`.

    Args:
        mean: Means of the distribution.
        ln_var: Logarithms of the variances, which broadcast with `mean`.
        reduce: "sum" (the default), "mean", or "no" for the value of each element.

    Returns:
        A scalar, or a Variable with the broadcast shape of the inputs with `reduce="no"`.

    Example:
        >>> F.gaussian_kl_divergence(numpy.array([1.0, 2.0]), numpy.zeros(2))
        variable(2.5)
    """
    dtype, (mean, ln_var) = _terms("gaussian_kl_divergence", reduce, mean, ln_var)
    return _reduced((square(mean) + _exp_excess(ln_var)) * 0.5, reduce, dtype)

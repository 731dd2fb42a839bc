"""Samples that gradients flow through, and the terms of a variational bound."""

import math
from typing import Any

import numpy

from catenary import random
from catenary._autograd.families import Fixed, elementwise
from catenary._autograd.variable import Variable, wrap
from catenary._backend.arrays import Array
from catenary._backend.checks import check_choice
from catenary.functions._activation import softplus
from catenary.functions._arithmetic import matched
from catenary.functions._casting import as_dtype, widened
from catenary.functions._elementary import exp, expm1
from catenary.functions._operands import Operand, alike, plain_number, typed
from catenary.functions._power import square
from catenary.functions._reduction import mean as average
from catenary.functions._selection import drop
from catenary.functions._shape import SumTo, broadcast_to
from catenary.functions._softmax import softmax


def _compute_exp_excess(x: Array) -> Array:
    small, series = numpy.clip(x, -0.25, 0.25), 0
    for k in range(13 if x.dtype == numpy.float64 else 7, 1, -1):
        series = series * small + 1 / math.factorial(k)
    return numpy.where(small == x, series * small * small, numpy.expm1(x) - x)


#: `exp(x) - 1 - x`, by its series where the subtraction would cancel.
_exp_excess = elementwise("exp_excess", _compute_exp_excess, lambda x, y: expm1(x))


def gaussian(
    mean: Operand, ln_var: Operand, *, eps: Array | None = None, return_eps: bool = False
) -> Any:
    """A normal sample, as `mean + exp(ln_var / 2) * eps` (Kingma and Welling 2013).

    Args:
        mean: The means.
        ln_var: The logarithms of the variances, of the same shape and dtype.
        eps: The standard normal noise, from an earlier call, in place of new noise.
        return_eps: Return the sample and the array of noise.
    """
    mean, ln_var = alike("gaussian", mean=mean, ln_var=ln_var)
    if eps is None:
        eps = random.normal(size=mean.shape, dtype=mean.dtype, device=mean.device)
    deviation = exp(widened(ln_var) * 0.5)
    noise = broadcast_to(as_dtype(typed("gaussian", eps, role="eps"), deviation.dtype), mean.shape)
    y = as_dtype(widened(mean) + deviation * noise, mean.dtype)
    return (y, eps) if return_eps else y


def gumbel_softmax(log_pi: Operand, tau: float = 0.1, axis: int = 1) -> Variable:
    """A sample of classes, relaxed to `softmax((log_pi + g) / tau)` with Gumbel noise `g`.

    It tends to one-hot as the temperature `tau` falls (Jang, Gu and Poole 2016). `tau` may be a
    Variable. A `log_pi` with no axis is one class, and gives 1.
    """
    log_pi, tau = typed("gumbel_softmax", log_pi), plain_number(tau)
    if isinstance(tau, int | float) and not tau > 0:
        raise ValueError(f"gumbel_softmax: tau must be positive, not {tau}")
    if not log_pi.ndim:
        return wrap(log_pi.xp.ones((), log_pi.dtype))
    scores = widened(log_pi)
    tiny = float(numpy.finfo(scores.dtype).tiny)
    uniform = random.uniform(tiny, 1, scores.shape, scores.dtype, device=scores.device)
    noise = -numpy.log(-numpy.log(uniform))
    temperature = widened(tau) if isinstance(tau, Variable) else tau
    return as_dtype(softmax((scores + noise) / temperature, axis), log_pi.dtype)


def _terms(name: str, reduce: str, *xs: Any) -> tuple[numpy.dtype[Any], list[Variable]]:
    """The dtype of a loss, and its widened inputs. Raw ones take the dtype of a Variable."""
    check_choice(f"{name}: reduce", reduce, "sum", "mean", "no")
    leader = typed(name, next((x for x in xs if isinstance(x, Variable)), xs[0]))
    return leader.dtype, [widened(matched(name, leader, x)[1]) for x in xs]


def _reduced(losses: Variable, reduce: str, dtype: numpy.dtype[Any]) -> Variable:
    if reduce != "no":
        losses = average(losses) if reduce == "mean" else SumTo(())(losses)
    return as_dtype(losses, dtype)


def bernoulli_nll(x: Operand, y: Operand, reduce: str = "sum") -> Variable:
    """The negative log-likelihood of `x` under `Bernoulli(sigmoid(y))`: `softplus(y) - x * y`.

    The two broadcast. `reduce` is "sum", "mean", or "no" for the loss of each element.
    """
    dtype, (y, x) = _terms("bernoulli_nll", reduce, y, x)
    # Measured from the likelier outcome, so that nothing cancels for a confident prediction.
    likelier = Fixed(lambda y: (y > 0).astype(y.dtype))(y)
    miss = likelier - x
    certain = Fixed(lambda miss, y: (miss == 0) & numpy.isinf(y))(miss, y)
    losses = softplus(y * (1 - likelier * 2)) + miss * drop(certain, broadcast_to(y, miss.shape))
    return _reduced(losses, reduce, dtype)


def gaussian_nll(x: Operand, mean: Operand, ln_var: Operand, reduce: str = "sum") -> Variable:
    """The negative log-likelihood of `x` under a normal distribution of variance `exp(ln_var)`.

    The three broadcast. `reduce` is "sum", "mean", or "no" for the loss of each element.
    """
    dtype, (mean, ln_var, x) = _terms("gaussian_nll", reduce, mean, ln_var, x)
    z = (x - mean) * exp(ln_var * -0.5)
    return _reduced(z * 0.5 * z + (ln_var + math.log(math.tau)) * 0.5, reduce, dtype)


def gaussian_kl_divergence(mean: Operand, ln_var: Operand, reduce: str = "sum") -> Variable:
    """`KL(N(mean, exp(ln_var)) || N(0, 1))`, which is `(mean**2 + exp(ln_var) - ln_var - 1) / 2`.

    The two broadcast. `reduce` is "sum", "mean", or "no" for the divergence of each element.
    """
    dtype, (mean, ln_var) = _terms("gaussian_kl_divergence", reduce, mean, ln_var)
    return _reduced((square(mean) + _exp_excess(ln_var)) * 0.5, reduce, dtype)

"""Attaches derivatives to norms, and to rescaling by a norm.

The values come from `catenary._src.clipping`, so Variables and plain arrays give the same numbers.
The derivatives are written in terms of `z`: the inputs in float64, divided by the current value of
the norm as a constant. `z` has norm 1 whatever the magnitude of the inputs, so no intermediate
overflows at any order.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy

from catenary._src.autograd.variable import Variable, wrap
from catenary._src.base.arrays import Array, force_array, get_array_module
from catenary._src.clipping.by_norm import Rescaling
from catenary._src.clipping.norms import Norm
from catenary._src.functions.array.shape import BroadcastTo
from catenary._src.functions.differential import differential, needs_grad
from catenary._src.functions.math.casting import as_dtype
from catenary._src.functions.math.kinks import marked_as_norm
from catenary._src.functions.math.power import power, sqrt
from catenary._src.functions.math.selection import Where, keep
from catenary._src.functions.reductions.reduction import summed


def attach_norm_grad(
    xs: Sequence[Variable],
    norm: Norm,
    value: Array,
    order: float = 2,
    axes: tuple[int, ...] | None = None,
) -> Variable:
    """Return `value` as a differentiable norm of all of `xs`, or of one input along `axes`.

    The reduced axes are kept. Where the norm is zero, its derivatives of every order are zero.
    """
    if not needs_grad(xs):
        return _constant(value)
    active, wide = _constant(norm.root != 0), [as_dtype(x, numpy.float64) for x in xs]
    with numpy.errstate(invalid="ignore", under="ignore"):
        if order == 2:
            slopes, _ = _unit(wide, norm, active, axes)
        elif order in (1, math.inf):
            slopes = _piecewise_slopes(wide, norm, order)
        else:
            slopes = _smooth_slopes(wide, norm, active, order)
    change = keep(active, _total(map(differential, slopes, wide), axes))
    y = _constant(value) + as_dtype(change, value.dtype)
    return marked_as_norm(y, xs, axes) if order == 2 else y


def rescaled(xs: Sequence[Variable], rescaling: Rescaling) -> list[Variable]:
    """Apply `rescaling` to `xs` differentiably: `x * target / norm` if active, or else `x`."""
    values = [_constant(rescaling.apply(x.array)) for x in xs]
    if not needs_grad(xs):
        return values
    norm, active = rescaling.norm, _constant(rescaling.active)
    wide = [as_dtype(x, numpy.float64) for x in xs]
    with numpy.errstate(all="ignore"):
        units, length = _unit(wide, norm, active)
        ratio = _constant(rescaling.target * norm.scale / norm.root)
    # Normalising is singular at zero. Its derivative there is defined as 0, like the norm's.
    otherwise = _constant(0.0 if rescaling.enlarge else 1.0, active)
    factor = Where()(active, keep(active, ratio) / length, otherwise)
    # Subtract the radial part of a perturbation: it changes only the norm, which is divided out.
    along = keep(active, _total(map(differential, units, wide)))
    results = []
    for value, x, unit in zip(values, wide, units, strict=True):
        radial = keep(active, differential(unit * -factor, BroadcastTo(x.shape)(along)))
        results.append(value + as_dtype(differential(factor, x) + radial, value.dtype))
    return results


def _constant(value: Any, like: Variable | None = None) -> Variable:
    return wrap(force_array(value, like=like))


def _total(vs: Iterable[Variable], axes: tuple[int, ...] | None = None) -> Variable:
    sums = [summed(v, tuple(range(v.ndim))) if axes is None else summed(v, axes, True) for v in vs]
    return functools.reduce(operator.add, sums)


def _relative(x: Variable, norm: Norm, active: Variable) -> Variable:
    """Return `z` for one input. Where `active` is false it is 1, so no derivative is singular."""
    one = _constant(1.0, x)
    scale, root = [Where()(active, _constant(part, x), one) for part in (norm.scale, norm.root)]
    return Where()(active, x, one) * scale / root


def _unit(
    xs: Sequence[Variable], norm: Norm, active: Variable, axes: tuple[int, ...] | None = None
) -> tuple[list[Variable], Variable]:
    """Return each input divided by the 2-norm, and the 2-norm of `z`."""
    zs = [_relative(x, norm, active) for x in xs]
    length = sqrt(Where()(active, _total([z * z for z in zs], axes), _constant(1.0, active)))
    return [z / length for z in zs], length


def _smooth_slopes(
    xs: Sequence[Variable], norm: Norm, active: Variable, order: float
) -> list[Variable]:
    """The gradient of a norm whose order lies strictly between 1 and infinity."""
    # Zero counts as positive: a sign of 0 would make a false kink in `z**4`.
    signs = [_constant(x.xp.where(x.array < 0, -1.0, 1.0)) for x in xs]
    zs = [_relative(x, norm, active) * sign for x, sign in zip(xs, signs, strict=True)]
    total = Where()(active, _total([power(z, order) for z in zs]), _constant(1.0, active))
    divisor = power(total, 1 - 1 / order)
    return [sign * power(z, order - 1) / divisor for z, sign in zip(zs, signs, strict=True)]


def _piecewise_slopes(xs: Sequence[Variable], norm: Norm, order: float) -> list[Variable]:
    """The gradient of the 1-norm or the infinity-norm, in which ties share equally."""
    xp = get_array_module(*xs)
    arrays = [x.array for x in xs]
    if order == 1:
        return [_constant(xp.sign(x)) for x in arrays]
    winners = [~(xp.abs(x) * norm.scale < norm.root) for x in arrays]
    count = xp.maximum(sum(xp.sum(mask) for mask in winners), 1)
    return [_constant(xp.sign(x) * mask / count) for x, mask in zip(arrays, winners, strict=True)]

"""Validating thresholds and bounds, and building the error for gradients that are not finite.

Numbers are returned as floats and are never converted twice, so that a compiled step rereads them
on each call.
"""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy

from catenary._src.base.arrays import Array, get_array_module, is_array
from catenary._src.base.dtypes import is_arithmetic
from catenary._src.base.tracing_hooks import tracing
from catenary._src.clipping.arithmetic import Arithmetic, is_foreign


def checked_threshold(value: Any, name: str) -> Any:
    """Validate a positive limit on a norm. Return a float, or a 0-d array if it is traced."""
    value = _real(value, name)
    if isinstance(value, float):
        valid = value > 0
    elif value.shape != ():
        raise ValueError(f"{name} must be one number, not an array of shape {value.shape}")
    elif is_foreign(value):
        try:
            return checked_threshold(float(value), name)
        except TypeError:  # `jax.jit` cannot raise on a value, so return NaN for a bad one
            return value.__array_namespace__().where(value > 0, value, math.nan)
    else:
        valid = tracing.expect(value > 0)
    if not valid:
        raise ValueError(f"{name} must be positive, not {value}")
    return value


def checked_bound(value: Any, name: str) -> Any:
    """Validate a number or an array that must not be NaN. Return a float or the array."""
    value = _real(value, name)
    if isinstance(value, float):
        valid = value >= -math.inf
    else:
        valid = tracing.expect(get_array_module(value).all(value >= -math.inf))
    if not valid:
        raise ValueError(f"{name} must not be NaN")
    return value


def checked_order(value: Any, name: str) -> float:
    """Validate the order of a norm, from 1 to infinity, and return it as a float."""
    order = float(_real(value, name))
    if not order >= 1:
        raise ValueError(f"{name} must be at least 1, or infinity, not {value}")
    return order


def _real(value: Any, name: str) -> Any:
    if isinstance(value, numbers.Real) and not isinstance(value, bool | tracing.Traced):
        return float(value)
    if isinstance(value, tracing.Traced) and isinstance(value, int | float):
        return value * 1.0
    if is_foreign(value):
        return value
    if (is_array(value) or isinstance(value, numpy.generic)) and is_arithmetic(value.dtype):
        return value if value.shape or isinstance(value, tracing.Traced) else float(value)
    raise TypeError(f"{name} must be a real number, not {value.__class__.__name__}")


def nonfinite_error(
    arithmetic: Arithmetic, named: Iterable[tuple[str, Array]], advice: str = ""
) -> FloatingPointError:
    """Build an error that names the arrays in `named` that hold infinity or NaN."""
    xp = arithmetic.xp
    faults = [
        f"{name} holds {'NaN' if xp.any(xp.isnan(x)) else 'infinity'}"
        for name, x in named
        if not xp.all(xp.isfinite(x))
    ]
    more = f", and {len(faults) - 3} more are not finite" if len(faults) > 3 else ""
    return FloatingPointError(f"cannot scale by the norm: {', '.join(faults[:3])}{more}.{advice}")

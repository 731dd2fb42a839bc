"""Casting a loaded value to its target's type, where only float rounding may change the value."""

from typing import Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.dtypes import is_floating, is_inexact, is_integral, is_text


class LossyCastError(ValueError):
    """The target cannot hold the value. The caller puts the value's key before the message."""


def cast_array(array: Array, dtype: numpy.dtype[Any]) -> Array:
    """Cast `array` to `dtype`. Floats may round, but nothing may overflow, wrap or be truncated."""
    integers = is_integral(array.dtype) and is_integral(dtype)
    same_kind = numpy.can_cast(array.dtype, dtype, "same_kind")
    if not (integers or same_kind) or is_text(array.dtype) != is_text(dtype):
        raise LossyCastError(f"has dtype {array.dtype}, but its target has {dtype}")
    return cast_values(array, dtype)


def cast_values(array: Array, dtype: numpy.dtype[Any]) -> Array:
    """Like `cast_array`, but check only the values: 3.0 may become an integer, and 1 True."""
    if array.dtype == dtype:
        return array
    with numpy.errstate(all="ignore"):
        cast = array.astype(dtype)
        if is_inexact(dtype) and is_inexact(array.dtype):
            fits = numpy.array_equal(numpy.isfinite(cast), numpy.isfinite(array))
        else:  # check both ways: a comparison may round both sides, and a round trip may wrap back
            back = (cast.real if dtype.kind == "c" else cast).astype(array.dtype)
            fits = numpy.array_equal(back, array) and (
                is_text(dtype) or numpy.array_equal(cast, array)
            )
    if not fits:
        raise LossyCastError(f"has values that do not fit its target's dtype, {dtype}")
    return cast


def cast_scalar(array: Array, target: Any) -> Any:
    """Convert the only element of `array` to the type of `target`: a number, string or bytes."""
    item, kind = array.item(), type(target)
    wants_text = isinstance(target, str | bytes)
    numbers = "biufc" if numpy.iscomplexobj(target) else "biuf"
    if array.dtype.kind not in ("SU" if wants_text else numbers):
        raise LossyCastError(f"holds {array.dtype}, but its target is {kind.__name__}")
    try:
        if isinstance(target, str) and isinstance(item, bytes):
            item = item.decode()
        elif isinstance(target, bytes) and isinstance(item, str):
            item = item.encode()
        with numpy.errstate(all="ignore"):
            converted = kind(item)
        if is_inexact(array.dtype) and isinstance(target, float | complex | numpy.inexact):
            fits = numpy.isfinite(converted) == numpy.isfinite(item)
        else:  # Python compares an int with a float exactly
            fits = (converted.item() if isinstance(converted, numpy.generic) else converted) == item
    except (OverflowError, TypeError, ValueError):
        fits = False
    if not fits:
        advice = ". If it may be a fraction, start it as 0.0 and not as 0"
        needs_float = kind is int and is_floating(array.dtype)
        problem = f"is {item!r:.40}, which its target, of type {kind.__name__}, cannot hold"
        raise LossyCastError(problem + (advice if needs_float else ""))
    return converted

"""Helpers that cast between dtypes and run a function in higher precision than its input has."""

import numpy
from numpy.typing import DTypeLike

from catenary._src.autograd.casting import Cast
from catenary._src.autograd.families import Primitive
from catenary._src.autograd.internals import raw_array
from catenary._src.autograd.variable import Variable
from catenary._src.base.dtypes import SINGLE, is_half
from catenary._src.functions.operands import Operand, typed, variable


def widened(x: Variable) -> Variable:
    """Cast float16 to float32, where intermediates have room. Return other dtypes unchanged."""
    return Cast(SINGLE)(x) if is_half(x.dtype) else x


def as_dtype(x: Operand, typ: DTypeLike) -> Variable:
    """Cast `x` to `typ`. Unlike `F.cast`, return `x` itself if it already has that dtype."""
    if type(x) is Variable and (array := raw_array(x)) is not None and array.dtype is typ:
        return x
    x, dtype = variable("cast", x), numpy.dtype(typ)
    return x if x.dtype == dtype else Cast(dtype)(x)


def in_float32(name: str, function: Primitive, x: Operand) -> Variable:
    """Apply `function` to `x` in at least float32, and cast back. `name` is for error messages."""
    x = typed(name, x)
    return as_dtype(function(widened(x)), x.dtype)


def in_float64(name: str, function: Primitive, x: Operand) -> Variable:
    """Apply `function` to `x` in float64 and cast back, where float32 would lose digits."""
    x = typed(name, x)
    return as_dtype(function(as_dtype(x, numpy.float64)), x.dtype)

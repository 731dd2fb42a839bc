"""Converting dtypes, and working in a wider one than the input has."""

import numpy
from numpy.typing import DTypeLike

from catenary._autograd.casting import HALF as HALF
from catenary._autograd.casting import SINGLE as SINGLE
from catenary._autograd.casting import Cast
from catenary._autograd.families import Primitive
from catenary._autograd.variable import Variable
from catenary.functions._operands import Operand, typed, variable


def widened(x: Variable) -> Variable:
    """`x` in at least single precision, for work whose intermediates would overflow float16."""
    return Cast(SINGLE)(x) if x._array.dtype == HALF else x


def as_dtype(x: Operand, typ: DTypeLike) -> Variable:
    """`F.cast` as a part of another function: `x` itself if it has the dtype already."""
    if type(x) is not Variable or x._array is None:
        x = variable("cast", x)
    if x._array.dtype is typ:
        return x
    dtype = numpy.dtype(typ)
    return x if x._array.dtype == dtype else Cast(dtype)(x)


def in_single(name: str, function: Primitive, x: Operand) -> Variable:
    """`function` of the input of `name`, computed in at least single precision."""
    x = typed(name, x)
    return as_dtype(function(widened(x)), x.dtype)


def in_double(name: str, function: Primitive, x: Operand) -> Variable:
    """The same in float64, for a function that would lose digits in float32."""
    x = typed(name, x)
    return as_dtype(function(as_dtype(x, numpy.float64)), x.dtype)

"""Type promotion for the Python numbers that callbacks return.

Such a number is traced as a NumPy scalar. NumPy would let that widen a float32 array, which a
Python number does not, so the scalar is first cast to the dtype that the number would get.
"""

from typing import Any

import numpy

from catenary._src.base import dtypes
from catenary._src.compiler.trace.marshalling import PYTHON_NUMBERS
from catenary._src.compiler.trace.rules.registry import concrete, named
from catenary._src.compiler.trace.tracer import Tracer

#: The functions behind Python's arithmetic, which gives Python numbers again.
_ARITHMETIC = named("absolute add divide floor_divide multiply negative power remainder subtract")
_COMPARISONS = named("equal greater greater_equal less less_equal not_equal")


def is_one(x: Any) -> bool:
    """Whether `x` is the tracer of a Python number."""
    return type(x) is Tracer and x._storage.is_python_number


def promotes(function: Any) -> bool:
    """Whether NumPy's `function` gives a Python number the dtype of its other operands."""
    return isinstance(function, numpy.ufunc) or function in (numpy.clip, numpy.where)


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Trace a function that `promotes`, with NumPy scalars in place of the Python numbers."""
    operands = [x for x in args[function is numpy.where :] if x is not None]
    values = [x._value.item() if is_one(x) else concrete(x) for x in operands]
    dtype = numpy.result_type(*(x if numpy.isscalar(x) else numpy.asarray(x) for x in values))
    keeps_dtype = function in _COMPARISONS and not dtypes.is_floating(dtype)

    def strong(x: Any) -> Any:
        return x.astype(x.dtype if keeps_dtype else dtype) if is_one(x) else x

    result = function(
        *map(strong, args), **{name: x.copy() if is_one(x) else x for name, x in kwargs.items()}
    )
    if function in _ARITHMETIC and all(type(x) in PYTHON_NUMBERS for x in values):
        result._storage.is_python_number = True
    return result

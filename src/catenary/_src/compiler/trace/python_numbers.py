"""Arithmetic on the Python numbers that callbacks return.

Such a number is traced as a NumPy scalar. NumPy would let that widen a float32 array, which a
Python number does not, so the scalar is first cast to the dtype that the number would get.

An operator between Python numbers is a callback itself. NumPy's would differ: its ints wrap, its
bools do not count, and it divides by zero.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy

from catenary._src.base import dtypes
from catenary._src.compiler.trace import library_calls
from catenary._src.compiler.trace.host import HostScalar
from catenary._src.compiler.trace.marshalling import PYTHON_NUMBERS
from catenary._src.compiler.trace.rules.registry import concrete, named, pinned
from catenary._src.compiler.trace.tracer import Tracer

_COMPARISONS = named("equal greater greater_equal less less_equal not_equal")


def is_traced(x: Any) -> bool:
    """Whether `x` is the tracer of a Python number."""
    return type(x) is Tracer and x._storage.is_python_number


def promotes(function: Any) -> bool:
    """Whether NumPy's `function` gives a Python number the dtype of its other operands."""
    return isinstance(function, numpy.ufunc) or function in (numpy.clip, numpy.where)


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Trace a function that `promotes`, with NumPy scalars in place of the Python numbers."""
    operands = [x for x in args[function is numpy.where :] if x is not None]
    values = [x._value.item() if is_traced(x) else concrete(x) for x in operands]
    weak: list[Any] = [x if numpy.isscalar(x) else numpy.asarray(x) for x in values]
    dtype = numpy.result_type(*weak)
    keeps_dtype = function in _COMPARISONS and not dtypes.is_floating(dtype)

    def strong(x: Any) -> Any:
        return x.astype(x.dtype if keeps_dtype else dtype) if is_traced(x) else x

    return function(
        *map(strong, args), **{name: x.copy() if is_traced(x) else x for name, x in kwargs.items()}
    )


def _is_python(x: Any) -> bool:
    return is_traced(x) or type(x._value if type(x) is HostScalar else x) in PYTHON_NUMBERS


def _override(name: str, function: Callable[..., Any], is_reflected: bool = False) -> None:
    """Make one of `Tracer`'s operators call `function` if all its operands are Python numbers."""
    numpys = getattr(Tracer, name)

    def method(self: Tracer, *others: Any) -> Any:
        if not (self._storage.is_python_number and all(map(_is_python, others))):
            return numpys(self, *others)
        operands = (*others, self) if is_reflected else (self, *others)
        if not self._recording.is_active:
            return function(*map(library_calls.released, operands))
        result = library_calls.call_pure(self._recording, function, operands, {})
        if result is NotImplemented:  # an int of over 64 bits
            return function(*(pinned(x).item() if is_traced(x) else pinned(x) for x in operands))
        return result

    setattr(Tracer, name, method)


for _name in "add and floordiv lshift mod mul or pow rshift sub truediv xor".split():
    _override(f"__{_name}__", getattr(operator, f"__{_name}__"))
    _override(f"__r{_name}__", getattr(operator, f"__{_name}__"), is_reflected=True)
for _name in "abs eq ge gt invert le lt ne neg pos".split():
    _override(f"__{_name}__", getattr(operator, _name))

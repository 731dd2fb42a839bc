"""Recording SciPy's functions and sparse products as callbacks.

SciPy does not pass its calls to a tracer, as NumPy does. So the functions and the sparse
matrices that a step refers to get stand-ins.
"""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import numpy

from catenary._src.base.modes import modes
from catenary._src.compiler.ir.call import leaves, map_leaves
from catenary._src.compiler.trace import library_calls
from catenary._src.compiler.trace.complex_tracer import ComplexTracer
from catenary._src.compiler.trace.stand_ins import SCIPY_MODULES, StandIn, real_for
from catenary._src.compiler.trace.tracer import Tracer


def stand_in_for(value: Any) -> Any:
    """The stand-in for one of SciPy's functions or sparse matrices, and otherwise `value`."""
    if is_sparse(value):
        return _SparseMatrix(value)
    is_function = callable(value) and not isinstance(value, type | numpy.ufunc)
    if is_function and str(getattr(value, "__module__", "")).startswith("scipy."):
        modules = (vars(sys.modules[x]) for x in SCIPY_MODULES if x in sys.modules)
        if any(module.get(getattr(value, "__name__", "")) is value for module in modules):
            return _Function(value)
    return value


def is_sparse(value: object) -> bool:
    """Whether `value` is one of SciPy's own sparse matrices, and keeps its elements in arrays."""
    kind = type(value)
    is_scipys = str(kind.__module__).startswith("scipy.sparse.")
    return is_scipys and getattr(kind, "_format", None) in ("bsr", "coo", "csc", "csr", "dia")


class _Function(StandIn):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self._real, *args, **kwargs)


class _SparseMatrix(StandIn):
    __array_priority__ = 10.1  # SciPy's own, to which a tracer's operators defer

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)  # not cached, since a method may change the matrix
        if isinstance(found, MethodType):
            return functools.partial(_call, found.__func__, self)
        return stand_in_for(found)

    def __setattr__(self, name: str, value: object) -> None:
        object.__setattr__(self if name == "_real" else self._real, name, value)


def _forwarded(name: str) -> Any:
    def method(self: _SparseMatrix, *args: Any) -> Any:
        return _call(getattr(type(self._real), name), self, *args)

    return method


for _name in """abs add bool eq ge getitem gt iadd imul isub iter itruediv le len lt matmul mul
    ne neg pow radd rmatmul rmul rsub setitem str sub truediv""".split():
    setattr(_SparseMatrix, f"__{_name}__", _forwarded(f"__{_name}__"))


def _call(function: Any, /, *given: Any, **keywords: Any) -> Any:
    """Run a function of SciPy's, and record it as a callback if it is given a changing array.

    A callback cannot take a function or return an object. Such a call runs on the tracers
    themselves, which raise a `CompileError` unless their values can be pinned.
    """
    recording: Any = modes.trace
    args, kwargs = map_leaves(lambda x: library_calls.released(real_for(x)), (given, keywords))
    if recording is None or not recording.is_active:
        return function(*args, **kwargs)
    operands = leaves((args, kwargs))
    if any(map(_varies, operands)) and all(map(_can_be_passed, operands)):
        parts = map_leaves(lambda x: _Parts.of(x) if is_sparse(x) else x, (args, kwargs))
        result = library_calls.call_pure(recording, _Reassembling(function), *parts)
        if result is not NotImplemented:
            return result
    result = function(*args, **kwargs)
    return next((x for x in given if real_for(x) is result), stand_in_for(result))


def _varies(x: Any) -> bool:
    tracer = x._pairs if type(x) is ComplexTracer else x
    return type(tracer) is Tracer and tracer._recording.is_active and tracer._node().varies


def _can_be_passed(x: Any) -> bool:
    """Whether a callback may keep the argument `x`, which must have no hidden mutable state."""
    plain = (numpy.ndarray, numpy.generic, numpy.dtype, int, float, complex, str, type, range)
    return x is None or x is ... or isinstance(x, plain) or is_sparse(x)


class _Parts(NamedTuple):
    """A sparse matrix as a nest, so that its arrays are operands of the callback."""

    kind: type
    attributes: dict[str, Any]

    @classmethod
    def of(cls, matrix: Any) -> _Parts:
        # The `has_*` attributes cache facts about the indices, which may not hold on a later call.
        return cls(type(matrix), {k: v for k, v in vars(matrix).items() if "has_" not in k})

    def assemble(self) -> Any:
        matrix: Any = object.__new__(self.kind)
        vars(matrix).update(map_leaves(_copy, self.attributes))  # SciPy may sort them in place
        if matrix.format == "coo":
            matrix.has_canonical_format = False
        return matrix


def _copy(x: Any) -> Any:
    return x.copy() if type(x) is numpy.ndarray else x


def _assembled(x: Any) -> Any:
    if type(x) is _Parts:
        return x.assemble()
    return type(x)(map(_assembled, x)) if type(x) in (tuple, list) else x


@dataclass(frozen=True)
class _Reassembling:
    """Calls a function with a sparse matrix in place of each `_Parts`."""

    function: Any

    @property
    def __name__(self) -> str:
        return self.function.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*_assembled(args), **{k: _assembled(x) for k, x in kwargs.items()})

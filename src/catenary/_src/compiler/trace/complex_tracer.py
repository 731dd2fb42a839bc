"""`ComplexTracer`, the proxy for complex values within a step, such as those of an FFT.

The graph has only real arrays, so it holds the two parts along a last axis, and every operation on
them is a callback (`library_calls.py`).
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy
from numpy.lib.mixins import NDArrayOperatorsMixin

from catenary._src.base.arrays import Array
from catenary._src.base.devices import GpuDevice
from catenary._src.base.modes import modes
from catenary._src.base.tracing_hooks.tracing import Traced, has_owner
from catenary._src.compiler import errors
from catenary._src.compiler.trace.marshalling import ValueSpec, as_complex
from catenary._src.compiler.trace.tracer import Tracer

if TYPE_CHECKING:
    from catenary._src.compiler.trace.recording import Recording

_METADATA = ("dtype", "itemsize", "nbytes", "ndim", "shape", "size")


class ComplexTracer(Traced, NDArrayOperatorsMixin):
    """The proxy for a complex array or number.

    Args:
        pairs: The tracer of the real and imaginary parts.
        form: The form of the complex value.
    """

    __slots__ = ("_form", "_pairs")
    __array_priority__ = 1.0  # a real tracer's operators defer to this class

    def __init__(self, pairs: Tracer, form: ValueSpec) -> None:
        self._pairs, self._form = pairs, form

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._form.kind

    @property
    def _recording(self) -> Recording:
        return self._pairs._recording

    @property
    def _gpu(self) -> int | None:
        return self._form.gpu

    def _is_being_traced(self) -> bool:
        return self._recording is modes.trace

    def _joined(self, pairs: Array) -> Any:
        array = as_complex(pairs)
        return array if self._form.kind is numpy.ndarray else self._form.kind(array[()])

    def _peek(self) -> Any:
        return self._joined(self._pairs._value)

    def _release(self) -> Any:
        return self._joined(self._pairs._release())

    def _pinned(self, error: Any = errors.escape) -> Any:
        return self._joined(self._pairs._pinned(error))

    def _sent(self, number: int | None) -> Any:
        send = operator.methodcaller("get") if number is None else GpuDevice(number).send
        return self._recording.call_function(send, (self,), {})

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if has_owner(map(type, inputs)):
            return NotImplemented
        return self._recording.call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if has_owner(types):
            return NotImplemented
        return self._recording.call_function(function, args, kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return numpy.array(self._pinned(), dtype)

    def __getitem__(self, index: Any) -> Any:
        return self._recording.call_function(operator.getitem, (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        changed = self._recording.call_function(_with_item, (self, index, value), {})
        if type(changed) is ComplexTracer:
            self._pairs[...] = changed._pairs
        else:  # the trace has been abandoned
            self._release()[...] = changed

    def __len__(self) -> int:
        return len(self._peek())

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._pinned(errors.branch))

    def __complex__(self) -> complex:
        return complex(self._pinned())

    def __repr__(self) -> str:
        is_hidden = self._pairs._shown() is self._pairs
        return f"<traced {self._form}>" if is_hidden else repr(self._pinned())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found, call = getattr(self._peek(), name), self._recording.call_function
        if name in _METADATA:
            return found
        if not callable(found):
            return call(getattr, (self, name), {})
        return lambda *args, **kwargs: call(_MethodCall(name), (self, *args), kwargs)


def _with_item(array: Array, index: Any, value: Any) -> Array:
    array = array.copy()
    array[index] = value
    return array


@dataclass(frozen=True)
class _MethodCall:
    """Calls the method `name` of its first argument."""

    name: str

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)

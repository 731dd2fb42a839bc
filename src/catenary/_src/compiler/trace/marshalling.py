"""Passing nested arrays and numbers to and from a callback, as the real host arrays of a graph.

A *nest* (a pytree) is split into a flat list of arrays and an *outline*: the same nest with a
`ValueSpec` for each array or number. A complex value travels as a real array with a last axis of 2.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array, Shape
from catenary._src.base.devices import GpuDevice
from catenary._src.base.modes import using_modes
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.call import leaves, map_leaves
from catenary._src.compiler.ir.graph import DType
from catenary._src.compiler.trace.tape import exact

PYTHON_NUMBERS = (bool, int, float, complex)
_COMPLEX = (numpy.dtype(numpy.complex64), numpy.dtype(numpy.complex128))


@dataclass(frozen=True)
class ValueSpec:
    """All that a trace fixes about an array or a number.

    Attributes:
        kind: `numpy.ndarray` for an array on any device, or else the type of the number.
        gpu: The GPU that holds the array, or None.
    """

    kind: type
    shape: Shape
    dtype: DType
    gpu: int | None = None

    @property
    def is_complex(self) -> bool:
        return self.dtype in _COMPLEX

    def unpack(self, array: Array) -> Any:
        """Return a value of this form, in new memory, from the array that `pack` gave."""
        array = numpy.array(array, order="C")
        if self.is_complex:
            array = as_complex(array)
        if self.kind is not numpy.ndarray:
            return self.kind(array[()])
        if self.gpu is None:
            return array
        with using_modes(trace=None):  # or the result would be a tracer
            return GpuDevice(self.gpu).send(array)

    def __repr__(self) -> str:
        if self.kind is not numpy.ndarray:
            return self.kind.__name__
        return f"{self.dtype}{list(self.shape)}{'' if self.gpu is None else ' on a GPU'}"


def as_complex(pairs: Array) -> Array:
    """View an array of real and imaginary parts as complex numbers."""
    return pairs.view(numpy.result_type(pairs.dtype, 1j))[..., 0]


def form_of(value: Any) -> Any:
    """Return the `ValueSpec` of an array or number that a graph can hold, or else `value`."""
    kind = type(value)
    if kind is numpy.ndarray or gpu.is_gpu_array(value):
        form = ValueSpec(numpy.ndarray, value.shape, value.dtype, gpu.number_of(value))
    elif kind in PYTHON_NUMBERS or issubclass(kind, numpy.generic):
        form = ValueSpec(kind, (), numpy.asarray(value).dtype)
    else:
        return value
    return form if form.is_complex or build.is_supported(form.dtype) else value


def pack(nest: Any) -> tuple[Any, list[Array]]:
    """Split a nest into its outline, and a real host copy of each of its arrays and numbers."""
    arrays = []

    def take(value: Any) -> Any:
        if type(form := form_of(value)) is ValueSpec:
            array = numpy.array(gpu.to_host(value), order="C")
            arrays.append(numpy.stack([array.real, array.imag], -1) if form.is_complex else array)
        return form

    return map_leaves(take, nest), arrays


def unpack(outline: Any, arrays: Iterable[Array]) -> Any:
    """Rebuild the nest that `pack` has split. Its arrays are new."""
    remaining = iter(arrays)
    return map_leaves(lambda x: x.unpack(next(remaining)) if type(x) is ValueSpec else x, outline)


def key_of(outline: Any) -> Hashable:
    """Return a key that is equal for two nests with the same structure and the same leaves."""
    return exact((tuple(leaves(outline)), repr(map_leaves(type, outline))))


def unsupported_result(outline: Any) -> type | None:
    """Return the type of the first leaf that a callback cannot return, or None."""
    others = (x for x in leaves(outline) if x is not None and type(x) not in (ValueSpec, str))
    return next(map(type, others), None)


def have_same_bytes(a: Iterable[Array], b: Iterable[Array]) -> bool:
    return all(x.tobytes() == y.tobytes() for x, y in zip(a, b, strict=True))

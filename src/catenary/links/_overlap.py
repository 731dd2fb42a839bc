"""Refusing parameters that share memory without holding the same array."""

from collections.abc import Iterable
from types import SimpleNamespace

import numpy
from numpy.lib.array_utils import byte_bounds

from catenary._backend import gpu
from catenary._backend.arrays import Array
from catenary._backend.tracing import Traced
from catenary.links._parameter import Parameter


def refuse_overlap(named: Iterable[tuple[str, Parameter]]) -> None:
    """Raise if two different arrays have an element in common, unless both are frozen.

    Each would be updated as a weight of its own, with its own state, decay and share of a norm.
    Disjoint parts of one buffer are separate weights.
    """
    real = [
        (array, path, p)
        for path, p in named
        if (array := p._array._original if isinstance(p._array, Traced) else p._array) is not None
    ]
    if all(array.base is None for array, _, _ in real):
        return
    located = [(addresses_of(array), path, p) for array, path, p in real]
    located.sort(key=lambda item: byte_bounds(item[0]))
    reaching: list[tuple[Array, str, Parameter]] = []
    for addresses, path, p in located:
        reaching = [item for item in reaching if numpy.may_share_memory(item[0], addresses)]
        for earlier, other_path, other in reaching:
            is_harmless = p._array is other._array or (p._is_frozen and other._is_frozen)
            if not is_harmless and numpy.shares_memory(earlier, addresses):
                raise ValueError(
                    f"{min(path, other_path)} and {max(path, other_path)} share memory through a "
                    "view, such as a transpose, so they are neither one weight nor two. To tie "
                    "them, keep one Parameter and take the view in forward, as in "
                    "F.linear(x, W.T). To separate them, assign a copy."
                )
        if addresses.size:
            reaching.append((addresses, path, p))


def addresses_of(array: Array) -> Array:
    """A NumPy array at the same addresses. For a GPU array, its elements must not be read."""
    if not gpu.is_gpu_array(array):
        return array
    interface = {
        "version": 3,
        "data": (array.data.ptr, True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": array.dtype.str,
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))

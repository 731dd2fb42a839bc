"""Preserving shared memory between parameters across a deep copy or a pickle.

NumPy copies each view into separate memory, so this module moves the copies back into one block.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy
from numpy.lib.array_utils import byte_bounds

from catenary._src.autograd.internals import raw_array
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.provenance import picklable, pickled_as
from catenary._src.nn.aliasing.overlap import overlapping_groups
from catenary._src.nn.parameter import Parameter


@pickled_as("_Place")
class _Placement(NamedTuple):
    """An array's byte offset and strides in its block, and the parameters that hold the array."""

    offset: int
    strides: tuple[int, ...]
    holders: list[Parameter]


class OverlapLayout:
    """The memory layout of overlapping parameters.

    Copying or unpickling this object after the parameters gives their copies the same overlap.
    """

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self.blocks: list[tuple[int, list[_Placement]]] = []
        for region in overlapping_groups(("", parameter) for parameter in parameters):
            start = byte_bounds(region[0].addresses)[0]
            size = max(byte_bounds(each.addresses)[1] for each in region) - start
            placements: dict[int, _Placement] = {}
            for addresses, _, parameter in region:
                placement = _Placement(addresses.ctypes.data - start, addresses.strides, [])
                placements.setdefault(id(raw_array(parameter)), placement).holders.append(parameter)
            self.blocks.append((size, list(placements.values())))

    def __reduce__(self) -> tuple[Any, ...]:
        return _tie, (self.blocks,)


@picklable
def _tie(blocks: list[tuple[int, list[_Placement]]]) -> None:
    for size, placements in blocks:
        first = placements[0].holders[0]
        with first.device.create_context():
            block = get_array_module(first.array).zeros(size, numpy.uint8)
        for offset, strides, holders in placements:
            view = _view(block, holders[0].array, offset, strides)
            view[...] = holders[0].array
            for parameter in holders:
                parameter.array = view


def _view(block: Array, like: Array, offset: int, strides: tuple[int, ...]) -> Array:
    if gpu.is_gpu_array(block):
        return gpu.namespace().ndarray(like.shape, like.dtype, block.data + offset, strides)
    return numpy.ndarray(like.shape, like.dtype, block, offset, strides)

"""Detecting parameters whose arrays are different objects but overlap in memory."""

from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import NamedTuple

import numpy
from numpy.lib.array_utils import byte_bounds

from catenary._src.autograd.internals import raw_array
from catenary._src.base import gpu
from catenary._src.base.arrays import Array
from catenary._src.base.tracing_hooks.tracing import original
from catenary._src.nn.parameter import Parameter, is_frozen


class AddressedParameter(NamedTuple):
    """A parameter, its path, and a NumPy array with the same memory addresses as its array."""

    addresses: Array
    path: str
    parameter: Parameter


def refuse_overlap(named: Iterable[tuple[str, Parameter]]) -> None:
    """Raise if the distinct arrays of two parameters share an element, unless both are frozen.

    An optimizer would treat the two as separate weights, each with its own state, weight decay and
    contribution to a norm. Disjoint parts of one buffer are allowed.
    """
    for region in _address_groups(named):
        for (_, path, p), (_, other_path, other) in _overlapping_pairs(region):
            if not (is_frozen(p) and is_frozen(other)):
                raise ValueError(
                    f"{min(path, other_path)} and {max(path, other_path)} share memory through a "
                    "view, such as a transpose, so they are neither one weight nor two. To tie "
                    "them, keep one Parameter and take the view in forward, as in "
                    "F.linear(x, W.T). To separate them, assign a copy."
                )


def overlapping_groups(named: Iterable[tuple[str, Parameter]]) -> list[list[AddressedParameter]]:
    """Return the parameters of each memory region in which distinct arrays share an element."""
    return [region for region in _address_groups(named) if any(_overlapping_pairs(region))]


def _address_groups(named: Iterable[tuple[str, Parameter]]) -> list[list[AddressedParameter]]:
    """Group parameters whose address ranges overlap, sorted by address. Omit groups of one."""
    real = [(array, path, p) for path, p in named if (array := original(raw_array(p))) is not None]
    if all(array.base is None for array, _, _ in real):
        return []
    addressed = [
        AddressedParameter(addresses_of(array), path, p) for array, path, p in real if array.size
    ]
    bounded = [(byte_bounds(each.addresses), each) for each in addressed]
    regions: list[list[AddressedParameter]] = []
    reach = 0
    for (start, stop), each in sorted(bounded, key=lambda item: item[0]):
        if start >= reach:
            regions.append([])
        regions[-1].append(each)
        reach = max(reach, stop)
    return [region for region in regions if len(region) > 1]


def _overlapping_pairs(
    region: list[AddressedParameter],
) -> Iterator[tuple[AddressedParameter, AddressedParameter]]:
    reaching: list[AddressedParameter] = []
    for later in region:
        reaching = [x for x in reaching if numpy.may_share_memory(x.addresses, later.addresses)]
        for earlier in reaching:
            is_same = raw_array(earlier.parameter) is raw_array(later.parameter)
            if not is_same and numpy.shares_memory(earlier.addresses, later.addresses):
                yield earlier, later
        reaching.append(later)


def addresses_of(array: Array) -> Array:
    """Return a NumPy array at the same addresses. If `array` is on a GPU, never read the result."""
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

"""Sums and weighted means of arrays over the ranks, with one buffer for each dtype."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from catenary._src.base.arrays import Array, force_array, get_array_module
from catenary._src.base.devices import CPU, get_device_from_array
from catenary._src.base.tracing_hooks.exchanges import exchange
from catenary._src.distributed.channel import Channel


def sum_over_ranks(channel: Channel, operation: str, arrays: Sequence[Array]) -> list[Array]:
    """Return the elementwise sum of each array over the ranks."""
    return _all_reduce(channel, operation, arrays, 1.0, is_mean=False)


def mean_over_ranks(
    channel: Channel, operation: str, weight: Any, arrays: Sequence[Array]
) -> list[Array]:
    """Return each array's weighted mean over the ranks. Weight 0 adds nothing, not even a NaN."""
    return _all_reduce(channel, operation, arrays, weight, is_mean=True)


@dataclass(frozen=True)
class _Reduction:
    """An `Exchange` that all-reduces flat buffers, and returns the total weight and the results."""

    channel: Channel = field(repr=False)
    operation: str
    is_mean: bool

    def __call__(self, weight: Array, *buffers: Array) -> tuple[Array, ...]:
        own = float(weight)
        total = math.fsum(self.channel.rendezvous(self.operation, own))
        results = []
        for buffer in buffers:
            # Weighting before the sum provides the copy that the in-position all-reduce needs, and
            # keeps a mean from overflowing.
            if not self.is_mean:
                result = numpy.array(buffer)
            else:
                result = buffer * (own / total) if own else numpy.zeros_like(buffer)
            self.channel.allreduce(result)
            results.append(result)
        return numpy.array(total), *results


def _all_reduce(
    channel: Channel, operation: str, arrays: Sequence[Array], weight: Any, is_mean: bool
) -> list[Array]:
    """Pack `arrays` into one buffer for each dtype, reduce those on the host, and unpack them."""
    by_dtype = collections.defaultdict(list)
    for position, array in enumerate(arrays):
        by_dtype[array.dtype].append(position)
    xp, device = get_array_module(*arrays), get_device_from_array(*arrays)
    buffers = [xp.concatenate([arrays[i].reshape(-1) for i in each]) for each in by_dtype.values()]
    sizes = " and ".join(f"{buffer.size} {buffer.dtype}" for buffer in buffers) or "no"
    reduction = _Reduction(channel, f"{operation} ({sizes} values)", is_mean)
    weight = force_array(weight, numpy.float64)
    _, *buffers = exchange(reduction, *CPU.send([weight, *buffers]))
    results = list(arrays)
    for buffer, each in zip(device.send(buffers), by_dtype.values(), strict=True):
        end = 0
        for position in each:
            start, end = end, end + arrays[position].size
            results[position] = buffer[start:end].reshape(arrays[position].shape)
    return results

"""Sums, products of matrices, running sums and scatters that stay accurate however long they are.

Adding `n` floats one after another loses up to `n` roundings: a million float32 tenths give 100958.
NumPy avoids that only along contiguous memory, and BLAS only for some shapes. So the library adds
floats through the functions here, which cut a long sum into blocks or carry it in float64.

A trace records each function here as the plain operation, which the back ends keep accurate.
"""

import math
from typing import Any

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array, Shape, get_array_module
from catenary._src.base.dtypes import at_least_single, is_floating, is_half, is_integral
from catenary._src.base.tracing_hooks import tracing

_DOUBLE = numpy.dtype(numpy.float64)
#: The most terms that float32 adds one after another.
_SHORT = 256
#: The terms in each block of a long sum.
_BLOCK = 64
#: The terms in each block of a thin matrix product.
_LEAST_DEPTH = 1024
#: Up to this many elements, the number of NumPy calls decides the time.
_SMALL = 4096


def is_long(terms: int, dtype: numpy.dtype[Any]) -> bool:
    """Whether so many terms are too many to add one after another in `dtype`.

    Shorter sums lose at most 2e-5 of their terms' total size in float32, and 5e-13 in float64.
    """
    return terms > (4096 if dtype.itemsize == 8 else _SHORT) and dtype.char in "efd"


def sum_along(x: Array, axes: tuple[int, ...], dtype: numpy.dtype[Any] | None = None) -> Array:
    """`x.sum(axes, dtype, keepdims=True)`, for axes that are counted from the front.

    float16 is added up in float32.
    """
    if dtype is None:
        dtype = x.dtype
        if not is_floating(dtype):
            return x.sum(axes, keepdims=True)
        if is_half(dtype):
            return sum_along(x, axes, at_least_single(dtype)).astype(dtype)
    if x.size > _SHORT and is_long(math.prod([x.shape[axis] for axis in axes]), dtype):
        return long_sum(x, axes, dtype)
    return _plain_sum(x, axes, dtype)


@tracing.primitive
def long_sum(x: Array, axes: tuple[int, ...], dtype: numpy.dtype[Any]) -> Array:
    """Compute a `sum_along` that `is_long`, by adding the sums of blocks in float64."""
    if dtype.itemsize == 8 and x.dtype.itemsize < 8:  # the terms have far fewer digits than the sum
        return _plain_sum(x, axes, dtype)
    if dtype == x.dtype and _is_pairwise(x, axes):
        return x.sum(axes, keepdims=True)
    if x.size > _SMALL:
        outermost = max(axes, key=lambda axis: (x.shape[axis] > 1, abs(x.strides[axis])))
        x = _block_sums(x, outermost, dtype)
    return sum_along(x, axes, _DOUBLE).astype(dtype, copy=False)


def _is_pairwise(x: Array, axes: tuple[int, ...]) -> bool:
    """Whether each sum is one stretch of memory, which NumPy adds up as a tree."""
    if type(x) is not numpy.ndarray or not x.flags.c_contiguous or not x.flags.aligned:
        return False
    return all(axis in axes or x.shape[axis] == 1 for axis in range(min(axes), x.ndim))


def _plain_sum(x: Array, axes: tuple[int, ...], dtype: numpy.dtype[Any]) -> Array:
    """The sum in whatever order is fastest."""
    if x.size > _SMALL and type(x) is numpy.ndarray and _adds_up_rows(x, axes, dtype):
        kept = x.shape[len(axes) :]
        rows = x.reshape(-1, math.prod(kept))  # NumPy's `sum` takes them one at a time
        return (numpy.ones(len(rows), x.dtype) @ rows).reshape((1,) * len(axes) + kept)
    return x.sum(axes, dtype, keepdims=True)


def _adds_up_rows(x: Array, axes: tuple[int, ...], dtype: numpy.dtype[Any]) -> bool:
    """Whether a sum over `axes` is the product of a vector of ones and a matrix that BLAS takes."""
    is_leading = axes == tuple(range(len(axes))) and math.prod(x.shape[len(axes) :]) > 1
    return is_leading and is_floating(x.dtype) and x.dtype == dtype and x.flags.c_contiguous


def _block_sums(x: Array, axis: int, dtype: numpy.dtype[Any]) -> Array:
    """`x`, shortened along `axis` by adding up blocks of about `_BLOCK` terms.

    A block takes evenly spaced terms, so that neighbouring blocks are added side by side.
    """
    before, (length, *after) = x.shape[:axis], x.shape[axis:]
    blocks, lead = -(-length // _BLOCK), (slice(None),) * axis
    rows, left_over = divmod(length, blocks)
    grid = x[(*lead, slice(rows * blocks))].reshape((*before, rows, blocks, *after))
    sums = _plain_sum(grid, (axis,), dtype)[(*lead, 0)]
    if left_over:
        sums[(*lead, slice(left_over))] += x[(*lead, slice(rows * blocks, None))]
    return sums


def matrix_product(a: Array, b: Array) -> Array:
    """`a @ b`, for matrices or stacks of them that have one dtype."""
    return a @ b if a.shape[-1] <= 2 * _LEAST_DEPTH else long_product(a, b)


@tracing.primitive
def long_product(a: Array, b: Array) -> Array:
    """`matrix_product` as a sum of products, each of a block of the inner axis."""
    (rows, terms), columns = a.shape[-2:], b.shape[-1]
    # BLAS cuts a wide product into blocks by itself, but not a thin one. cuBLAS need not at all.
    most = 65536 if type(a) is numpy.ndarray else 4096
    depth = min(max(128 * min(rows, columns), _LEAST_DEPTH), most)
    if terms <= 2 * depth or not is_floating(a.dtype):
        return a @ b
    blocks, dtype = terms // depth, a.dtype
    depth = terms // blocks
    whole = blocks * depth
    a, b = (x.astype(at_least_single(dtype), copy=False) for x in (a, b))
    left = a[..., :whole].reshape((*a.shape[:-1], blocks, depth)).swapaxes(-2, -3)
    right = b[..., :whole, :].reshape((*b.shape[:-2], blocks, depth, columns))
    products = left @ right
    total = sum_along(products, (products.ndim - 3,))[..., 0, :, :]
    if whole < terms:
        total += matrix_product(a[..., whole:], b[..., whole:, :])
    return total.astype(dtype, copy=False)


def running_sum(x: Array, axis: int) -> Array:
    """`x.cumsum(axis)`, for floats and an axis that is counted from the front."""
    if not is_long(x.shape[axis], x.dtype):
        return x.cumsum(axis, at_least_single(x.dtype)).astype(x.dtype, copy=False)
    sums = x.cumsum(axis, numpy.float64)
    if x.dtype.itemsize < 8:
        return sums.astype(x.dtype)
    # No dtype is wider, so compensate: add the running sum of each addition's rounding error.
    xp, lead = get_array_module(x), (slice(None),) * axis
    previous = xp.concatenate([xp.zeros_like(x[(*lead, slice(1))]), sums[(*lead, slice(-1))]], axis)
    with numpy.errstate(invalid="ignore", over="ignore"):
        lost = x - (sums - previous)
    return sums + xp.where(xp.isfinite(lost), lost, 0).cumsum(axis)


@tracing.primitive
def add_at(target: Array, index: tuple[Any, ...], values: Array) -> None:
    """`numpy.add.at`, for values of the shape of `target[index]`."""
    if not _repeats_often(target, index):
        _namespace(target).add.at(target, index, values)
    elif len(index) == 1 and type(target) is numpy.ndarray:
        # As for an embedding: total only the rows that occur, by flat indices, which are fastest.
        rows, places = numpy.unique(numpy.arange(len(target))[index], return_inverse=True)
        width = math.prod(target.shape[1:])
        flat = (places.reshape(-1, 1) * width + numpy.arange(width)).ravel()
        totals = _totals_at((len(rows) * width,), (flat,), values.ravel())
        target[rows] += totals.reshape(len(rows), *target.shape[1:])
    else:
        target[index] += _totals_at(target.shape, index, values)[index]


def _namespace(x: Array) -> Any:
    """NumPy or CuPy. A primitive gets real arrays even during a trace, and makes only those."""
    return numpy if isinstance(x, numpy.ndarray) else gpu.loaded["cupy"]


def _totals_at(shape: Shape, index: tuple[Any, ...], values: Array) -> Array:
    """A float64 array with the sum of the values that `index` sends to each element."""
    xp = _namespace(values)

    def totals(terms: Array) -> Array:
        table = xp.zeros(shape, numpy.float64)
        xp.add.at(table, index, terms.astype(numpy.float64, copy=False))
        return table

    if values.dtype.itemsize < 8:
        return totals(values)
    # Adding and subtracting a bound on a sum rounds each term to a grid on which the sum is exact
    # (Rump, Ogita and Oishi 2008). The remainders are too small for their rounding to show.
    with numpy.errstate(invalid="ignore", over="ignore"):
        bound = 2 * totals(abs(values))[index]
        bound = xp.where(bound < 2.0**1022, bound, 0)
        high = (values + bound) - bound
        low = xp.where(high == values, 0, values - high)
    return totals(high) + totals(low)


def _repeats_often(target: Array, index: tuple[Any, ...]) -> bool:
    """Whether `index` may name one element so often that its sum is long."""
    arrays = [part for part in index if getattr(part, "ndim", 0) and is_integral(part.dtype)]
    if not is_long(math.prod([part.size for part in arrays]), target.dtype):
        return False
    count = math.prod(numpy.broadcast_shapes(*[part.shape for part in arrays]))
    if type(target) is not numpy.ndarray:  # counting the repeats would wait for the GPU
        return is_long(count, target.dtype)
    for part in arrays:
        # Taking remainders bounds the memory, and can only overstate the repeats.
        repeats = int(numpy.bincount(part.ravel().astype(numpy.intp) % part.size).max())
        if not is_long(repeats * count // part.size, target.dtype):
            return False
    return True

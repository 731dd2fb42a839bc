"""`mxnet.random` and `nd.random`: sampling that follows NumPy's global random generator."""

from collections.abc import Callable
from typing import Any

import numpy

from catenary import random
from catenary._src.base.provenance import Role
from catenary.compat._mxnet.base import require_cpu
from catenary.compat._mxnet.ndarray import NDArray, from_array

__all__ = ["exponential", "multinomial", "normal", "randint", "randn", "seed", "shuffle", "uniform"]


@Role.IMPURE.mark
def seed(seed_state: int, ctx: Any = "all") -> None:
    require_cpu(None if ctx == "all" else ctx)
    numpy.random.seed(seed_state % 2**32)


def _as_shape(shape: Any) -> tuple[int, ...]:
    return () if shape is None else (shape,) if isinstance(shape, int) else tuple(shape)


def _draw(
    sample: Callable[..., Any], a: Any, b: Any, shape: Any, dtype: Any, ctx: Any, out: Any
) -> NDArray:
    """Sample a two-parameter distribution. Array parameters get `shape` samples per element."""
    require_cpu(ctx)
    shape = _as_shape(shape)
    if isinstance(a, NDArray):
        shape, spread = a.shape + shape, a.shape + (1,) * len(shape)
        a, b = (x._variable.array.reshape(spread) for x in (a, b))
    if out is None:
        return from_array(sample(a, b, shape, dtype))
    out[:] = from_array(sample(a, b, out.shape, out.dtype))
    return out


def uniform(
    low: Any = 0,
    high: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
) -> NDArray:
    return _draw(random.uniform, low, high, shape, dtype or numpy.float32, ctx, out)


def normal(
    loc: Any = 0,
    scale: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
) -> NDArray:
    return _draw(random.normal, loc, scale, shape, dtype or numpy.float32, ctx, out)


def randn(*shape: int, **kwargs: Any) -> NDArray:
    return normal(shape=shape, **kwargs)


def randint(
    low: int, high: int, shape: Any = None, dtype: Any = None, ctx: Any = None, out: Any = None
) -> NDArray:
    return _draw(random.randint, low, high, shape, dtype or numpy.int32, ctx, out)


def exponential(
    scale: Any = 1, shape: Any = None, dtype: Any = None, ctx: Any = None, out: Any = None
) -> NDArray:
    def sample(mean: Any, _: Any, shape: Any, dtype: Any) -> Any:
        return -numpy.log1p(-random.uniform(size=shape, dtype=dtype)) * mean

    return _draw(sample, scale, scale, shape, dtype or numpy.float32, ctx, out)


def multinomial(data: NDArray, shape: Any = None, dtype: Any = "int32") -> NDArray:
    """Sample `shape` class indices for each distribution along the last axis of `data`."""
    shape = _as_shape(shape)
    ends = data._variable.array.cumsum(-1, numpy.float64)
    ends = ends.reshape(data.shape[:-1] + (1,) * len(shape) + data.shape[-1:])
    points = random.uniform(size=(*data.shape[:-1], *shape, 1), dtype=numpy.float64)
    return from_array((ends <= points * ends[..., -1:]).sum(-1).astype(dtype))


def shuffle(data: NDArray) -> NDArray:
    """A copy with the first axis in random order."""
    order = numpy.argsort(random.uniform(size=len(data), dtype=numpy.float64))
    return from_array(data._variable.array[order])

"""`mxnet.test_utils`: approximate comparisons and random inputs for users' tests."""

from typing import Any

import numpy

from catenary._src.base.dtypes import is_floating
from catenary.compat._mxnet.base import Context, cpu
from catenary.compat._mxnet.creation import array
from catenary.compat._mxnet.ndarray import NDArray

__role__ = "impure"  # see `base.provenance.Role`

__all__ = """almost_equal assert_allclose assert_almost_equal default_context default_dtype
list_gpus rand_ndarray rand_shape_2d rand_shape_3d rand_shape_nd random_arrays random_uniform_arrays
same""".split()

#: The default `(rtol, atol)` by a float's size in bytes. Other dtypes are compared exactly.
_TOLERANCES = {2: (1e-2, 1e-1), 4: (1e-4, 1e-3), 8: (1e-5, 1e-20)}


def default_context() -> Context:
    return cpu()


def default_dtype() -> type:
    return numpy.float32


def list_gpus() -> range:
    return range(0)


def _tolerances(a: Any, b: Any, rtol: float | None, atol: float | None) -> tuple[float, float]:
    defaults = [_TOLERANCES[x.itemsize] if is_floating(x.dtype) else (0.0, 0.0) for x in (a, b)]
    loosest = max(defaults)
    return loosest[0] if rtol is None else rtol, loosest[1] if atol is None else atol


def same(a: Any, b: Any) -> bool:
    return numpy.array_equal(a, b)


def almost_equal(
    a: Any, b: Any, rtol: float | None = None, atol: float | None = None, equal_nan: bool = False
) -> bool:
    a, b = numpy.asarray(a), numpy.asarray(b)
    return numpy.allclose(a, b, *_tolerances(a, b, rtol, atol), equal_nan)


def assert_almost_equal(
    a: Any,
    b: Any,
    rtol: float | None = None,
    atol: float | None = None,
    names: tuple[str, str] = ("a", "b"),
    equal_nan: bool = False,
) -> None:
    a, b = numpy.broadcast_arrays(numpy.asarray(a), numpy.asarray(b))
    rtol, atol = _tolerances(a, b, rtol, atol)
    numpy.testing.assert_allclose(a, b, rtol, atol, equal_nan, f"{names[0]} and {names[1]} differ")


def assert_allclose(
    a: Any, b: Any, rtol: float = 1e-7, atol: float = 0, equal_nan: bool = True
) -> None:
    assert_almost_equal(a, b, rtol, atol, equal_nan=equal_nan)


def rand_shape_nd(num_dim: int, dim: int = 10) -> tuple[int, ...]:
    return tuple(numpy.random.randint(1, dim + 1, num_dim).tolist())


def rand_shape_2d(dim0: int = 10, dim1: int = 10) -> tuple[int, ...]:
    return rand_shape_nd(1, dim0) + rand_shape_nd(1, dim1)


def rand_shape_3d(dim0: int = 10, dim1: int = 10, dim2: int = 10) -> tuple[int, ...]:
    return rand_shape_2d(dim0, dim1) + rand_shape_nd(1, dim2)


def random_arrays(*shapes: Any) -> Any:
    """Normal float32 samples: one array for one shape, and otherwise a list."""
    arrays = [numpy.asarray(numpy.random.standard_normal(s), numpy.float32) for s in shapes]
    return arrays[0] if len(arrays) == 1 else arrays


def random_uniform_arrays(
    *shapes: Any, low: float = 0.0, high: float = 1.0, dtype: Any = numpy.float32
) -> list[Any]:
    return [numpy.random.uniform(low, high, shape).astype(dtype) for shape in shapes]


def rand_ndarray(shape: Any, dtype: Any = None, ctx: Any = None) -> NDArray:
    return array(numpy.random.uniform(-1, 1, shape), ctx, dtype)

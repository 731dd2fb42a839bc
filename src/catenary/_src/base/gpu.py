"""Low-level CuPy helpers: lazy loading, recognising GPU arrays, and out-of-memory errors.

CuPy is not imported until a GPU is requested. No GPU array can exist before CuPy is imported.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy

from catenary._src.base.modes import modes
from catenary._src.base.optional import require
from catenary._src.base.tracing_hooks import tracing

#: An alias of `sys.modules`. While "cupy" is not in it, callers can skip all GPU handling.
loaded = sys.modules

T = TypeVar("T")

#: The status by which each of CuPy's error classes reports a lack of memory.
_OUT_OF_MEMORY = {"CUDARuntimeError": 2, "CUDADriverError": 2, "CUBLASError": 3}
#: cuBLAS reports any failure to start as "not initialized". With less than this many bytes free,
#: the cause is taken to be memory.
_CUBLAS_NOT_INITIALIZED, _CUBLAS_ROOM = 1, 2**28


def load_cupy(what: str = "this") -> Any:
    """Import and return CuPy. With no usable GPU, raise a `RuntimeError` that names `what`."""
    try:
        cupy = require("cupy", "cuda")
    except ImportError as error:
        raise RuntimeError(f"{what} needs a GPU, and CuPy did not load: {error}") from error
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"{what} needs a GPU, and CUDA finds none ({error}). Check the driver with "
            "`nvidia-smi`, or use the device -1, which is the CPU"
        ) from error
    if not count:
        raise RuntimeError(f"{what} needs a GPU, and CUDA finds none")
    return cupy


def is_available() -> bool:
    """Whether a GPU can be used."""
    return _finds_gpu(loaded.get("cupy"))


@functools.cache
def _finds_gpu(_: object) -> bool:
    """Try to load CuPy. Failing is slow, so the result is cached until the CuPy module changes."""
    try:
        load_cupy()
    except RuntimeError:
        return False
    return True


def raise_if_out_of_memory(error: BaseException | None) -> None:
    """Raise `MemoryError` if `error` is an out-of-memory status from CUDA or cuBLAS.

    CuPy raises `MemoryError` only for its own arrays. Kernels, graphs and cuBLAS allocate outside
    CuPy's pool, so the pool's unused blocks are first returned to the driver, for the next attempt.
    """
    kind, status = type(error).__name__, getattr(error, "status", None)
    if kind not in _OUT_OF_MEMORY or "cupy" not in loaded:
        return
    cupy = loaded["cupy"]
    if status == _OUT_OF_MEMORY[kind] or (
        (kind, status) == ("CUBLASError", _CUBLAS_NOT_INITIALIZED)
        and cupy.cuda.runtime.memGetInfo()[0] < _CUBLAS_ROOM
    ):
        cupy.get_default_memory_pool().free_all_blocks()
        raise MemoryError(f"GPU {number_in_use()} is out of memory: {error}") from error


class MemoryErrors:
    """A context manager that turns CUDA's and cuBLAS's out-of-memory errors into `MemoryError`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            raise_if_out_of_memory(error)


def with_retry(function: Callable[..., T], *args: Any) -> T:
    """Call `function`, and retry once if it runs out of memory that CuPy's pool may have held."""
    with contextlib.suppress(MemoryError), MemoryErrors():
        return function(*args)
    with MemoryErrors():
        return function(*args)


def array_type() -> Any:
    """Return `cupy.ndarray` for use in `isinstance`, or an empty tuple until CuPy is loaded."""
    return getattr(loaded.get("cupy"), "ndarray", ())


def is_gpu_array(x: object) -> bool:
    """Whether `x` is a CuPy array. Always false for a tracer."""
    return "cupy" in loaded and issubclass(type(x), array_type())


def holds_any(arrays: Iterable[object]) -> bool:
    """Whether any of `arrays` is a CuPy array."""
    return "cupy" in loaded and any(map(is_gpu_array, arrays))


def number_of(*values: Any) -> int | None:
    """Return the GPU index of the first array, tracer or Variable on a GPU, or else None."""
    for value in values:
        x = getattr(value, "_array", value)
        if is_gpu_array(x):
            return x.device.id
        if isinstance(x, tracing.Traced) and x._gpu is not None:
            return x._gpu
    return None


def number_in_use() -> int:
    """Return the index of the calling thread's current GPU."""
    return loaded["cupy"].cuda.runtime.getDevice()


def namespace() -> Any:
    """Return the `cupy` module, or its stand-in during a trace."""
    trace = modes.trace
    return loaded["cupy"] if trace is None else trace.gpu_namespace


def numpy_ufunc(kernel: Any) -> numpy.ufunc | None:
    """NumPy's counterpart of one of CuPy's elementwise kernels, if it has one."""
    name = kernel.name.removeprefix("cupy_")
    found = getattr(numpy, name, None) if getattr(loaded["cupy"], name, None) is kernel else None
    return found if isinstance(found, numpy.ufunc) else None


def to_host(x: Any) -> Any:
    """Copy a CuPy array to a NumPy array; return other values unchanged."""
    return x.get() if is_gpu_array(x) else x


def byte_bounds(array: Any) -> tuple[int, int]:
    """Return the half-open range of addresses that a GPU array spans."""
    start = array.data.ptr
    if array.flags.c_contiguous or not array.size:
        return start, start + array.nbytes
    spans = [stride * (n - 1) for n, stride in zip(array.shape, array.strides, strict=True)]
    low = sum(span for span in spans if span < 0)
    return start + low, start + sum(spans) - low + array.itemsize


def overlap(spans: Iterable[tuple[int, int, bool]]) -> bool:
    """Whether a written range overlaps any other. Each span is (start, end, is_written)."""
    reach = written_reach = 0
    for start, end, is_written in sorted(spans):
        if start < (reach if is_written else written_reach) and start < end:
            return True
        reach = max(reach, end)
        written_reach = max(written_reach, end) if is_written else written_reach
    return False


def array_at(address: int, shape: tuple[int, ...], dtype: numpy.dtype[Any]) -> Any:
    """Wrap memory on the current GPU as a contiguous array. The caller keeps the memory alive."""
    cupy, size = loaded["cupy"], int(numpy.prod(shape)) * dtype.itemsize
    memory = cupy.cuda.UnownedMemory(int(address), size, None, number_in_use())
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

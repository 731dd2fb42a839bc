"""Call NVRTC, CUDA graphs and cuBLAS through CuPy. The program's device must be current."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from catenary._src.base import gpu
from catenary._src.compiler import cache
from catenary._src.compiler.cuda.codegen.parts import THREADS
from catenary._src.compiler.cuda.codegen.products import BlasCall
from catenary._src.compiler.cuda.plan import Launch

#: By default NVRTC contracts a product and a sum into one instruction, which skips a rounding that
#: eager code makes. `a * a - b * b` would then not be 0 for equal `a` and `b`.
_OPTIONS = ("--std=c++17", "--fmad=false", "-w")


def compile_source(source: str, capability: int) -> bytes:
    """Compile CUDA C to a cubin, or to PTX if NVRTC does not know the compute capability.

    `cupy.RawModule` cannot be used, since it always flushes subnormal numbers to zero.
    """
    nvrtc = gpu.load_cupy().cuda.nvrtc
    known = nvrtc.getSupportedArchs()
    older = max((number for number in known if number <= capability), default=None)
    if older is None:
        raise RuntimeError(
            f"this GPU has compute capability {capability / 10}, and the installed CUDA needs "
            f"{min(known) / 10}: install a CuPy for an older CUDA"
        )
    target = f"sm_{capability}" if older == capability else f"compute_{older}"
    program = nvrtc.createProgram(source, "catenary.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*_OPTIONS, f"--gpu-architecture={target}"))
        return nvrtc.getCUBIN(program) if older == capability else nvrtc.getPTX(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC refused a step:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def load(source: str) -> Any:
    """Load `source` as a CUDA module, compiling it unless the disk cache has the code."""
    cuda = gpu.load_cupy().cuda
    capability = int(cuda.Device().compute_capability)
    key = f"NVRTC {cuda.nvrtc.getVersion()} {_OPTIONS} for {capability}\n{source}"
    module = cuda.Module()
    module.load(cache.fetch(key, lambda: compile_source(source, capability)))
    return module


def capture(module: Any, launches: Sequence[tuple[Launch, int]]) -> Callable[[], None]:
    """Return a function that queues the launches on the current stream, as one CUDA graph.

    Each launch is paired with the address of its table. A single launch is queued directly. The
    stream capture contains only launches: no allocation, copy or library call.
    """
    kernels = [module.get_function(launch.name) for launch, _ in launches]

    def queue(stream: Any = None) -> None:
        for kernel, (launch, table) in zip(kernels, launches, strict=True):
            kernel(
                (launch.blocks,), (THREADS,), (numpy.uint64(table),), launch.shared_bytes, stream
            )

    if len(launches) == 1:
        return queue
    stream = gpu.load_cupy().cuda.Stream(non_blocking=True)
    stream.begin_capture()
    try:
        queue(stream)
    finally:
        graph = stream.end_capture()
    return graph.launch


class _Handles(threading.local):
    """This thread's cuBLAS handles, by stream and then by device. They die with their stream."""

    def __init__(self) -> None:
        self.by_stream: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


_handles = _Handles()


def cublas_handle() -> int:
    """Return the current stream's cuBLAS handle, creating it and its workspace on first use.

    cuBLAS is reproducible only if no two streams share a handle, and CuPy's own handle is shared. A
    private handle is also unaffected by settings that other code makes on CuPy's, such as TF32.
    """
    cuda = gpu.loaded["cupy"].cuda
    handles = _handles.by_stream.setdefault(cuda.get_current_stream(), {})
    if (device := gpu.number_in_use()) not in handles:
        handles[device] = cuda.device.Handle(cuda.cublas.create(), cuda.cublas.destroy)
    return handles[device].handle


def multiplication(gemm: BlasCall) -> Callable[[int, int, int], None]:
    """Return a function of the addresses of a, b and c that queues `gemm` on the current stream.

    cuBLAS is column-major and sees each row-major matrix transposed, so the call computes
    `c.T = b.T @ a.T`.
    """
    cuda = gpu.load_cupy().cuda
    cublas, dtype = cuda.cublas, gemm.operands[0].buffer.dtype
    function = cublas.sgemmStridedBatched if dtype.itemsize == 4 else cublas.dgemmStridedBatched
    (*batch, m, k), n = gemm.operands[0].view.shape, gemm.operands[1].view.shape[-1]
    left, right = gemm.matrices
    forms = [cublas.CUBLAS_OP_T if x.is_transposed else cublas.CUBLAS_OP_N for x in (right, left)]
    factors = numpy.array([1, gemm.adds], dtype)
    count = math.prod(batch)

    def multiply(a: int, b: int, c: int) -> None:
        alpha = factors.ctypes.data
        function(
            *(cublas_handle(), *forms, n, m, k, alpha),
            *(b, right.leading, right.batch_stride),
            *(a, left.leading, left.batch_stride),
            *(alpha + dtype.itemsize, c, n, m * n, count),
        )

    return multiply

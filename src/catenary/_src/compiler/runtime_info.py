"""`print_runtime_info`: a description of the installation, for bug reports."""

import os
import platform
from collections.abc import Callable
from typing import TextIO

from catenary._src.base import gpu
from catenary._src.base.version import __version__

__role__ = "impure"  # see `base.provenance.Role`

_REQUIRED = "NumPy", "SciPy", "llvmlite"
_OPTIONAL = "h5py", "matplotlib", "mpi4py", "safetensors", "tensorboardX"


def print_runtime_info(out: TextIO | None = None) -> None:
    """Print the versions, the vector unit, the threads, the cache of native code and the devices.

    Any `CATENARY_` environment variables are listed too. An item that cannot be determined, for
    example because of a bad setting, is printed with its error message.

    Args:
        out: The text stream to print to. The default is standard output.
    """
    lines = {
        "Platform": platform.platform(),
        "Python": platform.python_version(),
        "catenary": __version__,
        **{library: _version(library) or "Not Available" for library in _REQUIRED},
        "Optional": ", ".join(f"{x} {v}" for x in _OPTIONAL if (v := _version(x))) or "none",
        "Vector unit": _answer(_vector_unit),
        "Threads": _answer(_threads),
        "Cache": _answer(_cache),
        "Devices": f"CPU; {_answer(_gpus)}",
    }
    if settings := [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith("CATENARY_")]:
        lines["Settings"] = " ".join(settings)
    print(*[f"{name}: {value}" for name, value in lines.items()], sep="\n", file=out, flush=True)


def _version(library: str) -> str | None:
    from importlib import metadata  # slow to load

    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _answer(question: Callable[[], str]) -> str:
    """Return `question()`, or a description of the error that it raises."""
    try:
        return question()
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        return f"Not Available ({error})"


def _vector_unit() -> str:
    from catenary._src.compiler.cpu.runtime.jit import check_host
    from catenary._src.compiler.cpu.target import current

    check_host()
    target = current()
    names = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX", "sse2": "SSE2", "neon": "NEON"}
    name = next((names[x] for x in names if x in target.enabled), "generic")
    registers = f"{target.registers} registers of {8 * target.vector_bytes} bits"
    return f"{name}, {registers}{', FMA' if target.fma else ''} ({target.cpu})"


def _threads() -> str:
    from catenary._src.compiler.cpu.runtime.pool import thread_count

    return f"{thread_count()} for native code, on {os.cpu_count()} processors"


def _cache() -> str:
    from catenary._src.compiler import cache

    folder = cache.folder()
    if not os.path.isdir(folder):
        return f"{folder} (not made yet)"
    with os.scandir(folder) as entries:
        sizes = [entry.stat().st_size for entry in entries if entry.name.endswith(".catenary")]
    used = f"{sum(sizes) / 2**20:.1f} of {cache.MAX_BYTES // 2**20} MiB"
    return f"{folder} ({len(sizes)} entries, {used})"


def _gpus() -> str:
    if not gpu.is_available():
        reason = "CUDA finds none" if "cupy" in gpu.loaded else "CuPy is missing or fails to load"
        return f"no GPU ({reason})"
    cupy = gpu.load_cupy()
    runtime = cupy.cuda.runtime
    found = map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
    described = [
        f"GPU {number}: {os.fsdecode(card['name'])}, {card['totalGlobalMem'] / 2**30:.0f} GiB"
        for number, card in enumerate(found)
    ]
    return f"{'; '.join(described)} (CuPy {cupy.__version__})"

"""Hands the lower packages the services that they need from higher ones.

No package imports one above it, so `import catenary` calls `connect`. Each service loads on its
first use.
"""

from typing import Any

from catenary._src.autograd.reverse import backward
from catenary._src.base.tracing_hooks import native
from catenary._src.compiler import api
from catenary._src.functions.nn import recurrent


def _compile_kernel(*args: Any) -> native.Code:
    return api.EagerKernel(*args)  # this loads LLVM


def _correct_kinks(functions: Any) -> None:
    from catenary._src.transforms.kinks.splicing import add_corrections

    add_corrections(functions)


def _scan(*args: Any) -> Any:
    from catenary._src.transforms.loops.control_flow import scan_leaves

    return scan_leaves(*args)


def connect() -> None:
    """Register the compiler of eager kernels, the corrections at kinks, and the RNNs' loop."""
    native.set_compiler(_compile_kernel)
    backward.set_kink_corrector(_correct_kinks)
    recurrent.set_scan(_scan)

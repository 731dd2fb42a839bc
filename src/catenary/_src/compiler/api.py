"""The compiler's interface: the only module of this package that outside code imports.

The names at the top are light, and `import catenary` loads them. The others load on first use, so
that eager programs never load the tracer or LLVM.
"""

# ruff: noqa: F401
# mypy: implicit-reexport

import importlib
from typing import TYPE_CHECKING, Any

from catenary._src.compiler.alignment import aligned_memory
from catenary._src.compiler.capture.opaque.decorator import opaque
from catenary._src.compiler.capture.step import (
    CompiledStep,
    compile,
    compiling_separately,
    inlining,
)
from catenary._src.compiler.errors import (
    NATIVE_FAILURES,
    TRACING_FAILURES,
    CompileError,
    CompileWarning,
    describe_failure,
)
from catenary._src.compiler.profiling import profile
from catenary._src.compiler.runtime_info import print_runtime_info

#: The names that load on first use, by the module that defines them.
_LAZY = {
    "capture.discovery.proxy": ["container_behind"],
    "capture.function_state": [
        "Assignments",
        "FunctionState",
        "invalidate",
        "own_generators",
        "refusing_assignments",
    ],
    "capture.saved_shapes": ["SavedShapes"],
    "capture.untracked": ["Untracked"],
    "kernel": ["EagerKernel"],
    "per_example.batch": ["Batch"],
    "per_example.capture.tripwires": ["PrivateDataRead"],
    "per_example.job": ["ExampleResult", "IsolationPolicy", "Job"],
    "per_example.results": ["ClippedSums"],
    "per_example.rounding": ["sensitivity"],
    "per_example.runner": ["PerExample"],
    "trace.subtrace.eager": ["shared_draws_error"],
    "trace.subtrace.loops": ["LoopTrace", "is_tracing_step", "varies"],
    "trace.subtrace.subtrace": ["NotVectorisable", "Subtrace"],
    "trace.tracer": ["Tracer"],
}

if TYPE_CHECKING:  # the same names again, for type checkers
    from catenary._src.compiler.capture.discovery.proxy import container_behind
    from catenary._src.compiler.capture.function_state import (
        Assignments,
        FunctionState,
        invalidate,
        own_generators,
        refusing_assignments,
    )
    from catenary._src.compiler.capture.saved_shapes import SavedShapes
    from catenary._src.compiler.capture.untracked import Untracked
    from catenary._src.compiler.kernel import EagerKernel
    from catenary._src.compiler.per_example.batch import Batch
    from catenary._src.compiler.per_example.capture.tripwires import PrivateDataRead
    from catenary._src.compiler.per_example.job import ExampleResult, IsolationPolicy, Job
    from catenary._src.compiler.per_example.results import ClippedSums
    from catenary._src.compiler.per_example.rounding import sensitivity
    from catenary._src.compiler.per_example.runner import PerExample
    from catenary._src.compiler.trace.subtrace.eager import shared_draws_error
    from catenary._src.compiler.trace.subtrace.loops import LoopTrace, is_tracing_step, varies
    from catenary._src.compiler.trace.subtrace.subtrace import NotVectorisable, Subtrace
    from catenary._src.compiler.trace.tracer import Tracer
else:

    def __getattr__(name: str) -> Any:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(f"{__package__}.{module}"), name)
        raise AttributeError(f"the compiler's interface has no {name!r}")

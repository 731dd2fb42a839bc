"""Convert the cycle counts of a timed program into the rows of a profile."""

import math
from collections.abc import Iterator

import numpy

from catenary._src.base.arrays import Array, Shape
from catenary._src.base.user_frames import Line
from catenary._src.compiler.cpu.gemm.products import Gemm
from catenary._src.compiler.cpu.plan import CpuPlan, PlannedRepeat
from catenary._src.compiler.cpu.runtime.pool import MAX_THREADS
from catenary._src.compiler.cpu.winograd.convolutions import ArrayRole, Convolution
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.profiling import KernelTime
from catenary._src.compiler.schedule.kernels import Callback, FusedLoop, Gate, Kernel, Repeat


class Clocks:
    """The cycle counters of one program in one profile.

    Attributes:
        ticks: A row for each worker, with a column for each kernel and a last one for the whole
            step. See `codegen.module.module_text`.
        seconds: The total wall time of the `calls`, which calibrates the ticks.
    """

    def __init__(self, graph: Graph, plan: CpuPlan) -> None:
        self.graph, self.kernels, self.runs = graph, plan.kernels, _runs(plan, 1)
        self.ticks: Array = numpy.zeros((MAX_THREADS, len(self.kernels) + 1), numpy.int64)
        self.seconds, self.calls = 0.0, 0

    def rows(self) -> Iterator[KernelTime]:
        *per_kernel, whole = self.ticks.sum(axis=0).tolist()
        lines = _lines(self.graph)
        for kernel, ticks in zip(self.kernels, per_kernel, strict=True):
            if not isinstance(kernel, Gate | Repeat):
                line, seconds = str(lines.get(kernel.node, "")), self.seconds * ticks / (whole or 1)
                work = self.calls * self.runs[kernel] * _operations(kernel)
                yield KernelTime(_describe(kernel), line, self.calls, seconds, work)


def _runs(plan: CpuPlan, count: int) -> dict[Kernel, int]:
    """How often each kernel runs in `count` runs of `plan`; 0 if only the data can tell."""
    runs = {kernel: count for stage in plan.stages for kernel in stage.kernels}
    for kernel in list(runs):
        if isinstance(kernel, PlannedRepeat) and kernel.node is not None:
            is_full = kernel.node.inputs[0].uniform_value == kernel.loop.length
            is_known = is_full and kernel.loop.condition is None
            runs |= _runs(kernel.body, count * kernel.loop.length * is_known)
    return runs


def _describe(kernel: Kernel) -> str:
    match kernel:
        case Gemm():
            batch, *lengths = kernel.dimensions
            return f"product {_dimensions(tuple(lengths))}" + f", {batch} times" * (batch > 1)
        case Convolution(form=form):
            sizes = math.prod(form.shape[: 1 + len(form.counts)]), *form.shape[-2:]
            sought = (
                "" if form.sought is ArrayRole.RESULT else f", for the {form.sought.name.lower()}"
            )
            return f"winograd {_dimensions(sizes)} by {_dimensions(form.taps)}{sought}"
        case FusedLoop():
            names = dict.fromkeys(step.op.value for step in kernel.body if step.operands)
            verb = "reduce" if kernel.reduces else "map" if names else "copy"
            more = ["..."] * (len(names) > 4)
            return " ".join([verb, _dimensions(kernel.shape), *list(names)[:4], *more])
        case Callback():
            return f"call {kernel.call}"
    return f"{type(kernel).__name__.lower()} {_dimensions(kernel.writes[0].view.shape)}"


def _operations(kernel: Kernel) -> int:
    """Count floating-point operations: two for a multiply-add, and one for any other function."""
    if isinstance(kernel, Gemm):
        return 2 * math.prod(kernel.shape)
    if isinstance(kernel, Convolution):  # count the direct sum, so that rates are comparable
        return 2 * math.prod(kernel.form.shape)
    if not isinstance(kernel, FusedLoop):
        return 0
    steps = [x for x in kernel.body if x.operands and x.op is not Op.CAST and x.dtype.kind == "f"]
    return kernel.writes[0].view.size * (len(steps) + (kernel.combine is not None))


def _dimensions(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "1"


def _lines(graph: Graph) -> dict[Node | None, Line]:
    """Map nodes to the user's source lines.

    A node that a pass created inherits the line of its last operand that has one.
    """
    lines: dict[Node | None, Line] = {}
    for node in graph.nodes():
        if node.op is Op.LOOP:
            lines |= _lines(node.detail.body)
        known = [graph.lines.get(node), *(lines.get(x) for x in reversed(node.inputs) if x.inputs)]
        if (line := next(filter(None, known), None)) is not None:
            lines[node] = line
    return lines

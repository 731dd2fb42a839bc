"""The traced forms of `scan`, `while_loop` and `cond`, which run the body once, on placeholders."""

from collections.abc import Callable, Sequence
from typing import Any

import optree

from catenary._src.autograd.internals import raw_array
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array
from catenary._src.base.modes import modes
from catenary._src.compiler.api import LoopTrace, Tracer, refusing_assignments
from catenary._src.reporting.reporter import Report, collecting, report
from catenary._src.transforms.loops.nodes import LoopBuilder
from catenary._src.transforms.repeated import RowInput

#: Maps the carries and one row of each sequence to the next carries and the rows to stack.
Step = Callable[[Sequence[Variable], Sequence[Variable]], tuple[list[Variable], list[Variable]]]

#: A while loop gets no more address space than this. A call that needs more fails its check.
_MOST_STACK_BYTES = 1 << 42
#: Under `vmap`, the largest `max_steps` for which a weight's gradient is one product over time.
#: Beyond it, summing the gradients of the steps taken is cheaper.
_MOST_FACTORED_STEPS = 64


def scan(
    step: Step,
    functions: Any,
    carries: Sequence[Variable],
    sequences: Sequence[Variable],
    length: int,
    reverse: bool,
    trips: Array | None = None,
    saves_memory: bool = False,
    accepts: Callable[[int, int], bool] = lambda stacks, saved_bytes: True,
) -> tuple[list[Variable], list[Variable]] | None:
    """Trace a scan, and return the final carries and the stacks.

    Args:
        functions: The user's functions that `step` calls, whose state must not change.
        trips: The number of rows to visit, if that is known only at run time.
        saves_memory: Whether derivatives compute each iteration again from its carries, and sum the
            gradients of weights as they go.
        accepts: Takes the number of stacks and `LoopTrace.saved_bytes`, once the body has been
            traced. If it returns false, no loop is built, and the result is None.
    """
    is_sequential = saves_memory or trips is not None
    subtrace = LoopTrace(length, "scan", is_sequential, trips, factors_sums=not saves_memory)
    with subtrace.entered():
        rows = [RowInput(subtrace)(x) for x in sequences]
        builder, _, ends, ys, reports = _trace_body(
            subtrace, step, functions, carries, rows, reverse
        )
        saved_bytes = subtrace.saved_bytes([raw_array(y) for y in [*ends, *ys] if y.requires_grad])
        if not accepts(len(ys), saved_bytes):
            subtrace.discard_body()
            return None
        if reports and trips is not None:
            subtrace.refuse("reports a value")
        nests: Any = [values for values, _ in reports]
        leaves: list[Any] = optree.tree_leaves(nests)
        traced = {i: x for i, x in enumerate(leaves) if type(x) is Tracer or type(x) is Variable}
        reported = [x if type(x) is Variable else Variable(x[...]) for x in traced.values()]
        builder.close(ends, [(y, True) for y in [*ys, *reported]])
    finals, stacks = builder.outside()
    for (i, x), stack in zip(traced.items(), stacks[len(ys) :], strict=True):
        last = stack[0 if reverse else -1]  # each report replaces the one before it
        leaves[i] = last if type(x) is Variable else raw_array(last)
    nests = optree.tree_structure(nests).unflatten(leaves)
    for values, (_, observer) in zip(nests, reports, strict=True):
        report(values, observer)
    return finals, stacks[: len(ys)]


def while_loop(
    step: Step, functions: Any, carries: Sequence[Variable], max_steps: int
) -> list[Variable]:
    """Trace a loop that ends once its first carry is false, and return the final carries."""
    size = sum(raw_array(x).nbytes for x in carries)
    max_steps = min(max_steps, _MOST_STACK_BYTES // size)
    # A product over `max_steps` rows is worth its cost only if it spares per-example gradients.
    is_mapped = not isinstance(modes.vmap_scope, LoopTrace | None)
    factors_sums = modes.is_single_example or (is_mapped and max_steps <= _MOST_FACTORED_STEPS)
    subtrace = LoopTrace(max_steps, "while_loop", is_sequential=True, factors_sums=factors_sums)
    with subtrace.entered():
        builder, starts, ends, _, reports = _trace_body(
            subtrace, step, functions, carries, [], False
        )
        if reports:
            subtrace.refuse("reports a value")
        builder.close(ends, [], condition=starts[0])
    return builder.outside()[0]


def branch(step: Step, functions: Any, is_taken: Variable) -> list[Variable]:
    """Trace a loop of one iteration or none. Its results are zeros unless `is_taken`."""
    trips = raw_array(is_taken)
    subtrace = LoopTrace(1, "cond", is_sequential=True, trips=trips, factors_sums=True)
    with subtrace.entered():
        builder, _, _, ys, reports = _trace_body(subtrace, step, functions, [], [], False)
        if reports:
            subtrace.refuse("reports a value")
        builder.close([], [(y, True) for y in ys])
    return [y.reshape(y.shape[1:]) for y in builder.outside()[1]]


def _trace_body(
    subtrace: LoopTrace,
    step: Step,
    functions: Any,
    carries: Sequence[Variable],
    rows: Sequence[Variable],
    reverse: bool,
) -> tuple[LoopBuilder, list[Variable], list[Variable], list[Variable], list[Report]]:
    """Run `step` on placeholders.

    A carry that starts as a constant may need a gradient after one iteration. The body is then
    traced again, since constants and other Variables follow different rules for dtypes.

    Returns:
        The builder, the carries before and after the iteration, the rows to stack, and the reports.
    """
    needs_grad = [x.requires_grad for x in carries]
    while True:
        builder = LoopBuilder(subtrace, reverse)
        starts = list(map(builder.carry, carries, needs_grad))
        with refusing_assignments(subtrace, functions), collecting() as reports:
            ends, ys = step(starts, rows)
        wider = [flag or y.requires_grad for flag, y in zip(needs_grad, ends, strict=True)]
        if wider == needs_grad:
            return builder, starts, ends, ys, reports
        needs_grad = wider
        subtrace.discard_body()

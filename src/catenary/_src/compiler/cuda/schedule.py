"""Schedule kernels into levels. Work within a level is independent, and levels run in order.

Launch overhead dominates a small step, so all the parts of a level become one launch.
"""

import collections
from typing import TypeAlias

from catenary._src.compiler.cuda.codegen import indexing
from catenary._src.compiler.cuda.codegen.loops import lower_loop
from catenary._src.compiler.cuda.codegen.parts import Part
from catenary._src.compiler.cuda.codegen.products import BlasCall, lower_products
from catenary._src.compiler.ir.build import BOOL
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.schedule.kernels import (
    Access,
    Callback,
    FusedLoop,
    Gate,
    Instruction,
    Kernel,
    PrefixScan,
    Product,
    Repeat,
    Scatter,
    Take,
    in_dependency_order,
)

Work: TypeAlias = Part | BlasCall | Callback | Repeat


def operands_of(work: Work) -> tuple[Access, ...]:
    return (*work.reads, *work.writes) if isinstance(work, Kernel) else work.operands


def levels_of(kernels: list[Kernel], checks_passed: Access | None) -> list[list[Work]]:
    """Lower `kernels` to parts, cuBLAS calls, callbacks and loops, and group them into levels.

    A kernel starts as early as possible, except that a kernel with no dependencies starts as late
    as possible. Writes to inputs follow the last cuBLAS call, callback or loop. Those writes are
    then all in one CUDA graph, so a step that fails midway has changed nothing.

    Args:
        kernels: The result of `fuse`. Their `after` lists are modified.
        checks_passed: Where the `Gate` stores its result, or None if there are no checks.
    """
    sums = _join_terms(kernels)
    kernels = in_dependency_order([k for k in kernels if k in sums or not isinstance(k, Product)])
    phases: dict[Kernel, list[list[Work]]] = {}
    starts: dict[Kernel, int] = {}
    needed: dict[Kernel, int] = {}
    for kernel in kernels:
        if kernel in sums:
            phases[kernel] = [[*phase] for phase in lower_products(sums[kernel])]
        else:
            phases[kernel] = [[work] for work in _lower(kernel, checks_passed)]
        starts[kernel] = max((starts[k] + len(phases[k]) for k in kernel.after), default=0)
        for other in kernel.after:
            needed[other] = min(starts[kernel], needed.get(other, starts[kernel]))
    levels: dict[int, list[Work]] = collections.defaultdict(list)
    last_call = -1
    for kernel in sorted(kernels, key=_is_commit):  # nothing depends on a commit
        start = starts[kernel]
        if _is_commit(kernel):
            start = max(start, last_call + 1)
        elif not kernel.after and kernel in needed:
            start = needed[kernel] - len(phases[kernel])
        for level, phase in enumerate(phases[kernel], start):
            levels[level] += phase
            if not all(isinstance(work, Part) for work in phase):
                last_call = max(last_call, level)
    return [levels[level] for level in sorted(levels)]


def _is_commit(kernel: Kernel) -> bool:
    """Whether `kernel` writes to one of the step's inputs."""
    return any(access.buffer.source is not None for access in kernel.writes)


def _join_terms(kernels: list[Kernel]) -> dict[Kernel, list[Product]]:
    """Group the products by destination, and move each group's dependencies to its first term.

    Returns:
        A map from each group's first term to all its terms.
    """
    sums = collections.defaultdict(list)
    for kernel in kernels:
        if isinstance(kernel, Product):
            sums[kernel.writes[0]].append(kernel)
    first: dict[Kernel, Kernel] = {term: terms[0] for terms in sums.values() for term in terms}
    for terms in sums.values():
        terms[0].after = [other for term in terms for other in term.after]
    for kernel in kernels:
        kernel.after = list(dict.fromkeys(first.get(other, other) for other in kernel.after))
    return {terms[0]: terms for terms in sums.values()}


def _lower(kernel: Kernel, checks_passed: Access | None) -> list[Part] | list[Callback | Repeat]:
    match kernel:
        case FusedLoop():
            is_commit = _is_commit(kernel)
            assert not (is_commit and kernel.combine), "only a plain store has a gate"
            return lower_loop(kernel, checks_passed if is_commit else None)
        case Take():
            return indexing.lower_take(kernel)
        case Scatter():
            return indexing.lower_scatter(kernel)
        case PrefixScan():
            return indexing.lower_scan(kernel)
        case Gate():
            return (
                []
                if checks_passed is None
                else lower_loop(_conjunction(kernel.reads, checks_passed))
            )
        case Callback() | Repeat():
            return [kernel]
    raise TypeError(f"there is no CUDA code for a {type(kernel).__name__}")


def _conjunction(checks: list[Access], checks_passed: Access) -> FusedLoop:
    body = [Instruction(Op.INPUT, BOOL, detail=0)]
    for number in range(1, len(checks)):
        body.append(Instruction(Op.INPUT, BOOL, detail=number))
        body.append(Instruction(Op.BITWISE_AND, BOOL, (len(body) - 2, len(body) - 1)))
    return FusedLoop(
        reads=checks, writes=[checks_passed], shape=(), body=tuple(body), results=(len(body) - 1,)
    )

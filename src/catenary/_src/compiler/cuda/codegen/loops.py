"""Generate CUDA C for a `FusedLoop`: elementwise work, a reduction, or adds into windows.

No two threads write to one address, so there are no atomics, and each sum has a fixed order.
"""

import collections

from catenary._src.compiler.cuda.codegen import parts
from catenary._src.compiler.cuda.codegen.expressions import c_type, expression, identity, statements
from catenary._src.compiler.cuda.codegen.parts import (
    THREADS,
    IndexAxis,
    Part,
    count,
    named,
    pieces,
    unravel,
)
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.schedule.kernels import Access, Buffer, FusedLoop, copy

#: The side of the square tile that one thread block takes in a transpose.
TILE = 16
WARP = 32
#: Bounds on the terms per thread in a reduction: the fewest that justify a thread, and the most
#: that keep the rounding error small.
FEWEST_TERMS, MOST_TERMS = 8, 1024


def lower_loop(loop: FusedLoop, gate: Access | None = None) -> list[Part]:
    """Lower `loop` to parts that run in order. A false `gate` skips an elementwise loop."""
    if loop.reduces:
        return _reduction(loop)
    if loop.combine is not None and loop.writes[0].view.may_overlap:
        return [_overlapping(loop)]
    return [_elementwise(loop, gate)]


def _body(loop: FusedLoop, indices: dict[str, IndexAxis]) -> list[str]:
    def read(k: int) -> str:
        place = parts.offset(indices, k)
        return f"p{k} + {place}" if loop.reads[k].buffer.is_counter else f"p{k}[{place}]"

    return statements(loop.body, read)


def _combined(loop: FusedLoop, total: str, value: str) -> str:
    """Return the C statement that accumulates `value` into `total`, or assigns it."""
    if loop.combine is not None:
        value = expression(loop.combine, [total, value], loop.writes[0].buffer.dtype)
    return f"{total} = {value};"


def _elementwise(loop: FusedLoop, gate: Access | None) -> Part:
    """Build a part with one thread per element, ordered so that the writes coalesce."""
    operands, first = loop.accesses, len(loop.reads)
    indices, inside = _tiled(parts.in_memory_order(parts.axes_of(loop.shape, operands), first))
    total = count(indices.values())
    lines = [f"if (position >= {total}) return;", *unravel("position", indices)]
    lines += [f"if (!({condition})) return;" for condition in inside]
    if gate is not None:
        lines.append(f"if (!*p{len(operands)}) return;")
        operands.append(gate)
    lines += _body(loop, indices)
    for k, result in enumerate(loop.results, first):
        lines.append(_combined(loop, f"p{k}[{parts.offset(indices, k)}]", f"v{result}"))
    return parts.part(operands, lines, pieces(total, THREADS))


def _tiled(axes: list[IndexAxis]) -> tuple[dict[str, IndexAxis], list[str]]:
    """Return the named loop indices, and the C conditions that exclude padding.

    If an operand is contiguous along an axis other than the last, each thread block takes a square
    tile of the two axes. Both the reads and the writes then use whole memory sectors.
    """
    votes = collections.Counter(
        i
        for i, axis in enumerate(axes[:-1])
        for across, along in zip(axis.strides, axes[-1].strides, strict=True)
        if abs(across) == 1 and abs(along) > 1 and min(axis.length, axes[-1].length) > TILE // 2
    )
    if not votes:
        return named("i", axes), []
    ((other, _),) = votes.most_common(1)
    square = {"row": axes[other], "column": axes[-1]}
    indices, inside = named("i", axes[:other] + axes[other + 1 : -1]), []
    for name, (length, strides) in square.items():
        indices[f"{name}s"] = IndexAxis(pieces(length, TILE), tuple(TILE * s for s in strides))
        inside += [f"{name}s * {TILE} + {name} < {length}"] * bool(length % TILE)
    return indices | {name: IndexAxis(TILE, axis.strides) for name, axis in square.items()}, inside


def _reduction(loop: FusedLoop) -> list[Part]:
    """Lower a reduction. Several threads (lanes) share a result, and combine in shared memory.

    If that gives too few blocks, or too many terms per thread, the terms are split into runs, and a
    further reduction combines the partial results.
    """
    operands, last = loop.accesses, len(loop.reads)
    target, axes = loop.writes[0], parts.axes_of(loop.shape, operands)
    largest = max(range(last), key=lambda k: count(a for a in axes if a.strides[k]), default=last)
    kept = parts.in_memory_order((a for a in axes if a.strides[last]), largest)
    summed = parts.in_memory_order((a for a in axes if not a.strides[last]), largest)
    results, terms = count(kept), count(summed)

    # To coalesce loads, neighbouring threads step along the summed axes or the kept axes, whichever
    # have the smaller stride in the largest operand.
    steps = [
        abs(side[-1].strides[largest]) or float("inf") if side else 2**63 for side in (summed, kept)
    ]
    lanes_first = steps[0] < steps[1]
    if lanes_first:
        wanted = max(min(terms, WARP), pieces(terms, FEWEST_TERMS))
        lanes = min(parts.power_of_two(wanted), THREADS)
    else:
        room = THREADS // min(parts.power_of_two(results), WARP)
        lanes = min(parts.power_of_two(pieces(terms, FEWEST_TERMS)), room)
    places = THREADS // lanes
    groups, each = pieces(results, places), pieces(terms, lanes)
    runs = min(parts.ENOUGH_BLOCKS // groups, each // FEWEST_TERMS)
    run = lanes * pieces(
        each, max(runs if each > 4 * FEWEST_TERMS else 1, pieces(each, MOST_TERMS))
    )
    runs = pieces(terms, run)

    dtype, outer, inner = target.buffer.dtype, named("i", kept), named("j", summed)
    assert loop.combine is not None
    lane, place = f"thread % {lanes}", f"thread / {lanes}"
    if not lanes_first:
        lane, place = f"thread / {places}", f"thread % {places}"
    lines = [
        f"const I lane = {lane}, result = (I)(block % {groups}) * {places} + {place};",
        f"const I run = block / {groups}, end = smaller<I>((run + 1) * {run}, {terms});",
        *unravel("result", outer),
        f"{c_type(dtype)} total = {identity(loop.combine, dtype)};",
        f"if (result < {results})",
        f"for (I term = run * {run} + lane; term < end; term += {lanes}) {{",
        *unravel("term", inner),
        *_body(loop, outer | inner),
        _combined(loop, "total", f"v{loop.results[0]}"),
        "}",
    ]
    if lanes > 1:
        apart = 1 if lanes_first else places
        lines += [
            f"{c_type(dtype)}* const totals = ({c_type(dtype)}*)shared_memory;",
            f"for (I half = {lanes // 2}; half > 0; half /= 2) {{",
            "if (lane >= half && lane < 2 * half) totals[thread] = total;",
            "__syncthreads();",
            "if (lane < half) {",
            f"const {c_type(dtype)} other = totals[thread + half * {apart}];",
            _combined(loop, "total", "other"),
            "}",
            "}",
        ]
    then: list[Part] = []
    address = parts.offset(outer, last)
    if runs > 1:
        shape = (runs, *(axis.length for axis in kept))
        operands[last] = Access(Buffer(runs * results, dtype), View.dense(shape))
        view = View.of(shape, [0, *(axis.strides[last] for axis in kept)], target.view.offset)
        then = _reduction(copy(operands[last], Access(target.buffer, view), loop.combine, True))
        address = f"run * {results} + result"
    lines.append(f"if (lane == 0 && result < {results}) p{last}[{address}] = total;")
    shared_bytes = THREADS * dtype.itemsize * (lanes > 1)
    return [parts.part(operands, lines, groups * runs, shared_bytes), *then]


def _overlapping(loop: FusedLoop) -> Part:
    """Accumulate into an overlapping view without atomics: one thread gathers for each address.

    The thread loops over some axes (a convolution's taps). Along the other axes no two elements
    share an address, so dividing the remaining offset by their strides gives their indices.
    """
    operands, last = loop.accesses, len(loop.reads)
    apart: list[IndexAxis] = []
    tried: list[IndexAxis] = []
    for axis in sorted(parts.axes_of(loop.shape, operands), key=lambda axis: -axis.length):
        both = [*apart, axis]
        view = View.of([a.length for a in both], [a.strides[last] for a in both])
        (tried if view.may_overlap else apart).append(axis)
    solved, taps = named("i", parts.in_memory_order(apart, last)), named("j", tried)
    target = loop.writes[0]
    low, high = (bound - target.view.offset for bound in target.view.bounds())
    start = sum(min(0, (length - 1) * strides[last]) for length, strides in solved.values())
    lines = [
        f"if (position > {high - low}) return;",
        f"const I address = position + {low};",
        f"{c_type(target.buffer.dtype)} total = p{last}[address];",
        f"for (I tap = 0; tap < {count(tried)}; ++tap) {{",
        *unravel("tap", taps),
        f"I rest = address - ({parts.offset(taps, last)}) + {-start};",
        "if (rest < 0) continue;",
    ]
    for name, (length, strides) in solved.items():
        digit = f"(I)((U)rest / {abs(strides[last])})"
        lines += [
            f"if ({digit} >= {length}) continue;",
            f"const I {name} = {f'{length - 1} - ' * (strides[last] < 0)}{digit};",
            f"rest = (U)rest % {abs(strides[last])};",
        ]
    lines += [
        "if (rest != 0) continue;",
        *_body(loop, solved | taps),
        _combined(loop, "total", f"v{loop.results[0]}"),
        "}",
        f"p{last}[address] = total;",
    ]
    return parts.part(operands, lines, pieces(high - low + 1, THREADS))

"""The forms of a scan: a Python loop or a traced one, whole or in chunks, of any length."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

from catenary._src.autograd.internals import raw_array
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.base.arrays import Array, force_array, get_array_module
from catenary._src.base.config import config
from catenary._src.base.modes import modes
from catenary._src.base.tracing_hooks import tracing
from catenary._src.compiler.api import is_tracing_step, varies
from catenary._src.functions.array.joining import concat, separate, stack
from catenary._src.functions.forget import forget
from catenary._src.transforms.loops import traced
from catenary._src.transforms.vmap.runner import over_rows

Variables = Sequence[Variable]
#: The final carries, and the stacks.
Results = tuple[list[Variable], list[Variable]]

#: A traced scan that would save more bytes than this for its derivatives gets checkpoints.
CHECKPOINT_BYTES = 1 << 27
#: A scan with no `xs` and a run-time length reserves this many bytes for its stacked carries,
#: within these bounds on the iterations. Memory that no iteration reaches is never touched.
_CAPACITY_BYTES, _LEAST_CAPACITY, _MOST_CAPACITY = 1 << 26, 1 << 10, 1 << 16


@dataclasses.dataclass(frozen=True)
class Scan:
    """A scan over flat lists of Variables.

    Attributes:
        body: The user's function that `step` calls.
        checkpoint: Whether to split the scan into chunks, and save only the carries between them.
    """

    step: traced.Step
    body: Any
    reverse: bool
    checkpoint: bool

    def run(self, carries: Variables, sequences: Variables, length: Any) -> Results:
        """Visit the first `length` rows. That is an int or a 0-d array, and may be traced."""
        if sequences and varies(length):
            return self._whole(carries, sequences, len(sequences[0]), length)
        is_live = varies(length) or (is_tracing_step() and isinstance(length, tracing.Traced))
        if is_live and not sequences and (results := self._open_ended(carries, length)):
            return results
        count = operator.index(length)
        unvisited = len(sequences[0]) - count if sequences else 0
        if not unvisited:
            return self._whole(carries, sequences, count, None)
        carries, ys = self._whole(carries, [x[:count] for x in sequences], count, None)
        zeros = [wrap(y.xp.zeros((unvisited, *y.shape[1:]), y.dtype)) for y in ys]
        return carries, [concat(pair, 0) for pair in zip(ys, zeros, strict=True)]

    def _open_ended(self, carries: Variables, length: Any) -> Results | None:
        """Trace one loop for any length. Return None if it is too long, or the body has a `y`."""
        capacity = _LEAST_CAPACITY
        if _is_outermost():
            size = max(sum(raw_array(x).nbytes for x in carries), 1)
            capacity = min(max(_CAPACITY_BYTES // size, capacity), _MOST_CAPACITY)
        if not varies(length):  # a host scalar, on whose comparisons the trace is guarded
            while length > capacity:
                capacity *= 16
            length = modes.trace.namespace.asarray(length)  # type: ignore[union-attr]
        elif not tracing.expect(length <= capacity):
            return None
        stacks: list[int] = []

        def accepts(count: int, _: int) -> bool:
            stacks.append(count)
            return not (count or self.checkpoint)

        results = self.one_loop(carries, [], capacity, length, saves_memory=True, accepts=accepts)
        return results or (None if stacks[0] else self._in_chunks(carries, [], capacity, length))

    def _whole(
        self, carries: Variables, sequences: Variables, length: int, trips: Array | None
    ) -> Results:
        if not length:  # only the shapes of the stacks are needed
            rows = [*sequences, wrap(force_array([]))]
            return list(carries), over_rows(lambda row: self.step(carries, row[:-1])[1], rows)
        limit = CHECKPOINT_BYTES if _is_outermost() and config.enable_backprop else math.inf
        results = None
        if not self.checkpoint:
            results = self.one_loop(
                carries, sequences, length, trips, accepts=lambda _, size: size <= limit
            )
        return results or self._in_chunks(carries, sequences, length, trips)

    def one_loop(
        self,
        carries: Variables,
        sequences: Variables,
        length: int,
        trips: Array | None,
        **options: Any,
    ) -> Any:
        """Make one loop, with the `options` and the result of `traced.scan`."""
        if trips is not None or is_tracing_step():
            arguments = carries, sequences, length, self.reverse, trips
            return traced.scan(self.step, self.body, *arguments, **options)
        rows = list(zip(*map(separate, sequences), strict=True)) or [()] * length
        results, order = [], -1 if self.reverse else 1
        for row in rows[::order]:
            carries, ys = self.step(carries, row)
            results.append(ys)
        return list(carries), [stack(column[::order]) for column in zip(*results, strict=True)]

    def _in_chunks(
        self, carries: Variables, sequences: Variables, length: int, trips: Array | None
    ) -> Results:
        """Loop over chunks of about `sqrt(length)` rows, and over the rows that are left."""
        size, count = math.isqrt(length), len(carries)
        chunks, rest = divmod(length, size)
        end = length - rest
        folded = [x[:end].reshape(chunks, size, *x.shape[1:]) for x in sequences]
        outer_trips = last_trips = None
        if trips is not None:  # a loop clamps its trips, so each gets the rows left at its start
            left = trips - get_array_module(trips).arange(0, end + 1, size)
            folded.append(wrap(left[:-1]))
            outer_trips, last_trips = (left[0] + size - 1) // size, left[-1]

        def chunk(*leaves: Variable) -> tuple[Variable, ...]:
            own_trips = None if trips is None else raw_array(leaves[-1])
            ends, ys = self.one_loop(
                leaves[:count], leaves[count:][: len(sequences)], size, own_trips
            )
            return *ends, *ys

        def outer_step(carries: Variables, rows: Variables) -> Results:
            is_traced = trips is not None or is_tracing_step()  # a traced loop needs no `forget`
            results = chunk(*carries, *rows) if is_traced else forget(chunk, *carries, *rows)
            leaves = list(results) if isinstance(results, tuple) else [results]
            return leaves[:count], leaves[count:]

        def over_chunks(carries: Variables) -> Results:
            outer = dataclasses.replace(self, step=outer_step)
            ends, ys = outer.one_loop(carries, folded, chunks, outer_trips, saves_memory=True)
            return ends, [y.reshape(end, *y.shape[2:]) for y in ys]

        def over_rest(carries: Variables) -> Results:
            return self.one_loop(carries, [x[end:] for x in sequences], rest, last_trips)

        if not rest:
            return over_chunks(carries)
        if self.reverse:
            carries, late = over_rest(carries)
            carries, early = over_chunks(carries)
        else:
            carries, early = over_chunks(carries)
            carries, late = over_rest(carries)
        return carries, [concat(pair, 0) for pair in zip(early, late, strict=True)]


def _is_outermost() -> bool:
    """Whether a scan runs once: not for each example, or for each iteration of another loop."""
    return modes.vmap_scope is None and not modes.is_single_example

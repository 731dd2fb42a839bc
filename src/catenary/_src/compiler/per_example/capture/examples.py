"""Running a function on each example of a batch: natively if possible, or in an eager loop."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.modes import modes
from catenary._src.base.provenance import picklable
from catenary._src.base.random import bits
from catenary._src.base.tracing_hooks import native
from catenary._src.base.user_frames import user_line
from catenary._src.compiler.capture.step import inlining
from catenary._src.compiler.per_example.capture.isolation import Isolation
from catenary._src.compiler.per_example.capture.tripwires import IsPrivate
from catenary._src.compiler.per_example.passes.clip import ExamplePlan

#: The row of each example that native code left out, and the random keys that were drawn for it.
Leftovers = list[tuple[int, list[int]]]
Drawing = Callable[[Sequence[Any]], contextlib.AbstractContextManager[None]]


class Outcome(NamedTuple):
    """The function's result for one example. The labels are the same for every example."""

    gradients: list[Array]
    scalars: list[Array]
    labels: list[Any]


class Batch(Protocol):
    """Arrays, or else lists, with a row for each example."""

    size: int
    columns: list[Any]

    def example(self, row: int) -> tuple[tuple[Any, ...], dict[str, Any], list[Any]]:
        """The function's arguments for one example, and the columns among them."""

    def blank(
        self, missing: int | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any], list[Any]]:
        """Like `example`, but filled with zeros, and with NaN in column number `missing`."""


class Secrecy(NamedTuple):
    """The policy that keeps each example's data from affecting other examples.

    Attributes:
        is_private: A predicate for the values that the function must not read.
        drawing: Makes the context in which random numbers are secret. It is set only if the results
            get noise, and then no side effect of an example may outlast that example.
        permutation: Maps `n` to a permutation of `range(n)`, which is secret if the results get
            noise.
    """

    is_private: IsPrivate = lambda place, value: False
    drawing: Drawing | None = None
    permutation: Callable[[int], Array] = numpy.arange

    @property
    def is_strict(self) -> bool:
        return self.drawing is not None

    def draws(self, generators: Sequence[Any] = ()) -> contextlib.AbstractContextManager[None]:
        """The context for drawing random numbers, from the global generators or `generators`."""
        return contextlib.nullcontext() if self.drawing is None else self.drawing(generators)


class Chunk(NamedTuple):
    """A plan's results for the examples in `rows`. `found` counts the valid examples."""

    rows: Array
    found: int
    results: list[Array]
    labels: list[Any]


class Job(NamedTuple):
    """A request to run `function` on each example of `batch`.

    Attributes:
        plan: What native code computes from the function's outcome.
        take_chunk: Receives the plan's results for each chunk that ran natively.
        take_one: Receives the row and the outcome of each example that native code left out.
        usual: The expected number of examples in a batch.
        limit: The norm to which the plan clips.
        varies: Whether batches are expected to vary in size. It must not depend on the data.
    """

    function: Callable[..., Outcome]
    batch: Batch
    plan: ExamplePlan
    take_chunk: Callable[[Chunk], None]
    take_one: Callable[[int, Outcome], None]
    usual: int
    limit: float = 0.0
    secrecy: Secrecy = Secrecy()
    varies: bool = True


@picklable
class EachExample:
    """Runs jobs, and caches their native programs. A copy or a pickle starts with none."""

    def __init__(self) -> None:
        from catenary._src.compiler.per_example.capture.chunks import (
            ChunkVariants,  # this loads LLVM
        )

        self.__variants = ChunkVariants(user_line())

    def __reduce__(self) -> tuple[Any, ...]:
        return EachExample, ()

    @property
    def compilations(self) -> int:
        return len(self.__variants.reasons)

    def __call__(self, job: Job) -> None:
        """Run the job, so that each example reaches either `take_chunk` or `take_one`."""
        variants, batch, left = self.__variants, job.batch, None
        variants.absorption.is_fixed = job.secrecy.is_strict
        with inlining(), variants.absorption, numpy.errstate(all="ignore"):
            if any(isinstance(column, list) for column in batch.columns):
                variants.warn_of_loop("they are in a list. Pad them to arrays.")
            elif native.is_enabled() and not (modes.function_hooks or modes.link_hooks):
                left = variants.run(job)
            if left is None:
                left = [(row, []) for row in range(batch.size)]
            if not left:
                return
            keeps_logs = not job.secrecy.is_strict
            isolated = Isolation(job.function, job.secrecy.is_private, variants.also, keeps_logs)
            with job.secrecy.draws(isolated.generators):
                for row, keys in left:
                    with bits.replaying(keys):
                        job.take_one(row, isolated(*batch.example(row)[:2]))
            variants.warn_of_writes(isolated, job)

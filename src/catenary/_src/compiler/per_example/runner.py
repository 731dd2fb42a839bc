"""`PerExample`, which runs a function on each example: natively if it can, or in an eager loop."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.modes import modes
from catenary._src.base.provenance import pickled_as
from catenary._src.base.random import bits
from catenary._src.base.tracing_hooks import native
from catenary._src.base.user_frames import user_line
from catenary._src.compiler.capture.step import inlining
from catenary._src.compiler.per_example.batch import Batch
from catenary._src.compiler.per_example.capture import isolation
from catenary._src.compiler.per_example.job import ExampleResult, IsolationPolicy, Job
from catenary._src.compiler.per_example.results import GradientRows, NormRows

Function = Callable[..., ExampleResult]
#: The shortest chunk for inspection, so that small batches of different lengths share a program.
_SHORTEST_INSPECTED = 32


@pickled_as("EachExample")
class PerExample:
    """Runs per-example jobs, and caches their native programs. A copy has an empty cache."""

    _skips_load_rollback = True  # see io/protocol/transaction.py

    def __init__(self) -> None:
        from catenary._src.compiler.per_example.capture import chunk_variants  # this loads LLVM

        self.__variants = chunk_variants.ChunkVariants(user_line())

    def __reduce__(self) -> tuple[Any, ...]:
        return PerExample, ()

    @property
    def compilations(self) -> int:
        return len(self.__variants.reasons)

    @staticmethod
    def initialize(function: Function, batch: Batch, policy: IsolationPolicy) -> None:
        """Let lazy state take its shapes from an example of zeros, since the batch may be empty."""
        with inlining():
            isolation.set_up(function, *batch.blank()[:2], policy.is_private)

    def gradients(self, function: Function, batch: Batch, weights: Sequence[Array]) -> list[Array]:
        """For each of `weights`, an array with each example's gradient as a row."""
        rows = GradientRows(batch.size, weights)
        self.run(Job(function, batch, rows, max(batch.size, _SHORTEST_INSPECTED)))
        return rows.arrays

    def norms(self, function: Function, batch: Batch) -> Array:
        """The norm of each example's whole gradient, in float64."""
        rows = NormRows(batch)
        self.run(Job(function, batch, rows, max(batch.size, _SHORTEST_INSPECTED)))
        return rows.arrays[0]

    def run(self, job: Job) -> None:
        """Give the job's collector the result of each example."""
        variants, batch, policy, left_out = self.__variants, job.batch, job.policy, None
        variants.absorption.is_fixed = policy.has_noise
        with inlining(), variants.absorption, numpy.errstate(all="ignore"):
            if any(isinstance(column, list) for column in batch.columns):
                variants.warn_of_loop("they are in a list. Pad them to arrays.")
            elif native.is_enabled() and not (modes.function_hooks or modes.link_hooks):
                left_out = variants.run(job)
            if left_out is None:
                left_out = [(row, []) for row in range(batch.size)]
            if not left_out:
                return
            isolated = variants.isolated(job.function, policy, keeps_logs=not policy.has_noise)
            with policy.seeding(isolated.generators):
                for row, keys in left_out:
                    with bits.replaying(keys):
                        job.collector.add_example(row, isolated(*batch.example(row)[:2]))
            variants.warn_of_writes(isolated, job)

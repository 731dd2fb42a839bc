"""The description of one run of a function over the examples of a batch."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy

from catenary._src.base.arrays import Array
from catenary._src.compiler.per_example.batch import Batch
from catenary._src.compiler.per_example.capture.secret_draws import generators_near, secret_draws
from catenary._src.compiler.per_example.capture.tripwires import IsPrivate
from catenary._src.compiler.per_example.passes.plans import ExamplePlan


class ExampleResult(NamedTuple):
    """The function's result for one example.

    Attributes:
        gradients: One for each weight.
        scalars: The loss, then the clamped loss if there is one, and then the reported values.
        labels: `[name, observer, name, observer, ...]` for the reported values, in every example.
    """

    gradients: list[Array]
    scalars: list[Array]
    labels: list[Any]


class IsolationPolicy(NamedTuple):
    """What it takes to keep each example's data from affecting the other examples.

    Attributes:
        is_private: A predicate for the values that the function must not read.
        secret_seed: Gives the seed of the random numbers that examples draw. None without noise.
        permutation: Maps `n` to a permutation of `range(n)`, which with noise is secret.
    """

    is_private: IsPrivate = lambda place, value: False
    secret_seed: Callable[[], Array] | None = None
    permutation: Callable[[int], Array] = numpy.arange

    @property
    def has_noise(self) -> bool:
        """Whether the results get noise. No side effect of an example may then outlast it."""
        return self.secret_seed is not None

    def seeding(self, generators: Sequence[Any] = ()) -> contextlib.AbstractContextManager[None]:
        """The context for drawing random numbers, from the global generators or `generators`."""
        if self.secret_seed is None:
            return contextlib.nullcontext()
        return secret_draws(generators, self.secret_seed())

    def seeding_for(self, *drawers: object) -> contextlib.AbstractContextManager[None]:
        """Like `seeding`, for the generators that some functions or data sets can reach."""
        return self.seeding(generators_near(*drawers))


class Collector(Protocol):
    """Receives each example's result once, as a part of a native chunk or else by itself.

    Attributes:
        limit: The norm to which the plan clips.
    """

    limit: float

    @property
    def plan(self) -> ExamplePlan:
        """What native code computes from the examples' results."""

    def add_chunk(self, start: int, count: int, outputs: list[Array], labels: list[Any]) -> None:
        """Take the plan's outputs for `count` examples. Unshuffled, a chunk begins at `start`."""

    def add_example(self, row: int, result: ExampleResult) -> None:
        """Take the result of an example that native code left out. These follow all the chunks."""


class Job(NamedTuple):
    """A request to run `function` on each example of `batch`.

    Attributes:
        usual_size: The expected number of examples in a batch.
        varies: Whether batches are expected to vary in size. It must not depend on the data.
    """

    function: Callable[..., ExampleResult]
    batch: Batch
    collector: Collector
    usual_size: int
    varies: bool = True
    policy: IsolationPolicy = IsolationPolicy()

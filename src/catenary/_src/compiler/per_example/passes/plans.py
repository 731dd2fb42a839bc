"""Plans: what to compute from the gradients of each example, such as their clipped sum.

An example is *ordinary* if it is not padding, passes the graph's checks, and has gradients well
within the range where plain floating point preserves the clipping bound. Any other example adds
exactly zero here. It is left to the caller, which can raise an error, drop it or clip it more
carefully.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy

from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.build import all_of, apply
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.per_example.passes.bounded_sums import WIDE
from catenary._src.compiler.per_example.passes.norms import IsOwn, MeasuredGradient, joined, measure

#: The limit on a factor's squared norm. Within it and `_WEIGHTS`, scaled products of two factors
#: stay normal in float32.
_LARGEST_SQUARE = 2.0**80
_WEIGHTS = 2.0**-100, 2.0**60
_SMALLEST_LIMIT = 2.0**-60
#: The largest ratio of a sum's terms to its result at which the sum is still trusted.
CANCELLATION = 1024.0


class ExampleNodes(NamedTuple):
    """The nodes of one example.

    Attributes:
        scalars: Other values to add up, such as its loss.
        is_valid: Whether the example is not padding, and passes the checks.
        limit: The norm to clip to, as a float64 scalar that each call supplies.
    """

    gradients: Sequence[Node]
    scalars: Sequence[Node]
    is_valid: Node
    limit: Node


class PlanNodes(NamedTuple):
    """A plan's nodes for one example: some to stack over a chunk, and some to sum over it."""

    is_ordinary: Node
    stacked: Sequence[Node] = ()
    summed: Sequence[Node] = ()


class ExamplePlan(Protocol):
    """What to compute for each example. Plans key a cache, so equal plans must be equivalent."""

    def __call__(self, example: ExampleNodes, is_own: IsOwn, /) -> PlanNodes: ...


@dataclass(frozen=True)
class Clipping:
    """The `ExamplePlan` that sums clipped gradients, scalars and the unclipped count.

    Attributes:
        groups: The index of each gradient's group. Each group's norm is clipped to the limit.
        stability: If None, gradients are scaled by `min(1, limit / norm)`. Otherwise they are
            scaled by `limit / (norm + stability)`.
    """

    groups: tuple[int, ...]
    stability: float | None

    def __call__(self, example: ExampleNodes, is_own: IsOwn) -> PlanNodes:
        measured = [measure(x, is_own) for x in example.gradients]
        roundoff = max((float(numpy.finfo(x.dtype).eps) / 2 for x in example.gradients), default=0)
        limit, weights = example.limit, {}
        ordinary = [example.is_valid, apply(Op.LESS, _SMALLEST_LIMIT, limit)]
        unclipped = [example.is_valid]
        for group in dict.fromkeys(self.groups):
            own = [x for x, number in zip(measured, self.groups, strict=True) if number == group]
            norm, spread, is_in_range = _norm(own)
            upper = apply(Op.ADD, norm, apply(Op.MULTIPLY, spread, 4 * roundoff))
            if self.stability is None:
                divisor = apply(Op.MAXIMUM, upper, limit)
            else:
                divisor = apply(Op.ADD, upper, self.stability)
            weights[group] = weight = apply(Op.DIVIDE, limit, divisor)
            unclipped.append(apply(Op.LESS_EQUAL, norm, limit))
            ordinary += [
                is_in_range,
                apply(Op.LESS, _WEIGHTS[0], weight),
                apply(Op.LESS, weight, _WEIGHTS[1]),
                apply(Op.LESS, spread, apply(Op.MULTIPLY, divisor, CANCELLATION)),
            ]
        kept = all_of(ordinary)
        sums = [x.weighted(weights[i], kept) for x, i in zip(measured, self.groups, strict=True)]
        for scalar in *example.scalars, all_of(unclipped):
            sums.append(apply(Op.WHERE, kept, build.cast(scalar, WIDE), 0))
        return PlanNodes(kept, summed=sums)


def norms(example: ExampleNodes, is_own: IsOwn) -> PlanNodes:
    """The `ExamplePlan` that gives the norm of each example's whole gradient."""
    norm, spread, is_in_range = _norm([measure(x, is_own) for x in example.gradients])
    is_accurate = apply(Op.LESS_EQUAL, spread, apply(Op.MULTIPLY, norm, CANCELLATION))
    is_normal = apply(Op.LESS, _SMALLEST_LIMIT, norm)
    return PlanNodes(all_of([example.is_valid, is_in_range, is_accurate, is_normal]), [norm])


def gradients(example: ExampleNodes, _: IsOwn) -> PlanNodes:
    """The `ExamplePlan` that gives each example's gradients as they are."""
    return PlanNodes(example.is_valid, example.gradients)


def _norm(blocks: Sequence[MeasuredGradient]) -> tuple[Node, Node, Node]:
    """The blocks' joint norm, the square root of their spread, and whether they are in range."""
    square, spread, magnitude, _ = joined(blocks)
    is_in_range = apply(Op.LESS, magnitude, _LARGEST_SQUARE)
    return apply(Op.SQRT, square), apply(Op.SQRT, spread), is_in_range

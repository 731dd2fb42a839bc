"""Nodes for the norm of one example's gradient of a weight, and for its scaled value.

Both are computed from the gradient's factors (a "ghost norm") where that is cheaper than
materializing the gradient. Squares are summed in float64, which holds the squares of float32 values
exactly, with no overflow or underflow.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.build import apply, total, transpose
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.per_example.passes.bounded_sums import WIDE
from catenary._src.compiler.per_example.passes.factors import (
    Factored,
    OuterProducts,
    factorise,
    is_one_hot,
)

#: The cost of storing an element, squaring it and adding it up, in multiply-adds of a product.
FORMING_COST = 12
#: A sum over more positions than this has more rounding error, so its spread is scaled up.
MOST_POSITIONS = 1024

IsOwn = Callable[[Node], bool]


class MeasuredGradient(NamedTuple):
    """The nodes that measure one gradient, and a function that scales it.

    Attributes:
        square: The squared norm. Like `spread` and `magnitude`, it is a float64 scalar.
        spread: The squared sum of the norms of the gradient's terms. Rounding error scales with it,
            so where it dwarfs `square`, the error may too.
        magnitude: An upper bound on each factor's squared norm. It is finite only if every factor
            is.
        weighted: Maps a scale and a condition to the scaled gradient, or to zeros where the
            condition is false. `BoundedSums.total` can sum the result without materializing a
            factored gradient for each example.
    """

    square: Node
    spread: Node
    magnitude: Node
    weighted: Callable[[Node, Node], Node]


def measure(gradient: Node, is_own: IsOwn) -> MeasuredGradient:
    """Measure `gradient` in the cheapest way. `is_own` tells if a node varies by example."""
    if not is_own(gradient):
        return _shared(gradient)
    if (factored := factorise(gradient)) is not None:
        found = _factored(factored) if _is_cheaper(factored, is_own) else _formed(factored)
        if found is not None:
            return joined([found], lambda xs: build.view(xs[0], factored.layout))
    # Rearranging elements does not change the norm, so defer it until after the sum over examples.
    is_rearranged = gradient.op is Op.VIEW and gradient.size == gradient.inputs[0].size
    if gradient.op is Op.CONCATENATE or (is_rearranged and not gradient.detail.may_overlap):
        return joined([measure(x, is_own) for x in gradient.inputs], gradient.with_inputs)
    if gradient.op is Op.UPDATE and not gradient.detail[0].may_overlap:
        zeros, block = gradient.inputs
        if zeros.uniform_value == 0:
            return joined([measure(block, is_own)], lambda xs: gradient.with_inputs([zeros, *xs]))
    return _dense(gradient)


def joined(
    blocks: Sequence[MeasuredGradient], arrange: Callable[[list[Node]], Node] = total
) -> MeasuredGradient:
    """Measure the gradient that `arrange` assembles from blocks that do not overlap."""
    nothing = [build.constant(0, WIDE)]
    return MeasuredGradient(
        total([block.square for block in blocks] or nothing),
        total([block.spread for block in blocks] or nothing),
        total([block.magnitude for block in blocks] or nothing),
        lambda *how: arrange([block.weighted(*how) for block in blocks]),
    )


def _dense(x: Node) -> MeasuredGradient:
    square = _sum(_squared(x))
    return MeasuredGradient(
        square, square, square, lambda scale, kept: _kept(kept, _times(x, scale))
    )


def _shared(x: Node) -> MeasuredGradient:
    def weighted(scale: Node, kept: Node) -> Node:
        return build.cast(_times(build.cast(x, WIDE), _kept(kept, scale)), x.dtype)

    return _dense(x)._replace(weighted=weighted)


def _is_cheaper(gradient: Factored, is_own: IsOwn) -> bool:
    """Whether the factors' two Gram matrices cost less than materializing the gradient.

    Both methods need one product for the sum over examples, so that cost is ignored.
    """
    if gradient.rest is not None and is_own(gradient.rest):
        return False
    positions = sum(term.positions for term in gradient.terms)
    width = sum(x.size for term in gradient.terms for x in term)
    return 2 * positions * width < FORMING_COST * gradient.shape[0] * gradient.shape[1]


def _formed(gradient: Factored) -> MeasuredGradient | None:
    """Materialize the gradient as one product for all uses of the weight. None if one-hot."""
    if any(is_one_hot(x) for term in gradient.terms for x in term):
        return None
    product = _matrix(gradient.terms[0], gradient.shape)
    return _dense(product if gradient.rest is None else apply(Op.ADD, product, gradient.rest))


def _factored(gradient: Factored) -> MeasuredGradient:
    terms, positions = gradient.terms, sum(term.positions for term in gradient.terms)
    rows = [[_row_squares(x) for x in term] for term in terms]
    magnitude = total([_sum(x) for pair in rows for x in pair])
    shares = [apply(Op.MULTIPLY, *pair) for pair in rows]
    rest = None if gradient.rest is None else _shared(gradient.rest)
    if positions == 1 and rest is None:
        square = spread = _sum(shares[0])
    else:
        pairs = itertools.combinations(terms, 2)
        squares = [_inner(term, term) if positions > 1 else _sum(shares[0]) for term in terms]
        crosses = list(itertools.starmap(_inner, pairs))
        if rest is not None:
            squares.append(rest.square)
            shares.append(rest.square)
            crosses += [_against(term, gradient.rest) for term in terms]  # type: ignore[arg-type]
            magnitude = apply(Op.ADD, magnitude, rest.magnitude)
        spread = _squared(total([_sum(apply(Op.SQRT, share)) for share in shares]))
        # Cancellation can leave only rounding error, even a negative square, so add an error bound.
        error = _times(spread, (sum(gradient.shape) + 2 * positions + 8) * 2.0**-53)
        square = total([*squares, *(_times(cross, 2) for cross in crosses)])
        square = apply(Op.ADD, apply(Op.MAXIMUM, square, 0), error)
        spread = _times(spread, max(positions / MOST_POSITIONS, 1) ** 2)

    def weighted(scale: Node, kept: Node) -> Node:
        scaled = [_weighted(term, scale, kept) for term in terms]
        first = scaled[0]
        is_alone = len(terms) == 1 and gradient.rest is None
        if is_alone and (positions == 1 or any(map(is_one_hot, first))):
            return _matrix(first, gradient.shape)
        # These terms may be many, and far larger than their sum, so they are added in float64.
        parts = [_matrix(_widened(term), gradient.shape) for term in scaled]
        if gradient.rest is not None:
            parts.append(_times(build.cast(gradient.rest, WIDE), _kept(kept, scale)))
        return build.cast(total(parts), next(x.dtype for x in first if not is_one_hot(x)))

    return MeasuredGradient(square, spread, magnitude, weighted)


def _weighted(term: OuterProducts, scale: Node, kept: Node) -> OuterProducts:
    """Scale the narrower factor. Mask both by `kept`, since zero times infinity is NaN."""
    narrower = min((0, 1), key=lambda side: (is_one_hot(term[side]), term[side].size))
    factors = [_times(x, scale) if side == narrower else x for side, x in enumerate(term)]
    return OuterProducts(*(x if is_one_hot(x) else _kept(kept, x) for x in factors))


def _widened(term: OuterProducts) -> OuterProducts:
    return OuterProducts(*(x if is_one_hot(x) else build.cast(x, WIDE) for x in term))


def _matrix(term: OuterProducts, shape: tuple[int, int]) -> Node:
    left, right = term
    if is_one_hot(right):
        return transpose(_matrix(term.flipped(), shape[::-1]))
    if is_one_hot(left):
        zeros = build.full(shape, 0, right.dtype)
        return Node(Op.SCATTER, (zeros, left, right), shape, right.dtype, True)
    return build.matmul(transpose(left), right)


def _inner(a: OuterProducts, b: OuterProducts) -> Node:
    """The inner product of two terms' matrices."""
    return _sum(apply(Op.MULTIPLY, _gram(a.left, b.left), _gram(a.right, b.right)))


def _against(term: OuterProducts, matrix: Node) -> Node:
    """The inner product of a term's matrix with `matrix`."""
    if is_one_hot(term.right):
        return _against(term.flipped(), transpose(matrix))
    rows = _gram(term.left, transpose(matrix))
    return _sum(apply(Op.MULTIPLY, rows, build.cast(term.right, WIDE)))


def _gram(a: Node, b: Node) -> Node:
    """`a @ b.T`, in float64."""
    if is_one_hot(a) and is_one_hot(b):
        return build.cast(apply(Op.EQUAL, build.reshape(a, (a.size, 1)), b), WIDE)
    if is_one_hot(b):
        return transpose(_gram(b, a))
    if is_one_hot(a):
        return build.cast(Node(Op.TAKE, (transpose(b), a), (a.size, b.shape[0]), b.dtype), WIDE)
    return build.matmul(build.cast(a, WIDE), transpose(build.cast(b, WIDE)))


def _row_squares(factor: Node) -> Node:
    if is_one_hot(factor):
        return build.full((factor.size, 1), 1, WIDE)
    return build.reduce(Op.ADD, _squared(factor), [1])


def _squared(x: Node) -> Node:
    wide = build.cast(x, WIDE)
    return apply(Op.MULTIPLY, wide, wide)


def _sum(x: Node) -> Node:
    return build.reshape(build.reduce(Op.ADD, x), ())


def _times(x: Node, scale: Node | float) -> Node:
    return apply(Op.MULTIPLY, x, build.cast(scale, x.dtype) if isinstance(scale, Node) else scale)


def _kept(condition: Node, x: Node) -> Node:
    return apply(Op.WHERE, condition, x, 0)

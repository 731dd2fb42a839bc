"""How each family of nodes maps the terms of its inputs to those of its outputs.

A rule returns a list of terms for each output. The term with no norm is that output's correction.
A sum over elements with different norms cannot be written as terms, so its output has none.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy

from catenary._src.autograd.analysis.structural_zeros import apply_again
from catenary._src.autograd.families import (
    Annotated,
    BackwardOnly,
    Bilinear,
    Elementwise,
    Fixed,
    Linear,
    Select,
)
from catenary._src.autograd.internals import (
    raw_array,
)
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array, Shape
from catenary._src.base.modes import modes
from catenary._src.base.tracing_hooks import tracing
from catenary._src.functions.array.shape import BroadcastTo, SumTo, broadcast_to, reshaped, sum_to
from catenary._src.functions.differential import Differential, differential
from catenary._src.functions.linalg.products import MatMul
from catenary._src.functions.math.arithmetic import Divide
from catenary._src.functions.math.casting import as_dtype
from catenary._src.functions.math.kinks import Kink
from catenary._src.functions.math.selection import Mask, Where, drop, keep
from catenary._src.functions.reductions.reduction import Mean, reduced_shape, summed
from catenary._src.transforms.kinks.nodes import Coefficient, SaturateGradient
from catenary._src.transforms.kinks.terms import Term, are_one_norm, collected, times_zero, total

#: The terms of each input, or of each output, of a node.
Terms: TypeAlias = Sequence[Sequence[Term]]
#: The most terms in which an elementwise function is expanded jointly, at a cost that doubles with
#: each. Two norms and their product make three. More are expanded singly: exact to order 3.
_MAX_JOINT_TERMS = 3


def may_correct(function: Any) -> bool:
    """Whether the rule of `function` can multiply a norm by itself."""
    if isinstance(function, Bilinear):
        return all(x.requires_grad for x in function.inputs)
    if isinstance(function, Divide):
        return function.inputs[1].requires_grad
    return isinstance(function, Elementwise)


def propagate(function: Any, inputs: Terms, wants_terms: bool) -> Terms:
    """Apply the rule of `function`. Without `wants_terms`, only the correction is needed."""
    if isinstance(function, Kink):
        return [_at_kink(function, inputs)]
    if isinstance(function, Annotated | BackwardOnly):
        return inputs[:1]
    if isinstance(function, Linear):
        return _linear(function, inputs)
    if isinstance(function, Select):
        return [_selected(function, inputs)]
    if isinstance(function, Bilinear) and function.is_pointwise:
        a, b = function.get_retained_inputs()
        return [_product(a, b, *inputs)]
    if isinstance(function, MatMul):
        return [_matrix_product(function, *inputs)]
    if isinstance(function, Differential):
        return [_integrated(function, *inputs)]
    if isinstance(function, Divide) and not inputs[1]:
        divisor = function.get_retained_inputs()[1]
        return [[Term(term.scale / divisor, term.squares) for term in inputs[0]]]
    return [_expanded(function, inputs, wants_terms)] if isinstance(function, Elementwise) else []


def _at_kink(function: Kink, inputs: Terms) -> list[Term]:
    """Start the term of a norm, beside those that reach its other elements from earlier norms."""
    y, *xs = function.get_retained_inputs()
    has_no_zero = (raw_array(y) != 0).all()
    # Native code that was traced with no zero checks for one, which is cheaper than correcting.
    if modes.vmap_scope is None and tracing.peek(has_no_zero) and tracing.expect(has_no_zero):
        return list(inputs[0])
    is_zero, sums = Fixed(_is_zero)(y), []
    for x, terms in zip(xs, inputs[1:], strict=True):
        x, terms = keep(is_zero, x), [Term(keep(is_zero, t.scale), t.squares) for t in terms]
        squares = total([x * x, *[term.times(term).scale for term in terms]])
        axes = tuple(range(x.ndim)) if function.axes is None else function.axes
        sums.append(as_dtype(summed(squares, axes, function.axes is not None), y.dtype))
    own = Term(Fixed(lambda mask: mask.astype(y.dtype))(is_zero), (total(sums),))
    return [own, *[Term(drop(is_zero, term.scale), term.squares) for term in inputs[0]]]


def _is_zero(x: Array) -> Array:
    return x == 0


def _product(a: Variable, b: Variable, left: Sequence[Term], right: Sequence[Term]) -> list[Term]:
    terms = [term.scaled(b) for term in left] + [term.scaled(a) for term in right]
    return collected(terms + [p.times(q) for p in left for q in right])


def _matrix_product(function: MatMul, left: Sequence[Term], right: Sequence[Term]) -> list[Term]:
    """Keep the norms that are constant along the summed axis, and correct an inner product."""
    (a, b), terms = function.get_retained_inputs(), []

    def product(p: Variable, q: Variable) -> Variable:
        return function.clone()(p, q)

    def is_constant(term: Term, axis: int, is_transposed: bool) -> bool:
        shapes = [(1, 1, *square.shape) for square in term.squares]
        return all(s[-2:] == (1, 1) if is_transposed else s[axis] == 1 for s in shapes)

    rows = [p for p in left if is_constant(p, -1, function.transa)]
    columns = [q for q in right if is_constant(q, -2, function.transb)]
    terms += [Term(product(p.scale, b), p.squares) for p in rows]
    terms += [Term(product(a, q.scale), q.squares) for q in columns]
    is_inner = a.shape[-1 if function.transa else -2] == b.shape[-2 if function.transb else -1] == 1
    for p, q in itertools.product(left, right):
        if any(p is row for row in rows) and any(q is column for column in columns):
            scale = product(p.scale, q.scale)
            ones = Fixed(numpy.ones_like)(scale)
            terms.append(Term(scale, p.squares).times(Term(ones, q.squares)))
        elif is_inner and _are_aligned(p, q):
            terms.append(Term(product(functools.reduce(times_zero, p.squares, p.scale), q.scale)))
    return collected(terms)


def _are_aligned(p: Term, q: Term) -> bool:
    """Whether a row and a column have the same norms in the same order."""
    pairs = zip(p.squares, q.squares, strict=False)
    is_same = (a.size == b.size == p.scale.size and are_one_norm(a, b) for a, b in pairs)
    return len(p.squares) == len(q.squares) and all(is_same)


def _expanded(function: Elementwise, inputs: Terms, wants_terms: bool) -> list[Term]:
    """Expand an elementwise function in the terms of its arguments. See `Coefficient`."""
    xs, template = function.get_retained_inputs(), function.clone()
    pairs = [(index, term) for index, terms in enumerate(inputs) for term in terms]
    groups: dict[int, list[tuple[int, Term]]] = {}  # by the first term with the same norms
    for index, term in pairs:
        first = next(i for i, (_, other) in enumerate(pairs) if other.has_norms_of(term))
        groups.setdefault(first, []).append((index, term))
    results = []
    for group in [pairs] if len(groups) <= _MAX_JOINT_TERMS else groups.values():
        arguments, terms = zip(*group, strict=True)
        operands = [*xs, *[SaturateGradient()(term.times(term).scale) for term in terms]]
        for is_odd in itertools.product((False, True), repeat=len(terms)):
            odd = list(itertools.compress(terms, is_odd))
            product = functools.reduce(Term.times, odd) if odd else None
            if product is None or wants_terms or not product.squares:
                factor = Coefficient(template, arguments, is_odd, (0,) * len(operands))(*operands)
                results.append(Term(factor) if product is None else product.scaled(factor))
    return collected(results)


def _integrated(function: Differential, xs: Sequence[Term], slopes: Sequence[Term]) -> list[Term]:
    """Apply `slope * dx`, in which `c * r * d(b * r)` is `c * r**2 * db + c * b * d(r**2) / 2`."""
    slope = function.get_retained_inputs()[1]
    terms = [term.scaled(slope) for term in xs]
    for p, q in itertools.product(xs, slopes):
        if p.has_norms_of(q):
            square = broadcast_to(functools.reduce(operator.mul, p.squares), p.scale.shape)
            terms.append(Term(differential(times_zero(q.scale, square), p.scale)))
            terms.append(Term(differential(q.scale * p.scale / 2, square)))
    return collected(terms)


def _selected(function: Select, inputs: Terms) -> list[Term]:
    """Gate each term. At a tie or a bound, the side to which the norms push the input decides."""
    xs, node = function.get_retained_inputs(), function
    if len(xs) == len(inputs):  # `relu` retains only its output
        node = function.clone()
        node(*map(_just_off_kink, xs, inputs))
    output: Any = function.outputs[0]()
    if output.shape != function.inputs[0].shape and len(inputs) == 1:  # a reduction, such as `min`

        def winner(x: Variable) -> Variable:
            return sum_to(node.gate(0, broadcast_to(x, xs[0].shape)), output.shape)

        return [Term(winner(t.scale), tuple(map(winner, t.squares))) for t in inputs[0]]
    gated = (Term(node.gate(i, t.scale), t.squares) for i, ts in enumerate(inputs) for t in ts)
    return collected(gated)


def _just_off_kink(x: Variable, terms: Sequence[Term]) -> Variable:
    slopes = [term.scale for term in terms if len(term.squares) == 1]
    return Fixed(_nudged)(x, total(slopes)) if slopes else x


def _nudged(x: Array, slope: Array) -> Array:
    """Move `x` a few ulps in the direction of `slope`, and further for a steeper slope."""
    eps = float(numpy.finfo(x.dtype).eps)
    return x + (numpy.sign(slope) + slope / (1 + abs(slope))) * (abs(x) + eps) * (4 * eps)


def _linear(function: Linear, inputs: Terms) -> Terms:
    outputs: list[list[Term]] = [[] for _ in function.outputs]
    # The terms at one position in each input's list become one, so a long stack has few terms.
    groups: dict[tuple[int, int, int], list[Term | None]] = {}
    for index, terms in enumerate(inputs):
        for position, term in enumerate(terms):
            key = index if _is_aligned(function) else 0, position, len(term.squares)
            groups.setdefault(key, [None] * len(inputs))[index] = term
    for group in groups.values():
        columns = itertools.zip_longest(*[term.squares if term else () for term in group])
        squares = [_mapped_squares(function, column) for column in columns]
        if all(squares):
            scales = apply_again(function, [term and term.scale for term in group])
            for terms, scale, *own in zip(outputs, scales, *squares, strict=True):
                terms.append(Term(scale, tuple([as_dtype(x, scale.dtype) for x in own])))
    return [collected(terms) for terms in outputs]


def _is_aligned(function: Linear) -> bool:
    """Whether each element of the output depends only on the elements that broadcast to it."""
    return function.is_pointwise or isinstance(function, Where | Mask | BroadcastTo)


def _mapped_squares(function: Linear, squares: Sequence[Variable | None]) -> Sequence[Variable]:
    """Map one norm of each input to one for each output. Return nothing if norms would mix."""
    first, *others = [square for square in squares if square is not None]
    if _is_aligned(function):
        return [first]
    if first.size == 1 and all(square is first for square in others) and function.stays_on_device:
        return [reshaped(first, ())] * len(function.outputs)
    if isinstance(function, SumTo | Mean):
        return _through_sum(function, first)
    if not function.moves_elements:
        return []
    pairs = zip(squares, function.inputs, strict=True)
    wide = [None if s is None else as_dtype(_spread(s, x.shape), x.dtype) for s, x in pairs]
    return apply_again(function, wide)


def _spread(x: Variable, shape: Shape) -> Variable:
    return x if x.shape == shape else broadcast_to(x, shape)


def _through_sum(function: SumTo | Mean, square: Variable) -> list[Variable]:
    """Keep a norm that is constant along the summed axes."""
    shape = function.inputs[0].shape
    own = (1,) * (len(shape) - square.ndim) + square.shape
    if isinstance(function, Mean):
        is_constant = all(own[axis] == 1 for axis in function.axes)
        result = reduced_shape(own, function.axes, function.keepdims)
    else:
        extra = len(shape) - len(function.shape)
        is_constant = all(n <= m for n, m in zip(own, (1,) * extra + function.shape, strict=True))
        result = own[extra:]
    return [reshaped(square, result)] if is_constant else []

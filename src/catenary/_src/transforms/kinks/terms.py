"""The part of a value that is odd in some norms, as a sum of terms `scale * r1 * r2 * ...`."""

import functools
import operator
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from catenary._src.autograd.analysis.equivalence import have_same_derivatives
from catenary._src.autograd.internals import (
    raw_array,
)
from catenary._src.autograd.variable import Variable
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.base.arrays import Shape
from catenary._src.base.modes import modes
from catenary._src.base.tracing_hooks import tracing
from catenary._src.functions.array.shape import Reshape
from catenary._src.transforms.kinks.nodes import SaturateGradient, saturated

#: The most terms that one value keeps. Three norms and their products make seven.
_MAX_TERMS = 8
#: The answers of `are_one_norm`, since each takes a walk over two graphs.
_compared: weakref.WeakKeyDictionary[VariableNode, weakref.WeakKeyDictionary[VariableNode, bool]]
_compared = weakref.WeakKeyDictionary()


class Term(NamedTuple):
    """The product of `scale` and some different norms. With no norm, it is a correction.

    Attributes:
        scale: A smooth factor, with the shape of the value.
        squares: For each norm, its square where it is zero, and a constant zero elsewhere. Each
            broadcasts to the shape of the value.
    """

    scale: Variable
    squares: tuple[Variable, ...] = ()

    def scaled(self, factor: Variable) -> "Term":
        return Term(self.scale * factor, self.squares)

    def times(self, other: "Term") -> "Term":
        """Multiply two terms. A norm that is in both leaves its square in the scale."""
        scale, squares = self.scale * other.scale, list(self.squares)
        for square in other.squares:
            if (index := _find(square, squares)) is None:
                squares.append(square)
            else:
                scale = times_zero(scale, squares.pop(index))
        return Term(scale, tuple(squares))

    def has_norms_of(self, other: "Term") -> bool:
        is_found = (_find(square, self.squares) is not None for square in other.squares)
        return len(self.squares) == len(other.squares) and all(is_found)


def times_zero(x: Variable, zero: Variable) -> Variable:
    """Multiply by a value of zero, so that no overflow makes a NaN of the result or its slope."""
    return saturated(x) * SaturateGradient()(zero)


def collected(terms: Iterable[Term]) -> list[Term]:
    """Add up the terms that have the same norms. If there are too many, keep the lowest degrees."""
    sums: list[Term] = []
    for term in terms:
        for index, other in enumerate(sums):
            if other.has_norms_of(term):
                sums[index] = Term(other.scale + term.scale, other.squares)
                break
        else:
            sums.append(term)
    return sorted(sums, key=lambda term: len(term.squares))[: 1 + _MAX_TERMS]


def total(xs: Iterable[Variable]) -> Variable:
    return functools.reduce(operator.add, xs)


def _find(square: Variable, squares: Iterable[Variable]) -> int | None:
    """Return the position among `squares` of the same norm, which may have been computed twice."""
    for index, other in enumerate(squares):
        if other is square or (
            _broadcast_form(other.shape) == _broadcast_form(square.shape)
            and are_one_norm(other, square)
        ):
            return index
    return None


def _broadcast_form(shape: Shape) -> Shape:
    return _broadcast_form(shape[1:]) if shape[:1] == (1,) else shape


def are_one_norm(a: Variable, b: Variable) -> bool:
    """Whether two squares are known to be the same function, apart from their shapes."""
    first, second = _before_reshapes(a.node), _before_reshapes(b.node)
    known = _compared.setdefault(first, weakref.WeakKeyDictionary({first: True}))
    if second not in known:
        known[second] = _have_same_derivatives_now(first, second)
    return known[second]


def _have_same_derivatives_now(first: VariableNode, second: VariableNode) -> bool:
    """Compare two graphs and their arrays. A compiled step checks the answer on each call."""
    if (is_same := have_same_derivatives(first, second)) is None:
        return False
    condition, scope = raw_array(is_same), modes.vmap_scope
    if tracing.peek(condition) and not (scope is not None and scope.is_broken(condition)):
        return tracing.expect(condition)
    if scope is None:
        tracing.expect(~condition)
    return False


def _before_reshapes(node: VariableNode) -> VariableNode:
    while isinstance(node.creator_node, Reshape):
        node = node.creator_node.inputs[0]
    return node

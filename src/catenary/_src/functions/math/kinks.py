"""Exact derivatives at zero for even powers of `absolute` and of 2-norms.

`abs(x)` and `norm(x)`, called *bases* here, have a kink at zero, where their derivatives of every
order are defined as 0. By the chain rule, `abs(x)**2` would then have a second derivative of 0
there, although it equals the smooth `x**2`. So whenever a product, a power or an even function
raises a base to an even degree, the operators in this module add a correction term. Its value is
zero, and its derivatives are the missing ones: those of the sum of squares, at the base's zeros.

A base sets `is_kinked` on its node, and scaling, rearranging and odd powers propagate that flag.
The graph is searched only for a product of two flagged values, or a power of one.
"""

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy

from catenary._src.autograd.analysis.equivalence import have_same_derivatives
from catenary._src.autograd.analysis.structural_zeros import Enclosing, apply_again
from catenary._src.autograd.families import Annotated, Fixed, Linear
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.base.arrays import force_array
from catenary._src.base.modes import modes
from catenary._src.functions.array.shape import broadcast_to, reshaped
from catenary._src.functions.differential import needs_grad
from catenary._src.functions.math import arithmetic
from catenary._src.functions.math import power as _power
from catenary._src.functions.math.arithmetic import Divide, Multiply, Negative
from catenary._src.functions.math.casting import as_dtype
from catenary._src.functions.math.kink_nodes import (
    AddZero,
    Correction,
    CosineSeries,
    SaturateGradient,
    saturated,
)
from catenary._src.functions.math.power import ScalarPower
from catenary._src.functions.math.selection import Absolute, Where, keep, where
from catenary._src.functions.operands import Operand, constant, plain_number, typed
from catenary._src.functions.reductions.reduction import summed

#: The largest number of bases that are tracked in one product.
_MAX_BASES = 8


class _Kink(NamedTuple):
    """A description of a value as `scale * base**degree`.

    Attributes:
        source: A hash that is equal for values that have the same base, rearranged in the same way.
        square: `base**2` where the base is zero, and a constant zero elsewhere.
        origin: The node that created or last rearranged the base, and the index of this kink in
            that node's list.
    """

    source: int
    degree: int
    scale: Variable
    square: Variable
    origin: tuple[weakref.ref[VariableNode], int] | None = None

    def repeats(self, other: "_Kink") -> Variable | None:
        """Return a 0-d mask: whether `other`, from another source, recomputes the same base.

        None means that the two bases are not known to be the same.
        """
        if self.origin is None or other.origin is None or self.origin[1] != other.origin[1]:
            return None
        a, b = self.origin[0](), other.origin[0]()
        return None if a is None or b is None else have_same_derivatives(a, b)

    def times(self, other: "_Kink") -> "_Kink":
        """Return the kink of the product with another value of the same base."""
        scale = arithmetic.multiply(self.scale, other.scale)
        return self._replace(degree=self.degree + other.degree, scale=scale)

    def raised(self, n: int) -> "_Kink":
        return self._replace(degree=self.degree * n, scale=_power.power(self.scale, n))

    def polynomial(self) -> Variable:
        """Return the smooth form of an even-degree kink, valid where the base is zero."""
        zeros = SaturateGradient()(_power.power(self.square, self.degree // 2))
        return arithmetic.multiply(saturated(self.scale), zeros)


_Known: TypeAlias = dict[VariableNode, list[_Kink]]
#: The kinks of each node that has been analysed, all of odd degree. A product may have several.
_cache: weakref.WeakKeyDictionary[VariableNode, list[_Kink]] = weakref.WeakKeyDictionary()


class Base(Annotated):
    """Marks its first input as a 2-norm: of all the other inputs, or of one along `axes`."""

    def __init__(self, count: int, axes: tuple[int, ...] | None) -> None:
        self.axes, self._input_indexes = axes, range(count + 1)

    def kink(self) -> _Kink:
        y, *xs = self.get_retained_inputs()
        is_zero, sums = wrap(force_array(y._array == 0)), []
        for x in xs:
            squares = square(keep(is_zero, x))
            axes = tuple(range(squares.ndim)) if self.axes is None else self.axes
            sums.append(as_dtype(summed(squares, axes, keepdims=self.axes is not None), y.dtype))
        source = hash((*map(id, self.inputs[1:]), self.axes))
        ones = wrap(y.xp.ones(y.shape, y.dtype))
        return _Kink(source, 1, ones, functools.reduce(operator.add, sums))


def as_base(y: Variable, xs: Sequence[Variable], axes: tuple[int, ...] | None) -> Variable:
    """Mark `y` as the 2-norm of `xs` (see `Base`), unless `y` is known to contain no zero."""
    has_no_zero = type(y._array) is numpy.ndarray and y._array.all()
    if has_no_zero or not needs_grad(xs) or modes.is_differentiating:
        return y
    y = Base(len(xs), axes)(y, *xs)
    y._node.is_kinked = True
    return y


def absolute(x: Operand) -> Variable:
    """Compute the absolute value.

    The derivative at zero is 0. Even powers such as `abs(x)**2` still get their exact derivatives
    there.
    """
    x = typed("absolute", x)
    return as_base(Absolute()(x), [x], ())


def square(x: Operand) -> Variable:
    """Compute the square, `x * x`."""
    y = _power.square(x)
    return _correct_power(y, x, 2) if _is_kinked(x) else y


def power(x: Any, exponent: Any) -> Variable:
    y = _power.power(x, exponent)
    return _correct_power(y, x, plain_number(exponent)) if _is_kinked(x) else y


def multiply(a: Any, b: Any) -> Variable:
    y = arithmetic.multiply(a, b)
    if y._node.is_kinked and _is_kinked(a) and _is_kinked(b):
        with _ignore_overflow():
            return _correct_kinks(y, _product_kinks(a, b, _kinks_at(a._node), _kinks_at(b._node)))
    return y


def as_inner_product(y: Variable, a: Variable, b: Variable, axes: tuple[int, ...]) -> Variable:
    """Add the kink corrections to `y`, which is `a * b` summed over `axes` and reshaped."""
    if not (_is_kinked(a) and _is_kinked(b)):
        return y
    with _ignore_overflow():
        for kink in _product_kinks(a, b, _kinks_at(a._node), _kinks_at(b._node)):
            if kink.degree % 2 == 0:
                y = _with_derivatives_of(y, reshaped(summed(kink.polynomial(), axes), y.shape))
    return y


def as_cosine(y: Variable, x: Operand, sign: int) -> Variable:
    """Add the kink corrections to `y`, which is `cos(x)` for sign -1 or `cosh(x)` for sign 1."""
    if _is_kinked(x):
        with _ignore_overflow():
            for kink in _kinks_at(x._node):
                y = _with_derivatives_of(y, CosineSeries(sign, 0)(kink.raised(2).polynomial()))
    return y


def plus(a: Any, b: Any) -> Variable:
    y = arithmetic.plus(a, b)
    if not _has_kinked_input(y):
        return y
    return _offset(y, a, b) if _is_kinked(a) else _offset(y, b, a) if _is_kinked(b) else y


def subtract(a: Any, b: Any) -> Variable:
    y = arithmetic.subtract(a, b)
    if not _has_kinked_input(y):
        return y
    return _offset(y, a, b, -1) if _is_kinked(a) else _offset(y, -b, a) if _is_kinked(b) else y


def _has_kinked_input(y: Variable) -> bool:
    """Quickly test whether either input of the binary node that created `y` is flagged."""
    function = y._node.creator_node
    return function is not None and (function.inputs[0].is_kinked or function.inputs[1].is_kinked)


def _is_kinked(x: Any) -> bool:
    """Return whether `x` is flagged and is being recorded outside a derivative pass.

    Derivative rules need no correction, since the correction term has derivative rules of its own.
    """
    is_marked = isinstance(x, Variable) and x._node.is_kinked
    return is_marked and needs_grad([x]) and not modes.is_differentiating


def _ignore_overflow() -> numpy.errstate:
    """Silence overflow warnings. A kink's scale may overflow, and is `saturated` when used."""
    return numpy.errstate(over="ignore", invalid="ignore")


def _offset(y: Variable, x: Variable, other: Any, sign: int = 1) -> Variable:
    """Return `y`, which is `x + sign * other`, with the kinks of `x` where it adds a constant 0."""
    is_number = isinstance(other, int | float)
    if other != 0 if is_number else isinstance(other, Variable) and other.requires_grad:
        return y
    addend = arithmetic.multiply(other if isinstance(other, Variable) else constant(other, y), sign)
    is_zero = Fixed(lambda a: a == 0)(addend)
    shifted = AddZero()(broadcast_to(x, y.shape), keep(is_zero, addend))
    return shifted if is_number else where(is_zero, shifted, y)


def _correct_power(y: Variable, x: Variable, exponent: Any) -> Variable:
    """Add the kink corrections to `y`, which is `x**exponent`."""
    is_number = isinstance(exponent, int | float)
    if is_number and not (exponent > 0 and exponent % 2 == 0):
        return y
    with _ignore_overflow():
        kinks = _kinks_at(x._node)
        if is_number:
            return _correct_kinks(y, [kink.raised(int(exponent)) for kink in kinks])
        exponents = exponent if isinstance(exponent, Variable) else constant(exponent, y)
        is_even = Fixed(lambda p: (p > 0) & (p % 2 == 0))(exponents)
        halves = Where()(is_even, exponents, constant(2, y)) / 2
        for kink in kinks:
            term = _power.power(kink.raised(2).polynomial(), halves)
            y = _with_derivatives_of(y, keep(is_even, broadcast_to(term, y.shape)))
        return y


def _correct_kinks(y: Variable, kinks: list[_Kink]) -> Variable:
    """Add to `y` a correction for each kink of even degree, and cache the odd ones on its node."""
    for kink in kinks:
        if kink.degree % 2 == 0:
            y = _with_derivatives_of(y, kink.polynomial())
    _cache[y._node] = odd = _odd(kinks)
    y._node.is_kinked = bool(odd)
    return y


def _odd(kinks: list[_Kink]) -> list[_Kink]:
    return [kink for kink in kinks if kink.degree % 2][-_MAX_BASES:]


def _with_derivatives_of(y: Variable, term: Variable) -> Variable:
    return arithmetic.plus(y, Correction()(broadcast_to(term, y.shape)))


def _product_kinks(a: Variable, b: Variable, left: list[_Kink], right: list[_Kink]) -> list[_Kink]:
    """Return the kinks of `a * b`, given the kinks of each factor."""
    others, kinks = {q.source: q for q in right}, []
    twins = [(p, others.pop(p.source, None)) for p in left]
    for p, twin in twins:
        if twin is not None:
            kinks.append(p.times(twin))
            continue
        # If the loop below finds that `b` recomputes this base, `b` is zero wherever the base is,
        # so this kink contributes nothing.
        kinks.append(p._replace(scale=arithmetic.multiply(p.scale, b)))
        for q in others.values():
            if (is_repeat := p.repeats(q)) is not None:
                kinks.append(p.times(q._replace(scale=keep(is_repeat, q.scale))))
    return kinks + [q._replace(scale=arithmetic.multiply(a, q.scale)) for q in others.values()]


def _kinks_at(root: VariableNode) -> list[_Kink]:
    """Return the kinks of a node, derived from those of its flagged ancestors."""
    known: _Known = {}
    stack = [root]  # graphs are too deep for recursion
    while stack:
        node = stack[-1]
        function = node.creator_node
        if node in known or function is None or not node.is_kinked:
            known.setdefault(stack.pop(), [])
        elif node in _cache:
            known[node] = _cache[node]
        elif not isinstance(function, Base | Enclosing) and (
            missing := [x for x in function.inputs if x not in known]
        ):
            stack += missing
        else:
            for reference, kinks in zip(function.outputs, _propagate(function, known), strict=True):
                if (output := reference()) is not None:
                    known[output] = [_complete(x, output, i) for i, x in enumerate(_odd(kinks))]
                    # Never cache tracers beyond their `vmap`.
                    if function._scope is modes.vmap_scope:
                        _cache[output] = known[output]
    return known[root]


def _complete(kink: _Kink, node: VariableNode, place: int) -> _Kink:
    """Give `kink` an origin if it has none, and broadcast its parts to the shape of `node`."""
    scale, square = (
        x if x.shape == node.shape else broadcast_to(x, node.shape)
        for x in (kink.scale, kink.square)
    )
    origin = kink.origin or (weakref.ref(node), place)
    return kink._replace(scale=scale, square=square, origin=origin)


def _propagate(function: Any, known: _Known) -> list[list[_Kink]]:
    """Return the kinks of each output of a node that propagates the `is_kinked` flag."""
    if isinstance(function, Base):
        return [[function.kink()]]
    if isinstance(function, Enclosing):
        return [_enclosed_kinks(function, index) for index in range(len(function.outputs))]
    inputs = [known[x] for x in function.inputs]
    if isinstance(function, Negative):
        return [[kink._replace(scale=-kink.scale) for kink in inputs[0]]]
    if isinstance(function, Linear):
        return _rearranged(function, inputs)
    if isinstance(function, ScalarPower):
        return [[kink.raised(int(function.exponent)) for kink in inputs[0]]]
    a, b = function.get_retained_inputs()
    if isinstance(function, Multiply):
        return [_product_kinks(a, b, *inputs)]
    assert isinstance(function, Divide)
    return [[kink._replace(scale=arithmetic.divide(kink.scale, b)) for kink in inputs[0]]]


def _enclosed_kinks(function: Enclosing, index: int) -> list[_Kink]:
    """Return the kinks of one output of a node that encloses a graph, such as `vmap`."""
    inner: list[_Kink] = []

    def parts(node: VariableNode) -> list[Variable]:
        inner.extend(_kinks_at(node))
        return [part for kink in inner for part in (kink.scale, kink.square)]

    outer = iter(function.computed_inside(index, parts))
    return [
        _Kink(hash((id(function), x.source)), x.degree, next(outer), next(outer)) for x in inner
    ]


def _rearranged(function: Linear, inputs: list[list[_Kink]]) -> list[list[_Kink]]:
    """Propagate kinks through a linear node that only moves elements.

    The input kinks with the same list index and degree are combined into one kink of each output.
    """
    groups: dict[tuple[int, int], list[_Kink | None]] = {}
    for index, kinks in enumerate(inputs):
        for place, kink in enumerate(kinks):
            groups.setdefault((place, kink.degree), [None] * len(inputs))[index] = kink
    outputs: list[list[_Kink]] = [[] for _ in function.outputs]
    for (_, degree), group in groups.items():
        pairs = zip(group, function.inputs, strict=True)
        sources = [id(x) if kink is None else kink.source for kink, x in pairs]
        move = type(function), repr(function.settings()), *sources
        scales = apply_again(function, [kink and kink.scale for kink in group])
        squares = apply_again(function, [kink and kink.square for kink in group])
        for index, kinks in enumerate(outputs):
            kinks.append(_Kink(hash((move, index)), degree, scales[index], squares[index]))
    return outputs

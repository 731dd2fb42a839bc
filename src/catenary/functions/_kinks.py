"""Even powers of `absolute` and of 2-norms, which are smooth at zero though their base is not.

At zero the base has the derivative 0 at every order, so by the chain rule its square has too. The
functions here follow such a base through scaling, rearranging, products and powers. When its degree
turns even they add a term of value zero that has the missing derivatives: those of the sum of
squares, where the base is zero.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

from catenary._autograd.families import Fixed, Linear
from catenary._autograd.retention import protected
from catenary._autograd.structural_zeros import Enclosing, apply_again
from catenary._autograd.variable import Variable, VariableNode, wrap
from catenary._backend.arrays import Shape, force_array
from catenary.functions import _arithmetic, _power
from catenary.functions._casting import cast
from catenary.functions._differential import differential, in_graph
from catenary.functions._operands import Operand, constant, plain_number, typed
from catenary.functions._reduction import summed
from catenary.functions._selection import Absolute, Where, keep
from catenary.functions._shape import broadcast_to

#: How many rearrangements in a row a base is followed through.
_MAX_MOVES = 16
#: How many bases of one product are followed.
_MAX_BASES = 8


class _Kink(NamedTuple):
    """Says that a value is `scale * base**degree`. The functions build their result on demand.

    Attributes:
        source: Equal for values of one base, rearranged in one way.
        square: Gives `base**2` where the base is zero, and a constant zero elsewhere.
    """

    source: object
    degree: int
    scale: Callable[[], Variable]
    square: Callable[[], Variable]

    def scaled(self, operation: Callable[..., Variable], *operands: Any) -> "_Kink":
        """The kink of `operation(value, *operands)`, for one that acts on the scale alone."""
        return self._replace(scale=lambda: operation(self.scale(), *operands))

    def times(self, other: "_Kink") -> "_Kink":
        """The kink of the product with a value of the same source."""
        return self._replace(
            degree=self.degree + other.degree,
            scale=lambda: _arithmetic.multiply(self.scale(), other.scale()),
        )

    def missing_term(self) -> Variable:
        """For an even degree: the value where the base is zero, as a polynomial."""
        return _arithmetic.multiply(self.scale(), _power.power(self.square(), self.degree // 2))


#: A product of several bases has a kink for each.
_kinks: weakref.WeakKeyDictionary[VariableNode, list[_Kink]] = weakref.WeakKeyDictionary()


def as_norm(y: Variable, xs: Sequence[Variable], axes: tuple[int, ...] | None) -> Variable:
    """Note that `y` is the 2-norm of all of `xs` together, or of one along `axes`. Returns `y`."""
    if not in_graph(xs) or (type(y._array) is numpy.ndarray and y._array.all()):
        return y
    nodes, dtype = [x._node for x in xs], y.dtype
    arrays = protected([x._array for x in xs], [node.writer for node in nodes])
    is_zero = wrap(force_array(y._array == 0), writer=None)  # a node would keep `y`'s alive

    def square_at_zero() -> Variable:
        sums = []
        for array, node in zip(arrays, nodes, strict=True):
            squares = square(keep(is_zero, wrap(array, node=node)))
            every = tuple(range(squares.ndim))
            total = summed(squares, every) if axes is None else summed(squares, axes, True)
            sums.append(cast(total, dtype))
        return functools.reduce(operator.add, sums)

    def ones() -> Variable:
        return wrap(is_zero.xp.ones(is_zero.shape, dtype))

    _kinks[y._node] = [_Kink((*nodes, axes), 1, ones, square_at_zero)]
    return y


def absolute(x: Operand) -> Variable:
    """The absolute value. At zero its derivative is 0, and those of its even powers are exact."""
    x = typed("absolute", x)
    return as_norm(Absolute()(x), [x], ())


def square(x: Operand) -> Variable:
    """`x * x`."""
    y = _power.square(x)
    return _raised(y, x, 2) if _kinks and in_graph([y]) else y


def power(x: Any, exponent: Any) -> Variable:
    y = _power.power(x, exponent)
    return _raised(y, x, plain_number(exponent)) if _kinks and in_graph([y]) else y


def multiply(a: Any, b: Any) -> Variable:
    y = _arithmetic.multiply(a, b)
    if not (_kinks and in_graph([y])):
        return y
    kinks, turned_even, others = [], [], _kinks_of(b)
    for p in _kinks_of(a):
        q = next((q for q in others if q.source == p.source), None)
        others = [other for other in others if other is not q]
        kinks.append(p.scaled(_arithmetic.multiply, b) if q is None else p.times(q))
        if q is not None and p.degree % 2 and q.degree % 2:
            turned_even.append(kinks[-1])
    return _noted(y, kinks + [q.scaled(_arithmetic.multiply, a) for q in others], turned_even)


def divide(a: Any, b: Any) -> Variable:
    y = _arithmetic.divide(a, b)
    if not (_kinks and in_graph([y])):
        return y
    return _noted(y, [kink.scaled(_arithmetic.divide, b) for kink in _kinks_of(a)])


def negative(x: Operand) -> Variable:
    y = _arithmetic.negative(x)
    if not (_kinks and in_graph([y])):
        return y
    return _noted(y, [kink.scaled(_arithmetic.negative) for kink in _kinks_of(x)])


def _raised(y: Variable, x: Any, exponent: Any) -> Variable:
    """`y`, which is `x**exponent`, with its missing derivatives."""
    kinks = _kinks_of(x)
    if not kinks or not isinstance(exponent, int | float):
        for kink in kinks:
            y = _raised_elementwise(y, kink, exponent) if kink.degree % 2 else y
        return y
    if not (exponent > 0 and exponent % 1 == 0):
        return y
    n = int(exponent)
    raised = [kink.scaled(_power.power, n)._replace(degree=kink.degree * n) for kink in kinks]
    pairs = zip(kinks, raised, strict=True)
    return _noted(y, raised, [new for old, new in pairs if old.degree % 2 and n % 2 == 0])


def _raised_elementwise(y: Variable, kink: _Kink, exponent: Operand) -> Variable:
    """`_raised` for an array of exponents, of which some may be even."""
    exponents = exponent if isinstance(exponent, Variable) else constant(exponent, y)
    is_even = Fixed(lambda p: (p > 0) & (p % 2 == 0))(exponents)
    halves = Where()(is_even, exponents, constant(2, y)) / 2
    term = _power.power(kink.times(kink).missing_term(), halves)
    return _with_derivatives_of(y, keep(is_even, broadcast_to(term, y.shape)))


def _noted(y: Variable, kinks: list[_Kink], turned_even: Sequence[_Kink] = ()) -> Variable:
    """`y` with the derivatives that it misses, and known to have `kinks` from now on."""
    for kink in turned_even:
        with numpy.errstate(over="ignore", invalid="ignore"):  # its value is not used
            y = _with_derivatives_of(y, kink.missing_term())
    if kinks:
        _kinks[y._node] = kinks[-_MAX_BASES:]
    return y


def _with_derivatives_of(y: Variable, term: Variable) -> Variable:
    return y + differential(constant(1, y), broadcast_to(term, y.shape))


def _kinks_of(x: Any) -> list[_Kink]:
    return _found(x._node, _MAX_MOVES) if isinstance(x, Variable) else []


def _found(node: VariableNode, moves_left: int) -> list[_Kink]:
    """The kinks at `node`, or those that rearrangements have brought there."""
    if (kinks := _kinks.get(node)) is not None:
        return [_through(functools.partial(_broadcast, node.shape), kink) for kink in kinks]
    function = node.creator_node
    is_move = isinstance(function, Linear) and function._only_moves
    if not (node.requires_grad and moves_left and (is_move or isinstance(function, Enclosing))):
        return []
    assert function is not None
    output = next(i for i, reference in enumerate(function.outputs) if reference() is node)
    if isinstance(function, Enclosing):
        outside = functools.partial(function.computed_inside, output)
        inner = _found(function.inner_output(output), moves_left - 1)
        return [_through(outside, x)._replace(source=(function, x.source)) for x in inner]
    # The inputs' first kinks of one degree make one kink of the output, and so on.
    groups: dict[tuple[int, int], dict[int, _Kink]] = {}
    for index, x in enumerate(function.inputs):
        for place, kink in enumerate(_found(x, moves_left - 1)):
            groups.setdefault((place, kink.degree), {})[index] = kink
    return [_moved(function, output, degree, group) for (_, degree), group in groups.items()]


def _broadcast(shape: Shape, build: Callable[[], Variable]) -> Variable:
    return broadcast_to(build(), shape)


def _through(step: Callable[[Callable[[], Variable]], Variable], kink: _Kink) -> _Kink:
    """`kink`, with `step` around the building of its scale and of its square."""
    return kink._replace(scale=lambda: step(kink.scale), square=lambda: step(kink.square))


def _moved(function: Any, output: int, degree: int, kinks: dict[int, _Kink]) -> _Kink:
    """The kink of an output of a rearrangement, from those of the inputs that have one."""

    def rearranged(part: str) -> Variable:
        inputs = range(len(function.inputs))
        parts = [getattr(kinks[i], part)() if i in kinks else None for i in inputs]
        return apply_again(function, parts)[output]

    sources = [kinks[i].source if i in kinks else x for i, x in enumerate(function.inputs)]
    source = type(function), function.settings(), output, sources
    return _Kink(source, degree, lambda: rearranged("scale"), lambda: rearranged("square"))

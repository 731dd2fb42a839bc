"""Elementwise arithmetic: the nodes and operand checks behind `+`, `-`, `*`, `/` and `//`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy

from catenary._src.autograd.families import (
    Bilinear,
    Elementwise,
    Fixed,
    Linear,
    Partial,
    Reciprocal,
    elementwise,
    is_unobserved,
    wrap_result,
)
from catenary._src.autograd.internals import raw_array
from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, get_array_module
from catenary._src.base.config import config
from catenary._src.base.devices import check_devices
from catenary._src.base.dtypes import SINGLE, is_arithmetic, is_floating, is_half, keeps_value
from catenary._src.functions.array.shape import broadcast_pair, distinct_from
from catenary._src.functions.operands import (
    Accepts,
    Operand,
    check_same_dtype,
    constant,
    matching_floats,
    typed,
    variable,
)

_OPERANDS = (float, int, numpy.ndarray, numpy.generic, Variable)
#: `add` takes this many inputs from left to right, and the rest in pairs, which rounds less.
_IN_SEQUENCE = 8


def is_operand(x: object) -> bool:
    """Return whether `x` has a type that can be combined with a Variable in arithmetic."""
    return isinstance(x, _OPERANDS) or gpu.is_gpu_array(x)


_FLOAT, _INTEGER = numpy.dtype(float), numpy.dtype(int)


class Negative(Linear):
    is_pointwise, _discards = True, False

    def compute(self, x: Array) -> Array:
        return -x

    def transpose(self, gy: Variable) -> Variable:
        return Negative()(gy)


class Add(Linear):
    is_pointwise, _discards = True, False

    def compute(self, a: Array, b: Array) -> Array:
        return a + b

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> Sequence[Variable]:
        return grads * len(indexes)


class Subtract(Linear):
    is_pointwise, _discards = True, False

    def compute(self, a: Array, b: Array) -> Array:
        return a - b

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> Sequence[Variable]:
        return [Negative()(grads[0]) if index else grads[0] for index in indexes]


class Multiply(Bilinear):
    def compute(self, a: Array, b: Array) -> Array:
        return a * b

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> list[Variable]:
        if not is_unobserved():
            return super().backward(indexes, grads)
        gy, factors = raw_array(grads[0]), self._retained_inputs
        return [wrap_result(gy * factors[1 - index]) for index in indexes]

    def transpose_left(self, gy: Variable, b: Variable) -> Variable:
        return Multiply()(gy, b)

    def transpose_right(self, gy: Variable, a: Variable) -> Variable:
        return Multiply()(gy, a)


class Divide(Elementwise):
    label = "divide"
    _input_indexes = (0, 1)
    _absorbs = True

    def compute(self, a: Array, b: Array) -> Array:
        return numpy.divide(a, b)

    def derivative(self, index: int, *values: Variable) -> Partial:
        a, b, y = values
        if index == 0:
            return Reciprocal(b)
        # The square of the divisor would overflow or underflow long before the derivative does.
        return QuotientSlope(1)(a, b) if config.enable_backprop else -(y / b)


class QuotientSlope(Elementwise):
    """The nth derivative of `a / b` with respect to `b`: `(-1)**n * n! * a / b**(n + 1)`.

    This is a single node because the gradients of a chain of quotients would pass through powers of
    `b` without the factor `a`. Those powers overflow or underflow long before the derivative does.
    """

    label = "quotient_slope"
    _input_indexes = (0, 1)
    _absorbs = True

    def __init__(self, order: int) -> None:
        self.order = order

    def compute(self, a: Array, b: Array) -> Array:
        if is_half(a.dtype) and self.order > 1:
            return self.compute(a.astype(SINGLE), b.astype(SINGLE)).astype(a.dtype)
        return self._of(a, b)

    def _of(self, a: Any, b: Any) -> Any:
        """Evaluate the formula on arrays or Variables.

        Dividing by `b` once at a time keeps each intermediate between `a` and the result in size.
        """
        y = -(a / b / b)
        for n in range(2, self.order + 1):
            y = y / b * -n
        return y

    def derivative(self, index: int, *values: Variable) -> Partial:
        return QuotientSlope(self.order + 1)(*values[:2])

    def _times_partial(self, index: int, v: Variable) -> Variable | None:
        if index == 0:  # the node is linear in `a`
            return self._of(v, self.get_retained_inputs()[1])
        return super()._times_partial(index, v)

    def jvp(self, tangents: tuple[Any, ...]) -> list[Variable | None]:
        """Express the tangent by the output, so Taylor mode needs no node of a higher order."""
        (_, b), (y,), (ta, tb) = self.get_retained_inputs(), self.get_retained_outputs(), tangents
        terms = [] if ta is None else [self._of(ta, b)]
        terms += [] if tb is None else [y * tb / b * -(self.order + 1)]
        return [add(*terms)]


def floored_quotient(a: Array, b: Array) -> Array:
    """Compute `a // b` for floats from the exact remainder. CuPy floors the rounded quotient."""
    xp = get_array_module(a, b)
    quotient, rest = a / b, xp.fmod(a, b)
    whole = xp.rint((a - rest) / b) - ((rest != 0) & ((rest < 0) != (b < 0)))
    return xp.where(b == 0, quotient, xp.copysign(whole, quotient))


class FloorDivide(Elementwise):
    label = "floor_divide"
    _input_indexes = (0, 1)

    def compute(self, a: Array, b: Array) -> Array:
        is_cupys = gpu.array_type() in (type(a), type(b)) and is_floating(a.dtype)
        return floored_quotient(a, b) if is_cupys else numpy.floor_divide(a, b)

    def derivative(self, index: int, *values: Variable) -> Partial:
        return None


def matched(name: str, a: Any, b: Any, accepts: Accepts = is_floating) -> tuple[Variable, Variable]:
    """Return two operands as Variables of one dtype. An array or number takes the Variable's."""
    if isinstance(b, Variable) and not isinstance(a, Variable):
        b = typed(name, b, accepts, "an operand")
        return _as_constant(name, a, b), b
    a = typed(name, a, accepts, "an operand")
    if not isinstance(b, Variable):
        return a, _as_constant(name, b, a)
    check_same_dtype(name, a, variable(name, b))
    return a, b


def _as_constant(name: str, raw: Any, other: Variable) -> Variable:
    """Convert an array or number to a constant with the dtype and device of `other`."""
    if isinstance(raw, float | int):
        dtype = _FLOAT if isinstance(raw, float) else _INTEGER
    else:
        dtype = variable(name, raw).dtype
        if raw.ndim:  # a host scalar may be combined with an array on any device
            check_devices(name, [raw_array(other), raw])
    if not keeps_value(dtype, other.dtype):
        source = getattr(raw, "dtype", "float")
        raise invalid(name, f"a {source} operand would lose its value as {other.dtype}; use F.cast")
    return constant(raw, other)


def operands(
    name: str, a: Any, b: Any, accepts: Accepts = is_floating
) -> tuple[Variable, Variable]:
    """Return the operands of an elementwise node, with matched dtypes and broadcast shapes."""
    if type(a) is Variable and (p := a.node).dtype is not None and is_floating(p.dtype):
        if type(b) is Variable and b.node.shape == p.shape and b.node.dtype is p.dtype:
            return a, b
        if type(b) is float and raw_array(a) is not None:
            return a, constant(b, a)
    return broadcast_pair(name, *matched(name, a, b, accepts))


def negative(x: Operand) -> Variable:
    return Negative()(typed("negative", x, is_arithmetic))


def plus(a: Any, b: Any) -> Variable:
    return Add()(*operands("add", a, b, is_arithmetic))


def subtract(a: Any, b: Any) -> Variable:
    return Subtract()(*operands("subtract", a, b, is_arithmetic))


def multiply(a: Any, b: Any) -> Variable:
    return Multiply()(*operands("multiply", a, b, is_arithmetic))


def divide(a: Any, b: Any) -> Variable:
    return Divide()(*operands("divide", a, b))


def floor_divide(a: Any, b: Any) -> Variable:
    return FloorDivide()(*operands("floor_divide", a, b, is_arithmetic))


def add(*xs: Operand) -> Variable:
    """Add any number of arrays elementwise. Accuracy does not fall with their number.

    Args:
        xs: One or more floating-point or integer inputs that broadcast together. Variables must
            share one dtype.

    Returns:
        The sum, with the broadcast shape.
    """
    if not xs:
        raise invalid("add", "there is nothing to add")
    head = variable("add", functools.reduce(plus, xs[:_IN_SEQUENCE]))
    terms = [head, *[matched("add", head, x, is_arithmetic)[1] for x in xs[_IN_SEQUENCE:]]]
    while len(terms) > 1:
        terms = [functools.reduce(plus, terms[i : i + 2]) for i in range(0, len(terms), 2)]
    return distinct_from(terms[0], xs[0])


def _quotient(x: Array, divisor: Array, remainder: Array) -> Array:
    """Return the integer quotient that matches `remainder`. `x / divisor` may round up past it."""
    return numpy.rint((x - remainder) / divisor)


_fmod = elementwise("fmod", numpy.fmod, lambda *_: 1, lambda *values: -Fixed(_quotient)(*values))


def fmod(x: Operand, divisor: Operand) -> Variable:
    """Compute the remainder of `x / divisor` elementwise, as `numpy.fmod` does.

    Args:
        x: Dividend.
        divisor: Divisor, with the dtype of `x`.

    Returns:
        The remainder, with the sign of `x` and the broadcast shape of the two inputs.
    """
    return _fmod(*operands("fmod", typed("fmod", x), typed("fmod", divisor, role="divisor")))


def linear_interpolate(p: Operand, x: Operand, y: Operand) -> Variable:
    """Interpolate elementwise between `x` and `y`.

    Args:
        p: Weight of `x`, usually in [0, 1].
        x: Values at `p = 1`, with the shape and dtype of `p`.
        y: Values at `p = 0`, with the shape and dtype of `p`.

    Returns:
        `p * x + (1 - p) * y`.
    """
    p, x, y = matching_floats("linear_interpolate", p=p, x=x, y=y)
    return p * x + (1 - p) * y

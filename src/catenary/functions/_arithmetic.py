"""Sums, differences, products and quotients, element by element."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy

from catenary._autograd.families import (
    Bilinear,
    Linear,
    Over,
    bare_product,
    elementwise,
    is_unobserved,
)
from catenary._autograd.type_check import invalid
from catenary._autograd.variable import Variable
from catenary._backend import gpu
from catenary._backend.arrays import Array
from catenary._backend.devices import check_devices
from catenary.functions._operands import Operand, check_same_dtype, constant, typed, variable
from catenary.functions._shape import aligned, own_node

_OPERANDS = (float, int, numpy.ndarray, numpy.generic, Variable)


def is_operand(x: object) -> bool:
    """Whether `x` may stand beside a Variable in arithmetic."""
    return isinstance(x, _OPERANDS) or gpu.is_gpu_array(x)


class Negative(Linear):
    _is_pointwise, _discards = True, False

    def compute(self, x: Array) -> Array:
        return -x

    def transpose(self, gy: Variable) -> Variable:
        return Negative()(gy)


class Add(Linear):
    _is_pointwise, _discards = True, False

    def compute(self, a: Array, b: Array) -> Array:
        return a + b

    def backward(self, indexes: tuple[int, ...], grads: tuple[Any, ...]) -> Sequence[Variable]:
        return grads * len(indexes)


class Subtract(Linear):
    _is_pointwise, _discards = True, False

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
        gy, factors = grads[0]._array, self._retained_inputs
        return [bare_product(gy, factors[1 - index]) for index in indexes]

    def transpose_left(self, gy: Variable, b: Variable) -> Variable:
        return Multiply()(gy, b)

    def transpose_right(self, gy: Variable, a: Variable) -> Variable:
        return Multiply()(gy, a)


# The square of the divisor would overflow or underflow long before the derivative does.
_divide = elementwise(
    "divide", numpy.divide, lambda a, b, y: Over(b), lambda a, b, y: -(y / b), is_quotient=True
)
_floor_divide = elementwise("floor_divide", numpy.floor_divide, None, None)


def matched(name: str, a: Any, b: Any, kinds: str = "f") -> tuple[Variable, Variable]:
    """Two operands as Variables of one dtype. A raw one is cast to the dtype of the other."""
    if isinstance(b, Variable) and not isinstance(a, Variable):
        b = typed(name, b, kinds, "an operand")
        return _beside(name, a, b), b
    a = typed(name, a, kinds, "an operand")
    if not isinstance(b, Variable):
        return a, _beside(name, b, a)
    check_same_dtype(name, a, variable(name, b))
    return a, b


def _beside(name: str, raw: Any, other: Variable) -> Variable:
    if isinstance(raw, float | int):
        kind = "f" if isinstance(raw, float) else "i"
    else:
        kind = variable(name, raw).dtype.kind
        if raw.ndim:  # a single number may come from the host
            check_devices(name, [other._array, raw])
    if kind not in "biu" and kind != other._array.dtype.kind:
        source = getattr(raw, "dtype", "float")
        raise invalid(name, f"a {source} operand would lose its value as {other.dtype}; use F.cast")
    return constant(raw, other)


def operands(name: str, a: Any, b: Any, kinds: str = "f") -> tuple[Variable, Variable]:
    """`matched`, and broadcast together."""
    if type(a) is Variable and (p := a._node).dtype is not None and p.dtype.kind == "f":
        if type(b) is Variable and b._node.shape == p.shape and b._node.dtype is p.dtype:
            return a, b
        if type(b) is float and a._array is not None:
            return a, constant(b, a)
    return aligned(name, *matched(name, a, b, kinds))


def negative(x: Operand) -> Variable:
    return Negative()(typed("negative", x, "fiu"))


def plus(a: Any, b: Any) -> Variable:
    return Add()(*operands("add", a, b, "fiu"))


def subtract(a: Any, b: Any) -> Variable:
    return Subtract()(*operands("subtract", a, b, "fiu"))


def multiply(a: Any, b: Any) -> Variable:
    return Multiply()(*operands("multiply", a, b, "fiu"))


def divide(a: Any, b: Any) -> Variable:
    return _divide(*operands("divide", a, b))


def floor_divide(a: Any, b: Any) -> Variable:
    return _floor_divide(*operands("floor_divide", a, b, "fiu"))


def add(*xs: Operand) -> Variable:
    """The sum of the arguments, which are broadcast together."""
    if not xs:
        raise invalid("add", "there is nothing to add")
    return own_node(variable("add", functools.reduce(plus, xs)), xs[0])

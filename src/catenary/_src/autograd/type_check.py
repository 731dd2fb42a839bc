"""Checks of a function's inputs, written as expressions that can explain a failure.

`check_type_forward` first runs on plain shapes and dtypes, which is quick. If a condition fails,
the method runs again on `Expr` objects, which remember how they were built, to word the message.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Shape
from catenary._src.base.modes import modes, using_modes


class InvalidType(Exception):
    """A function was given inputs of the wrong number, shape or dtype.

    Args:
        expect: The condition that should have held.
        actual: What held in its place.
        msg: The message. By default it is made from the other two.
    """

    def __init__(self, expect: str, actual: str, msg: str | None = None) -> None:
        super().__init__(f"Expect: {expect}\nActual: {actual}" if msg is None else msg)
        self.expect = expect
        self.actual = actual

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.expect, self.actual, str(self))


def invalid(name: str, problem: str) -> InvalidType:
    """Make the error for bad inputs to the built-in function `name`."""
    return InvalidType(f"valid inputs to {name}", problem, f"{name}: {problem}")


class TypeInfo(NamedTuple):
    """What a check may know about one input."""

    shape: Shape
    dtype: numpy.dtype[Any]
    ndim: int
    size: int


class TypeInfoTuple(tuple[Any, ...]):
    """The `in_types` that a check receives."""

    def size(self) -> Any:
        """The number of inputs."""
        return len(self)


class _NamedTypeInfoTuple(TypeInfoTuple):
    def size(self) -> Any:
        return Expr(len(self), "in_types.size")


class Expr:
    """A value, and the text of the expression that gave it."""

    def __init__(self, value: Any, text: str, compound: bool = False) -> None:
        self._value, self._text, self._compound = value, text, compound

    def eval(self) -> Any:
        """The value."""
        return self._value

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__

    def __getattr__(self, name: str) -> Expr:
        if name.startswith("_"):
            raise AttributeError(name)
        return Expr(getattr(self._value, name), f"{_operand_text(self)}.{name}")

    def __getitem__(self, key: Any) -> Expr:
        return Expr(self._value[eval(key)], f"{_operand_text(self)}[{_key_text(key)}]")

    def __call__(self, *args: Any) -> Expr:
        return Expr(self._value(*eval(args)), f"{self}({', '.join(map(repr, args))})")

    def __neg__(self) -> Expr:
        return Expr(-self._value, f"-{_operand_text(self)}", compound=True)

    def __len__(self) -> int:
        return len(self._value)

    def __index__(self) -> int:
        return operator.index(self._value)

    def __bool__(self) -> bool:
        return bool(self._value)


class _Comparison(Expr):
    _actual: str


def _operand_text(x: Any) -> str:
    return f"({x})" if isinstance(x, Expr) and x._compound else _text(x)


def _text(x: Any) -> str:
    return repr(x) if isinstance(x, str) else str(x)


def _key_text(key: Any) -> str:
    if not isinstance(key, slice):
        return _text(key)
    parts = (key.start, key.stop) if key.step is None else (key.start, key.stop, key.step)
    return ":".join("" if part is None else _text(part) for part in parts)


def _add_arithmetic(name: str, symbol: str) -> None:
    function = getattr(operator, f"__{name}__")

    def method(a: Any, b: Any) -> Expr:
        text = f"{_operand_text(a)} {symbol} {_operand_text(b)}"
        return Expr(function(eval(a), eval(b)), text, compound=True)

    setattr(Expr, f"__{name}__", method)
    setattr(Expr, f"__r{name}__", lambda b, a: method(a, b))


def _add_comparison(name: str, symbol: str, opposite: str) -> None:
    function = getattr(operator, name)

    def method(a: Expr, b: Any) -> Expr:
        result = _Comparison(function(eval(a), eval(b)), f"{a} {symbol} {_text(b)}", compound=True)
        result._actual = f"{_text(eval(a))} {opposite} {_text(eval(b))}"
        return result

    setattr(Expr, f"__{name}__", method)


for _row in "add +,sub -,mul *,truediv /,floordiv //,mod %,pow **,and &,or |,xor ^".split(","):
    _add_arithmetic(*_row.split())
for _row in "eq == !=", "ne != ==", "lt < >=", "le <= >", "gt > <=", "ge >= <":
    _add_comparison(*_row.split())


def expect(*bool_exprs: Any) -> None:
    """Raise `InvalidType` unless all of `bool_exprs`, conditions on a node's `in_types`, hold.

    >>> class Dot(ct.FunctionNode):
    ...     def check_type_forward(self, in_types):
    ...         expect(in_types[0].shape[0] == in_types[1].shape[0])
    >>> Dot().apply((numpy.ones(2), numpy.ones(3)))
    Traceback (most recent call last):
    catenary.utils.type_check.InvalidType: Dot was given invalid inputs.
    Expect: in_types[0].shape[0] == in_types[1].shape[0]
    Actual: 2 != 3
    """
    for position, condition in enumerate(bool_exprs, 1):
        if not condition:
            if isinstance(condition, _Comparison):
                raise InvalidType(str(condition), condition._actual)
            text = str(condition) if isinstance(condition, Expr) else f"condition {position}"
            raise InvalidType(text, "it is false")


def eval(exp: Any) -> Any:
    """Return the plain value of `exp`: an expression, or a tuple, list or slice of them."""
    if isinstance(exp, Expr):
        return exp._value
    if isinstance(exp, slice):
        return slice(eval(exp.start), eval(exp.stop), eval(exp.step))
    return type(exp)(map(eval, exp)) if type(exp) in (tuple, list) else exp


def make_variable(value: Any, name: str) -> Any:
    """Give a value a name for the messages of `expect`.

    Args:
        value: A constant that a condition uses.
        name: The text that stands for `value` in a message.

    Returns:
        An object to use in conditions in place of `value`.
    """
    return Expr(value, name) if modes.is_explaining_types else value


def prod(xs: Any) -> Any:
    """Multiply the items of `xs`, which is a shape or a slice of one, inside a condition."""
    return make_variable(math.prod, "prod")(xs)


def _argname(in_types: TypeInfoTuple, names: Sequence[str]) -> None:
    """Expect one input for each of `names`, and use those names in messages."""
    if len(in_types) != len(names):
        raise InvalidType(f"{len(names)} inputs ({', '.join(names)})", f"{len(in_types)} inputs")
    for in_type, name in zip(in_types, names, strict=True):
        if isinstance(in_type, Expr):
            in_type._text = name


def run(check: Callable[[Any], None], label: str, variables: Iterable[Variable]) -> None:
    """Call `check` on the types of `variables`, which are the inputs of the function `label`."""
    infos = TypeInfoTuple([TypeInfo(x.shape, x.dtype, x.ndim, x.size) for x in variables])
    try:
        check(infos)
        return
    except InvalidType as error:
        failure = error
    named = _NamedTypeInfoTuple(Expr(info, f"in_types[{i}]") for i, info in enumerate(infos))
    try:
        with using_modes(is_explaining_types=True):
            check(named)
    except InvalidType as error:
        failure = error
    except (TypeError, AttributeError):
        pass  # the check needs plain values, so the first wording stands
    message = f"{label} was given invalid inputs.\n{failure}"
    raise InvalidType(failure.expect, failure.actual, message)

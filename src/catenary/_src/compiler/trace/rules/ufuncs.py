"""Lowering of NumPy's ufuncs to elementwise nodes."""

import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy

from catenary._src.base.dtypes import is_floating
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.build import apply
from catenary._src.compiler.ir.call import map_leaves
from catenary._src.compiler.ir.graph import DType, Node
from catenary._src.compiler.ir.ops import KINDS, Op
from catenary._src.compiler.trace.rules.registry import as_node, concrete
from catenary._src.compiler.trace.tracer import Tracer


@dataclass(frozen=True)
class Method:
    """A ufunc's method, such as `reduce` or `at`, as a callable that can key the registries."""

    ufunc: Any
    name: str

    @property
    def __name__(self) -> str:
        return f"{self.ufunc.__name__}.{self.name}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.ufunc, self.name)(*args, **kwargs)


def _logaddexp(a: Node, b: Node) -> Node:
    gap = apply(Op.NEGATIVE, apply(Op.ABSOLUTE, apply(Op.SUBTRACT, a, b)))
    gap = apply(Op.WHERE, apply(Op.EQUAL, a, b), 0, gap)  # equal infinities would give a NaN gap
    return apply(Op.ADD, apply(Op.MAXIMUM, a, b), apply(Op.LOG1P, apply(Op.EXP, gap)))


def _expit(x: Node) -> Node:
    small = apply(Op.EXP, apply(Op.NEGATIVE, apply(Op.ABSOLUTE, x)))
    return apply(
        Op.DIVIDE, apply(Op.WHERE, apply(Op.LESS, x, 0), small, 1), apply(Op.ADD, small, 1)
    )


def _ignoring_nan(op: Op, a: Node, b: Node) -> Node:
    kept = apply(Op.WHERE, apply(Op.EQUAL, b, b), apply(op, a, b), a)
    return apply(Op.WHERE, apply(Op.EQUAL, a, a), kept, b)


def _logical(op: Op, *xs: Node) -> Node:
    return apply(op, *(build.cast(x, bool) for x in xs))


def _power_of_array(x: Node, exponent: Node) -> Node:
    """For a scalar exponent of 0.5 NumPy takes the square root, which differs at -inf and -0."""
    power = apply(Op.POWER, x, exponent)
    if exponent.shape:
        return power
    return apply(Op.WHERE, apply(Op.EQUAL, exponent, 0.5), apply(Op.SQRT, x), power)


def _integer_power(x: Node, exponent: Node) -> Node | None:
    count = exponent.uniform_value
    if count is None or count > 8:
        return None
    one = build.full(numpy.broadcast_shapes(x.shape, exponent.shape), 1, x.dtype)
    return build.fold(Op.MULTIPLY, [one, *[x] * count])


#: Ufuncs that do not map to one op: their names, the dtype kinds covered, and the formula.
_COMPOSED: list[tuple[str, str, Callable[..., Node | None]]] = [
    ("greater", "biuf", lambda a, b: apply(Op.LESS, b, a)),
    ("greater_equal", "biuf", lambda a, b: apply(Op.LESS_EQUAL, b, a)),
    ("positive conjugate", "iuf", lambda x: x),
    ("floor ceil trunc", "biu", lambda x: x),
    ("absolute", "b", lambda x: x),
    ("fabs", "f", lambda x: apply(Op.ABSOLUTE, x)),
    ("square", "iuf", lambda x: apply(Op.MULTIPLY, x, x)),
    ("reciprocal", "f", lambda x: apply(Op.DIVIDE, 1, x)),
    ("power", "iu", _integer_power),
    ("float_power", "f", lambda a, b: apply(Op.POWER, a, b)),
    ("radians deg2rad", "f", lambda x: apply(Op.MULTIPLY, x, math.pi / 180)),
    ("degrees rad2deg", "f", lambda x: apply(Op.MULTIPLY, x, 180 / math.pi)),
    ("isnan", "biuf", lambda x: apply(Op.NOT_EQUAL, x, x)),
    ("isinf", "f", lambda x: apply(Op.EQUAL, apply(Op.ABSOLUTE, x), math.inf)),
    ("isinf", "biu", lambda x: build.full(x.shape, False, bool)),
    ("isfinite", "f", lambda x: apply(Op.LESS, apply(Op.ABSOLUTE, x), math.inf)),
    ("isfinite", "biu", lambda x: build.full(x.shape, True, bool)),
    ("fmax", "biuf", functools.partial(_ignoring_nan, Op.MAXIMUM)),
    ("fmin", "biuf", functools.partial(_ignoring_nan, Op.MINIMUM)),
    ("logaddexp", "f", _logaddexp),
    ("expit", "f", _expit),
    ("add", "b", functools.partial(_logical, Op.BITWISE_OR)),
    ("multiply", "b", functools.partial(_logical, Op.BITWISE_AND)),
    ("logical_and", "biuf", functools.partial(_logical, Op.BITWISE_AND)),
    ("logical_or", "biuf", functools.partial(_logical, Op.BITWISE_OR)),
    ("logical_xor", "biuf", functools.partial(_logical, Op.BITWISE_XOR)),
    ("logical_not", "biuf", functools.partial(_logical, Op.INVERT)),
]

_FORMULAS: dict[tuple[str, str], Callable[..., Node | None]] = {
    **{(op.value, k): functools.partial(apply, op) for op, kinds in KINDS.items() for k in kinds},
    **{(name, k): f for names, kinds, f in _COMPOSED for name in names.split() for k in kinds},
}


def lower(ufunc: Any, operands: tuple[Any, ...], kwargs: dict[str, Any]) -> Node | None:
    """The node for a plain call of a ufunc, or None if it has no native form."""
    if ufunc.nout != 1 or not kwargs.keys() <= {"dtype", "casting", "order", "subok"}:
        return None
    values = [x._value if type(x) is Tracer else map_leaves(concrete, x) for x in operands]
    given: list[Any] = [
        type(x) if type(x) in (int, float) else numpy.asarray(x).dtype for x in values
    ]
    wanted = None if kwargs.get("dtype") is None else numpy.dtype(kwargs["dtype"])
    found = _formula(ufunc, wanted, *given)
    if found is None:
        return None
    formula, dtype = found
    if ufunc is numpy.power and is_floating(dtype) and isinstance(values[0], numpy.ndarray):
        formula = _power_of_array
    return formula(*[as_node(x, dtype) for x in operands])


@functools.lru_cache(maxsize=1024, typed=True)  # typed, since `float == numpy.dtype(float)`
def _formula(
    ufunc: Any, wanted: DType | None, *given: Any
) -> tuple[Callable[..., Node | None], DType] | None:
    """The formula for a ufunc on operands of these types, and its compute dtype, or None."""
    homes = numpy, sys.modules.get("scipy.special")
    if not any(getattr(home, ufunc.__name__, None) is ufunc for home in homes):
        return None
    signature = (*[None] * ufunc.nin, wanted)
    *dtypes, _ = ufunc.resolve_dtypes((*given, None), signature=signature, casting="unsafe")
    formula = _FORMULAS.get((ufunc.__name__, dtypes[0].kind))
    if formula is None or len(set(dtypes)) > 1 or not build.is_supported(dtypes[0]):
        return None
    return formula, dtypes[0]

"""Argument checks for built-in functions, which convert inputs to Variables, axes and shapes.

The `name` that most helpers take is the public function's name, and `role` is the argument's name.
Both appear in error messages.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy

from catenary._src.autograd.internals import raw_array
from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.base.arrays import Array, Shape, force_array, is_array
from catenary._src.base.checks import checked_count
from catenary._src.base.dtypes import DType, is_arithmetic, is_boolean, is_floating, is_integral

#: A Variable, or an array, which is treated as a constant.
Operand: TypeAlias = Variable | Array
Axes: TypeAlias = int | Sequence[int] | None

#: A predicate of `base/dtypes.py`, which says which dtypes an input may have.
Accepts: TypeAlias = Callable[[DType], bool]

_DESCRIPTIONS = {
    is_floating: "floating-point",
    is_integral: "integer",
    is_boolean: "boolean",
    is_arithmetic: "numeric",
}


def variable(name: str, x: Operand) -> Variable:
    """Convert an input to a Variable, and check that it is initialised."""
    if isinstance(x, Variable):
        if raw_array(x) is None:
            raise ValueError(f"{name}: {x.name or 'an input'} is not initialised")
        return x
    if is_array(x):
        return wrap(x)
    if isinstance(x, numpy.generic):
        return wrap(force_array(x))
    raise TypeError(f"{name} takes Variables or NumPy arrays, not {x.__class__.__name__}")


def typed(name: str, x: Operand, accepts: Accepts = is_floating, role: str = "x") -> Variable:
    """Convert an input to a Variable, and check that it has a dtype that `accepts` is true for."""
    if not isinstance(x, Variable) or (array := raw_array(x)) is None:
        x = variable(name, x)
        array = raw_array(x)
    if not accepts(array.dtype):
        raise invalid(name, f"{role} must be {_DESCRIPTIONS[accepts]}, not {x.dtype}")
    return x


def constant(value: Any, like: Variable) -> Variable:
    """Convert a number or an array to a constant with the dtype and device of `like`."""
    model = raw_array(like)
    array = force_array(value, model.dtype, model)
    return wrap(array, False, None, None) if isinstance(value, float | int) else wrap(array)


def plain_number(value: Any) -> Any:
    """Convert a NumPy scalar to a Python number, so that it never promotes a dtype.

    A 0-d array is copied, and any other value is returned unchanged.
    """
    if isinstance(value, numpy.generic):
        return value.item()
    return value.copy() if is_array(value) and not value.ndim else value  # the user may mutate it


def check_same_dtype(name: str, a: Variable, b: Variable) -> None:
    if raw_array(a).dtype != raw_array(b).dtype:
        raise invalid(name, f"the dtypes {a.dtype} and {b.dtype} differ; use F.cast")


def check_same_shape(name: str, a: Variable, b: Variable) -> None:
    if a.shape != b.shape:
        raise invalid(name, f"the shapes {a.shape} and {b.shape} differ")


def common_shape(name: str, a: Shape, b: Shape) -> Shape:
    """Return the shape that `a` and `b` broadcast to."""
    if a[len(a) - len(b) :] == b:  # fast path for a scalar or a bias
        return a
    try:
        return numpy.broadcast_shapes(a, b)
    except ValueError:
        raise invalid(name, f"the shapes {a} and {b} do not broadcast together") from None


def integers(values: int | Iterable[int]) -> tuple[int, ...]:
    """Convert one integer or several to a tuple of Python ints."""
    try:
        return tuple(map(operator.index, values))  # type: ignore[arg-type]
    except TypeError:
        return (operator.index(values),)  # type: ignore[arg-type]


def one_axis(name: str, axis: int, ndim: int) -> int:
    """Check that `axis` is in range, and return it as a non-negative index."""
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise invalid(name, f"axis {axis} is out of range for {ndim} dimensions")
    return axis % ndim


def some_axes(name: str, axis: Axes, ndim: int) -> tuple[int, ...]:
    """Return `axis` as a tuple of distinct non-negative axes. None means all axes."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple([one_axis(name, one, ndim) for one in integers(axis)])
    if len(set(axes)) != len(axes):
        raise ValueError(f"{name}: an axis is repeated in {axis}")
    return axes


def check_groups(name: str, groups: int, **channels: int) -> int:
    """Check that `groups` is positive and divides each number of channels, and return it."""
    groups = checked_count(f"{name}: groups", groups)
    for role, count in channels.items():
        if count % groups:
            raise ValueError(f"{name}: {count} {role} channels do not make {groups} equal groups")
    return groups


def matching_floats(name: str, **inputs: Operand) -> list[Variable]:
    """Convert inputs to floating-point Variables, checking that shapes and dtypes match."""
    xs = [typed(name, x, role=role) for role, x in inputs.items()]
    for x in xs:
        check_same_dtype(name, xs[0], x)
        check_same_shape(name, xs[0], x)
    return xs


def with_ndim(name: str, x: Variable, least: int, most: int | None = None) -> Variable:
    """Return `x`, after checking that it has at least `least` and at most `most` dimensions."""
    if x.ndim < least or (most is not None and x.ndim > most):
        wanted = least if most == least else f"at least {least}"
        raise invalid(name, f"the input must have {wanted} dimensions, but its shape is {x.shape}")
    return x


def broadcasts_to(small: Shape, large: Shape) -> bool:
    """Return whether the shape `small` broadcasts to the shape `large`."""
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(m in (1, n) for m, n in pairs)

"""Implementations of NumPy's functions for Variables, with NumPy's signatures and defaults.

Each implementation is called a rule. A rule's parameters are exactly the arguments that it
supports, and `_numpy_dispatch` refuses any other.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy

import catenary.functions as F
from catenary._src.autograd.variable import Variable, as_array
from catenary._src.base.arrays import get_array_module
from catenary._src.base.dtypes import is_arithmetic
from catenary._src.functions.math.arithmetic import matched
from catenary._src.functions.operands import Axes, integers, one_axis, some_axes, typed
from catenary._src.functions.reductions.reduction import weighted_mean
from catenary._src.functions.reductions.variance import standard_deviation, variance

Rule = Callable[..., Any]


def _with_one_dtype(name: str, operands: Iterable[Any]) -> list[Variable]:
    """Convert operands to Variables. Arrays and numbers take the first Variable's dtype."""
    operands = [as_operand(name, x) for x in operands]
    first = next((x for x in operands if isinstance(x, Variable)), None)
    if first is None:
        return [F.identity(get_array_module().asarray(x)) for x in operands]
    return [
        x if isinstance(x, Variable) else matched(name, first, x, is_arithmetic)[1]
        for x in operands
    ]


def as_operand(name: str, x: Any) -> Any:
    """Convert a nested list or tuple to a Variable or an array. Return other values unchanged."""
    if not isinstance(x, list | tuple):
        return x
    items = [as_operand(name, item) for item in x]
    if any(isinstance(item, Variable) for item in items):
        return F.stack(_with_one_dtype(name, items))
    return get_array_module().asarray(items)


def _as(dtype: Any, x: Variable) -> Variable:
    return x if dtype is None else F.cast(x, dtype)


def _operator(name: str) -> Rule:
    """Make a rule that calls the Variable's operator, since `array * variable` uses the ufunc."""

    def rule(a: Any, b: Any) -> Any:
        if isinstance(a, Variable):
            return getattr(a, f"__{name}__")(b)
        return getattr(b, f"__r{name}__")(a)

    return rule


def _binary(function: Rule) -> Rule:
    return lambda a, b: function(*_with_one_dtype(function.__name__, (a, b)))


def _reduction(function: Rule) -> Rule:
    def rule(a: Variable, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        return function(_as(dtype, a), axis, keepdims=keepdims)

    return rule


def _extreme(function: Rule) -> Rule:
    return lambda a, axis=None, *, keepdims=False: function(a, axis, keepdims)


def _position(function: Rule) -> Rule:
    def rule(a: Variable, axis: int | None = None, *, keepdims: bool = False) -> Variable:
        y = function(a, axis)
        return _expand_dims(y, some_axes(function.__name__, axis, a.ndim)) if keepdims else y

    return rule


def _at_least(ndim: int, x: Variable) -> Variable:
    """Add axes as `numpy.atleast_1d` to `atleast_3d` do: the third last, the others first."""
    while x.ndim < ndim:
        x = F.expand_dims(x, 2 if x.ndim == 2 else 0)
    return x


def _joining(name: str, ndim: int) -> Rule:
    """Make a stacking rule. NumPy accepts parts of different ranks, but `F.hstack` does not."""
    return lambda tup: getattr(F, name)([_at_least(ndim, x) for x in _with_one_dtype(name, tup)])


def _metadata_rule(function: Rule) -> Rule:
    """Make a rule that unwraps Variables, for a function that reads only shapes and dtypes."""
    return lambda *args, **kwargs: function(
        *map(as_array, args), **{key: as_array(value) for key, value in kwargs.items()}
    )


def _average(a: Any, axis: Axes = None, weights: Any = None, *, keepdims: bool = False) -> Variable:
    if weights is None:
        return F.mean(a, axis, keepdims=keepdims)
    # Compute in float64, since a weight may be far outside the range of the values' dtype.
    given = [as_operand("average", x) for x in (a, weights)]
    dtypes = [typed("average", x).dtype for x in given if isinstance(x, Variable)]
    a, weights = _with_one_dtype(
        "average", [_as(float, x) if isinstance(x, Variable) else x for x in given]
    )
    if weights.shape == a.shape:
        y = weighted_mean(a, weights, some_axes("average", axis, a.ndim), keepdims)
    else:
        y = F.mean(a, axis, weights, keepdims)
    return F.cast(y, numpy.result_type(*dtypes))


def _variance_rule(name: str, function: Rule) -> Rule:
    def rule(
        a: Variable,
        axis: Axes = None,
        dtype: Any = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Any:
        a = typed(name, _as(dtype, a))
        return function(a, some_axes(name, axis, a.ndim), ddof, keepdims)

    return rule


def _norm(x: Variable, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Variable:
    count = len(some_axes("linalg.norm", axis, x.ndim))
    if ord is None or (ord, count) in ((2, 1), ("fro", 2)):
        return F.norm(x, axis, keepdims)
    if count == 1 and ord in (1, math.inf):
        return (F.sum if ord == 1 else F.max)(F.absolute(x), axis, keepdims)
    raise TypeError(f"numpy.linalg.norm with ord={ord!r} over {count} axes takes no Variables")


def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Variable:
    lower, upper = a_min if min is None else min, a_max if max is None else max
    is_number = [isinstance(x, int | float | numpy.generic | None) for x in (lower, upper)]
    if all(is_number) and not (lower is None and upper is None):
        return F.clip(a, lower, upper)
    for function, bound in (F.maximum, lower), (F.minimum, upper):
        a = a if bound is None else function(*_with_one_dtype("clip", (a, bound)))
    return a


def _where(condition: Any, x: Any, y: Any, /) -> Variable:
    condition = as_operand("where", condition)
    if not isinstance(condition, Variable):
        condition = get_array_module(condition).asarray(condition, bool)
    return F.where(condition, *_with_one_dtype("where", (x, y)))


def _concatenate(arrays: Any, /, axis: int | None = 0) -> Variable:
    arrays = _with_one_dtype("concatenate", arrays)
    return F.concat(map(F.flatten, arrays), 0) if axis is None else F.concat(arrays, axis)


def _broadcast_arrays(*args: Any) -> tuple[Variable, ...]:
    """Implement `numpy.broadcast_arrays`. Each argument keeps its own dtype."""
    parts = [_with_one_dtype("broadcast_arrays", [x])[0] for x in args]
    shape = numpy.broadcast_shapes(*[x.shape for x in parts])
    return tuple(F.broadcast_to(x, shape) for x in parts)


def _expand_dims(a: Variable, axis: Any) -> Variable:
    for one in sorted(some_axes("expand_dims", axis, a.ndim + len(integers(axis)))):
        a = F.expand_dims(a, one)
    return a


def _flip(m: Variable, axis: Axes = None) -> Variable:
    return functools.reduce(F.flip, some_axes("flip", axis, m.ndim), m)


def _take(a: Variable, indices: Any, axis: int | None = None) -> Variable:
    a, axis = (F.flatten(a), 0) if axis is None else (a, one_axis("take", axis, a.ndim))
    indices = as_array(as_operand("take", indices))
    if getattr(indices, "dtype", None) == numpy.bool_:  # NumPy takes these as 0 and 1
        indices = indices.astype(int)
    return a[(*[slice(None)] * axis, indices)]


def _einsum(*operands: Any, optimize: Any = None) -> Variable:
    places = slice(1, None) if isinstance(operands[0], str) else slice(0, -1, 2)
    listed = list(operands)
    listed[places] = _with_one_dtype("einsum", listed[places])
    return F.einsum(*listed)


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Variable:
    a, b = _with_one_dtype("tensordot", (a, b))
    return F.tensordot(a, b, axes)


def _dot(a: Any, b: Any) -> Variable:
    a, b = _with_one_dtype("dot", (a, b))
    return F.tensordot(a, b, ([a.ndim - 1], [max(b.ndim - 2, 0)])) if a.ndim and b.ndim else a * b


def _outer(a: Any, b: Any) -> Variable:
    a, b = _with_one_dtype("outer", (a, b))
    return a.reshape(a.size, 1) * b.reshape(1, b.size)


def _for_matrices(single: Rule, batched: Rule) -> Rule:
    def rule(a: Variable) -> Variable:
        if a.ndim <= 2:
            return single(a)
        y = batched(a.reshape(math.prod(a.shape[:-2]), *a.shape[-2:]))
        return y.reshape(a.shape[:-2] + y.shape[1:])

    return rule


def _cholesky(a: Variable, /) -> Variable:
    """Implement NumPy's Cholesky, which reads only the lower triangle. So does the gradient."""
    if a.ndim == 2 and a.shape[0] == a.shape[1]:
        a = F.where(get_array_module(a).asarray(numpy.tri(len(a), dtype=bool)), a, a.T)
    return F.cholesky(a)


_SAME_NAME = """absolute arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh exp expm1
    floor log log10 log1p log2 radians reciprocal sign sin sinh sqrt square tan tanh"""
_SPECIAL = {
    **{name: name for name in "erf erfc erfcinv erfcx erfinv log_ndtr ndtr ndtri".split()},
    **{name: name for name in "cbrt expm1 log1p".split()},
    "expit": "sigmoid",
    "log_expit": "log_sigmoid",
    "gammaln": "lgamma",
    "psi": "digamma",
}


def rule_for(function: Any) -> Rule | None:
    """Return the rule for a NumPy function or ufunc or a `scipy.special` ufunc, or None."""
    name = getattr(function, "__name__", "")
    if name in _SPECIAL and function is getattr(sys.modules.get("scipy.special"), name, None):
        return getattr(F, _SPECIAL[name])
    return rules().get(function)


@functools.cache
def rules() -> dict[Any, Rule]:
    """Return the table from each supported NumPy function to its rule."""
    metadata = "empty_like iscomplexobj isrealobj ndim ones_like result_type shape size zeros_like"
    by_name: dict[str, Rule] = {
        **{name: getattr(F, name) for name in _SAME_NAME.split()},
        **{name: _metadata_rule(getattr(numpy, name)) for name in metadata.split()},
        **{x: _binary(getattr(F, x)) for x in "arctan2 fmod logaddexp maximum minimum".split()},
        **{name: _reduction(getattr(F, name)) for name in ("sum", "mean", "prod")},
        **{name: _extreme(getattr(F, name[-3:])) for name in ("max", "min", "amax", "amin")},
        **{x: _joining(x, ndim) for ndim, x in enumerate(("hstack", "vstack", "dstack"), 1)},
        "add": _operator("add"),
        "subtract": _operator("sub"),
        "multiply": _operator("mul"),
        "divide": _operator("truediv"),
        "floor_divide": _operator("floordiv"),
        "power": _operator("pow"),
        "matmul": _operator("matmul"),
        "negative": operator.neg,
        "positive": F.identity,
        "fabs": F.absolute,
        "trunc": F.fix,
        "fix": lambda x: F.fix(x),
        "deg2rad": F.radians,
        "argmax": _position(F.argmax),
        "argmin": _position(F.argmin),
        "cumsum": lambda a, axis=None, dtype=None: F.cumsum(_as(dtype, a), axis),
        "cumprod": lambda a, axis=None, dtype=None: F.cumprod(_as(dtype, a), axis),
        "average": _average,
        "var": _variance_rule("var", variance),
        "std": _variance_rule("std", standard_deviation),
        "clip": _clip,
        "where": _where,
        "concatenate": _concatenate,
        "stack": lambda arrays, axis=0: F.stack(_with_one_dtype("stack", arrays), axis),
        "split": lambda ary, indices_or_sections, axis=0: list(
            F.split_axis(ary, indices_or_sections, axis)
        ),
        "unstack": lambda x, /, *, axis=0: tuple(F.separate(x, axis)),
        "reshape": lambda a, /, shape: F.reshape(a, shape),
        "ravel": lambda a: F.flatten(a),
        "transpose": lambda a, axes=None: F.transpose(a, axes),
        "swapaxes": lambda a, axis1, axis2: F.swapaxes(a, axis1, axis2),
        "moveaxis": lambda a, source, destination: F.moveaxis(a, source, destination),
        "rollaxis": lambda a, axis, start=0: F.rollaxis(a, axis, start),
        "squeeze": lambda a, axis=None: F.squeeze(a, axis),
        "expand_dims": _expand_dims,
        "broadcast_to": lambda array, shape: F.broadcast_to(array, shape),
        "broadcast_arrays": _broadcast_arrays,
        "flip": _flip,
        "fliplr": lambda m: F.fliplr(m),
        "flipud": lambda m: F.flipud(m),
        "tile": lambda A, reps: F.tile(A, reps),
        "repeat": lambda a, repeats, axis=None: F.repeat(a, repeats, axis),
        "pad": lambda array, pad_width, mode="constant", **kw: F.pad(array, pad_width, mode, **kw),
        "take": _take,
        "diagonal": lambda a, offset=0, axis1=0, axis2=1: F.diagonal(a, offset, axis1, axis2),
        "trace": lambda a, offset=0, axis1=0, axis2=1: F.sum(
            F.diagonal(a, offset, axis1, axis2), -1
        ),
        "astype": lambda x, dtype, /: F.cast(x, dtype),
        "copy": lambda a: F.copy(a, a.device),
        "einsum": _einsum,
        "tensordot": _tensordot,
        "dot": _dot,
        "outer": _outer,
        "linalg.matmul": _binary(operator.matmul),
        "linalg.tensordot": _tensordot,
        "linalg.diagonal": lambda x, /, *, offset=0: F.diagonal(x, offset, -2, -1),
        "linalg.norm": _norm,
        "linalg.det": _for_matrices(F.det, F.batch_det),
        "linalg.inv": _for_matrices(F.inv, F.batch_inv),
        "linalg.cholesky": _cholesky,
    }
    return {operator.attrgetter(name)(numpy): rule for name, rule in by_name.items()}

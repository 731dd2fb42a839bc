"""The arithmetic, reductions and products of `mxnet.nd`, and NDArray's Python operators."""

import functools
import math
import operator as python
from collections.abc import Callable
from typing import Any

import numpy

import catenary.functions as F
from catenary._src.autograd.variable import Variable, as_array, as_variable
from catenary._src.base.arrays import force_array
from catenary._src.base.dtypes import is_floating
from catenary.compat._mxnet.base import MXNetError
from catenary.compat._mxnet.ndarray import OPERATORS, NDArray, operator


def _unary(function: Callable[[Variable], Any]) -> Callable[..., Any]:
    return lambda data: function(data)


for _name in """arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh erf erfinv exp expm1
fix floor log log10 log1p log2 radians rcbrt reciprocal relu rsqrt sigmoid sign sin sinh sqrt square
tan tanh""".split():
    operator(_name)(_unary(getattr(F, _name)))
operator("abs")(_unary(abs))
operator("negative")(_unary(python.neg))
operator("trunc")(_unary(F.fix))
operator("gammaln")(_unary(F.lgamma))
operator("degrees")(_unary(lambda x: x * (180 / math.pi)))
operator("softsign")(_unary(lambda x: x / (1 + abs(x))))
operator("logical_not")(_unary(lambda x: (x.array == 0).astype(x.dtype)))
operator("hard_sigmoid")(lambda data, alpha=0.2, beta=0.5: F.clipped_relu(alpha * data + beta, 1.0))
operator("identity")(_unary(F.identity))
operator("stop_gradient", "BlockGrad")(_unary(as_array))
# Halves go away from zero for `round`, and down for `rint`.
operator("round")(_unary(lambda x: F.fix(x) + F.fix(2 * (x - F.fix(x)))))
operator("rint")(_unary(lambda x: F.floor(x) + (x.array - numpy.floor(x.array) > 0.5)))


def _binary(on_floats: Callable[..., Any] | None, on_arrays: Callable[..., Any]) -> Any:
    """Build a binary operator, either of whose operands may be a number.

    `on_floats` is the differentiable form for float Variables, and `on_arrays` is the NumPy form
    for every other case. The result has the arrays' dtype, even for a comparison.
    """

    def function(lhs: Any, rhs: Any) -> Any:
        dtypes = {x.dtype for x in (lhs, rhs) if isinstance(x, Variable)}
        if not all(isinstance(x, Variable | int | float | numpy.number) for x in (lhs, rhs)):
            kinds = f"{type(lhs).__name__} and {type(rhs).__name__}"
            raise TypeError(f"the operands must be NDArrays or numbers, not {kinds}")
        if len(dtypes) > 1:
            raise MXNetError(
                f"the operands have the dtypes {lhs.dtype} and {rhs.dtype}: use astype"
            )
        dtype = dtypes.pop() if dtypes else numpy.dtype(numpy.float32)
        a, b = (x if isinstance(x, Variable) else force_array(x).astype(dtype) for x in (lhs, rhs))
        if on_floats is not None and is_floating(dtype):
            return on_floats(lhs, rhs) if on_floats is python.pow else on_floats(as_variable(a), b)
        return force_array(on_arrays(as_array(a), as_array(b))).astype(dtype)

    return function


def _broadcasting(function: Callable[..., Variable]) -> Callable[..., Variable]:
    return lambda a, b: function(*F.broadcast(a, b))


_BINARY: list[tuple[str, str, Any, Any]] = [
    ("add", "add elemwise_add broadcast_add broadcast_plus", python.add, numpy.add),
    ("sub", "subtract elemwise_sub broadcast_sub broadcast_minus", python.sub, numpy.subtract),
    ("mul", "multiply elemwise_mul broadcast_mul", python.mul, numpy.multiply),
    ("truediv", "divide true_divide elemwise_div broadcast_div", python.truediv, numpy.divide),
    ("mod", "modulo broadcast_mod", lambda a, b: a - (a // b) * b, numpy.mod),
    ("pow", "power broadcast_power", python.pow, numpy.power),
    ("", "maximum broadcast_maximum", _broadcasting(F.maximum), numpy.maximum),
    ("", "minimum broadcast_minimum", _broadcasting(F.minimum), numpy.minimum),
    ("eq", "equal broadcast_equal", None, numpy.equal),
    ("ne", "not_equal broadcast_not_equal", None, numpy.not_equal),
    ("gt", "greater broadcast_greater", None, numpy.greater),
    ("ge", "greater_equal broadcast_greater_equal", None, numpy.greater_equal),
    ("lt", "lesser broadcast_lesser", None, numpy.less),
    ("le", "lesser_equal broadcast_lesser_equal", None, numpy.less_equal),
    ("", "logical_and broadcast_logical_and", None, numpy.logical_and),
    ("", "logical_or broadcast_logical_or", None, numpy.logical_or),
    ("", "logical_xor broadcast_logical_xor", None, numpy.logical_xor),
]


def _add_operators(symbol: str, function: Callable[..., Any], is_arithmetic: bool) -> None:
    def forward(self: NDArray, other: Any) -> Any:
        return NotImplemented if other is None else function(self, other)

    setattr(NDArray, f"__{symbol}__", forward)
    if is_arithmetic:
        setattr(NDArray, f"__r{symbol}__", lambda self, other: function(other, self))
        setattr(NDArray, f"__i{symbol}__", lambda self, other: _in_place(function, self, other))


def _in_place(function: Callable[..., Any], target: NDArray, other: Any) -> NDArray:
    """Apply `a += b` and the like. A recorded one is `a = a + b`, since a graph may hold `a`."""
    result = function(target, other)
    if result._variable.requires_grad:
        return result
    target._assign(result)
    return target


for _symbol, _names, _on_floats, _on_arrays in _BINARY:
    operator(*_names.split())(_binary(_on_floats, _on_arrays))
    if _symbol:
        _add_operators(_symbol, OPERATORS[_names.split()[0]], _on_floats is not None)
for _symbol, _name in ("neg", "negative"), ("abs", "abs"):
    setattr(NDArray, f"__{_symbol}__", functools.partialmethod(OPERATORS[_name]))


@operator("add_n", "ElementWiseSum")
def add_n(*args: Variable) -> Variable:
    if (
        len(args) > 2
        and len({(x.shape, x.dtype) for x in args}) == 1
        and is_floating(args[0].dtype)
    ):
        return F.sum(F.stack(args), 0)  # accurate for any number of terms
    return functools.reduce(python.add, args)


@operator("clip")
def clip(data: Variable, a_min: float, a_max: float) -> Any:
    return F.clip(data, a_min, a_max) if is_floating(data.dtype) else data.array.clip(a_min, a_max)


@operator("where")
def where(condition: Variable, x: Variable, y: Variable) -> Variable:
    """Select from `x` or `y` by `condition`. A 1-D condition selects whole rows."""
    mask = (condition.array != 0).reshape(condition.shape + (1,) * (x.ndim - condition.ndim))
    return F.where(mask, x, y)


@operator("cast", "Cast")
def cast(data: Variable, dtype: Any) -> Any:
    is_smooth = is_floating(data.dtype) and is_floating(numpy.dtype(dtype))
    return F.cast(data, dtype) if is_smooth else data.array.astype(dtype)


def _reduction(on_floats: Callable[..., Variable], on_arrays: Callable[..., Any]) -> Any:
    def function(
        data: Variable, axis: Any = None, keepdims: bool = False, exclude: bool = False
    ) -> Any:
        axes: tuple[int, ...] = ()
        if axis is not None:
            axes = numpy.lib.array_utils.normalize_axis_tuple(axis, data.ndim)
        if exclude or not axes:
            axes = tuple(i for i in range(data.ndim) if i not in axes)
        if is_floating(data.dtype):
            return on_floats(data, axes, keepdims=keepdims)
        return force_array(on_arrays(data.array, axes, keepdims=keepdims)).astype(data.dtype)

    return function


for _name in "sum", "mean", "prod", "max", "min":
    operator(_name, f"{_name}_axis")(_reduction(getattr(F, _name), getattr(numpy, _name)))


@operator("norm")
def norm(data: Variable, ord: int = 2, axis: Any = None, keepdims: bool = False) -> Variable:
    if ord not in (1, 2):
        raise MXNetError(f"norm: ord is 1 or 2, not {ord}")
    if ord == 1:
        return F.sum(abs(data), axis, keepdims)
    return F.norm(data, axis=axis, keepdims=keepdims)


@operator("cumsum")
def cumsum(a: Variable, axis: int | None = None) -> Variable:
    return F.cumsum(a, axis)


@operator("smooth_l1")
def smooth_l1(data: Variable, scalar: float = 1) -> Variable:
    """Compute a loss that is quadratic up to `1 / scalar**2`, and then linear with slope 1."""
    zeros = data.xp.zeros_like(data.array)
    return F.huber_loss(data, zeros, scalar**-2, reduce="no") * scalar**2


def _position(function: Callable[..., Any]) -> Any:
    return lambda data, axis=None, keepdims=False: force_array(
        function(data.array, axis, keepdims=keepdims)
    ).astype(numpy.float32)


operator("argmax")(_position(numpy.argmax))
operator("argmin")(_position(numpy.argmin))


@operator("dot")
def dot(
    lhs: Variable, rhs: Variable, transpose_a: bool = False, transpose_b: bool = False
) -> Variable:
    """Contract the last axis of `lhs` with the first of `rhs`; a flag picks the other end.

    The result is a single matrix product, as in a Dense layer's backward pass, so both round alike.
    """
    k, other = lhs.shape[0 if transpose_a else -1], rhs.shape[-1 if transpose_b else 0]
    if k != other:
        raise MXNetError(f"dot: the shapes {lhs.shape} and {rhs.shape} do not multiply")
    left = lhs.shape[1:] if transpose_a else lhs.shape[:-1]
    right = rhs.shape[:-1] if transpose_b else rhs.shape[1:]
    a = lhs.reshape((k, -1) if transpose_a else (-1, k))
    b = rhs.reshape((-1, k) if transpose_b else (k, -1))
    return F.matmul(a, b, transpose_a, transpose_b).reshape(left + right)


@operator("batch_dot")
def batch_dot(
    lhs: Variable, rhs: Variable, transpose_a: bool = False, transpose_b: bool = False
) -> Variable:
    return F.matmul(lhs, rhs, transpose_a, transpose_b)


@operator("linalg_gemm2")
def gemm2(
    A: Variable, B: Variable, transpose_a: bool = False, transpose_b: bool = False, alpha: float = 1
) -> Variable:
    return F.matmul(A, B, transpose_a, transpose_b) * alpha

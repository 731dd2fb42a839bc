"""The matrix product and the fully connected layer."""

import math

import numpy

from catenary._src.autograd.families import Bilinear, is_unobserved, wrap_result
from catenary._src.autograd.internals import raw_array
from catenary._src.autograd.type_check import invalid
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array
from catenary._src.base.dtypes import SINGLE, is_half
from catenary._src.base.primitives.sums import matrix_product
from catenary._src.functions.array.shape import broadcast_for_grad, reshaped
from catenary._src.functions.math.arithmetic import Add
from catenary._src.functions.math.casting import as_dtype
from catenary._src.functions.operands import Operand, check_same_dtype, common_shape, typed


class MatMul(Bilinear):
    """The product of two stacks of matrices, each of which may be transposed first.

    The transpose flags let each gradient be a single product, already in the layout of its input.
    """

    is_pointwise = False

    def __init__(self, transa: bool, transb: bool) -> None:
        self.transa, self.transb = transa, transb

    def compute(self, a: Array, b: Array) -> Array:
        if is_half(a.dtype):  # BLAS has no float16
            return self.compute(a.astype(SINGLE), b.astype(SINGLE)).astype(a.dtype)
        a = a.swapaxes(-1, -2) if self.transa else a
        b = b.swapaxes(-1, -2) if self.transb else b
        # NumPy's matmul is slow at outer products.
        if a.shape[-1] == 1 and type(a) is numpy.ndarray:
            return a * b
        return matrix_product(a, b)

    def reached(self, index: int, mask: Array) -> Array:
        mask = mask.swapaxes(-1, -2) if (self.transa, self.transb)[index] else mask
        return mask.any((-1, -2)[index], keepdims=True)

    def transpose_left(self, gy: Variable, b: Variable) -> Variable:
        if self.transa:
            return MatMul(self.transb, True)._in_backward(b, gy)
        return MatMul(False, not self.transb)._in_backward(gy, b)

    def transpose_right(self, gy: Variable, a: Variable) -> Variable:
        if self.transb:
            return MatMul(True, self.transa)._in_backward(gy, a)
        return MatMul(not self.transa, False)._in_backward(a, gy)

    def _in_backward(self, a: Variable, b: Variable) -> Variable:
        """Multiply `a` and `b`, and skip the node if no graph, hook or `vmap` would see it."""
        return (
            wrap_result(self.compute(raw_array(a), raw_array(b))) if is_unobserved() else self(a, b)
        )


def _common_dtype(a: Variable, b: Variable) -> tuple[Variable, Variable]:
    if raw_array(a).dtype == raw_array(b).dtype:
        return a, b
    dtype = a.dtype if a.dtype.itemsize > b.dtype.itemsize else b.dtype
    return as_dtype(a, dtype), as_dtype(b, dtype)


def matmul(a: Operand, b: Operand, transa: bool = False, transb: bool = False) -> Variable:
    """Multiply matrices by the rules of `numpy.matmul`. Leading axes are batch axes and broadcast.

    Args:
        a: Left factor, of shape `(..., m, k)` after any transposition, or a vector of shape `(k,)`.
        b: Right factor, of shape `(..., k, n)` after any transposition, or a vector of shape
            `(k,)`.
        transa: Transpose the last two axes of `a` first. This has no effect on a vector.
        transb: Transpose the last two axes of `b` first.

    Returns:
        The product, of shape `(..., m, n)` and in the wider of the two dtypes. If `a` or `b` is a
        vector, the axis `m` or `n` is absent.

    Example:
        >>> F.matmul(numpy.ones((5, 2, 3)), numpy.ones((4, 3)), transb=True).shape
        (5, 2, 4)
    """
    a, b = _common_dtype(typed("matmul", a, role="a"), typed("matmul", b, role="b"))
    shapes = a.shape, b.shape
    if not a.ndim or not b.ndim:
        raise invalid("matmul", f"a scalar is not a matrix: the shapes are {a.shape} and {b.shape}")
    if a.ndim == 1:
        a, transa = reshaped(a, (1, a.size)), False
    if b.ndim == 1:
        b, transb = reshaped(b, (b.size, 1)), False
    left, right = a.shape[-2 if transa else -1], b.shape[-1 if transb else -2]
    if left != right:
        problem = f"a, of shape {shapes[0]}, gives {left} columns, but b, {shapes[1]}, {right} rows"
        raise invalid("matmul", problem)
    batch = common_shape("matmul", a.shape[:-2], b.shape[:-2])
    # Fold the batch into one tall product, which avoids a gradient of b for each batch item.
    if batch and b.ndim == 2 and not transa:
        rows = reshaped(a, (math.prod(a.shape[:-1]), left))
        y = MatMul(False, bool(transb))(rows, b)
        y = reshaped(y, (*a.shape[:-1], y.shape[1]))
    else:
        a, b = (
            broadcast_for_grad(a, batch + a.shape[-2:]),
            broadcast_for_grad(b, batch + b.shape[-2:]),
        )
        y = MatMul(bool(transa), bool(transb))(a, b)
    sides = [n for n, shape in zip(y.shape[-2:], shapes, strict=True) if len(shape) > 1]
    return reshaped(y, (*batch, *sides))


def linear(x: Operand, W: Operand, b: Operand | None = None, n_batch_axes: int = 1) -> Variable:
    """Apply a fully connected layer: `x @ W.T + b`.

    Args:
        x: Input of shape `(*batch, ...)`. All axes after the batch axes are flattened into one axis
            of `features`.
        W: Weights of shape `(outputs, features)`.
        b: Optional bias, of shape `(outputs,)` and with the dtype of `x`.
        n_batch_axes: Number of leading axes of `x` that are batch axes, 1 by default.

    Returns:
        A Variable of shape `(*batch, outputs)`, with the dtype of `x`.

    Example:
        >>> F.linear(numpy.array([[1.0, 2.0]]), numpy.array([[3.0, 4.0]]), numpy.array([0.5]))
        variable([[11.5]])
    """
    x, W = typed("linear", x), typed("linear", W, role="W")
    if n_batch_axes < 1:
        raise ValueError(f"linear: n_batch_axes must be at least 1, not {n_batch_axes}")
    shape, dtype, w_shape = x.shape, x.dtype, W.shape
    if len(shape) <= n_batch_axes:
        problem = f"x, of shape {x.shape}, has no features after {n_batch_axes} batch axes"
        raise invalid("linear", problem)
    if len(w_shape) != 2:
        raise invalid("linear", f"W must be a matrix, but has the shape {W.shape}")
    batch, features = shape[:n_batch_axes], math.prod(shape[n_batch_axes:])
    outputs, expected = w_shape
    if features != expected:
        raise invalid("linear", f"x has {features} features but W expects {expected}")
    y = MatMul(False, True)(*_common_dtype(reshaped(x, (math.prod(batch), features)), W))
    if b is not None:
        b = typed("linear", b, role="b")
        if b.shape != (outputs,):
            raise invalid("linear", f"W has {outputs} outputs but b has the shape {b.shape}")
        check_same_dtype("linear", x, b)
        b = as_dtype(b, y.dtype)
        y = Add()(y, broadcast_for_grad(b, y.shape))  # `Add` is a faster `+`
    return reshaped(as_dtype(y, dtype), (*batch, outputs))

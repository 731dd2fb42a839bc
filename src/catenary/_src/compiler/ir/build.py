"""The IR builder: node constructors that infer shapes and dtypes."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy
from numpy.typing import DTypeLike

from catenary._src.base.arrays import Shape
from catenary._src.base.dtypes import is_boolean, is_floating, is_machine_number
from catenary._src.compiler.ir.graph import DType, Node
from catenary._src.compiler.ir.ops import PREDICATES, Op
from catenary._src.compiler.ir.view import View

BOOL: DType = numpy.dtype(bool)
INDEX: DType = numpy.dtype(numpy.int64)


def is_supported(dtype: DType) -> bool:
    return is_machine_number(dtype) and dtype.isnative


def constant(value: Any, dtype: DTypeLike | None = None) -> Node:
    """Make a constant. An array that repeats one value becomes a broadcast scalar."""
    array = numpy.asarray(value, dtype)
    if array.ndim and array.size:
        bits = array.view(f"u{array.itemsize}")
        if (bits == bits.flat[0]).all():
            return broadcast(constant(array.flat[0]), array.shape)
    return Node(Op.CONSTANT, (), array.shape, array.dtype, array.tobytes())


def full(shape: Shape, value: Any, dtype: DTypeLike) -> Node:
    return broadcast(constant(value, dtype), shape)


def iota(n: int) -> Node:
    return Node(Op.IOTA, (), (n,), INDEX)


def view(x: Node, layout: View) -> Node:
    """Take a strided view of `x`, folding it into any views that `x` already is."""
    if not layout.size:
        return constant(numpy.empty(layout.shape, x.dtype))
    while x.op is Op.VIEW and (joined := layout.through(x.detail)) is not None:
        x, layout = x.inputs[0], joined
    if layout == View.dense(x.shape):
        return x
    return Node(Op.VIEW, (x,), layout.shape, x.dtype, layout)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    return view(x, View.dense(shape))


def permute(x: Node, axes: Sequence[int]) -> Node:
    return view(x, View.dense(x.shape).permute(axes))


def transpose(x: Node) -> Node:
    """Swap the last two axes."""
    axes = list(range(len(x.shape)))
    return permute(x, axes[:-2] + axes[:-3:-1])


def narrow(x: Node, axis: int, start: int, length: int) -> Node:
    return view(x, View.dense(x.shape).narrow(axis, start, length))


def broadcast(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else view(x, View.dense(x.shape).broadcast(shape))


def cast(x: Node, dtype: DTypeLike) -> Node:
    return x if x.dtype == dtype else Node(Op.CAST, (x,), x.shape, numpy.dtype(dtype))


def apply(op: Op, *operands: Node | float) -> Node:
    """Apply an elementwise op with broadcasting. Python numbers take the last node's dtype."""
    dtype = [x for x in operands if isinstance(x, Node)][-1].dtype
    nodes = [x if isinstance(x, Node) else constant(x, dtype) for x in operands]
    shapes = {x.shape for x in nodes}
    shape = shapes.pop() if len(shapes) == 1 else numpy.broadcast_shapes(*shapes)
    return Node(
        op, [broadcast(x, shape) for x in nodes], shape, BOOL if op in PREDICATES else dtype
    )


def barrier(x: Node, after: Node) -> Node:
    """The value of `x`, as a new node that is computed only once `after` has been.

    Work that starts from the result is not merged with the same work on `x`, and cannot run early.
    If both have the same number of rows, each row waits only for the same row, so that tiles work.
    """
    if not x.size or not after.size:
        return x
    kept = 1 if x.shape and x.shape[:1] == after.shape[:1] else 0
    shape = (*x.shape[:kept], *[1] * (len(x.shape) - kept))
    strides = (*View.dense(after.shape).strides[:kept], *[0] * (len(x.shape) - kept))
    return apply(Op.BARRIER, x, cast(view(after, View.of(shape, strides)), x.dtype))


def fold(op: Op, nodes: Iterable[Node]) -> Node:
    """Combine one or more nodes from left to right with an elementwise op."""
    return functools.reduce(functools.partial(apply, op), nodes)


def total(nodes: Iterable[Node]) -> Node:
    return fold(Op.ADD, nodes)


def all_of(conditions: Iterable[Node]) -> Node:
    return fold(Op.BITWISE_AND, conditions)


def identity_of(op: Op, dtype: DType) -> Any:
    """The value that a reduction by `op` starts from."""
    if op in (Op.ADD, Op.MULTIPLY):
        return int(op is Op.MULTIPLY)
    if is_floating(dtype):
        return math.inf if op is Op.MINIMUM else -math.inf
    if is_boolean(dtype):
        return op is Op.MINIMUM
    return numpy.iinfo(dtype).max if op is Op.MINIMUM else numpy.iinfo(dtype).min


def reduce(op: Op, x: Node, axes: Iterable[int] | None = None) -> Node:
    """Reduce by ADD, MULTIPLY, MAXIMUM or MINIMUM along `axes` (default all), with keepdims."""
    axes = range(len(x.shape)) if axes is None else axes
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    if not x.size:
        return full(shape, identity_of(op, x.dtype), x.dtype)
    return Node(Op.REDUCE, (x,), shape, x.dtype, (op, axes)) if axes else x


def everywhere(condition: Node) -> Node:
    """Whether a boolean array is all true, as a scalar."""
    return reshape(reduce(Op.MINIMUM, condition), ())


def matmul(a: Node, b: Node) -> Node:
    """The product of matrices, or of stacks of them that broadcast."""
    batch = numpy.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if not a.size or not b.size:
        return full(shape, 0, a.dtype)
    if batch and b.size == math.prod(b.shape[-2:]):  # one tall product is faster than many
        tall = reshape(a, (a.size // a.shape[-1], a.shape[-1]))
        return reshape(matmul(tall, reshape(b, b.shape[-2:])), shape)
    inputs = [broadcast(x, (*batch, *x.shape[-2:])) for x in (a, b)]
    return Node(Op.MATMUL, inputs, shape, a.dtype)


def update(base: Node, layout: View, x: Node, add: bool = False) -> Node:
    """A copy of `base` with `x` stored in, or added to, the view `layout`."""
    if not layout.size:
        return base
    x = broadcast(x, layout.shape)
    if not add and layout.size == base.size and not layout.may_overlap:
        order = sorted(range(len(x.shape)), key=lambda axis: -layout.strides[axis])
        if layout.permute(order).is_dense:  # every element is replaced
            return reshape(permute(x, order), base.shape)
    return Node(Op.UPDATE, (base, x), base.shape, base.dtype, (layout, add))


def concatenate(pieces: Sequence[Node], axis: int) -> Node:
    first = pieces[0]
    pieces = [x for x in pieces if x.size] or [first]
    if len(pieces) == 1:
        return pieces[0]
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in pieces), *first.shape[axis + 1 :])
    return Node(Op.CONCATENATE, pieces, shape, first.dtype, axis)

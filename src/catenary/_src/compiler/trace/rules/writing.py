"""Lowering rules for the functions that write to an array in place."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy

from catenary._src.base.dtypes import is_boolean, is_floating, is_integral
from catenary._src.base.primitives.scatters import add_scattered
from catenary._src.base.primitives.sums import add_at
from catenary._src.base.user_frames import user_line
from catenary._src.compiler import errors
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.build import apply
from catenary._src.compiler.ir.call import map_leaves
from catenary._src.compiler.ir.graph import DType, Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.trace.rules.indexing import (
    Selection,
    is_basic,
    is_mask,
    parts_of,
    select,
    without_masks,
)
from catenary._src.compiler.trace.rules.registry import (
    as_node,
    broadcast_as_assigned,
    concrete,
    writes,
)
from catenary._src.compiler.trace.rules.ufuncs import Method
from catenary._src.compiler.trace.tracer import Tracer


def _dry_run(function: Any, x: Tracer, *args: Any) -> Callable[[], object]:
    """Try a write on a copy to raise NumPy's errors. Return a callable for the real write."""
    plain = map_leaves(concrete, args)
    x._recording.attempt(function, x._value.copy() if x._is_writeable else x._value, *plain)
    return lambda: function(x._concrete(), *plain)


def _assign(x: Tracer, index: Any, node: Node, perform: Any, add: bool) -> None:
    """Store or add `node` at `x[index]`."""
    index = without_masks(index)
    parts = parts_of(index)
    if all(map(is_basic, parts)):
        target = _viewed(x, parts)
        target._write(broadcast_as_assigned(node, target.shape), perform, add)
    elif not numpy.size(x._value[map_leaves(concrete, index)]):
        x[index]  # the read checks the bounds, and that the selection stays empty
    else:
        selection = select(x, index)
        source = selection.source
        source._write(_scatter(as_node(source), selection, node, add), perform)


def _viewed(x: Tracer, parts: tuple[Any, ...]) -> Tracer:
    """`x[parts]` for a basic index, as a view even if it is one element."""
    return x[parts if any(part is ... for part in parts) else (*parts, ...)]


def _scatter(base: Node, selection: Selection, node: Node, add: bool) -> Node:
    """`base`, which has the shape of `selection.source`, with `node` stored or added there."""
    _, table, rows, shape, order = selection
    values = broadcast_as_assigned(node, tuple(shape[axis] for axis in order))
    values = build.permute(values, numpy.argsort(order).tolist())
    inputs = (
        build.reshape(base, table),
        build.reshape(rows, (rows.size,)),
        build.reshape(values, (rows.size, table[1])),
    )
    return build.reshape(Node(Op.SCATTER, inputs, table, base.dtype, add), base.shape)


def _expect_in_range(scalar: Any, dtype: DType) -> None:
    """Check that a scalar fits `dtype`. NumPy casts an array regardless, but a scalar may raise."""
    if not numpy.can_cast(scalar.dtype, dtype):
        limits, wide = numpy.iinfo(dtype), scalar.astype(numpy.float64)
        scalar._recording.expect((wide > limits.min - 1) & (wide < limits.max + 1))


@writes(operator.setitem)
def _setitem(x: Tracer, index: Any, value: Any) -> None:
    perform = _dry_run(operator.setitem, x, index, value)
    if type(value) is Tracer and numpy.isscalar(value) and is_integral(x.dtype):
        _expect_in_range(value, x.dtype)
        if x._recording.is_abandoned:
            x[index] = value
            return
    node, parts = as_node(value, x.dtype), parts_of(index)
    if len(parts) == 1 and is_mask(parts[0]):
        mask = as_node(parts[0])
        rest = x.shape[len(mask.shape) :]
        if node.size == 1 or len(node.shape) <= len(rest):  # all positions get the same value
            mask = build.reshape(mask, mask.shape + (1,) * len(rest))
            x._write(apply(Op.WHERE, mask, broadcast_as_assigned(node, rest), x._node()), perform)
            return
    _assign(x, index, node, perform, add=False)


def _accumulate(method: Any, ufunc: numpy.ufunc, x: Tracer, index: Any, value: Any) -> None:
    perform = _dry_run(method, x, index, value)
    node = as_node(value)
    if is_boolean(x.dtype) or (is_floating(node.dtype) and not is_floating(x.dtype)):
        what = f"{method.__name__} of {node.dtype} on an array of {x.dtype}"
        x._recording.fail(errors.unsupported(user_line(), what))
    node = build.cast(node, x.dtype)
    node = node if ufunc is numpy.add else apply(Op.NEGATIVE, node)
    _assign(x, index, node, perform, add=True)


for _method in Method(numpy.add, "at"), Method(numpy.subtract, "at"):
    writes(_method)(functools.partial(_accumulate, _method, _method.ufunc))
writes(add_at)(functools.partial(_accumulate, add_at, numpy.add))


@writes(add_scattered)
def _add_scattered(total: Tracer, index: tuple[Any, ...], values: Any) -> None:
    """Record a plain sum, which `passes/scatters.py` collects. `total` must be row-major."""
    if not values.size:
        return
    index, node = without_masks(index), as_node(values)
    is_basic_index = all(map(is_basic, index))
    if is_basic_index:
        target = _viewed(total, index)
    else:
        selection = select(total, index)
        target = selection.source
        node = _scatter(build.full(target.shape, 0, node.dtype), selection, node, add=True)
    layout = total._storage.view_of(target._value)
    term = build.update(build.full(total.shape, 0, node.dtype), layout, node, is_basic_index)
    plain = map_leaves(concrete, (index, values))
    perform = functools.partial(add_scattered, total._concrete(), *plain)
    if term.varies or total._storage.current is not None:
        total._write(apply(Op.ADD, total._node(), term), perform)
    else:  # both are constants, and each node for `total` would hold a copy of it
        perform()


@writes(numpy.copyto)
def _copyto(dst: Tracer, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    perform = _dry_run(numpy.copyto, dst, src, casting, where)
    node = broadcast_as_assigned(as_node(src, dst.dtype), dst.shape)
    if where is not True:
        node = apply(Op.WHERE, as_node(where, build.BOOL), node, dst._node())
    dst._write(node, perform)


@writes(numpy.fill_diagonal)
def _fill_diagonal(a: Tracer, val: Any, wrap: Any = False) -> None:
    _dry_run(numpy.fill_diagonal, a, val, wrap)
    if wrap or numpy.shape(val) not in ((), (min(a.shape),)):
        a._recording.fail(errors.unsupported(user_line(), "a fill_diagonal that wraps or repeats"))
    a[(numpy.arange(min(a.shape)),) * a.ndim] = val

"""Lowering rules for advanced indexing. Basic indexing returns views, which need no rule."""

import math
import operator
from typing import Any, NamedTuple

import numpy

from catenary._src.base.dtypes import is_boolean
from catenary._src.base.tracing_hooks.tracing import Traced
from catenary._src.base.user_frames import user_line
from catenary._src.compiler import errors
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.build import apply
from catenary._src.compiler.ir.call import leaves, map_leaves
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.trace.rules.registry import Fixed, as_node, concrete, lowers
from catenary._src.compiler.trace.tracer import Tracer


def parts_of(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def is_basic(part: Any) -> bool:
    """Whether this part of an index is a slice, a fixed integer, None or an ellipsis."""
    if type(part) is Tracer or isinstance(part, bool | numpy.bool_ | numpy.ndarray):
        return False
    return part is None or part is ... or type(part) is slice or hasattr(part, "__index__")


def is_mask(part: Any) -> bool:
    return not is_basic(part) and is_boolean(numpy.asarray(map_leaves(concrete, part)).dtype)


def without_masks(index: Any) -> Any:
    """Pin the traced boolean masks in `index`, since their values decide the result's shape."""
    parts = [
        x._pinned(errors.data_shape) if type(x) is Tracer and is_mask(x) else x
        for x in parts_of(index)
    ]
    return tuple(parts) if type(index) is tuple else parts[0]


def moves(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether this call indexes with a tracer, so that even a view's position may vary."""
    return function is operator.getitem and any(type(x) is Tracer for x in parts_of(args[1]))


def needs_checking(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a read with an empty result has traced indices, which may fail on a later call."""
    is_read = function in (operator.getitem, numpy.take, numpy.take_along_axis)
    indices = leaves((args[1:], kwargs))
    return is_read and any(isinstance(x, Traced) and numpy.size(concrete(x)) for x in indices)


class Selection(NamedTuple):
    """An advanced index, expressed as a selection of rows from a matrix.

    Attributes:
        source: A view of the array, with the indexed axes first.
        table: The shape of `source` as a matrix, with the indexed axes flattened into rows.
        rows: The row numbers, in the shape that the index arrays broadcast to.
        order: The permutation that gives NumPy's axis order, once the selected rows' columns are
            unflattened.
    """

    source: Tracer
    table: tuple[int, int]
    rows: Node
    shape: tuple[int, ...]
    order: list[int]


def select(x: Tracer, index: Any) -> Selection:
    """Convert an advanced index of `x` to a `Selection`, and add its bounds checks."""
    parts: list[Any] = []
    for part in parts_of(index):
        if not is_mask(part):
            parts.append(part)
        elif numpy.ndim(part):
            parts += numpy.nonzero(part)
        else:
            x._recording.fail(errors.unsupported(user_line(), "a boolean scalar as an index"))
    is_advanced = [not (p is None or p is ... or type(p) is slice) for p in parts]
    spanned = x.ndim - sum(part is not None and part is not ... for part in parts)
    axes, axis = [], 0
    for part, advanced in zip(parts, is_advanced, strict=True):
        axes += [axis] * advanced
        axis += spanned if part is ... else 1
    whole = x[tuple(slice(None) if a else p for p, a in zip(parts, is_advanced, strict=True))]
    rest = [i for i in range(whole.ndim) if i not in axes]
    source = whole.transpose(axes + rest)

    rows = build.constant(0, build.INDEX)
    indices = [part for part, advanced in zip(parts, is_advanced, strict=True) if advanced]
    for part, n in zip(indices, source.shape, strict=False):
        i = as_node(part, build.INDEX)
        within = apply(Op.BITWISE_AND, apply(Op.LESS_EQUAL, -n, i), apply(Op.LESS, i, n))
        x._recording.require(within)
        i = apply(Op.WHERE, apply(Op.LESS, i, 0), apply(Op.ADD, i, n), i)
        rows = apply(Op.ADD, apply(Op.MULTIPLY, rows, n), i)

    # As in NumPy, the broadcast index axes stay in place if the advanced indices are adjacent, and
    # otherwise come first.
    first = is_advanced.index(True)
    place = axes[0] if all(is_advanced[first : first + len(axes)]) else 0
    rank, others = len(rows.shape), source.shape[len(axes) :]
    order = [*range(rank, rank + place), *range(rank), *range(rank + place, rank + len(others))]
    table = (math.prod(source.shape[: len(axes)]), math.prod(others))
    return Selection(source, table, rows, rows.shape + others, order)


@lowers(operator.getitem)
def _getitem(y: Any, x: Any, index: Any) -> Node:
    if not x.ndim:
        return as_node(x)
    if all(map(is_basic, parts_of(index))):
        return as_node(x[(*parts_of(index), ...)])  # one element, which NumPy copies
    source, table, rows, shape, order = select(x, index)
    inputs = build.reshape(as_node(source), table), build.reshape(rows, (rows.size,))
    taken = Node(Op.TAKE, inputs, (rows.size, table[1]), y.dtype)
    return build.permute(build.reshape(taken, shape), order)


@lowers(numpy.take)
def _take(y: Any, a: Any, indices: Any, axis: Fixed = None) -> Node | None:
    if type(a) is not Tracer or not a.ndim or is_mask(indices):
        return None
    if axis is None:
        return as_node(a.reshape(-1)[indices,])
    return as_node(a[(slice(None),) * (axis % a.ndim) + (indices,)])


@lowers(numpy.take_along_axis)
def _take_along_axis(y: Any, arr: Any, indices: Any, axis: Fixed = -1) -> Node | None:
    if type(arr) is not Tracer or axis is None:
        return None
    grid: list[Any] = list(numpy.indices(arr.shape, sparse=True))
    grid[axis] = indices
    return as_node(arr[tuple(grid)])

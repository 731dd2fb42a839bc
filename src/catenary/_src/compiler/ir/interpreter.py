"""The reference interpreter, in plain NumPy. Every pass and back end is tested against it."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.dtypes import is_floating
from catenary._src.base.primitives.sums import add_at, matrix_product, sum_along
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.ops import FROM_SCIPY, MULTIPLE_RESULTS, Op


def interpret(graph: Graph, inputs: Sequence[Array]) -> list[Array] | None:
    """Run a graph: store into `inputs` and return the outputs, or None if a check fails."""
    values = _values(graph, inputs)
    if values is None or not all(values[check] for check in graph.checks):
        return None
    for target, value in graph.stores:
        inputs[target.detail][...] = values[value]
    return [numpy.array(values[node], order="C") for node in graph.outputs]


def _values(graph: Graph, inputs: Sequence[Array]) -> dict[Node, Any] | None:
    """The value of every node, or None if a callback fails."""
    values: dict[Node, Any] = {}
    for node in graph.nodes():
        if node.op is Op.INPUT:
            values[node] = inputs[node.detail].copy() if graph.stores else inputs[node.detail]
        else:
            values[node] = evaluate(node, [values[x] for x in node.inputs])
            if values[node] is None:
                return None
    return values


def evaluate(node: Node, operands: Sequence[Any]) -> Any:
    """The value of one node, given those of its inputs."""
    with numpy.errstate(all="ignore"):
        value = _evaluate(node, *operands)
        return value if node.op in MULTIPLE_RESULTS else numpy.asarray(value, node.dtype)


def _evaluate(node: Node, *xs: Any) -> Any:
    match node.op:
        case Op.CONSTANT:
            return node.value
        case Op.IOTA:
            return numpy.arange(node.size)
        case Op.VIEW:
            return node.detail.of_array(xs[0])
        case Op.UPDATE:
            layout, add = node.detail
            addresses = layout.of_array(numpy.arange(node.size))
            return _stored(xs[0].reshape(-1), addresses, xs[1], add).reshape(node.shape)
        case Op.CONCATENATE:
            return numpy.concatenate(xs, node.detail)
        case Op.TAKE:
            return numpy.take(xs[0], xs[1], axis=0, mode="clip")
        case Op.SCATTER:
            return _stored(xs[0], xs[1].clip(0, len(xs[0]) - 1), xs[2], node.detail)
        case Op.REDUCE:
            op, axes = node.detail
            if op is Op.ADD and is_floating(node.dtype):
                return sum_along(xs[0], axes)
            return _ufunc(op).reduce(xs[0], axes, node.dtype, keepdims=True)
        case Op.SCAN:
            return _ufunc(node.detail).accumulate(xs[0], 1, node.dtype)
        case Op.MATMUL:
            return sum(map(matrix_product, xs[::2], xs[1::2]))
        case Op.CALL:
            return node.detail(xs)
        case Op.LOOP:
            return node.detail.run(xs, functools.partial(interpret, node.detail.body), numpy)
        case Op.RESULT:
            return xs[0][node.detail]
        case Op.CAST:
            return xs[0].astype(node.dtype)
        case Op.BARRIER:
            return xs[0]
        case Op.WHERE:
            return numpy.where(*xs)
    return _ufunc(node.op)(*xs)


def _stored(base: Array, index: Array, values: Array, add: bool) -> Array:
    result = base.copy()
    if add:
        add_at(result, (index,), values)
    else:
        result[index] = values
    return result


def _ufunc(op: Op) -> Any:
    return getattr(
        importlib.import_module("scipy.special") if op in FROM_SCIPY else numpy, op.value
    )

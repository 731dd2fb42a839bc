"""Batching, as in `vmap`: rewriting the graph for one example into the graph for a batch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.dtypes import is_floating
from catenary._src.base.user_frames import Line
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.call import Call, Operand
from catenary._src.compiler.ir.closure import OpenLoop
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.ir.loop import parameter
from catenary._src.compiler.ir.ops import ELEMENTWISE, Op
from catenary._src.compiler.ir.order import postorder
from catenary._src.compiler.ir.view import View

#: Ops that are jointly linear in all their floating-point operands.
_LINEAR = {Op.VIEW, Op.UPDATE, Op.CONCATENATE, Op.ADD, Op.SUBTRACT, Op.NEGATIVE, Op.WHERE, Op.TAKE}


class BatchGraph:
    """Maps the nodes of one example to batched nodes, which have a new leading axis.

    Args:
        size: The number of examples.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._batched: dict[Node, Node | None] = {}  # None where all examples share the node
        self._totals: dict[Node, Node] = {}
        self._loop_results: dict[Node, list[Node]] = {}

    def assign(self, node: Node, batch: Node) -> None:
        """Bind the input `node` to `batch`, which has one row per example."""
        self._batched[node] = batch

    def differs(self, node: Node) -> bool:
        """Whether `node` depends on the example."""
        batched = self._batched
        for x in postorder([node], lambda x: x.inputs if x.varies else (), batched):
            batched[x] = self._rewrite(x) if any(map(batched.get, x.inputs)) else None
        return batched[node] is not None

    def stacked(self, node: Node) -> Node:
        """The value of `node` for each example."""
        self.differs(node)
        return self._batched[node] or build.broadcast(node, (self.size, *node.shape))

    def carried(self, lines: Mapping[Node, Line]) -> dict[Node, Line]:
        """Transfer the source lines in `lines` to the batched nodes made so far."""
        batched = ((self._batched.get(node) or node, line) for node, line in lines.items())
        return {x.inputs[0] if x.op is Op.VIEW else x: line for x, line in reversed([*batched])}

    def total(self, node: Node) -> Node:
        """The sum of `node` over the examples.

        The sum is pushed toward the inputs as far as linearity allows. So the gradient of a shared
        weight becomes one matrix product, and a Laplacian propagates one second derivative instead
        of one per direction.
        """
        for x in postorder([node], self._summands, self._totals):
            self._totals[x] = self._sum(x)
        return self._totals[node]

    def contracted(self, node: Node, table: Node | None = None) -> Node:
        """Sum a MATMUL over the examples as one product, or add all their SCATTERs to `table`."""
        a, b = map(self.stacked, node.inputs[-2:])
        if table is not None:
            return node.with_inputs([table, _merged(a), _merged(b)])
        *batch, m, n = node.shape
        last, inner = len(node.shape), self.size * a.shape[-1]
        a = build.permute(a, [*range(1, last), 0, last])
        b = build.permute(b, [*range(1, last - 1), 0, last - 1, last])
        return build.matmul(
            build.reshape(a, (*batch, m, inner)), build.reshape(b, (*batch, inner, n))
        )

    def _summands(self, node: Node) -> list[Node]:
        """The operands into which the sum over examples can be pushed, by linearity."""
        if not self.differs(node) or node.dtype == numpy.float16:
            return []
        differing = [x for x in node.inputs if self.differs(x)]
        floats = [x for x in node.inputs if is_floating(x.dtype)]
        if node.op in _LINEAR or (node.op is Op.REDUCE and node.detail[0] is Op.ADD):
            return floats if all(x in floats for x in differing) else []
        if node.op in (Op.MULTIPLY, Op.MATMUL) and len(node.inputs) == 2:
            return differing if len(differing) == 1 else []
        if node.op is Op.DIVIDE and not self.differs(node.inputs[1]):
            return differing
        return [node.inputs[0]] if node.op is Op.SCATTER and node.detail else []

    def _sum(self, node: Node) -> Node:
        summands = self._summands(node)
        if summands and node.op is Op.SCATTER:
            return self.contracted(node, self._totals[node.inputs[0]])
        if summands:
            return node.with_inputs([self._totals[x] if x in summands else x for x in node.inputs])
        if node.op is Op.MATMUL and len(node.inputs) == 2 and all(map(self.differs, node.inputs)):
            return self.contracted(node)
        wide = numpy.promote_types(node.dtype, numpy.float32)
        if self.differs(node):
            total = build.reduce(Op.ADD, build.cast(self.stacked(node), wide), [0])
        else:
            total = build.apply(Op.MULTIPLY, build.cast(node, wide), self.size)
        return build.cast(build.reshape(total, node.shape), node.dtype)

    def _rewrite(self, node: Node) -> Node:
        size, detail = self.size, node.detail
        shape = (size, *node.shape)
        if node.op is Op.LOOP:
            self._loop_results[node] = self._loop(node)
            return node  # a loop has no value, so any node will do to mark it as batched
        if node.op is Op.RESULT and node.inputs[0].op is Op.LOOP:
            return self._loop_results[node.inputs[0]][detail]
        if node.op is Op.RESULT:
            return Node(node.op, [self._either(node.inputs[0])], shape, node.dtype, detail)
        xs = [self._batched[x] or build.broadcast(x, (size, *x.shape)) for x in node.inputs]
        match node.op:
            case Op.VIEW:
                return build.view(xs[0], self._repeated(detail, node.inputs[0]))
            case Op.UPDATE:
                detail = self._repeated(detail[0], node), detail[1]
            case Op.CONCATENATE:
                detail += 1
            case Op.REDUCE:
                detail = detail[0], tuple(axis + 1 for axis in detail[1])
            case Op.SCAN:
                x = _merged(xs[0])
                return build.reshape(Node(node.op, [x], x.shape, x.dtype, detail), shape)
            case Op.TAKE | Op.SCATTER:
                return build.reshape(self._rows(node, xs), shape)
            case Op.MATMUL:
                return build.total(map(self._product, node.inputs[::2], node.inputs[1::2]))
            case Op.CALL:
                results = tuple(((size, *shape), dtype) for shape, dtype in detail.results)
                operands = tuple(Operand(i, is_scalar=False) for i in range(len(xs)))
                shape, detail = (), Call(_EachExample(detail), results, (operands, {}), ())
            case op if op not in ELEMENTWISE:
                raise NotImplementedError(f"batching has no rule for the op {op}")
        return Node(node.op, xs, shape, node.dtype, detail)

    def _loop(self, node: Node) -> list[Node]:
        """Batch a LOOP, and return its results.

        If the examples stop at different times, the loop runs until the last has stopped. A mask
        then keeps the carries of the others as they were, and their rows zero.
        """
        size, loop, (trips, *operands) = self.size, node.detail, node.inputs
        outputs, first_constant = loop.body.outputs, loop.carries + loop.sequences
        inputs = [
            parameter(i, x.shape[loop.carries <= i < first_constant :], x.dtype)
            for i, x in enumerate(operands)
        ]
        batched, count = {i for i, x in enumerate(operands) if self._batched[x]}, -1
        while len(batched) != count:  # a batched carry can make another one batched
            count, inner = len(batched), BatchGraph(size)
            for i in batched:
                inner.assign(inputs[i], parameter(i, (size, *inputs[i].shape), inputs[i].dtype))
            is_masked = bool(self._batched[trips]) or loop.condition in batched
            batched |= {i for i in range(loop.carries) if is_masked or inner.differs(outputs[i])}
        inputs = [inner.stacked(x) if i in batched else x for i, x in enumerate(inputs)]
        operands = [self.stacked(x) if i in batched else x for i, x in enumerate(operands)]
        is_stacked = [
            i in batched if i < loop.carries else is_masked or inner.differs(y)
            for i, y in enumerate(outputs)
        ]
        ys = [inner.stacked(y) if flag else y for y, flag in zip(outputs, is_stacked, strict=True)]

        body = OpenLoop(constants=dict(zip(inputs, operands, strict=True)))
        for i, x in enumerate(inputs[:first_constant]):
            del body.constants[x]
            if i >= loop.carries:
                body.sequences[x] = _swapped(operands[i]) if i in batched else operands[i]
        condition = None if loop.condition is None else inputs[loop.condition]
        if is_masked:
            row, limits = parameter(-1, (), build.INDEX), parameter(-2, (size,), build.INDEX)
            body.sequences[row], body.constants[limits] = (
                build.iota(loop.length),
                self.stacked(trips),
            )
            trips = _largest(body.constants[limits])
            active = build.all_of([build.apply(Op.LESS, row, limits), *filter(None, [condition])])
            for i, y in enumerate(ys):
                mask = build.reshape(active, (size,) + (1,) * (len(y.shape) - 1))
                other = inputs[i] if i < loop.carries else build.constant(0, y.dtype)
                ys[i] = build.apply(Op.WHERE, mask, y, other)
            if condition is not None:
                condition = parameter(-3, (), build.BOOL)
                body.carries[condition] = (
                    _largest(operands[loop.condition]),
                    _largest(ys[loop.condition]),
                )
        body.carries |= {inputs[i]: (operands[i], ys[i]) for i in range(loop.carries)}
        body.stacks = ys[loop.carries :]
        lines = inner.carried(loop.body.lines)
        finals, stacks, _ = body.close(loop.length, trips, loop.reverse, condition, lines)
        results = [*(finals[x] for x in inputs[: loop.carries]), *(stacks[y] for y in body.stacks)]
        return [
            (y if i < loop.carries else _swapped(y))
            if flag
            else build.broadcast(y, (size, *y.shape))
            for i, (y, flag) in enumerate(zip(results, is_stacked, strict=True))
        ]

    def _either(self, node: Node) -> Node:
        return self._batched[node] or node

    def _repeated(self, view: View, source: Node) -> View:
        return View.of((self.size, *view.shape), (source.size, *view.strides), view.offset)

    def _rows(self, node: Node, xs: list[Node]) -> Node:
        """Batch a TAKE or a SCATTER, by concatenating the tables of all the examples."""
        table, rows = node.inputs[0], xs[1]
        if node.op is Op.SCATTER or self._batched[table]:
            starts = build.apply(Op.MULTIPLY, build.iota(self.size), table.shape[0])
            rows = build.apply(Op.ADD, clamped(rows, table), build.reshape(starts, (self.size, 1)))
            table = _merged(xs[0])
        shape = (self.size * node.shape[0], node.shape[1])
        operands = [table, _merged(rows), *map(_merged, xs[2:])]
        return Node(node.op, operands, shape, node.dtype, node.detail)

    def _product(self, a: Node, b: Node) -> Node:
        if len(a.shape) == 2 and not self._batched[a]:  # transposing gives one tall product
            flipped = build.transpose(self.stacked(b)), build.transpose(a)
            return build.transpose(build.matmul(*flipped))
        return build.matmul(self.stacked(a), self._either(b))


def clamped(rows: Node, table: Node) -> Node:
    """Clamp row numbers as TAKE and SCATTER do, so that none reaches another example's table."""
    return build.apply(Op.MINIMUM, build.apply(Op.MAXIMUM, rows, 0), table.shape[0] - 1)


def _swapped(x: Node) -> Node:
    return build.permute(x, [1, 0, *range(2, len(x.shape))])


def _largest(x: Node) -> Node:
    return build.reshape(build.reduce(Op.MAXIMUM, x), ())


def _merged(x: Node) -> Node:
    return build.reshape(x, (math.prod(x.shape[:2]), *x.shape[2:]))


@dataclass(frozen=True)
class _EachExample:
    """Batches a callback by calling it on each example in turn."""

    call: Call

    @property
    def __name__(self) -> str:
        return repr(self.call)

    def __call__(self, *batches: Array) -> Sequence[Array]:
        results = [self.call([x[i, ...] for x in batches]) for i in range(len(batches[0]))]
        return [numpy.stack(rows) for rows in zip(*results, strict=True)]

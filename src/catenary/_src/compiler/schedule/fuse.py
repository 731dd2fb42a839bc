"""Fusion: from a graph of whole-array values to kernels over buffers.

Nodes are visited backwards from the results. A kernel's *depth* is the length of the longest chain
of kernels that must run after it. Each elementwise node is computed as late as possible, in the
loop of its deepest user, and loops of equal depth that share a node are merged. A value is stored
to memory only if a later kernel needs it, and is never computed twice. Views, iotas and widening
casts are the exception: they are free, so each user recomputes them.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from catenary._src.base.arrays import Shape
from catenary._src.base.dtypes import is_floating
from catenary._src.compiler.ir.call import results_of
from catenary._src.compiler.ir.graph import Graph, Node
from catenary._src.compiler.ir.ops import ELEMENTWISE, Op
from catenary._src.compiler.ir.order import postorder
from catenary._src.compiler.ir.view import View
from catenary._src.compiler.passes.cancellation import cancelling_sums
from catenary._src.compiler.schedule.commit import order_commits
from catenary._src.compiler.schedule.kernels import (
    Access,
    Buffer,
    Callback,
    FusedLoop,
    Gate,
    Instruction,
    Kernel,
    PrefixScan,
    Product,
    Repeat,
    Scatter,
    Take,
    in_dependency_order,
)

#: The most nodes in one loop. Compilers take more than linear time for a long body, such as that of
#: an unrolled recurrence.
LARGEST_LOOP = 256


def fuse(graph: Graph) -> list[Kernel]:
    """Fuse `graph` into kernels, and return them in a valid execution order."""
    return _Fusion(graph).kernels()


@dataclass(eq=False)
class _Group:
    """A loop under construction. A loop with a `combine` op has one store and is never merged."""

    shape: Shape
    depth: int
    stores: list[tuple[Node, Access, Node | None]] = field(default_factory=list)
    size: int = 0  # the number of nodes that it computes
    combine: Op | None = None
    reduces: bool = False
    waits_for: list[Node] = field(default_factory=list)
    joined: _Group | None = None

    def root(self) -> _Group:
        group = self
        while group.joined is not None:
            group = group.joined
        return group


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.order = {node: i for i, node in enumerate(graph.nodes())}
        self.uses, self.cancelling = graph.uses(), cancelling_sums(graph)
        self.buffers: dict[Node, Buffer] = {}
        self.loops_using: dict[Node, list[_Group]] = collections.defaultdict(list)
        self.needed_at: dict[Node, int] = {}  # the deepest kernel that reads it from memory
        self.home: dict[Node, _Group] = {}
        self.groups: list[_Group] = []
        self.others: list[tuple[int, Node]] = []
        self.starts: dict[Node, Node] = {}  # the node for each update's initial contents
        self.producers: dict[Node, list[Kernel]] = collections.defaultdict(list)
        self.sources: dict[Kernel, list[Node]] = collections.defaultdict(list)

        for number, node in enumerate(graph.outputs):
            self.place_output(node, Buffer(node.size, node.dtype, output=number))
        for target, value in graph.stores:
            self.store(value, self.whole(target), None, depth=0)
        for check in graph.checks:
            self.need(check, 0)
        for node in reversed(self.order):
            self.visit(node)

    # Deciding what is computed where

    def place_output(self, node: Node, buffer: Buffer) -> None:
        source = node.inputs[0] if _is_slice(node) and node.size == node.inputs[0].size else node
        if source.inputs and source.op is not Op.VIEW and source not in self.buffers:
            self.buffers[source] = buffer
            self.need(source, -1)
        elif node.size:
            self.store(node, Access(buffer, View.dense(node.shape)), None, depth=0)

    def need(self, node: Node, depth: int) -> None:
        self.needed_at[node] = max(depth, self.needed_at.get(node, depth))

    def store(self, value: Node, target: Access, makes: Node | None, depth: int) -> _Group:
        group = _Group(value.shape, depth, [(value, target, makes)])
        self.groups.append(group)
        self.loops_using[value].append(group)
        return group

    def visit(self, node: Node) -> None:
        if node.op is Op.VIEW or _is_widening(node):
            self.visit_free(node)
        elif node.op in ELEMENTWISE:
            self.visit_elementwise(node)
        elif node.op is Op.IOTA:
            if node in self.needed_at:
                self.store(node, self.whole(node), node, self.needed_at[node] + 1)
        elif node.op not in (Op.INPUT, Op.CONSTANT):
            for group in self.loops_using[node]:
                self.need(node, group.depth)
            self.visit_stored(node, self.needed_at[node] + 1)

    def visit_free(self, node: Node) -> None:
        (source,) = node.inputs
        if node in self.needed_at:
            if _is_slice(node):
                self.need(source, self.needed_at[node])
            else:
                self.store(node, self.whole(node), node, self.needed_at[node] + 1)
        if node.op is not Op.VIEW:
            self.loops_using[source] += self.loops_using[node]
        elif source.op is not Op.IOTA:
            for group in self.loops_using[node]:
                self.need(source, group.depth)

    def visit_elementwise(self, node: Node) -> None:
        users = list(dict.fromkeys(group.root() for group in self.loops_using[node]))
        deepest = max((group.depth for group in users), default=0)
        if sum(group.size for group in users if group.depth == deepest) >= LARGEST_LOOP:
            self.need(node, deepest)
        if len(users) == 1 and node not in self.needed_at:
            home = users[0]
        else:
            depths = [group.depth + (group.combine is not None) for group in users]
            depth = max([*depths, self.needed_at.get(node, -1) + 1])
            near = [group for group in users if group.depth == depth]
            if near:
                home = near[0]
            else:
                home = _Group(node.shape, depth)
                self.groups.append(home)
            for group in near[1:]:
                group.joined = home
                home.size += group.size
                home.stores += group.stores
                home.waits_for += group.waits_for
            if node in self.needed_at or len(near) < len(users):
                home.stores.append((node, self.whole(node), node))
        self.home[node] = home
        home.size += 1
        for x in node.inputs:
            self.loops_using[x].append(home)

    def visit_stored(self, node: Node, depth: int) -> None:
        """Place an operation whose result is always in memory."""
        if node.op is Op.RESULT:
            self.need(node.inputs[0], depth - 1)
            return
        buffer, dense = self.whole(node)
        match node.op:
            case Op.REDUCE:
                target = Access(buffer, dense.broadcast(node.inputs[0].shape))
                group = self.store(node.inputs[0], target, node, depth)
                group.combine, group.reduces = node.detail[0], True
                if node in self.cancelling and node.inputs[0].op in ELEMENTWISE:
                    # Or the fused body could change the sum's order.
                    self.need(node.inputs[0], depth)
            case Op.CONCATENATE:
                axis, start = node.detail, 0
                for piece in node.inputs:
                    part = dense.narrow(axis, start, piece.shape[axis])
                    self.store(piece, Access(buffer, part), node, depth)
                    start += piece.shape[axis]
            case Op.UPDATE:
                layout, add = node.detail
                group = self.store(node.inputs[1], Access(buffer, layout), node, depth)
                group.combine = Op.ADD if add else None
                if add or layout.size < node.size or node.inputs[0].uniform_value is None:
                    group.waits_for.append(self.start_from_base(node, depth))
            case Op.MATMUL:
                self.others.append((depth, node))
                for x in node.inputs:
                    self.need(x.inputs[0] if x.op is Op.VIEW else x, depth)
            case Op.TAKE | Op.SCATTER | Op.SCAN | Op.CALL | Op.LOOP:
                self.others.append((depth, node))
                if node.op is Op.SCATTER:
                    self.start_from_base(node, depth)
                for x in _scattered(node) if node.op is Op.SCATTER else node.inputs:
                    self.need(x, depth)
            case _:
                raise NotImplementedError(f"fusion cannot place the op {node.op}")

    def start_from_base(self, node: Node, depth: int) -> Node:
        """Put an update's base in the update's buffer: computed in place if possible, or copied."""
        base = node.inputs[0]
        if self.uses[base] == 1 and base.inputs and base.op is not Op.VIEW:
            self.buffers[base] = self.buffers[node]
            self.need(base, depth)
            self.starts[node] = base
        else:
            # A key, never computed.
            self.starts[node] = Node(Op.CAST, (node,), node.shape, node.dtype)
            self.store(base, self.whole(node), self.starts[node], depth + 1)
        return self.starts[node]

    # Finding values in memory

    def whole(self, node: Node) -> Access:
        if node not in self.buffers:
            source = node if node.op in (Op.INPUT, Op.CONSTANT) else None
            self.buffers[node] = Buffer(node.size, node.dtype, source)
        return Access(self.buffers[node], View.dense(node.shape))

    def read(self, kernel: Kernel, node: Node, view: View | None = None) -> None:
        """Have `kernel` read a view of `node`, which is in memory."""
        view = view or View.dense(node.shape)
        while _is_slice(node):
            node, view = node.inputs[0], view._replace(offset=view.offset + node.detail.offset)
        kernel.reads.append(Access(self.whole(node).buffer, view))
        self.sources[kernel].append(node)

    # Emitting the kernels

    def kernels(self) -> list[Kernel]:
        by_depth: list[tuple[int, Kernel]] = []
        for group in self.groups:
            if group.joined is None:
                by_depth.append((group.depth, self.loop(group)))
        for depth, node in self.others:
            self.producers[node] = self.other_kernels(node)
            for kernel in self.producers[node]:
                kernel.node, kernel.may_cancel = node, node in self.cancelling
                by_depth.append((depth, kernel))
        gate = Gate(reads=[], writes=[])
        for check in self.graph.checks:
            self.read(gate, check)
        kernels = [kernel for _, kernel in sorted(by_depth, key=lambda pair: pair[0])][::-1]
        for kernel in [*kernels, gate]:
            producers = (
                producer for node in self.sources[kernel] for producer in self.producers[node]
            )
            kernel.after = list(dict.fromkeys(producers))
        return in_dependency_order(order_commits(kernels, gate))

    def other_kernels(self, node: Node) -> list[Kernel]:
        writes, operands = [self.whole(node)], node.inputs
        kernel: Kernel
        match node.op:
            case Op.MATMUL:
                terms: list[Kernel] = [Product(reads=[], writes=[*writes]) for _ in operands[::2]]
                for i, x in enumerate(operands):
                    self.read(terms[i // 2], *_as_view(x))
                return terms
            case Op.TAKE:
                kernel = Take(reads=[], writes=writes)
            case Op.SCATTER:
                kernel = Scatter(reads=[], writes=writes, add=node.detail)
                operands = _scattered(node)
                self.sources[kernel].append(self.starts[node])
            case Op.SCAN:
                kernel = PrefixScan(reads=[], writes=writes, combine=node.detail)
            case Op.CALL | Op.LOOP:
                results = results_of(node)
                writes = [*map(self.whole, results)]
                if node.op is Op.CALL:
                    kernel = Callback(reads=[], writes=writes, call=node.detail)
                else:
                    kernel = Repeat(reads=[], writes=writes, loop=node.detail)
                self.producers.update({result: [kernel] for result in results})
            case _:
                raise NotImplementedError(f"fusion has no kernel for the op {node.op}")
        for x in operands:
            self.read(kernel, x)
        return [kernel]

    def loop(self, group: _Group) -> FusedLoop:
        writes = [target for _, target, _ in group.stores]
        loop = FusedLoop(reads=[], writes=writes, shape=group.shape, body=(), results=())
        loop.combine, loop.reduces, loop.node = group.combine, group.reduces, group.stores[0][0]
        loop.may_cancel = group.reduces and group.stores[0][2] in self.cancelling
        self.sources[loop] += group.waits_for

        def operands_of(node: Node) -> tuple[Node, ...]:
            inside = _is_widening(node) or (node in self.home and self.home[node].root() is group)
            return node.inputs if inside else ()

        body: list[Instruction] = []
        numbers: dict[Node, int] = {}
        # Depth first from the results, so that loops of the same form get the same body.
        for node in postorder((value for value, _, _ in group.stores), operands_of):
            numbers[node] = len(body)
            if operands := tuple(numbers[x] for x in operands_of(node)):
                body.append(Instruction(node.op, node.dtype, operands))
            else:
                body.append(self.load(loop, node))
        loop.body, loop.results = tuple(body), tuple(numbers[x] for x, _, _ in group.stores)
        for _, _, makes in group.stores:
            if makes is not None:
                self.producers[makes].append(loop)
        return loop

    def load(self, loop: FusedLoop, node: Node) -> Instruction:
        source, view = _as_view(node)
        if source.op is Op.CONSTANT and source.size == 1:
            return Instruction(Op.CONSTANT, node.dtype, detail=source.detail)
        if source.op is Op.IOTA:
            loop.reads.append(Access(Buffer(source.size, source.dtype, source), view))
        else:
            self.read(loop, source, view)
        return Instruction(Op.INPUT, node.dtype, detail=len(loop.reads) - 1)


def _as_view(node: Node) -> tuple[Node, View]:
    return (node.inputs[0], node.detail) if node.op is Op.VIEW else (node, View.dense(node.shape))


def _scattered(node: Node) -> tuple[Node, Node]:
    """The rows and values that a scatter reads. The kernel itself widens float32 values."""
    _, rows, values = node.inputs
    is_single = _is_widening(values) and values.inputs[0].dtype.char == "f"
    return rows, values.inputs[0] if is_single and is_floating(values.dtype) else values


def _is_slice(node: Node) -> bool:
    """Whether `node` is a view of a contiguous range of its source."""
    return node.op is Op.VIEW and node.detail.is_dense


def _is_widening(node: Node) -> bool:
    return node.op is Op.CAST and node.dtype.itemsize > node.inputs[0].dtype.itemsize

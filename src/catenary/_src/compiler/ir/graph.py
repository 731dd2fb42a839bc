"""`Node` and `Graph`, the data structures of the IR.

What `inputs` and `detail` hold for each operation:

| Operation   | inputs                 | detail     | value                                        |
|-------------|------------------------|------------|----------------------------------------------|
| INPUT       |                        | its number | an array that each call supplies             |
| CONSTANT    |                        | the bytes  |                                              |
| IOTA        |                        |            | `arange(n)`                                  |
| VIEW        | x                      | a View     | that view of x                               |
| UPDATE      | base, x                | View, add  | base, with x stored in (added to) that view  |
| CONCATENATE | pieces                 | the axis   |                                              |
| TAKE        | table, rows            |            | `table[rows]`, of a matrix and a vector      |
| SCATTER     | table, rows, x         | add        | table, with x stored in (added to) its rows  |
| REDUCE      | x                      | Op, axes   | x combined along axes, which keep length 1   |
| SCAN        | x                      | Op         | running results along axis 1 of 3            |
| MATMUL      | a0, b0, a1, b1, ...    |            | `a0 @ b0 + a1 @ b1 + ...`                    |
| CALL        | the arrays it is given | a Call     | none: it only has RESULTs                    |
| LOOP        | see `loop.py`          | a Loop     | none: it only has RESULTs                    |
| RESULT      | a CALL or a LOOP       | its number |                                              |

TAKE and SCATTER clamp row numbers, so that they are safe to run before the checks are tested.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import math
import operator
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy

from catenary._src.base.arrays import Array, Shape
from catenary._src.base.user_frames import Line
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.order import postorder

DType: TypeAlias = numpy.dtype[Any]


class Node:
    """An immutable array value.

    Nodes are interned (hash-consed): constructing an equal node returns the same object. So common
    subexpressions are shared on construction, and two traces did the same work exactly if their
    nodes are identical.

    Attributes:
        varies: Whether the value depends on an input.
    """

    __slots__ = ("__weakref__", "detail", "dtype", "inputs", "op", "shape", "varies")
    __match_args__ = ("op", "inputs")
    _interned: ClassVar[weakref.WeakValueDictionary[Hashable, Node]] = weakref.WeakValueDictionary()

    op: Op
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: DType
    detail: Any
    varies: bool

    def __new__(
        cls, op: Op, inputs: Iterable[Node], shape: Shape, dtype: DType, detail: Hashable = None
    ) -> Node:
        inputs = tuple(inputs)
        key = (op, inputs, shape, dtype, detail)
        node = cls._interned.get(key)
        if node is None:
            node = cls._interned[key] = super().__new__(cls)
            node.op, node.inputs, node.shape, node.dtype, node.detail = key
            node.varies = op is Op.INPUT or any(x.varies for x in inputs)
        return node

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def value(self) -> Array:
        """The array of a CONSTANT."""
        return numpy.frombuffer(self.detail, self.dtype).reshape(self.shape)

    @property
    def uniform_value(self) -> Any:
        """The value of a one-element constant or of a broadcast of one, else None."""
        source = self.inputs[0] if self.op is Op.VIEW else self
        return source.value.item() if source.op is Op.CONSTANT and source.size == 1 else None

    def with_inputs(self, inputs: Iterable[Node]) -> Node:
        if (inputs := tuple(inputs)) == self.inputs:
            return self
        return Node(self.op, inputs, self.shape, self.dtype, self.detail)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)} {self.op.value}{self._detail_text()}"

    def _detail_text(self) -> str:
        if self.op is Op.CONSTANT:
            if self.size != 1:
                return f" #{hashlib.sha256(self.detail).hexdigest()[:16]}"
            number = self.value.item()
            return f" nan#{self.detail.hex()}" if math.isnan(number) else f" {number!r}"
        if self.op is Op.VIEW:
            return f" strides={list(self.detail.strides)} offset={self.detail.offset}"
        return "" if self.detail is None else f" {self.detail}"


@dataclass(frozen=True)
class Graph:
    """One step, as a pure function of its inputs.

    Attributes:
        outputs: The values to return, each in fresh memory.
        stores: Pairs of an input and the value that replaces its contents.
        checks: Boolean scalars. Unless all are true, the step stores nothing and returns nothing.
        lines: The user's source line for each node that has one, for profiles.
    """

    outputs: tuple[Node, ...]
    stores: tuple[tuple[Node, Node], ...] = ()
    checks: tuple[Node, ...] = ()
    lines: Mapping[Node, Line] = field(default_factory=dict, compare=False)

    def roots(self) -> Iterator[Node]:
        yield from self.checks
        yield from self.outputs
        for store in self.stores:
            yield from store

    def nodes(self) -> tuple[Node, ...]:
        """All nodes in topological order, each after its inputs."""
        return self._nodes

    @functools.cached_property
    def _nodes(self) -> tuple[Node, ...]:
        return tuple(in_order(self.roots()))

    def nested_nodes(self) -> Iterator[Node]:
        """All nodes, and those in the bodies of loops at any depth."""
        for node in self.nodes():
            yield node
            if node.op is Op.LOOP:
                yield from node.detail.body.nested_nodes()

    def uses(self) -> collections.Counter[Node]:
        """How often each node is an operand or a root."""
        counts = collections.Counter(self.roots())
        counts.update(x for node in self.nodes() for x in node.inputs)
        return counts

    def rebuild(self, replace: Callable[[Node, tuple[Node, ...]], Node]) -> Graph:
        """The graph with each node replaced by `replace(node, its replaced inputs)`."""
        new: dict[Node, Node] = {}
        for node in self.nodes():
            new[node] = replace(node, tuple(map(new.__getitem__, node.inputs)))
        return Graph(
            tuple(new[node] for node in self.outputs),
            tuple((target, new[value]) for target, value in self.stores),
            tuple(dict.fromkeys(new[node] for node in self.checks)),
            {new[node]: line for node, line in self.lines.items() if node in new},
        )

    def __str__(self) -> str:
        """The graph as text. The disk cache needs different code to have different text."""
        names = {node: f"%{i}" for i, node in enumerate(self.nodes())}
        lines = [
            " ".join([name, "=", repr(node), *(names[x] for x in node.inputs)])
            for node, name in names.items()
        ]
        lines += [f"check {names[node]}" for node in self.checks]
        lines += [f"store {names[value]} in {names[target]}" for target, value in self.stores]
        lines.append(" ".join(["return", *(names[node] for node in self.outputs)]))
        return "\n".join(lines)


def in_order(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Topologically sort `roots` and their dependencies, stopping at nodes in `known`."""
    return postorder(roots, operator.attrgetter("inputs"), known)

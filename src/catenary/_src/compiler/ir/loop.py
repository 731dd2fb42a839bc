"""The payload of a LOOP node, which runs a closed graph once for each row of some sequences.

    carries = initial carries
    for t in range(trips):                  # or in reverse
        if not carries[condition]: break    # only in a while loop
        carries, rows = body(carries, [x[t] for x in sequences], constants)
        for stack, row in zip(stacks, rows): stack[t] = row

The node's inputs are `(trips, *initial carries, *sequences, *constants)`, and its RESULTs are
`(*final carries, *stacks)`. Sequences and stacks have `length` rows, `trips` is clamped to that,
and the rows of a stack that the loop does not visit are zero. A branch is a loop of zero or one
trips. A loop has no derivative rule: autograd builds the backward pass as another loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from catenary._src.base.arrays import Array, Shape
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.call import results_of
from catenary._src.compiler.ir.graph import DType, Graph, Node
from catenary._src.compiler.ir.ops import Op

T = TypeVar("T")


class Operands(NamedTuple, Generic[T]):
    """The inputs of a loop, by role."""

    trips: T
    carries: Sequence[T]
    sequences: Sequence[T]
    constants: Sequence[T]


@dataclass(frozen=True, repr=False)
class Loop:
    """What a LOOP node repeats, and how.

    Attributes:
        body: A graph with no stores or checks. Its INPUTs are numbered through the carries, one row
            of each sequence, and the constants. Its outputs are the next carries, then the rows to
            stack.
        carries: The number of carries.
        sequences: The number of sequences.
        length: The number of rows of each sequence and stack.
        reverse: Whether the loop goes from row `trips - 1` down to row 0.
        condition: The number of a boolean scalar carry. The loop ends early once that is false.
    """

    body: Graph
    carries: int
    sequences: int
    length: int
    reverse: bool = False
    condition: int | None = None

    @property
    def results(self) -> tuple[tuple[Shape, DType], ...]:
        """The shape and dtype of each RESULT."""
        return tuple(
            (y.shape if i < self.carries else (self.length, *y.shape), y.dtype)
            for i, y in enumerate(self.body.outputs)
        )

    def split(self, inputs: Sequence[T]) -> Operands[T]:
        """Group the node's inputs, or their values, by role."""
        middle, end = 1 + self.carries, 1 + self.carries + self.sequences
        return Operands(inputs[0], inputs[1:middle], inputs[middle:end], inputs[end:])

    def run(
        self, inputs: Sequence[Array], body: Callable[[list[Array]], list[Array] | None], xp: Any
    ) -> list[Array] | None:
        """Drive the loop from Python, on arrays of the module `xp`.

        `body` computes one iteration. If it returns None, as for a callback that failed, so does
        the loop.
        """
        trips, carries, sequences, constants = self.split(inputs)
        stacks = [xp.zeros(shape, dtype) for shape, dtype in self.results[self.carries :]]
        visited = range(min(int(trips), self.length))
        for t in reversed(visited) if self.reverse else visited:
            if self.condition is not None and not carries[self.condition]:
                break
            outputs = body([*carries, *(x[t, ...] for x in sequences), *constants])
            if outputs is None:
                return None
            carries = outputs[: self.carries]
            for stack, row in zip(stacks, outputs[self.carries :], strict=True):
                stack[t] = row
        return [*carries, *stacks]

    def __repr__(self) -> str:
        words = [f"length={self.length} carries={self.carries} sequences={self.sequences}"]
        words += ["reverse"] * self.reverse
        words += [f"while={self.condition}"] * (self.condition is not None)
        body = str(self.body).replace("\n", "\n    ")
        return f"{' '.join(words)} {{\n    {body}\n}}"


def parameter(number: int, shape: Shape, dtype: DType) -> Node:
    """INPUT `number` of a loop's body."""
    return Node(Op.INPUT, (), shape, dtype, number)


def substitute(graph: Graph, replace: Callable[[Node], Node]) -> Graph:
    """`graph` with `replace(x)` for each INPUT `x`."""
    return graph.rebuild(
        lambda x, inputs: replace(x) if x.op is Op.INPUT else x.with_inputs(inputs)
    )


def loop(
    body: Graph,
    carries: Sequence[Node],
    sequences: Sequence[Node],
    constants: Sequence[Node],
    length: int,
    *,
    trips: Node | None = None,
    reverse: bool = False,
    condition: int | None = None,
) -> tuple[list[Node], list[Node]]:
    """Build a loop.

    Args:
        body: As for `Loop`, except that it may have checks.
        carries: The initial carries.
        sequences: Arrays with `length` rows.
        constants: The values that every iteration reads.
        length: The most iterations.
        trips: An integer or boolean scalar, the number of iterations. The default is `length`.
        reverse: As for `Loop`.
        condition: As for `Loop`.

    Returns:
        The final carries followed by the stacks; and checks, which hold if the body's checks held
        in every iteration that ran.
    """
    count, tests = len(carries), [_unreduced(check) for check in body.checks]
    if tests:  # each becomes one more carry, so the later inputs are renumbered
        shifted = substitute(
            Graph((*body.outputs, *tests), lines=body.lines),
            lambda x: parameter(x.detail + len(tests) * (x.detail >= count), x.shape, x.dtype),
        )
        outputs, tests = shifted.outputs[: -len(tests)], [*shifted.outputs[-len(tests) :]]
        held = [
            build.apply(Op.BITWISE_AND, parameter(i, x.shape, x.dtype), x)
            for i, x in enumerate(tests, count)
        ]
        body = Graph((*outputs[:count], *held, *outputs[count:]), lines=shifted.lines)
        carries = [*carries, *(build.full(x.shape, True, build.BOOL) for x in tests)]
    detail = Loop(body, len(carries), len(sequences), length, reverse, condition)
    trips = build.cast(trips or build.constant(length), build.INDEX)
    node = Node(Op.LOOP, [trips, *carries, *sequences, *constants], (), build.BOOL, detail)
    results = [y if y.size else build.full(y.shape, 0, y.dtype) for y in results_of(node)]
    if not length:
        results[: len(carries)] = carries
    checks = [build.everywhere(x) for x in results[count : len(carries)]]
    return [*results[:count], *results[len(carries) :]], checks


def _unreduced(check: Node) -> Node:
    """The boolean array that `check` requires to be all true.

    Carrying the array, and reducing it after the loop, keeps the rows of a batch independent.
    """
    while (check.op is Op.VIEW and check.size == check.inputs[0].size == 1) or (
        check.op is Op.REDUCE and check.detail[0] is Op.MINIMUM
    ):
        check = check.inputs[0]
    return check

"""Choosing the shapes that are worth compiling, for a step that is called with many.

This is the ski-rental problem: a shape runs eagerly until its calls have cost as much as compiling
it would. Compile time is also capped at a share of the time so far, in case the run ends soon.

Eager and native code round differently. So times are estimated from a graph and never read from a
clock, and the choice depends only on the sequence of shapes.
"""

import dataclasses
import enum
import numbers
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import is_array
from catenary._src.compiler.capture.discovery.slots import Kind, Layout
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.trace.recording import Recording

#: A step with no more shapes than this compiles each on its first calls.
FEW_SHAPES = 8
#: The share of a run's eager time that further shapes may spend on compiling.
COMPILE_SHARE = 0.15
#: The number of eager calls after which one is traced to estimate costs, and before which none is
#: compiled. A trace costs as much as 25 to 100 of them.
CALLS_BEFORE_ESTIMATE = 512
#: The most shapes whose calls are counted, and the most that are native at a time.
MAX_COUNTED, MAX_NATIVE = 1024, 24


class Choice(enum.Enum):
    """How to run one call."""

    EAGER = "eagerly"
    ESTIMATE = "traced, for `ShapePolicy.estimate`"
    NATIVE = "natively"


@dataclass
class ShapePolicy:
    """Counts a step's calls by their shapes, and chooses the shapes that run natively.

    Its attributes are JSON data, so that a snapshot can hold them.

    Attributes:
        counts: The number of calls of each shape that is not native, the least recent first.
        native: The shapes that have been chosen, the least recent first.
        calls: The number of calls since the step passed `FEW_SHAPES`, or 0 until then.
        credit: The time that compiling may still take, as a number of eager calls.
        price: The time that compiling one shape takes, in the same unit, or 0 if unknown.
    """

    counts: dict[str, int] = field(default_factory=dict)
    native: dict[str, None] = field(default_factory=dict)
    calls: int = 0
    credit: float = 0.0
    price: float = 0.0

    @property
    def shapes(self) -> int:
        """The number of shapes that are remembered."""
        return len(self.counts) + len(self.native)

    def count(self, shapes: str) -> int:
        """Count a call that is not native, and return how many there have been with its shapes."""
        count = self.counts[shapes] = self.counts.pop(shapes, 0) + 1
        if len(self.counts) > MAX_COUNTED:
            del self.counts[next(iter(self.counts))]
        if self.shapes > FEW_SHAPES:
            self.calls = max(self.calls, 1)
        return count

    def make_native(self, shapes: str) -> None:
        """Choose `shapes`, or mark them as the most recently used."""
        self.counts.pop(shapes, None)
        self.native[shapes] = self.native.pop(shapes, None)
        if len(self.native) > MAX_NATIVE:
            del self.native[next(iter(self.native))]

    def choose(self, shapes: str) -> Choice:
        """Count a call, and choose how to run it. Few shapes each go native at their third call."""
        if self.calls:
            self.calls += 1
            self.credit += COMPILE_SHARE
        if shapes not in self.native:
            count = self.count(shapes)
            if not self.calls and count < 3:
                return Choice.EAGER
            if self.calls and not 0 < self.price <= min(count, self.credit):
                is_due = not self.price and self.calls % CALLS_BEFORE_ESTIMATE == 0 and count > 1
                return Choice.ESTIMATE if is_due else Choice.EAGER
            self.credit -= self.price
        self.make_native(shapes)
        return Choice.NATIVE

    def estimate(self, graph: Graph) -> None:
        """Set `price` from one traced graph: its compile time divided by its eager time."""
        eager, compiling = _seconds(graph)
        self.price = (0.15 + compiling) / (1e-5 + eager)

    def copy(self) -> "ShapePolicy":
        return dataclasses.replace(self, counts=dict(self.counts), native=dict(self.native))


def _seconds(graph: Graph) -> tuple[float, float]:
    """Estimate the time of an eager call, and that of compiling, less their fixed parts.

    The factors are fitted to MLPs, LSTMs and a convolutional network. Only their ratios matter.
    """
    nodes = graph.nodes()
    elements = sum(x.size for x in nodes if x.op not in (Op.INPUT, Op.VIEW))
    products = sum(x.size * x.inputs[0].shape[-1] for x in nodes if x.op is Op.MATMUL)
    eager, compiling = 5e-6 * len(nodes) + 5e-10 * elements + 2e-11 * products, 6e-4 * len(nodes)
    for loop in (x.detail for x in nodes if x.op is Op.LOOP):
        one_trip, body = _seconds(loop.body)
        eager, compiling = eager + loop.length * one_trip, compiling + body
    return eager, compiling


def size_arguments(layout: Layout, recording: Recording) -> set[int | str]:
    """Return the positions and keywords of the int arguments that a trace has used as sizes."""
    indexes = {registers[0] for f, registers in recording.host.steps if f is operator.index}
    return {
        slot.key
        for slot in layout
        if slot.parent in layout[2:4]  # `args` and `kwargs`
        and slot.kind is Kind.NUMBER
        and issubclass(slot.expected, numbers.Integral)
        and (slot.number in indexes or slot.number in recording.pinned)
    }


def shapes_of(args: tuple[Any, ...], kwargs: dict[str, Any], sizes: Collection[int | str]) -> str:
    """Return a hash of the arguments' shapes and `sizes`, which is the same in every process."""
    given = [*enumerate(args), *kwargs.items()] if sizes else ()
    values = [x for key, x in given if key in sizes and isinstance(x, numbers.Integral)]
    return hex(hash((*_shapes(args), *_shapes(kwargs), *values)))


def is_ragged(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an argument is a list of sequences of several lengths, which seldom come again."""
    for argument in (*args, *kwargs.values()):
        if type(argument) is list and len(argument) <= MAX_COUNTED:
            shapes = set(_shapes(argument))
            if len(shapes) > 1 and len({shape[1:] for shape in shapes}) == 1:
                return True
    return False


def _shapes(nest: Any) -> Iterator[tuple[int, ...]]:
    for x in nest.values() if isinstance(nest, dict) else nest:
        if is_array(array := x.array if isinstance(x, Variable) else x):
            yield array.shape
        elif isinstance(x, tuple | list | dict) and len(x) <= MAX_COUNTED:  # not a data set
            yield from _shapes(x)

"""The memory behind tracers, which models in-place writes and aliasing for the pure graph.

A trace sees each input array in row-major order, yet is reused for inputs with any strides. Strides
matter in one way: they decide whether `reshape` and similar functions return a view or a copy. A
`Fork` marks such a result. The trace guards the inputs' memory order only if a write on one side of
a fork could be seen from the other.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.user_frames import Line, user_line
from catenary._src.compiler import errors
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.ir.view import View

if TYPE_CHECKING:
    from catenary._src.compiler.trace.recording import Input, Recording
    from catenary._src.compiler.trace.subtrace.subtrace import Subtrace


@dataclass(eq=False, slots=True)
class Storage:
    """A dense buffer that tracers view. Its axes may lie in memory in any order.

    Attributes:
        current: The node for the contents. For an input or a constant, None until first needed.
        source: The graph input that the buffer holds, if any.
        original: The user's array for that input. If it is strided, `value` is a copy.
        tied_to: Set if NumPy returned a view that the graph cannot express, so that this buffer is
            a copy. It holds the storage that should be aliased, and that storage's `writes` at the
            time.
        is_lent: Whether an untraced array shares the memory, so that no varying value may be
            written to it.
        is_python_number: Whether eager code would have a Python number. See `python_numbers.py`.
        ordered_like: The registers of the input arrays whose strides decide this buffer's.
        gpu: The GPU on which eager code would keep the array. `value` is always on the host.
        subtraces: The subtraces that were open when the buffer was made.
        writes: The number of writes so far, direct or through a fork.
        writers: The value of `writes` after the last write through each fork. The key None stands
            for direct writes.
    """

    value: Any
    current: Node | None
    source: Input | None = None
    original: Array | None = None
    line: Line | None = None
    is_written: bool = False
    is_lent: bool = False
    is_python_number: bool = False
    tied_to: tuple[Storage, int] | None = None
    ordered_like: frozenset[int] = frozenset()
    gpu: int | None = None
    subtraces: tuple[Subtrace, ...] = ()
    writes: int = 0
    writers: dict[Fork | None, int] = field(default_factory=dict)

    @classmethod
    def of_new(cls, value: Any, node: Node | None, line: Line) -> Storage:
        if isinstance(value, numpy.ndarray) and value.base is not None:
            value = value.copy(order="K")
        return cls(value, node, line=line)

    def node(self, recording: Recording) -> Node:
        if self.tied_to is not None and self.tied_to[0].writes != self.tied_to[1]:
            recording.fail(errors.moving_view(self.line or user_line()))
        if self.current is None and self.source is not None:
            self.current = recording.input(self.source)
        elif self.current is None:
            self.current = build.constant(self.value)
            recording.lines.setdefault(self.current, self.line or user_line())
        return self.current

    def memory_order(self) -> list[int]:
        strides = self.value.strides
        return sorted(range(len(strides)), key=lambda axis: -strides[axis])

    def view_of(self, array: Array) -> View:
        """The `View` of this buffer that corresponds to `array`, which must share its memory."""
        start, base = (x.__array_interface__["data"][0] for x in (array, self.value))
        strides = [stride // array.itemsize for stride in array.strides]
        return View.of(array.shape, strides, (start - base) // array.itemsize)

    def note_write(self, recording: Recording, through: Fork | None) -> None:
        self.writes += 1
        self.writers[through] = self.writes
        if through is not None and self.source is not None:  # the caller can see the write
            self.rely_on_order(recording, through.line)

    def note_read(self, recording: Recording, through: Fork | None) -> None:
        since = 0 if through is None else through.writes
        for writer, number in self.writers.items():
            if writer is not through and number > since:
                self.rely_on_order(recording, (through or writer).line)  # type: ignore[union-attr]

    def rely_on_order(self, recording: Recording, line: Line) -> None:
        """Guard the inputs' strides, so that eager code would give this array the same layout."""
        holds = _is_row_major if self.source is None else _is_contiguous
        for register in sorted(self.ordered_like):
            recording.assume(holds, register, line, errors.memory_order)


@dataclass(eq=False, frozen=True, slots=True)
class Fork:
    """Marks a view or copy of `source`, depending on strides, taken after `writes` writes."""

    source: Storage
    writes: int
    line: Line


_is_contiguous = operator.attrgetter("flags.c_contiguous")


def _is_row_major(array: Array) -> bool:
    """Whether the strides descend, so that NumPy's results from `array` are C-contiguous."""
    strides = [abs(s) for n, s in zip(array.shape, array.strides, strict=True) if n > 1 and s]
    return strides == sorted(strides, reverse=True)

"""`Recording`, the state of one trace: its inputs, checks and assumptions."""

from __future__ import annotations

import contextlib
import enum
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array, Shape
from catenary._src.base.modes import modes
from catenary._src.base.provenance import role_of
from catenary._src.base.random import bits
from catenary._src.base.tracing_hooks.exchanges import EndOfDryRun
from catenary._src.base.user_frames import Line, user_line
from catenary._src.compiler import errors
from catenary._src.compiler.errors import CompileError
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.graph import DType, Node, in_order
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.trace import callbacks, dispatch, formulas
from catenary._src.compiler.trace.estimates import Estimates
from catenary._src.compiler.trace.gpu.state import GpuState
from catenary._src.compiler.trace.host import HostScalar
from catenary._src.compiler.trace.rules.registry import as_node
from catenary._src.compiler.trace.stand_ins import NUMPY
from catenary._src.compiler.trace.state import State
from catenary._src.compiler.trace.storage import Storage
from catenary._src.compiler.trace.tape import Tape, exact
from catenary._src.compiler.trace.tracer import Tracer
from catenary._src.compiler.trace.undo_log import UndoLog

if TYPE_CHECKING:
    from catenary._src.compiler.trace.subtrace.subtrace import Subtrace

_RARE_CASE = "meets a rare case, such as a non-finite value or an index out of range"


class Origin(enum.Enum):
    """Where an input of the graph comes from."""

    DATA = "an argument or a Variable's array, which is expected to change"
    CAPTURED = "another array that the step can reach"
    NUMBER = "a host scalar"
    KEY = "a random key"


class Input(NamedTuple):
    """An input of the graph. `register` indexes the host tape, or the random keys for a KEY."""

    origin: Origin
    register: int
    shape: Shape
    dtype: DType


class FallbackReason(NamedTuple):
    """Why a call ran eagerly. `is_lasting` is false if the cause may be gone by the next call."""

    cause: str
    is_lasting: bool


class Changed(Exception):
    """Raised when a value that a trace relied on has changed. Its argument is the relying line."""


class Recording(GpuState):
    """The state of one trace, and the compiler's implementation of `tracing.Trace`.

    Args:
        given: The values that the step can reach, which are the first registers of the host tape.
        undo_log: Saves each of the user's arrays before the trace writes to it.

    Attributes:
        state: Whether the step has returned, and whether the trace has been abandoned.
        is_dry_run: Whether some tracers lack their true values. The call is then undone and made
            again, so `abandon` ends it at once.
        skips_writes: Whether to leave the step's input arrays unwritten, so that they need no copy.
        has_branches: Whether code was traced that an eager call may skip, as under `cond`.
        host: The tape that computes the host scalars, and raises `Changed` if a pinned value
            differs.
        registers: The values on the host tape in this call.
        subtraces: The subtraces that are open, the innermost last.
        placeholders: The input nodes that stand for one row of a subtrace, and that must not appear
            in a finished graph.
        values: The values of the nodes that subtraces have evaluated.
        estimates: The loops and skipped writes whose results have estimated values.
        lines: The user's source line for each node, in execution order.
        relied_on: The lines that have pinned a register.
        pinned: The registers whose values the trace relies on, each with the error to raise if the
            step writes to it.
        error: The first `CompileError`, which fails the trace even if the step catches it.
        objection: An error to raise only if the trace is reused for another call. The traced call
            itself ran correctly.
        on_abandon: Called when a running step that uses host scalars abandons the trace.
        fallback_reason: Why the trace was abandoned, if it was.
        setup: A function that does the initialisation for which the trace was abandoned, if known.
        reads: While the trace is observed, the object that vets each value that a stand-in returns.
            Otherwise None.
    """

    #: Whether this is the recording of `vmap` outside compiled steps.
    is_eager = False
    namespace = NUMPY
    call_function = staticmethod(dispatch.call_function)
    call_ufunc = staticmethod(dispatch.call_ufunc)

    def __init__(self, given: tuple[Any, ...], undo_log: UndoLog) -> None:
        GpuState.__init__(self)
        self.undo_log = undo_log
        self.host = Tape(len(given))
        self.registers = list(given)
        self.inputs: dict[Input, Node] = {}
        self.storages: list[Storage] = []
        self.keys: list[int] = []
        self.checks: list[Node] = []
        self.deferred: list[tuple[Callable[..., object], tuple[object, ...]]] = []
        self.subtraces: tuple[Subtrace, ...] = ()
        self.placeholders: set[Node] = set()
        self.values: weakref.WeakKeyDictionary[Node, Any] = weakref.WeakKeyDictionary()
        self.estimates = Estimates()
        self.lines: dict[Node, Line] = {}
        self.error: CompileError | None = None
        self.objection: CompileError | None = None
        self.fallback_reason: FallbackReason | None = None
        self.setup: Callable[[], object] | None = None
        self.reads: object = None
        self.on_abandon: Callable[[Recording], None] | None = None
        self.has_numbers = self.has_loops = self.has_branches = self.skips_writes = False
        self.state = State.RECORDING
        self.is_dry_run = False
        self._trapped = _trapped()
        self._rerun_after: Node | None = None  # see `recomputing`
        self._subjects: dict[Node, Node] = {}  # the one value that each such check protects
        self._of_one_row: dict[Node, bool] = {}
        self._known: dict[Hashable, int] = {}
        self.pinned: dict[int, CompileError] = {}
        self.relied_on: dict[Line, None] = {}

    @property
    def is_active(self) -> bool:
        """Whether operations in this thread are being recorded."""
        return modes.trace is self and self.state is State.RECORDING

    @property
    def is_abandoned(self) -> bool:
        return self.state.is_abandoned

    @property
    def is_finished(self) -> bool:
        return self.state.is_finished

    def finish(self) -> None:
        """Note that the step has returned or raised."""
        self.state = self.state.finished()

    def fail(self, error: CompileError) -> NoReturn:
        self.error = self.error or error
        raise error

    def attempt(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a NumPy call on concrete values.

        An error that may depend on the data abandons the trace, since the step could catch it and
        so branch on the data.
        """
        if not _trapped() <= self._trapped:
            self.abandon("has a numpy.errstate that does more than warn", is_lasting=True)
        try:
            if self.estimates or self._is_in_loop():  # a warning would not be about the data
                with numpy.errstate(all="ignore"):
                    return function(*args, **kwargs)
            return function(*args, **kwargs)
        except TypeError:  # depends only on dtypes, which are guarded
            raise
        except Exception as error:
            self.estimates.distrust()
            self.abandon(f"raises {type(error).__name__}")
            raise

    # Loops

    def begin_loop(self, line: Line) -> None:
        """Make the trace a dry run, since a body that is traced once cannot go on eagerly."""
        if not self.is_eager:
            self.is_dry_run = self.has_loops = True
            self.estimates.add_source(line)

    def skips_write(self, source: Input, contents: Node) -> bool:
        """Whether to only record a write to an input, whose old value is then an estimate."""
        if not (self.skips_writes and self.is_active):
            return False
        self.estimates.add_data(self.input(source))  # to pin an input that is written is an error
        is_skipped = self.estimates.depends_on_data(contents) and self.estimates.add_source(
            user_line()
        )
        self.is_dry_run |= is_skipped
        return is_skipped

    def require_true_values(self, what: str) -> None:
        """Give up before the step does `what`, if tracers hold samples or estimates."""
        for subtrace in self.subtraces:
            subtrace.on_side_effect(what)
        if self.estimates:
            self.estimates.distrust()
            self.abandon(what)

    def holds(self, condition: Tracer) -> bool:
        """Whether the trace may treat a boolean scalar as true, given that a check will follow."""
        if condition._value or not self.is_active:
            return bool(condition._value)
        if self._is_in_loop() and condition._node().varies:
            return True  # the values in a body are samples, perhaps of a branch that is not taken
        if self.estimates:
            self.estimates.distrust()
            self.abandon(_RARE_CASE)
        return False

    def _is_in_loop(self) -> bool:
        return any(subtrace.is_loop for subtrace in self.subtraces)

    # The interface of `tracing.Trace`

    def draw_key(self) -> Array:
        if self.is_abandoned:
            return bits.next_keys()
        return self.tracer(*self.draw_keys(1, self.subtraces))

    def draw_keys(self, count: int, subtraces: tuple[Subtrace, ...]) -> tuple[Array, Node]:
        """Return a sample and the node of `count` keys that differ for each row of `subtraces`."""
        if subtraces:
            return subtraces[-1].draw_keys(count, subtraces[:-1])
        keys = bits.next_keys(count)
        if self._rerun_after is not None and int(keys[0]) in self.keys:
            first = Input(Origin.KEY, self.keys.index(int(keys[0])), keys.shape, keys.dtype)
            return keys, build.barrier(self.input(first), self._rerun_after)
        self.keys += keys.tolist()
        return keys, self.input(Input(Origin.KEY, len(self.keys) - count, keys.shape, keys.dtype))

    @contextlib.contextmanager
    def recomputing(self, after: Array) -> Iterator[None]:
        outer, self.subtraces = (self.subtraces, self._rerun_after), ()
        self._rerun_after = as_node(after) if self.is_active else None
        try:
            yield
        finally:
            self.subtraces, self._rerun_after = outer

    def expect(self, condition: Any, only_for: Any = None) -> bool:
        if not isinstance(condition, Tracer) or condition._recording is not self:
            return bool(condition)
        if not (holds := self.holds(condition)):
            self.abandon(_RARE_CASE)
            if self.subtraces and modes.trace is self:
                self.subtraces[-1].on_rare_case()
        elif self.is_active:
            count = len(self.checks)
            self.require(build.cast(condition._node(), bool))
            if only_for is not None and len(self.checks) > count:
                self._subjects[self.checks[-1]] = only_for._node()
        return holds

    def abandon(
        self,
        cause: str = "sets up new parameters or state",
        is_lasting: bool = False,
        line: Line | None = None,
    ) -> None:
        if self.fallback_reason is None or is_lasting > self.fallback_reason.is_lasting:
            self.fallback_reason = FallbackReason(f"{line or user_line()} {cause}", is_lasting)
        was_active, self.state = self.is_active, self.state.abandoned()
        if self.is_dry_run and modes.trace is self:
            raise EndOfDryRun  # a dry run has only host copies or placeholder values
        if was_active and self.has_numbers and self.on_abandon is not None:
            self.on_abandon(self)

    def defer(self, function: Callable[..., object], *args: object) -> None:
        self.deferred.append((function, args))

    def call_formula(self, function: Any, arrays: tuple[Any, ...]) -> Any:
        return formulas.call(self, function, arrays, _blank)

    def exchange(self, function: Any, arrays: tuple[Array, ...]) -> tuple[Array, ...] | None:
        if not self.is_active:
            return None
        for subtrace in self.subtraces:
            subtrace.on_side_effect("communicates")
        self.is_dry_run = True
        # Add a DATA input, so that the results are never folded into constants or pinned.
        true = self.input(Input(Origin.DATA, self._constant(numpy.array(True)), (), build.BOOL))
        return callbacks.exchange(self, function, arrays, [true, *self.checks])

    # Arrays

    def input(self, source: Input) -> Node:
        if source not in self.inputs:
            self.inputs[source] = Node(Op.INPUT, (), source.shape, source.dtype, len(self.inputs))
            if source.origin in (Origin.DATA, Origin.KEY):
                self.estimates.add_data(self.inputs[source])
        return self.inputs[source]

    def add_placeholder(self, node: Node) -> None:
        self.placeholders.add(node)
        self.estimates.add_data(node)

    def stand_in(self, register: int, origin: Origin) -> Tracer:
        """Make the tracer for the input array in `register`."""
        original = self.registers[register]
        array = gpu.to_host(original)
        dense = numpy.asarray(array) if array.flags.c_contiguous else numpy.array(array, order="C")
        storage = Storage(dense, None, Input(origin, register, array.shape, array.dtype), original)
        storage.ordered_like = frozenset([register])
        self.storages.append(storage)
        if array is not original:
            self.place_input(storage)
        return Tracer(self, storage, dense, None, array.flags.writeable)

    def tracer(self, value: Any, node: Node | None) -> Tracer:
        """Make the tracer for a new array or NumPy scalar. With no `node`, it is a constant."""
        line = user_line()
        if not build.is_supported(value.dtype):
            self.fail(errors.unsupported(line, f"an array of dtype {value.dtype}"))
        if isinstance(value, numpy.ndarray) and type(value) is not numpy.ndarray:
            self.fail(errors.unsupported(line, f"a {type(value).__name__}"))
        if node is not None:
            assert (node.shape, node.dtype) == (value.shape, value.dtype), (node, value.dtype)
            self.lines.setdefault(node, line)
        storage = Storage.of_new(value, node, line)
        storage.subtraces = self.subtraces
        return Tracer(self, storage, storage.value, None, isinstance(value, numpy.ndarray))

    def require(self, condition: Node) -> None:
        """Add a run-time check that a boolean array, which is all true now, is all true."""
        if condition.varies:
            self.checks.append(build.everywhere(condition))
            self.lines.setdefault(self.checks[-1], user_line())

    def needed_checks(self, roots: list[Node]) -> tuple[Node, ...]:
        """The checks, without those that only protect a value on which `roots` do not depend."""
        subjects = self._subjects
        used = set(in_order([*roots, *(x for x in self.checks if x not in subjects)]))
        return tuple(x for x in self.checks if x not in subjects or _viewed(subjects[x]) in used)

    def is_of_one_example(self, node: Node) -> bool:
        """Whether `node` depends on a subtrace's placeholder."""
        found = self._of_one_row
        for x in in_order([node], found) if self.placeholders else ():
            found[x] = x in self.placeholders or any(map(found.__getitem__, x.inputs))
        return found.get(node, False)

    # Numbers

    def number(self, register: int) -> HostScalar:
        self.has_numbers = True
        return HostScalar(self, register, self.registers[register])

    def number_node(self, register: int, dtype: DType) -> Node:
        return self.input(Input(Origin.NUMBER, register, (), dtype))

    def compute(self, function: Callable[..., Any], *operands: Any) -> HostScalar:
        """Record a pure function of numbers and host scalars on the host tape."""
        registers = [
            x._register if isinstance(x, HostScalar) else self._constant(x) for x in operands
        ]
        key = (function, *registers)
        if key not in self._known:
            try:
                self.registers.append(function(*(self.registers[i] for i in registers)))
            except Exception:  # the step may catch the error, and so branch on the operands
                for register in registers:
                    self.pin(register)
                raise
            self._known[key] = self.host.call(function, *registers)
        return self.number(self._known[key])

    def _constant(self, value: object) -> int:
        key = exact(value)
        if key not in self._known:
            self.registers.append(value)
            self._known[key] = self.host.constant(value)
        return self._known[key]

    # Relying on values

    def pin(self, register: int, error: Callable[[Line], CompileError] = errors.escape) -> None:
        """Make this trace valid only while a register has its present value."""
        if register not in self.pinned:
            line = user_line()
            self.pinned[register], self.relied_on[line] = error(line), None
            value = self.registers[register]
            test = _require_identical if type(value) in (bool, type) else _require_same
            expected = value if test is _require_identical else exact(value)
            self.compute(test, self.number(register), expected, line)

    def assume(
        self,
        test: Callable[[Any], bool],
        register: int,
        line: Line,
        error: Callable[[Line], CompileError],
    ) -> None:
        """Guard that a register passes `test` on every call. Raise `error` if it fails now."""
        if not test(self.registers[register]):
            self.fail(error(line))
        self.host.check(_Assumption(test, line), register)

    def pin_sources(self, node: Node, error: Callable[[Line], CompileError]) -> None:
        """Pin every input that `node` depends on, or raise if one is data or a random key."""
        if not node.varies:
            return
        sources = list(self.inputs)
        used = [sources[x.detail] for x in in_order([node]) if x.op is Op.INPUT]
        if any(source.origin in (Origin.DATA, Origin.KEY) for source in used):
            self.fail(error(user_line()))
        for source in used:
            self.pin(source.register, error)

    def stores(self) -> tuple[tuple[Node, Node], ...]:
        """Pairs of an input node that the step wrote to, and the node of its final value."""
        stores = []
        for storage in self.storages:
            if storage.is_written and storage.source is not None:
                if storage.source.register in self.pinned:
                    self.fail(self.pinned[storage.source.register])
                stores.append((self.input(storage.source), storage.node(self)))
        self._require_copies_apart()
        return tuple(stores)

    def _require_copies_apart(self) -> None:
        """Fail on a write to overlapping inputs if one is strided, and so traced as a copy."""
        used: list[Any] = [storage for storage in self.storages if storage.current is not None]
        self.require_apart_on_gpu(used)
        used = [storage for storage in used if storage.gpu is None]
        for a in (storage for storage in used if not storage.original.flags.c_contiguous):
            for b in used:
                written = [x for x in (a, b) if x.is_written]
                if a is not b and written and numpy.shares_memory(a.original, b.original):
                    self.fail(errors.untracked_write(self.lines[written[0].current]))


def _viewed(node: Node) -> Node:
    """The base node of a view, or `node` itself if it is not a view."""
    while node.op is Op.VIEW:
        node = node.inputs[0]
    return node


def _blank() -> Recording:
    return Recording((), UndoLog(0))


@functools.lru_cache(maxsize=64)
def escaped_tracer(shape: Shape, dtype: DType, line: Line) -> Tracer:
    """Make a tracer that raises when used, to replace a per-example array that escaped `vmap`."""
    recording = _blank()
    recording.state, recording.is_eager = State.COMPLETE, True
    tracer = recording.tracer(numpy.zeros(shape, dtype), Node(Op.INPUT, (), shape, dtype, 0))
    tracer._storage.line = line
    return tracer


@dataclass(frozen=True)
class _Assumption:
    test: Callable[[Any], bool]
    line: Line = field(compare=False)

    def __call__(self, value: object) -> None:
        if not self.test(value):
            raise Changed(self.line)


def _trapped() -> set[str]:
    """The floating-point errors that raise or call the user's handler. Native code does neither."""
    found = {kind for kind, action in numpy.geterr().items() if action not in ("ignore", "warn")}
    is_backward_pass = found and role_of(type(numpy.geterrcall())) is not None
    return found - {"invalid"} if is_backward_pass else found  # a pass notes those for itself


def _require_identical(value: object, expected: object, line: Line) -> None:
    if value is not expected:
        raise Changed(line)


def _require_same(value: object, expected: Hashable, line: Line) -> None:
    if exact(value) != expected:
        raise Changed(line)

"""Recording an opaque call in a trace, as a callback that keeps its place among the others.

A variant's first trace makes the call, to learn the shapes of its results. A later trace reuses
those results as placeholders, which makes it a dry run: only the native call that follows calls the
function. So the function's arguments do not depend on which calls happen to be retraced.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base.config import config
from catenary._src.base.modes import modes
from catenary._src.base.user_frames import user_line
from catenary._src.compiler import errors
from catenary._src.compiler.capture.discovery import places
from catenary._src.compiler.capture.discovery.discovery import is_immutable
from catenary._src.compiler.capture.discovery.generators import Generators
from catenary._src.compiler.capture.discovery.slots import Layout, Slot
from catenary._src.compiler.capture.effects.bindings import Bindings
from catenary._src.compiler.capture.observation import builtin_stand_ins
from catenary._src.compiler.capture.opaque import journal
from catenary._src.compiler.capture.opaque.attempts import Attempt, Site
from catenary._src.compiler.capture.opaque.journal import Outcome
from catenary._src.compiler.capture.opaque.sharing import Callee, Reach
from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.call import leaves, map_leaves
from catenary._src.compiler.ir.graph import Node
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.trace import library_calls, marshalling
from catenary._src.compiler.trace.recording import Input, Origin, Recording
from catenary._src.compiler.trace.rules.registry import pinned
from catenary._src.compiler.trace.stand_ins import real_for
from catenary._src.compiler.trace.subtrace.placeholder import Placeholder
from catenary._src.compiler.trace.unobserved import unobserved
from catenary._src.reporting.reporter import report


class TraceAttempt(Attempt):
    """Makes the opaque calls of one trace, with the step's stand-ins taken out of its state.

    Args:
        recording: The trace.
        layout: The step's layout.
        values: The value in each slot.
        untraced: The snapshot of the state from before the stand-ins were installed.
        start: The snapshot from just after that.
        placeholders: For a retrace, the `sites` of the variant's first trace.

    Attributes:
        sites: The outcome that the trace has used for each opaque call.
        callees: Each opaque function that the trace has called.
        stale: The `Site.stale` of the latest opaque call.
        has_drawn: Whether an opaque function has drawn from a global random generator.
        last_check: The check that the latest opaque call has added.
    """

    shared: set[Slot]

    def __init__(
        self,
        recording: Recording,
        layout: Layout,
        values: tuple[Any, ...],
        untraced: Bindings,
        start: Bindings,
        placeholders: Sequence[Outcome],
    ) -> None:
        super().__init__(set(), values)
        self.recording, self._layout, self._untraced = recording, layout, untraced
        self._start, self._placeholders = start, placeholders
        self.sites: list[Outcome] = []
        self.callees: list[Callee] = []
        self.stale: set[Slot] = set()
        self.has_drawn = False
        self.last_check: Node | None = None
        self._has_new_attributes = False
        self._reaches: dict[tuple[int, ...], Reach] = {}

    def outcome(self, site: Site, args: Any, kwargs: Any) -> Outcome:
        if not self._placeholders:
            return _unobserved_call(self.recording, super().outcome, site, args, kwargs)
        self.recording.is_dry_run = True
        known = self._placeholders[site.number : site.number + 1]
        if not known or known[0].key[0] != site.function:  # type: ignore[index]
            self.recording.fail(errors.unrepeatable(site.line))
        return known[0]

    def make(self, call: Outcome, site: Site, args: Any, kwargs: Any) -> None:
        generators = Generators()
        with self._without_stand_ins():
            super().make(call, site, args, kwargs)
        if generators.have_moved():
            self.has_drawn, call.draws = True, Generators().rewind

    @contextlib.contextmanager
    def _without_stand_ins(self) -> Iterator[None]:
        """Put the state back as native code would find it, for the block.

        The block may assign attributes that the step does not use. Those assignments stay, and
        count neither as effects of the step nor as something to undo.
        """
        traced = list(self._untraced.changes())
        self._untraced.restore(traced)
        try:
            yield
        finally:
            for change in list(self._untraced.changes()):
                if change.place is places.ATTRIBUTE:
                    self._has_new_attributes |= change.old is places.MISSING
                    self._untraced.accept(change)
                    self._start.accept(change)
                else:
                    self.changed = self.changed or change.owner.name
            self._untraced.restore([change._replace(old=change.new) for change in traced])

    def why_not_native(self, function: Any, objects: list[Any]) -> str:
        """Note what `function` shares with the step. Say what would make it see stale state."""
        changes = list(self._start.changes())
        if (key := (id(function), *map(id, objects))) not in self._reaches:
            self.callees.append(Callee(function, objects, self._layout))
            with self._without_stand_ins():
                self._reaches[key] = self.callees[-1].reach()
        reach = self._reaches[key]
        self.stale = reach.stale_gradients(changes, self.values)
        shared = set(reach.shared_slots(self._layout, self.values))
        self.shared |= shared
        for change in changes:
            if reach.sees(change, self.values):
                name = change.owner.name
                return (
                    change.place.spelling.format(owner=name, key=change.key)
                    if change.place
                    else name
                )
        written = {x.source.register for x in self.recording.storages if x.is_written and x.source}
        return next(
            (slot.name for slot in self._layout if slot in shared and slot.number in written), ""
        )

    def finish(self) -> None:
        """Abandon the trace, once the step has returned, if its opaque calls have made it unfit."""
        if self.changed:
            self.recording.abandon(f"calls an opaque function that changes {self.changed}", True)
        elif self.has_drawn and self.recording.keys:  # native code draws its keys in advance
            self.recording.abandon("uses ct.random, and an opaque function draws numbers too", True)
        elif self._has_new_attributes:
            self.recording.abandon()


@unobserved
def _unobserved_call(recording: Recording, function: Any, *args: Any) -> Any:
    return function(*args)


def call(function: Any, args: Any, kwargs: Any, is_made_in_trace: bool) -> Any:
    """Call an opaque function in a trace, or in an eager attempt that follows another attempt."""
    recording: Any = modes.trace
    if recording is not None and not recording.is_abandoned:
        recording.require_true_values("calls an opaque function")
        args, kwargs = map_leaves(real_for, (args, kwargs))
        if is_made_in_trace:
            recording.abandon("calls an opaque function that is made inside the step", True)
        else:
            return _record(recording, function, args, kwargs)
    return journal.call_eagerly(function, *map_leaves(library_calls.released, (args, kwargs)))


@unobserved
def _record(recording: Recording, function: Any, args: Any, kwargs: Any) -> Any:
    step = modes.opaque_attempt
    step = step if isinstance(step, TraceAttempt) and step.recording is recording else None
    checks_hold = _checks_since(recording, step.last_check if step else None)
    arguments = library_calls.Arguments((checks_hold, args, kwargs), {})
    objects = [x for x in leaves(arguments.outline) if not _is_data(x)]
    if obstacle := _why_not_native(recording, step, function, objects):
        recording.abandon(obstacle, is_lasting=True)
        return call(function, args, kwargs, False)

    settings = tuple(map_leaves(pinned, vars(config)).items())
    number, stale = (len(step.sites), step.stale) if step else (0, set())
    reports: list[Any] = [given[0] for deferred, given in recording.deferred if deferred is report]
    reported = frozenset(key for values in reports for key in values)
    site = Site(function, number, settings, user_line(), stale, reported)
    attempt = step or Attempt()
    site.attempt = None if step else attempt
    outcome = attempt.outcome(site, *arguments.real()[0][1:])
    if outcome.error is None and outcome.changes is None:
        if (kind := marshalling.unsupported_result(outcome.result[0])) is None:
            site.result.append(outcome.result[0])
            attempt.traced[site] = [outcome]
            result = library_calls.record(
                recording, site, arguments, marshalling.unpack(*outcome.result)
            )
            if step is not None:
                step.sites.append(outcome)
                step.last_check = recording.checks[-1]
            return result
        cause = f"gets a {kind.__name__} from the opaque function {site.__name__}, not arrays"
        recording.abandon(cause, is_lasting=True)
    elif isinstance(outcome.error, errors.CompileError):
        recording.fail(outcome.error)
    elif outcome.error is not None:  # the step may catch the error, and so branch on the data
        recording.attempt(outcome.replay)
    else:
        recording.abandon(f"calls {site.__name__}, which changes {attempt.changed}", True)
    return outcome.replay()


def _checks_since(recording: Recording, last: Node | None) -> Any:
    """Return a tracer for whether the checks hold, from the `last` opaque call's own onward.

    As an operand it keeps the calls in order, and stops interning from merging equal ones. It also
    depends on a DATA input, so that no call is folded into a constant.
    """
    if recording.is_eager:  # it has no inputs, and its cached values outlive it
        true = Node(Op.INPUT, (), (), build.BOOL, Placeholder("vmap"))
        recording.values[true] = numpy.array(True)
    else:
        register = recording._constant(numpy.array(True))
        true = recording.input(Input(Origin.DATA, register, (), build.BOOL))
    newer = itertools.takewhile(lambda check: check is not last, reversed(recording.checks))
    checks = recording.checks[-1 - sum(1 for _ in newer) :]
    return recording.tracer(numpy.True_, build.all_of([true, *checks]))


def _is_data(leaf: Any) -> bool:
    is_fixed = is_immutable(leaf) or isinstance(leaf, type | numpy.ufunc)
    return is_fixed or type(leaf) is marshalling.ValueSpec


def _why_not_native(
    recording: Recording, step: TraceAttempt | None, function: Any, objects: list[Any]
) -> str:
    """Say why native code could not repeat a call with these objects among its arguments."""
    name = getattr(function, "__name__", "")
    given = set(map(id, step.values)) if step and objects else set()
    for each in objects:
        if id(each) not in given or isinstance(each, Variable):
            return f"passes a {type(each).__name__} to the opaque function {name}, not its arrays"
        builtin_stand_ins.guarded_id(each)
    if step is not None and (changed := step.why_not_native(function, objects)):
        return f"calls the opaque function {name}, which can reach {changed}, after changing that"
    return ""

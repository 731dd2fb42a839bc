"""Making the opaque calls of one *attempt*: a trace or a native call of a step."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from catenary._src.base.config import using_config
from catenary._src.base.modes import modes, using_modes
from catenary._src.base.user_frames import Line
from catenary._src.compiler import errors
from catenary._src.compiler.capture import interrupts
from catenary._src.compiler.capture.discovery.slots import Slot
from catenary._src.compiler.capture.opaque import journal
from catenary._src.compiler.capture.opaque.journal import Outcome
from catenary._src.compiler.capture.opaque.sharing import Watch, hiding_gradients
from catenary._src.compiler.trace import marshalling
from catenary._src.compiler.trace.marshalling import have_same_bytes
from catenary._src.compiler.trace.tape import exact
from catenary._src.reporting.reporter import Report, collecting, report


class NeedsEagerCall(Exception):
    """Fails a callback and its native call. The eager call that follows gets the outcome."""


@dataclass(eq=False)
class Site:
    """One opaque call in a graph. Native code and the interpreter call this object.

    Attributes:
        number: How many opaque calls the trace had made before.
        settings: The thread's `config` at the call, which native code does not otherwise set.
        stale: The step's Variables that the function can reach, and whose gradients have changed.
        reported: The keys that the step has reported so far. Native code sends those last.
        result: The outline that every result must have, once the trace has seen one.
        attempt: Makes the calls in an eager `vmap`. None in a compiled step, which has its own.
    """

    function: Any
    number: int
    settings: tuple[tuple[str, Any], ...]
    line: Line
    stale: Collection[Slot] = ()
    reported: frozenset[str] = frozenset()
    result: list[Any] = field(default_factory=list)
    attempt: "Attempt | None" = None

    @functools.cached_property
    def _key(self) -> Hashable:
        """What decides a call. Variants with equal graphs share a program, and so its sites."""
        stale = frozenset(slot.number for slot in self.stale)
        return (
            self.function,
            self.number,
            frozenset(map(exact, self.settings)),
            stale,
            self.reported,
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Site) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __call__(self, checks_hold: Any, args: Any, kwargs: Any) -> Any:
        if not checks_hold:  # the eager step would not have come here with these arguments
            raise NeedsEagerCall
        outcome = (self.attempt or modes.opaque_attempt or Attempt()).outcome(self, args, kwargs)
        if outcome.error is not None or outcome.changes is not None:
            raise NeedsEagerCall
        return marshalling.unpack(*outcome.result)


class Attempt:
    """Makes the opaque calls of one native call, and keeps their outcomes.

    Args:
        shared: The step's slots that its opaque functions can reach.
        values: The value in each slot of the step.

    Attributes:
        outcomes: The calls so far, in order.
        changed: The name of a shared place that one of the calls has changed, or "".
        traced: The calls that a trace has made itself, and that the interpreter may ask for again.
    """

    def __init__(self, shared: Collection[Slot] = (), values: tuple[Any, ...] = ()) -> None:
        self.shared, self.values = shared, values
        self.outcomes: list[Outcome] = []
        self.changed = ""
        self.traced: dict[Site, list[Outcome]] = {}

    def outcome(self, site: Site, args: Any, kwargs: Any) -> Outcome:
        """Call the site's function, unless this attempt or an earlier one has made that call."""
        call = Outcome.begin(site.function, args, kwargs)
        if known := journal.take(self.traced.get(site, []), call):
            return known
        if not (known := journal.take(modes.opaque_outcomes or [], call)):
            self.make(call, site, args, kwargs)
        outcome = known or call
        if outcome.error is None and site.result and site.result != [outcome.result[0]]:
            outcome.error = errors.changed_result(
                site.line, site.__name__, outcome.result[0], *site.result
            )
        self.outcomes.append(outcome)
        return outcome

    def make(self, call: Outcome, site: Site, args: Any, kwargs: Any) -> None:
        """Call the function, and fill in `call`."""
        watch = Watch(self.shared, self.values)
        refusal = functools.partial(errors.stale_gradient, site.line, site.__name__)
        hiding = hiding_gradients(site.stale, self.values, refusal)
        reports: list[Report] = []
        try:
            with watch.protecting(), hiding, _as_in_eager_code(site), _noting(reports):
                call.result = marshalling.pack(site.function(*args, **kwargs))
        except Exception as error:
            call.error = error
        finally:
            self.changed, call.changes = watch.undo() or (self.changed, None)
        if keys := site.reported.intersection(key for values, _ in reports for key in values):
            self.changed = self.changed or f"the report {min(keys)!r}"
            call.changes = functools.partial(_report_again, reports, call.changes)
        after = Outcome.begin(site.function, args, kwargs)
        is_intact = after.key == call.key and have_same_bytes(call.arguments, after.arguments)
        if call.error is None and not is_intact:
            call.error = errors.changed_argument(site.line, site.__name__)


@contextlib.contextmanager
def _noting(reports: list[Report]) -> Iterator[None]:
    """Send the block's reports as usual, and also add them to `reports`."""
    try:
        with collecting() as collected:
            yield
    finally:
        reports += collected
        _report_again(collected, None)


def _report_again(reports: list[Report], other_changes: Callable[[], None] | None) -> None:
    for values, observer in reports:
        report(values, observer)
    if other_changes is not None:
        other_changes()


@contextlib.contextmanager
def _as_in_eager_code(site: Site) -> Iterator[None]:
    """Leave any trace, restore the site's settings, and let Ctrl-C through."""
    with contextlib.ExitStack() as stack:
        for name, value in site.settings:
            stack.enter_context(using_config(name, value))
        plain = dict.fromkeys(("trace", "vmap_scope", "opaque_attempt", "opaque_outcomes"))
        stack.enter_context(using_modes(**plain))
        stack.enter_context(interrupts.allowed())
        yield

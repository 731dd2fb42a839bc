"""`Reporter` and `report`, which collect values such as a loss from inside a model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from catenary._src.autograd.variable import Variable
from catenary._src.base.config import config
from catenary._src.base.modes import modes, using_modes
from catenary._src.base.tracing_hooks import tracing


class Report(NamedTuple):
    """The arguments of one call of `report`."""

    values: dict[str, Any]
    observer: object


class _Entry(NamedTuple):
    reporter: Reporter
    trace: tracing.Trace | None  # the trace that was active when the reporter was entered


class Reporter(tracing.StateOwner):
    """Collects the values passed to `report` into a dict.

    A reporter is current, for this thread, inside a `with reporter:` block or its `scope`. An
    observer is an object, usually a link, that is registered under a name. The name prefixes the
    keys that the observer reports.

    Attributes:
        observation: The dict that receives the reported values.

    Example:
        >>> model, reporter = ct.Link(), Reporter()
        >>> reporter.add_observer("main", model)
        >>> with reporter:
        ...     report({"loss": 0.5}, model)
        >>> reporter.observation
        {'main/loss': 0.5}
    """

    def __init__(self) -> None:
        self.observation: dict[str, Any] = {}
        # Keep a reference to each observer, so that no other object can reuse its id.
        self._observers: dict[int, tuple[str, object]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Copied observers have new ids.
        self._observers = {id(entry[1]): entry for entry in self._observers.values()}

    def __enter__(self) -> None:
        modes.reporters += (_Entry(self, tracing.current()),)

    def __exit__(self, *exception: object) -> None:
        modes.reporters = modes.reporters[:-1]

    @contextlib.contextmanager
    def scope(self, observation: dict[str, Any]) -> Iterator[None]:
        """Return a context in which this reporter is current.

        Args:
            observation: The dict that receives the reported values inside the context.
        """
        previous, self.observation = self.observation, observation
        try:
            with self:
                yield
        finally:
            self.observation = previous

    def add_observer(self, name: str, observer: object) -> None:
        """Register an observer, whose values are then stored under "<name>/<key>".

        Args:
            name: The prefix of the observer's keys.
            observer: Any object, usually a link.
        """
        self._observers[id(observer)] = name, observer

    def add_observers(self, prefix: str, observers: Iterable[tuple[str, object]]) -> None:
        """Register several observers.

        Args:
            prefix: A string to put before each name.
            observers: Pairs `(name, observer)`, such as those of `Link.namedlinks`.
        """
        for name, observer in observers:
            self.add_observer(prefix + name, observer)

    def report(self, values: Mapping[str, Any], observer: object = None) -> None:
        """Store values in `observation`, replacing earlier values with the same keys.

        A Variable is stored without its graph, unless `config.keep_graph_on_report` is true.

        Args:
            values: The values, by key.
            observer: A registered observer whose name prefixes the keys, or None for no prefix.

        Raises:
            KeyError: `observer` has not been registered.
        """
        prefix = ""
        if observer is not None:
            if id(observer) not in self._observers:
                kind = type(observer).__name__
                raise KeyError(f"this {kind} is not an observer: register it with add_observer")
            prefix = self._observers[id(observer)][0] + "/"
        for key, value in values.items():
            if isinstance(value, Variable) and not config.keep_graph_on_report:
                value = Variable(value.array, name=value.name, requires_grad=value.requires_grad)
            self.observation[prefix + key if prefix else key] = value


def get_current_reporter() -> Reporter:
    """Return the innermost active reporter of this thread, or raise `IndexError` if none is."""
    if not modes.reporters:
        raise IndexError("no reporter is current: enter one first, as in `with reporter:`")
    return modes.reporters[-1].reporter


def report(values: Mapping[str, Any], observer: object = None) -> None:
    """Send values to the current reporter. Without a current reporter, do nothing.

    A compiled step reports on every call, to the reporter that is current at that call.

    Args:
        values: The values, by key.
        observer: The object that reports them, usually a link. Its registered name prefixes the
            keys. With None there is no prefix.

    Raises:
        KeyError: `observer` is not registered with the current reporter.

    Example:
        >>> observation = {}
        >>> with Reporter().scope(observation):
        ...     report({"loss": 0.5})
        >>> observation
        {'loss': 0.5}
    """
    if config.in_recomputing:  # `F.forget` already reported these in the forward pass
        return
    trace, stack, collector = modes.trace, modes.reporters, modes.report_collector
    if collector is not None and collector[1:] == (len(stack), trace):
        collector[0].append(Report(dict(values), observer))
    elif trace is not None and not (stack and stack[-1].trace is trace):
        trace.defer(report, dict(values), observer)
    elif stack:
        stack[-1].reporter.report(values, observer)


@contextlib.contextmanager
def collecting() -> Iterator[list[Report]]:
    """Return a context that diverts reports from the enclosing reporter into the yielded list."""
    reports: list[Report] = []
    with using_modes(report_collector=(reports, len(modes.reporters), modes.trace)):
        yield reports


def is_reported() -> bool:
    """Whether a reporter is current. If not, a caller can skip computing costly values."""
    return bool(modes.reporters)


def report_scope(observation: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Redirect the values of the current reporter.

    Args:
        observation: The dict that receives the reported values inside the context.

    Returns:
        A context manager.

    Raises:
        IndexError: No reporter is current.
    """
    return get_current_reporter().scope(observation)

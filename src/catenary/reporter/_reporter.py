"""Collecting values, such as a loss, from inside a model."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from catenary._autograd.variable import Variable
from catenary._backend import tracing
from catenary._backend.config import config


class Report(NamedTuple):
    values: dict[str, Any]
    observer: object


class _Entry(NamedTuple):
    reporter: Reporter
    trace: tracing.Trace | None  # the one that was being recorded when the reporter was entered


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Entry] = []
        #: The list of `collecting`, and the depth of the stack and the trace that it is for.
        self.collected: list[Report] = []
        self.collects_at: tuple[int, tracing.Trace | None] | None = None


_thread = _ThreadState()


class Reporter(tracing.StateOwner):
    """Receives what `report` is given while it is current, which it is inside a `with` block.

    Attributes:
        observation: The dict that values go to.

    >>> model, reporter = ct.Link(), Reporter()
    >>> reporter.add_observer("main", model)
    >>> with reporter:
    ...     report({"loss": 0.5}, model)
    >>> reporter.observation
    {'main/loss': 0.5}
    """

    def __init__(self) -> None:
        self.observation: dict[str, Any] = {}
        # Holding each observer keeps another object from taking its id.
        self._observers: dict[int, tuple[str, object]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._observers = {id(entry[1]): entry for entry in self._observers.values()}  # copies

    def __enter__(self) -> None:
        _thread.stack.append(_Entry(self, tracing.current()))

    def __exit__(self, *exception: object) -> None:
        _thread.stack.pop()

    @contextlib.contextmanager
    def scope(self, observation: dict[str, Any]) -> Iterator[None]:
        """A context in which this reporter is current, and values go to `observation`."""
        previous, self.observation = self.observation, observation
        try:
            with self:
                yield
        finally:
            self.observation = previous

    def add_observer(self, name: str, observer: object) -> None:
        """Put `name` and a slash before the key of each value that `observer` reports."""
        self._observers[id(observer)] = name, observer

    def add_observers(self, prefix: str, observers: Iterable[tuple[str, object]]) -> None:
        """Add pairs of a name and an observer, such as `namedlinks()`, under one prefix."""
        for name, observer in observers:
            self.add_observer(prefix + name, observer)

    def report(self, values: Mapping[str, Any], observer: object = None) -> None:
        """Store values in the observation. See `config.keep_graph_on_report` for Variables."""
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
    """The reporter that this thread entered last."""
    if not _thread.stack:
        raise IndexError("no reporter is current: enter one first, as in `with reporter:`")
    return _thread.stack[-1].reporter


def report(values: Mapping[str, Any], observer: object = None) -> None:
    """Give values to the current reporter, if there is one.

    A compiled step reports on every call, to the reporter that is current at that call.

    Args:
        values: The values, by name.
        observer: Who reports them, usually a link. Its registered name prefixes theirs.
    """
    if config.in_recomputing:  # `F.forget` has reported this once already
        return
    trace, stack = tracing.current(), _thread.stack
    if _thread.collects_at == (len(stack), trace):
        _thread.collected.append(Report(dict(values), observer))
    elif trace is not None and not (stack and stack[-1].trace is trace):
        trace.defer(report, dict(values), observer)
    elif stack:
        stack[-1].reporter.report(values, observer)


@contextlib.contextmanager
def collecting() -> Iterator[list[Report]]:
    """A context whose reports go to a list, and not to the reporter that is current outside it."""
    outer = _thread.collected, _thread.collects_at
    _thread.collected, _thread.collects_at = [], (len(_thread.stack), tracing.current())
    try:
        yield _thread.collected
    finally:
        _thread.collected, _thread.collects_at = outer


def is_reported() -> bool:
    """Whether there is a current reporter, for values that are costly to gather."""
    return bool(_thread.stack)


def report_scope(observation: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """A context in which the current reporter stores its values in `observation`."""
    return get_current_reporter().scope(observation)

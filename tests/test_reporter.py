import threading

import numpy as np
import pytest

import catenary as ct
from catenary._src.base.modes import modes


def test_values_go_to_the_innermost_scope():
    outer, inner, scoped = ct.Reporter(), ct.Reporter(), {}
    ct.report({"lost": 0})
    with outer:
        with inner:
            ct.report({"a": 1})
            with ct.report_scope(scoped):
                ct.report({"b": 2})
            ct.report({"c": 3})
        assert ct.get_current_reporter() is outer
    assert (outer.observation, inner.observation, scoped) == ({}, {"a": 1, "c": 3}, {"b": 2})


def test_an_error_ends_the_scope():
    reporter = ct.Reporter()
    with pytest.raises(KeyError, match="add_observer"), reporter.scope({"old": 1}):
        ct.report({"a": 1}, ct.Link())
    assert reporter.observation == {}
    with pytest.raises(IndexError, match="no reporter"):
        ct.get_current_reporter()


def test_observers_prefix_their_names():
    model, reporter = ct.Chain(part=ct.ChainList()), ct.Reporter()
    reporter.add_observers("main", model.namedlinks(skipself=True))
    reporter.report({"a": 1}, model.part)
    assert reporter.observation == {"main/part/a": 1}


def test_a_reported_variable_has_no_graph_and_the_original_keeps_its_own():
    y, reporter = ct.Variable(np.ones(1)) * 2, ct.Reporter()
    reporter.report({"y": y})
    assert reporter.observation["y"].array is y.array
    assert reporter.observation["y"].creator is None
    assert y.creator is not None


def test_other_threads_do_not_report_here():
    reporter = ct.Reporter()
    with reporter:
        thread = threading.Thread(target=ct.report, args=({"a": 1},))
        thread.start()
        thread.join()
    assert reporter.observation == {}


def test_a_trace_defers_only_reports_that_leave_the_step(monkeypatch):
    class Trace(list):
        def defer(self, *call):
            self.append(call)

    trace, outer, scoped = Trace(), ct.Reporter(), {}
    with outer, monkeypatch.context() as patch:
        patch.setattr(modes, "trace", trace)
        ct.report({"a": 1})
        with ct.report_scope(scoped):
            ct.report({"b": 2})
    assert (trace, scoped, outer.observation) == ([(ct.report, {"a": 1}, None)], {"b": 2}, {})


def test_summary_is_weighted():
    values, weights, summary = np.random.randn(9), np.random.rand(9), ct.Summary()
    for value, weight in zip(values, weights, strict=True):
        summary.add(ct.Variable(np.array(value)), weight)
    mean = np.average(values, weights=weights)
    deviation = np.average((values - mean) ** 2, weights=weights) ** 0.5
    assert summary.make_statistics() == pytest.approx((mean, deviation))


@pytest.mark.parametrize("value", [0.1, np.float16(6e4), np.float32(1e30)])
def test_summary_of_a_constant_neither_overflows_nor_gives_nan(value):
    summary = ct.Summary()
    for _ in range(3):
        summary.add(value)
    assert summary.make_statistics() == pytest.approx((float(value), 0), abs=1e-7 * float(value))


def test_dict_summary_takes_scalars_only():
    summary = ct.DictSummary()
    summary.add({"a": 1, "text": "x", "vector": np.ones(2), "b": ct.Variable(np.array(2.0))})
    summary.add({"a": np.float32(3)})
    with pytest.raises(ValueError, match="weight of 'b'"):
        summary.add({"a": 100, "b": (1, np.ones(2))})
    assert summary.make_statistics() == {"a": 2, "a.std": 1, "b": 2, "b.std": 0}

import copy
import math
import statistics

import numpy as np
import pytest

import catenary as ct
import catenary.links as L
from catenary.training.extensions import ParameterStatistics

STREAMS = {
    "offset": [1e9, 1e9 + 1, 1e9 + 5],
    "huge": [1e200, 3e200, 8e200],
    "tiny": [1e-200, 3e-200, 8e-200],
    "sum out of range": [1.7e308, 1.7e308, -1.7e308, 1e308],
}
each_stream = pytest.mark.parametrize("values", STREAMS.values(), ids=STREAMS.keys())


def summary_of(values):
    summary = ct.Summary()
    for value in values:
        summary.add(value)
    return summary


def assert_statistics(summary, values):
    expected = statistics.mean(values), statistics.pstdev(values)
    np.testing.assert_allclose(summary.make_statistics(), expected, 1e-7)


@each_stream
def test_statistics_that_fit(values):
    assert_statistics(summary_of(values), values)


@each_stream
def test_in_a_compiled_step(values):
    summary = ct.Summary()
    step = ct.compile(lambda x: summary.add(x))
    for value in values * 3:
        step(np.array(value))
    assert step.compilations
    assert_statistics(summary, values)


@each_stream
def test_a_saved_summary_goes_on_to_the_bit(values, tmp_path):
    ct.serializers.save_npz(tmp_path / "summary.npz", summary_of(values[:-1]))
    ct.serializers.load_npz(tmp_path / "summary.npz", loaded := ct.Summary())
    loaded.add(values[-1])
    assert loaded.make_statistics() == summary_of(values).make_statistics()


def test_goes_on_from_sums_alone():
    loaded, unpickled = summary_of([9.0]), object.__new__(ct.Summary)
    sums = {"_x": np.array(4.0), "_x2": np.array(10.0), "_n": np.array(2)}
    ct.serializers.NpzDeserializer(sums).load(loaded)
    unpickled.__setstate__({"_sum": 4.0, "_sum_of_squares": 10.0, "_weight": 2})
    for summary in loaded, unpickled, copy.deepcopy(loaded):
        summary.add(8)
        assert_statistics(summary, [1, 3, 8])


def test_a_long_stream_keeps_its_mean():
    assert summary_of([0.1] * 20_000).make_statistics() == (pytest.approx(0.1, 2e-16, 0), 0)


def test_values_that_are_not_finite_show():
    assert summary_of([1.0, math.inf, 2.0]).compute_mean() == math.inf
    assert np.isnan(summary_of([1.0, math.nan, 2.0]).make_statistics()).all()


@pytest.mark.parametrize(("dtype", "size"), [("e", 6e4), ("e", 1e-5), ("f", 3e38), ("d", 1e300)])
def test_parameter_statistics_that_fit(dtype, size):
    W = L.Linear(2, 2, initialW=ct.initializers.Constant([size, 0], dtype)).W.array.ravel()
    for name in "mean", "std":
        found = ParameterStatistics.default_statistics[name](W)
        np.testing.assert_allclose(found, float(W[0]) / 2, 1e-15)

"""Scans whose length is read at run time, and long ones that checkpoint by themselves."""

import re

import numpy as np
import pytest

import catenary as ct
import catenary.functions as F
from catenary._src.transforms.loops import scan as scan_module
from catenary.func import grad, scan, value_and_grad, vmap
from tests.compiler.capture.twins import assert_same
from tests.transforms.test_control_flow import natively, points, python_scan

slow = pytest.mark.slow


def iterated(loop, w, x, n, **options):
    h, _ = loop(lambda h, _: (F.tanh(w @ h + x[1]), None), x[0], length=n, **options)
    return F.sum(h * h)


def unrolled(body, h, length):
    for _ in range(length):
        h, _ = body(h, None)
    return h, None


@pytest.mark.parametrize("kind", [int, pytest.param(np.array, marks=slow)])
@pytest.mark.parametrize("checkpoint", [False, pytest.param(True, marks=slow)])
def test_a_length_without_rows_compiles_once(kind, checkpoint):
    w, x = points()[0]
    step = natively(value_and_grad(lambda w, n: iterated(scan, w, x, n, checkpoint=checkpoint)))
    for n in 3, 40, 0, 1, 700:
        expected = value_and_grad(lambda w, n=n: iterated(unrolled, w, x, n))(w)
        assert_same(step(w, kind(n)), expected, rtol=1e-9, atol=1e-12)
    assert step.step.compilations == 1


@pytest.mark.parametrize("kind", [int, np.array])
def test_a_length_beyond_the_capacity_is_still_right(kind, monkeypatch):
    monkeypatch.setattr(scan_module, "_MOST_CAPACITY", 8)
    step = ct.compile(lambda x, n: scan(lambda h, _: (h + 1, None), x, length=n)[0])
    lengths = [2, 2, 8, 9, 2, 30, 30, 30]
    assert [step(np.zeros(()), kind(n)).array for n in lengths] == lengths


def test_a_length_that_is_the_shape_of_a_result_gets_a_variant():
    step = ct.compile(lambda x, n: scan(lambda h, _: (h + 1, h), x, length=n)[1])
    for n in 2, 2, 2, 3, 3, 3, 2:
        assert step(np.zeros(()), n).array.tolist() == list(range(n))
    assert step.compilations == 2


@pytest.mark.parametrize(
    ("reverse", "checkpoint"),
    [(True, False), *(pytest.param(*x, marks=slow) for x in [(0, 0), (0, 1), (1, 1)])],
)
def test_padded_rows_add_nothing(reverse, checkpoint):
    w, rows = points()[0]
    lengths = np.array([5, 0, 2, 4, 1])
    padded = np.where(np.arange(5)[:, None] < lengths[:, None, None], rows, np.nan)

    def body(w):
        return lambda h, row: (F.tanh(w @ h + row), h * row)

    def ours(w, x, n):
        h, ys = scan(body(w), np.ones(3), x, n, reverse, checkpoint=checkpoint)
        return F.sum(h) + F.sum(ys * np.arange(5.0)[:, None])

    def python(w, x, n):
        if not n:
            return ct.as_variable(np.array(3.0))
        h, ys = python_scan(body(w), np.ones(3), x[:n], reverse=reverse)
        return F.sum(h) + F.sum(ys * np.arange(float(n))[:, None])

    ours, python = value_and_grad(ours, (0, 1)), value_and_grad(python, (0, 1))
    compiled, mapped = natively(ours), vmap(ours, (None, 0, 0))
    batches = [f(w, padded, lengths) for f in (mapped, natively(mapped))]
    for i, (x, n) in enumerate(zip(padded, lengths, strict=True)):
        examples = [(y[i], (gw[i], gx[i])) for y, (gw, gx) in batches]
        for found in ours(w, x, n), compiled(w, x, np.array(n)), *examples:
            assert_same(found, python(w, x, n), rtol=1e-9, atol=1e-12)
    assert compiled.step.compilations == 1


@slow
def test_a_long_scan_checkpoints_by_itself(monkeypatch):
    w, x = points()[0]

    def run(limit):
        monkeypatch.setattr(scan_module, "CHECKPOINT_BYTES", limit)
        step = natively(grad(lambda w: iterated(scan, w, x, 103)))
        return step(w), re.findall(r"loop length=(\d+)", step.step.graph())

    (whole, lengths), (chunked, chunk_lengths) = run(10**6), run(1000)
    assert_same(chunked, whole, rtol=1e-9, atol=1e-14)
    assert (set(lengths), set(chunk_lengths)) == ({"103"}, {"10", "3"})

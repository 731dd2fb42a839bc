"""Every row of the function table on the GPU, against the CPU, which other tests hold to mpmath."""

import pytest

import catenary as ct
from tests.cuda import table
from tests.cuda.table import ROWS
from tests.functions.test_table import TOLERANCES

CPU = ct.get_device(-1)
GROUPS = 6


def on_cpu(cases, dtype, orders):
    return [table.derivatives(case, table.inputs(case, dtype, CPU), orders) for case in cases]


@pytest.mark.parametrize(("dtype", "orders"), [("float64", 2), ("float32", 1), ("float16", 1)])
def test_eagerly(device, dtype, orders, monkeypatch):
    expected = on_cpu(ROWS, dtype, orders)
    table.send_constants(monkeypatch, device)
    for case, reference in zip(ROWS, expected, strict=True):
        found = table.derivatives(case, table.inputs(case, dtype, device), orders)
        table.assert_match(found, reference, device, TOLERANCES[dtype], case.name)


@pytest.mark.parametrize("group", range(GROUPS))
def test_compiled(device, nvrtc_too, group, monkeypatch):
    cases = ROWS[len(ROWS) * group // GROUPS : len(ROWS) * (group + 1) // GROUPS]
    expected = on_cpu(cases, "float32", 1)
    table.send_constants(monkeypatch, device)

    @ct.compile
    def step(inputs):
        return [table.derivatives(*pair, 1) for pair in zip(cases, inputs, strict=True)]

    for seed in 3, 3, 3, 1:  # it takes one trace to find the patched operators, and guard them
        results = step([table.inputs(case, "float32", device, seed) for case in cases])
    assert step.compilations == 1
    for case, found, reference in zip(cases, results, expected, strict=True):
        table.assert_match(found, reference, device, TOLERANCES["float32"], case.name)

"""The benchmark's training steps, compiled for the GPU, against the CPU."""

import numpy as np
import pytest

import catenary as ct
from benchmarks.parts.steps import compiled_variant
from benchmarks.workers import in_catenary
from benchmarks.workloads import WORKLOADS
from catenary._src.compiler.cuda.codegen import products

#: The emulator is slow, so the batches are short. The models are whole.
BATCH = 8


@pytest.mark.parametrize("name", WORKLOADS)
def test_three_steps(device, nvrtc_too, name, monkeypatch):
    workload = WORKLOADS[name].with_loop(3).but(batch=BATCH)
    # The same products go to cuBLAS as at the full batch.
    monkeypatch.setattr(
        products, "CUBLAS_WORK", products.CUBLAS_WORK * BATCH // WORKLOADS[name].batch
    )
    runs = []
    for number, variant in (0, compiled_variant(workload)), (-1, "eager"):
        step, first_weights = in_catenary.build(workload.but(device=number), variant, 0.0)
        losses = [step(*ct.get_device(number).send(workload.data(i))) for i in range(3)]
        runs.append((np.array(losses), first_weights() - workload.weights()[0][0]))
    for found, expected, tolerance in zip(*runs, (1e-4, 1e-2), strict=True):
        assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)

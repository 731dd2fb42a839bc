import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import catenary as ct
from catenary._src.compiler.capture import blas, variant, variants


def threads():
    return max((x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"), default=0)


def test_only_a_retrace_runs_on_one_blas_thread(monkeypatch):
    seen, trace = [], variants.trace
    monkeypatch.setattr(variants, "trace", lambda *args: seen.append(threads()) or trace(*args))
    monkeypatch.setattr(blas, "SHORT_CALL_SECONDS", 1e9)
    blas._libraries.cache_clear()
    step = ct.compile(lambda x: x @ x)
    with threadpool_limits(2):
        if threads() != 2:
            pytest.skip("this BLAS has no threads to set")
        for _ in range(variant.FIRST_AUDIT + 4):
            step(np.ones((4, 4)))
        assert (seen, threads()) == ([2, 2, 1], 2)

"""`aligned_memory` aligns every new array, and changes nothing else about it."""

import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import catenary as ct
import catenary.functions as F
import catenary.links as L


def is_aligned(array):
    return array.ctypes.data % 64 == 0


@pytest.mark.parametrize("make", [np.empty, np.zeros, np.ones, np.arange])
def test_arrays_of_any_size_are_aligned_and_own_their_memory(make):
    with ct.aligned_memory():
        arrays = [make(n, dtype=t) for n in [*range(70), 10**6] for t in ("u1", "f4", "f8")]
    assert all(is_aligned(x) and x.flags.owndata for x in arrays)


def test_zeros_are_zero_in_memory_that_was_used():
    with ct.aligned_memory():
        for n in range(1, 200):
            np.full(n, 255, "u1")
            assert not np.zeros(n, "u1").any()


def test_resizing_keeps_the_values_and_the_alignment_after_the_block():
    with ct.aligned_memory():
        array, grown = np.arange(5.0), np.fromiter(iter(range(10_000)), int)
    assert is_aligned(grown) and grown.tolist() == list(range(10_000))
    for size in 100_000, 7, 3:
        array.resize(size, refcheck=False)
        assert is_aligned(array) and array[:5].tolist() == [0, 1, 2, 3, 4][:size]
        assert not array[5:].any()


def test_parameters_gradients_and_the_results_of_a_compiled_step():
    model = L.Linear(3)
    optimizer = ct.optimizers.Adam().setup(model)

    @ct.compile
    def step(x):
        y = F.tanh(model(x))
        optimizer.update(lambda: F.sum(y))
        return y

    with ct.aligned_memory():
        for _ in range(6):
            y = step(np.ones((2, 5), "f"))
            assert all(map(is_aligned, [y.array, model.W.array, model.W.grad, model.b.grad]))
    assert step.compilations == 1


def test_it_ends_with_the_block_and_leaves_other_threads_alone():
    usual, seen = get_handler_name(), []
    with pytest.raises(KeyError), ct.aligned_memory():
        with ct.aligned_memory():
            pass
        assert get_handler_name() != usual
        thread = threading.Thread(target=lambda: seen.append(get_handler_name()))
        thread.start()
        thread.join()
        raise KeyError
    assert [get_handler_name(), *seen] == [usual, usual]


def test_running_out_of_memory_is_an_error_and_loses_nothing():
    with ct.aligned_memory():
        array = np.arange(3, dtype="u1")
        for make in np.empty, np.zeros:
            with pytest.raises(MemoryError):
                make(2**62, "u1")
        with pytest.raises(MemoryError):
            array.resize(2**62, refcheck=False)
    assert array.tolist() == [0, 1, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's unit")
def test_memory_is_given_back_and_arrays_may_live_until_the_exit():
    program = """
import resource, numpy as np, catenary as ct
with ct.aligned_memory():
    kept = np.ones(9)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(200):
        np.ones(2**20).resize(2**19, refcheck=False)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000
"""
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)


def test_it_is_refused_inside_a_compiled_step():
    @ct.compile
    def step(x):
        with ct.aligned_memory():
            return x + 1

    step(np.ones(3))
    with pytest.raises(ct.CompileError, match=r"uses aligned_memory.* out of the step"):
        step(np.ones(3))

"""Loops, which the host drives, against the interpreter."""

import pytest

from tests.compiler.ir.random_loops import random_loop
from tests.cuda.test_cuda_kernels import check


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(i, marks=pytest.mark.slow) for i in range(2, 16))]
)
def test_loops_agree_with_the_interpreter(cupy, seed):
    check(cupy, *random_loop(seed))

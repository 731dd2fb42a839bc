"""Single operations: a very large one, and very small ones."""

import functools

import numpy as np

from benchmarks.workers import timing

#: Each takes the library's functions, the value so far and the leaf.
TINY = {
    "y + x": lambda F, y, x: y + x,
    "y * x": lambda F, y, x: y * x,
    "y * 1.01": lambda F, y, x: y * 1.01,
    "relu(y)": lambda F, y, x: F.relu(y),
    "tanh(y)": lambda F, y, x: F.tanh(y),
}


def product(way, side, dtype, seconds):
    a, b = np.random.default_rng(0).standard_normal((2, side, side), dtype)
    multiply = np.matmul
    if way == "catenary":
        import catenary as ct

        multiply = ct.compile(lambda a, b: a @ b)
    for _ in range(3):
        result = multiply(a, b)
    np.testing.assert_allclose(result[-1], (a[-1, :, None] * b).sum(0), atol=1e-3 * side**0.5)
    return {"ms": timing.median_ms_in_turns(lambda: multiply(a, b), seconds)}


def tiny(library, lengths, seconds):
    """The microseconds for each operation of a chain that ends in a sum and a backward pass."""
    if library == "torch":
        import torch as F

        x = F.ones(4, requires_grad=True)
    else:
        import catenary as ct
        import catenary.functions as F

        x = ct.Variable(np.ones(4, np.float32))

    def chain(operation, length):
        x.grad, y = None, x
        for _ in range(length):
            y = operation(F, y, x)
        F.sum(y).backward()

    figures = {}
    for name, operation in TINY.items():
        for length in lengths:
            call = functools.partial(chain, operation, length)
            ms = timing.median_ms_in_turns(call, seconds / 10)
            figures[f"{name} {length}"] = 1e3 * ms / length
    return figures

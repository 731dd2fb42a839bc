"""Every derivative up to some order, of a tanh network at many points."""

import functools
from collections.abc import Callable

import numpy as np

import catenary as ct
import catenary.functions as F
from benchmarks.workers import timing
from benchmarks.workloads import Workload

Layers = list[tuple[np.ndarray, np.ndarray]]
Step = Callable[[np.ndarray], list]


def network(layers: Layers, x):
    for W, b in layers[:-1]:
        x = F.tanh(F.linear(x, W, b))
    return F.linear(x, *layers[-1])


def by_taylor_mode(layers: Layers, order: int) -> Step:
    return lambda x: [y.array for y in ct.func.derivatives(lambda x: network(layers, x), x, order)]


def by_nested_grad(layers: Layers, order: int) -> Step:
    def step(x):
        x = ct.Variable(x)
        ys = [network(layers, x)]
        for _ in range(order):
            ys += ct.grad([ys[-1]], [x], enable_double_backprop=True)
        return [y.array for y in ys]

    return step


def by_jet(layers: Layers, order: int) -> Step:
    import jax
    from jax.experimental.jet import jet

    def f(layers, x):
        for W, b in layers[:-1]:
            x = jax.numpy.tanh(x @ W.T + b)
        return x @ layers[-1][0].T + layers[-1][1]

    @jax.jit
    def series(layers, x):
        path = [jax.numpy.ones_like(x)] + [jax.numpy.zeros_like(x)] * (order - 1)
        y, terms = jet(lambda x: f(layers, x), (x,), (path,))
        return [y, *terms]

    held = jax.device_put(layers)
    return lambda x: jax.block_until_ready(series(held, x))


def sweep(way: str, workload: Workload, highest: int, seconds: float) -> dict[str, dict]:
    """The milliseconds for each order, and its highest derivative."""
    method, _, compiles = way.partition("+")
    make = {"taylor": by_taylor_mode, "nested": by_nested_grad, "jet": by_jet}[method]
    layers, (x, _) = workload.weights(), workload.data(0)
    times, derivatives = {}, {}
    for order in range(1, highest + 1):
        step = ct.compile(make(layers, order)) if compiles else make(layers, order)
        for _ in range(3):
            derivatives[order] = np.asarray(step(x)[-1])
        times[order] = timing.median_ms_in_turns(functools.partial(step, x), seconds)
    return {"times": times, "derivatives": derivatives}

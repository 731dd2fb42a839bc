"""SciPy's minimisers, over the parameters of a link."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy

from catenary._autograd import ongoing
from catenary._autograd.backward import grad
from catenary._autograd.variable import Variable
from catenary._backend.arrays import Array
from catenary._backend.config import force_backprop_mode
from catenary._backend.devices import CPU, overwrite
from catenary._compiler.front.step import compile
from catenary.func._trees import standing_for
from catenary.links._link import Link
from catenary.optimizers._parameters import trained_groups


def minimize(
    loss: Callable[[], Variable], link: Link, method: str = "L-BFGS-B", **arguments: Any
) -> Any:
    """Minimise `loss()` over the parameters of `link`, with `scipy.optimize.minimize`.

    The loss and its gradient are one compiled step. The link ends at SciPy's result or, if an
    exception such as Ctrl-C interrupts it, at the lowest loss so far. Frozen parameters stay fixed.

    Args:
        loss: Computes one number. It must give the same for the same parameters.
        link: Holds the parameters, which SciPy sees as one float64 vector.
        method: One of SciPy's methods that use a gradient.
        arguments: More for SciPy, such as `options` and `callback`.

    Returns:
        SciPy's `OptimizeResult`.

    >>> line, x = L.Linear(1, 1), numpy.float32([[0], [1], [2]])
    >>> result = ct.func.minimize(lambda: F.mean_squared_error(line(x), 2 * x + 1), line)
    >>> round(line.W.item(), 3), round(line.b.item(), 3)
    (2.0, 1.0)
    """
    import scipy.optimize

    if not isinstance(link, Link):
        raise TypeError(f"minimize: link must be a Link, not {type(link).__name__}")
    value = loss()  # which also initialises lazy parameters
    if not isinstance(value, Variable) or value.size != 1:
        raise TypeError(f"minimize: loss must return a Variable of one element, not {value!r}")
    del value
    groups = [[p for _, p in group] for group in trained_groups(link)]
    groups = [group for group in groups if group[0].array is not None]
    if not groups:
        raise ValueError("minimize: the link has no parameters to train")
    bounds = list(itertools.accumulate([group[0].size for group in groups], initial=0))

    def store(vector: Array) -> None:
        for (p, *_), (start, stop) in zip(groups, itertools.pairwise(bounds), strict=True):
            overwrite(p.array, vector[start:stop].reshape(p.shape))

    def value_and_gradient(vector: Array) -> tuple[Array, Array]:
        store(vector)
        with force_backprop_mode(), ongoing.setting("is_in_transform", True):
            value = loss()
        xp, found = value.xp, iter(grad([value], [p for group in groups for p in group]))
        parts = []
        for group in groups:
            gs = [g.array for g in itertools.islice(found, len(group)) if g is not None]
            parts.append(sum(gs, xp.zeros(group[0].shape)).reshape(-1))
        return CPU.send((value.array, xp.concatenate(parts)))

    step = compile(standing_for(loss, value_and_gradient))
    best = numpy.concatenate(
        CPU.send([group[0].array.ravel() for group in groups]), dtype=numpy.float64
    )
    lowest = numpy.inf

    def objective(vector: Array) -> tuple[float, Array]:
        nonlocal best, lowest
        value, gradient = step(vector)
        if value.item() < lowest:
            best, lowest = vector.copy(), value.item()
        return value.item(), gradient

    try:
        result = scipy.optimize.minimize(objective, best, jac=True, method=method, **arguments)
        best = result.x
    finally:
        store(best)
    return result

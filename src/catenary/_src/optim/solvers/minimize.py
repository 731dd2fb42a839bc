"""`minimize`, which trains the parameters of a link with `scipy.optimize.minimize`."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy

from catenary._src.autograd.reverse.backward import grad
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array
from catenary._src.base.config import force_backprop_mode
from catenary._src.base.devices import CPU, overwrite
from catenary._src.base.modes import using_modes
from catenary._src.compiler.api import compile
from catenary._src.nn.link import Link
from catenary._src.nn.unregistered import refuse_unregistered
from catenary._src.optim.tied_groups import trained_groups
from catenary._src.transforms.trees import with_module_of

#: Maps a flat vector of all parameters to the loss and its gradient.
Evaluate = Callable[[Array], tuple[Array, Array]]

#: The methods that can run with zero tolerance, until their line search finds no lower loss.
_LINE_SEARCH_METHODS = ("l-bfgs-b", "bfgs", "cg")
#: The `status` that those methods return at the iteration limit, and when the line search stalls.
_AT_LIMIT, _STALLED = 1, 2
#: SciPy's default tolerances on the gradient and on the decrease per step. They decide whether a
#: run that ended with one of those statuses has converged.
_GTOL, _FTOL = 1e-5, 2.2e-9


def minimize(
    loss: Callable[[], Variable], link: Link, method: str = "L-BFGS-B", **arguments: Any
) -> Any:
    """Minimise `loss()` over the parameters of `link`, with `scipy.optimize.minimize`.

    The loss and its gradient run as one compiled step. The parameters are updated in place, and
    frozen parameters stay fixed. The link ends at the lowest loss that was found, even if an
    exception such as Ctrl-C interrupts the search. With `bounds` or `constraints`, the link ends at
    SciPy's result, unless that result is a failure and no better than the start.

    Unless a tolerance is given, L-BFGS-B, BFGS and CG continue until rounding error stops their
    progress, or until SciPy's iteration limit. Where the loss or its gradient is not finite, the
    search shortens its step and continues, but the result has `success=False`.

    Args:
        loss: Takes no arguments, and returns a Variable with one element. It must be deterministic:
            the same parameters must give the same loss.
        link: Holds the parameters, which SciPy sees as one float64 vector.
        method: Any SciPy method that uses a gradient. The default is "L-BFGS-B".
        arguments: Further keyword arguments for SciPy, such as `tol`, `options` and `callback`.

    Returns:
        SciPy's `OptimizeResult`.

    Raises:
        ValueError: The loss changes between calls, as it does with dropout or a new batch in each
            call. The parameters are restored to their initial values.
        FloatingPointError: The loss or its gradient is not finite at the start.

    Example:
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
    refuse_unregistered(link)
    groups = [[p for _, p in group] for group in trained_groups(link)]
    groups = [group for group in groups if group[0].array is not None]
    if not groups:
        raise ValueError("minimize: the link has no parameters to train")
    eps = max(float(numpy.finfo(x.dtype).eps) for x in (value, *(group[0] for group in groups)))
    del value
    bounds = list(itertools.accumulate([group[0].size for group in groups], initial=0))

    def store(vector: Array) -> None:
        for (p, *_), (start, stop) in zip(groups, itertools.pairwise(bounds), strict=True):
            overwrite(p.array, vector[start:stop].reshape(p.shape))

    def evaluate(vector: Array) -> tuple[Array, Array]:
        store(vector)
        with force_backprop_mode(), using_modes(is_in_transform=True):
            value = loss()
        xp, found = value.xp, iter(grad([value], [p for group in groups for p in group]))
        parts = []
        for group in groups:
            gs = [g.array for g in itertools.islice(found, len(group)) if g is not None]
            parts.append(sum(gs, xp.zeros(group[0].shape)).reshape(-1))
        return CPU.send((value.array.copy(), xp.concatenate(parts)))

    start = numpy.concatenate(
        CPU.send([group[0].array.ravel() for group in groups]), dtype=numpy.float64
    )
    at_start = evaluate(start)
    _require_same(at_start, evaluate(start), eps)

    has_tolerance = "tol" in arguments or {"ftol", "gtol"} & set(arguments.get("options") or ())
    runs_to_stall = str(method).lower() in _LINE_SEARCH_METHODS and not has_tolerance
    if runs_to_stall:
        arguments["tol"] = 0
    search = _Objective(compile(with_module_of(loss, evaluate)), start)
    try:
        result = scipy.optimize.minimize(search, start.copy(), jac=True, method=method, **arguments)
        may_be_done = runs_to_stall and result.status in (_AT_LIMIT, _STALLED)
        if may_be_done and search.has_converged(eps):
            message = f"Converged within SciPy's default tolerances, then: {result.message}"
            result.update(success=True, status=0, message=message)
        is_constrained = bool(arguments.get("constraints")) or arguments.get("bounds") is not None
        search.conclude(result, is_constrained)
    finally:
        store(search.best)
    try:  # check again: noise may be hidden at the start, as dropout is by a later layer of zeros
        _require_same(at_start, evaluate(start), eps)
        # The gradient at a minimum is mostly rounding error, so compare only the loss.
        _require_same(evaluate(search.best)[:1], evaluate(search.best)[:1], eps)
    except BaseException as error:
        store(start if isinstance(error, ValueError) else search.best)
        raise
    return result


def _require_same(first: tuple[Array, ...], second: tuple[Array, ...], eps: float) -> None:
    """Raise unless two eager evaluations at one point agree.

    The tolerance is for sums on a GPU, which may round differently in each run.
    """
    for name, a, b in zip(("loss", "gradient"), first, second, strict=False):
        finite = numpy.isfinite(a) & numpy.isfinite(b)
        a, b = a[finite].astype(float), b[finite].astype(float)
        if a.size and (gap := abs(a - b).max()) > eps**0.75 * abs(a).max():
            raise ValueError(
                f"minimize: the {name} changed by {gap:.3g} between two calls with the same "
                "parameters. Fix the batch and any random numbers, reset recurrent state, and turn "
                "dropout off with using_config('train', False). For a noisy loss, use an optimizer."
            )


class _Objective:
    """The objective that SciPy calls. It tracks the best point and replaces non-finite losses.

    Attributes:
        best: The point with the lowest loss so far.
        lowest: The loss at `best`.
        gradient: The gradient at `best`.
        last_gain: The decrease in loss from the previous best point to `best`.
        overflows: The number of points at which the loss or its gradient was not finite.
    """

    def __init__(self, evaluate: Evaluate, start: Array) -> None:
        self._evaluate = evaluate
        self.best, self.lowest, self.gradient = start, math.inf, numpy.zeros_like(start)
        self.last_gain, self.overflows = math.inf, 0

    def __call__(self, vector: Array) -> tuple[float, Array]:
        with numpy.errstate(all="ignore"):
            array, gradient = self._evaluate(vector)
        value = array.item()
        if not (math.isfinite(value) and numpy.isfinite(gradient).all()):
            if self.lowest == math.inf:
                what = "its gradient is not finite" if math.isfinite(value) else f"it is {value}"
                raise FloatingPointError(
                    f"minimize: the loss cannot be lowered from a start where {what}"
                )
            self.overflows += 1
            return self._barrier(vector)
        if self.lowest == math.inf:
            self._first = vector.copy(), value, gradient.copy()
        if value < self.lowest:
            self.last_gain = self.lowest - value
            self.best, self.lowest, self.gradient = vector.copy(), value, gradient.copy()
        return value, gradient

    def _barrier(self, vector: Array) -> tuple[float, Array]:
        """Return a finite loss and gradient that make the line search cut its step to a tenth.

        The values lie on a parabola that has the true slope at `best`, and its minimum a tenth of
        the way to `vector`. Infinity would stop SciPy's line searches, and L-BFGS-B would report
        that as convergence.
        """
        with numpy.errstate(all="ignore"):
            step = vector - self.best
            descent = abs(self.gradient @ step)
            return self.lowest + 4 * descent, 9 * descent * step / (step @ step)

    def has_converged(self, eps: float) -> bool:
        """Return whether `best` passes one of SciPy's default tests, allowing for rounding."""
        unit = min(abs(self._first[1]), 1.0)  # the tests are absolute, and a loss may start small
        is_flat = abs(self.gradient).max(initial=0) <= _GTOL * unit
        return is_flat or self.last_gain <= max(_FTOL, 8 * eps) * max(abs(self.lowest), unit)

    def conclude(self, result: Any, is_constrained: bool) -> None:
        """Set `best` and SciPy's result to the same final point, and report any overflow."""
        if is_constrained:  # the lowest point may be infeasible, and so may the start
            self.best, self.lowest, self.gradient = self._first
            before = self.overflows
            value, gradient = self(result.x)
            if self.overflows == before and result.success:
                self.best, self.lowest, self.gradient = result.x, value, gradient
        result.update(x=self.best, fun=self.lowest)
        result["grad" if "grad" in result else "jac"] = self.gradient
        if self.overflows:
            result.success, result.status = False, result.status or _STALLED
            result.message = (
                f"The loss or its gradient was not finite at {self.overflows} of the points tried, "
                f"so the best one may not be a minimum. SciPy said: {result.message}"
            )

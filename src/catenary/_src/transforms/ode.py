"""`odeint`: the Dormand-Prince method with adaptive steps, written with `scan` and `while_loop`.

Derivatives are those of the steps that were taken, with the step sizes held constant. A solution
at an equilibrium allows large steps, although its derivatives may need small ones. So the step size
also controls the error of one directional derivative.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

from catenary._src.autograd.internals import raw_array, serial_of
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.autograd.variable_node import VariableNode
from catenary._src.base.arrays import Array, force_array
from catenary._src.base.checks import checked_count
from catenary._src.base.config import config
from catenary._src.base.dtypes import is_floating, is_real
from catenary._src.base.tracing_hooks import tracing
from catenary._src.functions.array.joining import concat
from catenary._src.functions.array.shape import Identity
from catenary._src.functions.math.casting import as_dtype
from catenary._src.functions.math.selection import where
from catenary._src.transforms.loops.control_flow import (
    keeping_graphs,
    require_alike,
    require_functions,
    while_loop,
)
from catenary._src.transforms.loops.scan import Scan
from catenary._src.transforms.taylor import Series, Term, independent
from catenary._src.transforms.trees import Tree

Variables = Sequence[Variable]

# The Butcher tableau of Dormand and Prince (1980). The last row of weights gives the solution.
_FRACTIONS = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1)
_WEIGHTS = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
#: The fifth-order weights less the fourth-order ones.
_ERROR_WEIGHTS = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)

#: The first step, as a share of the whole range of times.
_FIRST_STEP = 1e-3
#: A new step size aims at this share of the allowed one, and changes by a factor within the limits.
_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.9, 0.2, 5.0
#: The directional derivative is held to this power of the tolerances. It jumps at each kink of `f`,
#: where the full tolerances would cost many steps.
_POWER = 0.75


class _State(NamedTuple):
    """What the solver carries from one attempted step to the next.

    Attributes:
        progress: The fraction of the current interval that has been integrated, from 0 to 1.
        attempts: The steps tried in this interval.
        size: The absolute length in time of the next step.
        y: The leaves of the solution.
        tangents: Their derivatives along a fixed direction of all inputs; none without a graph.
    """

    progress: Variable
    attempts: Variable
    size: Variable
    y: Variables
    tangents: Variables


def odeint(
    f: Callable[[Variable, Any], Any],
    y0: Any,
    times: Any,
    rtol: float = 1e-6,
    atol: float = 1e-8,
    max_steps: int = 1000,
) -> Any:
    """Solve `dy/dt = f(t, y)` from `y(times[0]) = y0`, by an adaptive Runge-Kutta method.

    The method is the explicit one of Dormand and Prince, of order 5, so it suits equations that are
    not stiff. It steps exactly to each of `times`. The result can be differentiated, to any order,
    with respect to `y0`, `times` and all that `f` closes over.

    Args:
        f: Function of a scalar Variable `t` and a tree `y`, which returns a tree with the shapes
            and dtypes of `y`. It may close over links. `t` has the dtype of the first leaf of `y`.
        y0: The solution at `times[0]`, as a tree of floating-point leaves.
        times: A vector of one or more times. They may also decrease or repeat.
        rtol: Relative tolerance, 1e-6 by default. A step is accepted if the estimated error of each
            element `y` is at most `atol + rtol * abs(y)`. While a graph is recorded, the error of
            one directional derivative is also held to the tolerances to the power 3/4.
        atol: Absolute tolerance, 1e-8 by default.
        max_steps: The most steps to try between two consecutive times, 1,000 by default.

    Returns:
        The tree of solutions. Each leaf has a new first axis, with a row for each of `times`.

    Raises:
        RuntimeError: The tolerances cannot be met within `max_steps`.

    Example:
        >>> y = ct.func.odeint(lambda t, y: -2 * t * y, 1.0, numpy.array([0.0, 1.0, 2.0]))
        >>> y.array.round(5)
        array([1.     , 0.36788, 0.01832])
    """
    require_functions("odeint", f=f)
    max_steps = checked_count("odeint: max_steps", max_steps, least=1)
    if not (0 <= rtol < math.inf and 0 < atol < math.inf):
        raise ValueError(f"odeint: needs rtol >= 0 and atol > 0, not {rtol} and {atol}")
    start = Tree(y0, "odeint: y", floats=True)
    if not start.leaves:
        raise ValueError("odeint: y0 holds no arrays")
    first, count = start.leaves[0], len(start.leaves)
    times = _vector_of_times(times, first)

    def slope(t: Variable, y: Variables) -> list[Variable]:
        result = Tree(f(as_dtype(t, first.dtype), start.unflatten(y)), "odeint: y")
        require_alike(start, result, "in y0", "in the result of f")
        return result.leaves

    def is_unfinished(state: _State) -> Array:
        return (raw_array(state.progress) < 1) & (raw_array(state.attempts) < max_steps)

    def cross(carries: Variables, ends: Variables) -> tuple[list[Variable], list[Variable]]:
        size, y, tangents = carries[0], carries[1 : 1 + count], carries[1 + count :]
        zero = wrap(first.xp.zeros((), numpy.float64))
        attempt = functools.partial(_attempt, slope, ends[0], ends[1] - ends[0], rtol, atol)
        state = _State(zero, zero, size, list(y), list(tangents))
        state = while_loop(is_unfinished, attempt, state, max_steps)
        if not tracing.expect(raw_array(state.progress) == 1):
            raise RuntimeError(
                f"odeint: {max_steps} steps did not reach the next time. The solution may blow up "
                "or be NaN, or the equation may be stiff. Loosen rtol and atol, or raise max_steps."
            )
        return [state.size, *state.y, *state.tangents], list(state.y)

    rows = [y.reshape(1, *y.shape) for y in start.leaves]
    if len(times) > 1:
        size = wrap(force_array(_FIRST_STEP * (raw_array(times).max() - raw_array(times).min())))
        tangents = _directions(start.leaves, first.xp) if config.enable_backprop else []
        carries, ends = [size, *start.leaves, *tangents], [times[:-1], times[1:]]
        with keeping_graphs():
            loop = Scan(cross, f, reverse=False, checkpoint=False)
            _, later = loop.one_loop(carries, ends, len(times) - 1, None, saves_memory=True)
        rows = [concat(pair, 0) for pair in zip(rows, later, strict=True)]
    return start.unflatten(rows)


def _vector_of_times(times: Any, like: Variable) -> Variable:
    """Check `times`, and return it in float64 on the device of `like`."""
    if isinstance(times, list | tuple | range):
        times = numpy.asarray(times, numpy.float64)
    (times,) = Tree([times], "odeint: times").leaves
    if times.ndim != 1 or not times.size or not is_real(times.dtype):
        raise ValueError(
            f"odeint: times must be a vector of numbers, not {times.dtype}{times.shape}"
        )
    if not (times.requires_grad and is_floating(times.dtype)):
        times = wrap(like.device.send(raw_array(times).astype(numpy.float64)))
    if not tracing.expect(numpy.isfinite(raw_array(times)).all()):
        raise ValueError("odeint: times must be finite")
    return as_dtype(times, numpy.float64)


def _attempt(
    slope: Callable[[Variable, Variables], list[Variable]],
    start: Variable,
    interval: Variable,
    rtol: float,
    atol: float,
    state: _State,
) -> _State:
    """Try one step within `interval`, keep it if it is accurate, and choose the next size."""
    xp, progress, size = start.xp, raw_array(state.progress), raw_array(state.size)
    length = abs(raw_array(interval))
    is_last = size >= (1 - progress) * length
    share = xp.where(is_last, 1 - progress, size / xp.where(is_last, 1, length))
    t, h = start + interval * force_array(progress), interval * share

    mark = Identity()(Variable(progress))  # every later node belongs to this step
    y = [*map(independent, state.y)] if state.tangents else state.y
    ends, errors = _dormand_prince(slope, t, h, y)
    with numpy.errstate(all="ignore"):
        ratios = [
            (abs(raw_array(e)) / (atol + rtol * _larger(a, b))).max(initial=0)
            for a, b, e in zip(y, ends, errors, strict=True)
        ]
        tangents: Variables = []
        if state.tangents:
            found = _derivatives([*ends, *errors], dict(zip(y, state.tangents, strict=True)), mark)
            tangents = found[: len(y)]
            ratio = _norm(found[len(y) :]) / (atol**_POWER + rtol**_POWER * _norm(tangents))
            ratios.append(xp.where(xp.isfinite(ratio), ratio, 0))  # as at the origin of sqrt(y)
        ratio = functools.reduce(xp.maximum, [x.astype(numpy.float64) for x in ratios])
        is_good = force_array(ratio <= 1)
        factor = xp.where(xp.isnan(ratio), 0, _SAFETY * ratio**-0.2)
        proposal = share * length * factor.clip(_LEAST_FACTOR, _MOST_FACTOR)
    # A step that was shortened to end the interval must not shrink the next one.
    proposal = xp.where(is_good & is_last, xp.maximum(proposal, size), proposal)
    return _State(
        wrap(xp.where(is_good, xp.where(is_last, 1, progress + share), progress)),
        wrap(force_array(raw_array(state.attempts) + 1)),
        wrap(proposal),
        [where(is_good, new, old) for new, old in zip(ends, state.y, strict=True)],
        [where(is_good, new, old) for new, old in zip(tangents, state.tangents, strict=True)],
    )


def _dormand_prince(
    slope: Callable[[Variable, Variables], list[Variable]], t: Variable, h: Variable, y: Variables
) -> tuple[list[Variable], list[Variable]]:
    """Take one step of length `h`. Return the new leaves, and an estimate of their errors."""
    slopes, sizes = [slope(t, y)], [as_dtype(h, x.dtype) for x in y]

    def change(weights: Sequence[float]) -> list[Variable]:
        terms = (
            [w * k for w, k in zip(weights, ks, strict=True) if w]
            for ks in zip(*slopes, strict=True)
        )
        return [
            size * functools.reduce(operator.add, x) for size, x in zip(sizes, terms, strict=True)
        ]

    for fraction, weights in zip(_FRACTIONS, _WEIGHTS, strict=True):
        ends = list(map(operator.add, y, change(weights)))
        slopes.append(slope(t + fraction * h, ends))
    return ends, change(_ERROR_WEIGHTS)


def _derivatives(
    ys: Variables, tangents: dict[Variable, Variable], mark: Variable
) -> list[Variable]:
    """Differentiate `ys` along `tangents` and along a fixed direction of each other input.

    The other inputs are the values, such as weights, that existed before `mark` was computed. The
    results have no graph.
    """
    assert mark.creator_node is not None
    given: dict[VariableNode, list[Term]] = {x.node: [v] for x, v in tangents.items()}
    others: dict[VariableNode, None] = {}
    seen, pending = set(given), [y.node for y in ys]
    while pending:
        if (node := pending.pop()) in seen or not node.requires_grad:
            continue
        seen.add(node)
        function = node.creator_node
        if function is None or serial_of(function) < serial_of(mark.creator_node):
            others[node] = None
        else:
            pending += function.inputs
    for node, direction in zip(others, _directions([*others], mark.xp), strict=True):
        given[node] = [direction]
    series = Series(given)
    found = [(series.derivative(y.node, 1), y) for y in ys]
    return [wrap(y.xp.zeros(y.shape, y.dtype) if x is None else raw_array(x)) for x, y in found]


def _directions(likes: Sequence[Variable | VariableNode], xp: Any) -> list[Variable]:
    """Make an array of irregular values, at most 1 in size, for each of `likes`."""
    arrays = (
        xp.cos(xp.arange(math.prod(x.shape)) * 2.4 + number).astype(x.dtype).reshape(x.shape)
        for number, x in enumerate(likes)
    )
    return list(map(wrap, arrays))


def _larger(a: Variable, b: Variable) -> Array:
    return a.xp.maximum(abs(raw_array(a)), abs(raw_array(b)))


def _norm(leaves: Variables) -> Array:
    """The root mean square of all elements."""
    total = sum((raw_array(x).astype(numpy.float64) ** 2).sum() for x in leaves)
    return (total / max(sum(x.size for x in leaves), 1)) ** 0.5

"""The transforms that rest on Taylor mode."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from catenary._autograd.passes import differentiate
from catenary._autograd.structural_zeros import as_seed
from catenary._autograd.variable import Variable
from catenary._backend.checks import checked_count
from catenary._backend.config import force_backprop_mode
from catenary.func._reverse import Recorded, bases
from catenary.func._rows import over_rows
from catenary.func._series import Series
from catenary.func._trees import delivered, of_chosen, or_zeros, standing_for


def _along(call: Recorded, vs: Sequence[Variable], orders: Sequence[int]) -> list[list[Variable]]:
    """For each order, that derivative of each leaf of the result along a straight line."""
    ys = call.y.leaves

    def run() -> list[list[Variable]]:
        series = Series({x._node: [as_seed(v)] for x, v in zip(call.inputs, vs, strict=True)})
        return [list(or_zeros([series.derivative(y._node, k) for y in ys], ys)) for k in orders]

    with force_backprop_mode():
        terms = differentiate(run, itertools.chain.from_iterable)
    return delivered(terms)


def derivatives(f: Callable[[Any], Any], x: Any, order: int, direction: Any = None) -> list[Any]:
    """`[f(x), Df, ..., D^order f]`: the derivatives of `f(x + t * direction)` by `t`, at 0.

    This is Taylor mode: `f` runs once, and the cost grows
    as the square of the order. The results are Variables, so a loss that is built from them trains
    the links that `f` uses.

    Args:
        f: A function from a tree to a tree.
        x: The point.
        order: The highest derivative.
        direction: A tree like `x`, whose leaves are broadcast. By default it is all ones. Where
            each row of `x` is a point of its own, that gives the derivatives at every point.

    >>> ct.func.derivatives(lambda x: x**3, 2.0, order=4)
    [variable(8.), variable(12.), variable(12.), variable(6.), variable(0.)]
    """
    order = checked_count("derivatives: order", order, least=0)
    call = Recorded("derivatives", f, x)
    if direction is None:
        direction = call.x.holding([1.0] * len(call.inputs))
    vs = call.x.matching(direction, "derivatives: direction", broadcast=True)
    return [call.value, *map(call.y.holding, _along(call, vs, range(1, order + 1)))]


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)`, and its derivative along `tangents`, by forward mode.

    With `has_aux`, `f` returns `(value, aux)`, and `aux` comes third.

    >>> ct.func.jvp(lambda a, b: a * b, (2.0, 5.0), (1.0, 0.0))
    (variable(10.), variable(5.))
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp: primals and tangents must be tuples, with an item for each argument")
    call = Recorded("jvp", lambda xs: f(*xs), tuple(primals), has_aux)
    (slopes,) = _along(call, call.x.matching(tuple(tangents), "jvp: tangents"), [1])
    return call.value, call.y.holding(slopes), *call.aux


def laplacian(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The function that sums the second derivatives of `f` by each element of an argument.

    The result is like the value of `f`. It takes one forward pass, which carries a first derivative
    for each element and a single sum of second ones. For a batch of points, apply `vmap` to it.

    >>> ct.func.laplacian(lambda x: F.sum(x**3))(numpy.array([1.0, 2.0]))
    variable(18.)
    """

    def transformed(*args: Any, **kwargs: Any) -> Any:
        call = Recorded("laplacian", *of_chosen("laplacian", f, argnums, args, kwargs))
        if not call.inputs:
            raise ValueError("laplacian: the argument holds no arrays")

        def sums() -> list[Variable]:
            return over_rows(lambda vs: _along(call, vs, [2])[0], bases(call.inputs), add_up=True)

        # One pass for all the rows: to look for a NaN in each would compute each by itself.
        return call.y.holding(delivered(differentiate(sums, iter)))

    return standing_for(f, transformed)

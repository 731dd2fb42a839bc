"""Forward-mode and Taylor-mode transforms: `derivatives`, `jvp` and `laplacian`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from catenary._src.autograd.analysis.structural_zeros import as_seed
from catenary._src.autograd.passes import differentiate
from catenary._src.autograd.reverse.backward import ancestors_for_higher_orders
from catenary._src.autograd.variable import Variable
from catenary._src.base.checks import checked_count
from catenary._src.base.config import force_backprop_mode
from catenary._src.transforms.reverse import RecordedCall, standard_basis
from catenary._src.transforms.taylor import Series
from catenary._src.transforms.trees import bind_args, maybe_detach, or_zeros, with_module_of
from catenary._src.transforms.vmap.runner import over_rows


def _along(
    call: RecordedCall, vs: Sequence[Variable], orders: Sequence[int]
) -> list[list[Variable]]:
    """Return, for each of `orders`, that directional derivative of each output along `vs`."""
    ys = call.y.leaves

    def run() -> list[list[Variable]]:
        ancestors_for_higher_orders([y.node for y in ys])
        series = Series({x.node: [as_seed(v)] for x, v in zip(call.inputs, vs, strict=True)})
        return [list(or_zeros([series.derivative(y.node, k) for y in ys], ys)) for k in orders]

    with force_backprop_mode():
        terms = differentiate(run, itertools.chain.from_iterable)
    return maybe_detach(terms)


def derivatives(f: Callable[[Any], Any], x: Any, order: int, direction: Any = None) -> list[Any]:
    """Compute the derivatives of `f` along a direction, up to any order, by Taylor mode.

    Derivative `k` is the kth derivative of `f(x + t * direction)` with respect to `t`, at 0. `f`
    runs once, and the cost grows as the square of the order. The results are Variables, so a loss
    that is built from them trains the links that `f` uses.

    Args:
        f: Function from a tree to a tree.
        x: Point to differentiate at, as a tree of floating-point leaves.
        order: Highest order of derivative, 0 or more.
        direction: A tree with the structure of `x`, whose leaves broadcast to those of `x`. The
            default is all ones. If `f` treats each row of `x` as a separate point of one variable,
            the default gives the derivatives at every point.

    Returns:
        The list `[f(x), Df, ..., D^order f]`. Each item has the structure and shapes of `f(x)`.

    Example:
        >>> ct.func.derivatives(lambda x: x**3, 2.0, order=4)
        [variable(8.), variable(12.), variable(12.), variable(6.), variable(0.)]
    """
    order = checked_count("derivatives: order", order, least=0)
    call = RecordedCall("derivatives", f, x)
    if direction is None:
        direction = call.x.unflatten([1.0] * len(call.inputs))
    vs = call.x.flatten_like(direction, "derivatives: direction", broadcast=True)
    return [call.value, *map(call.y.unflatten, _along(call, vs, range(1, order + 1)))]


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Evaluate `f` and its Jacobian-vector product (a directional derivative) by forward mode.

    Args:
        f: Function of one or more trees, which returns a tree.
        primals: Tuple or list of the arguments of `f`.
        tangents: Tuple or list of directions, with the structure and shapes of `primals`.
        has_aux: If true, `f` returns `(value, aux)`, and `aux` is not differentiated.

    Returns:
        `(value, tangent)`, where `tangent` has the structure and shapes of `value`. With `has_aux`,
        `(value, tangent, aux)`.

    Example:
        >>> ct.func.jvp(lambda a, b: a * b, (2.0, 5.0), (1.0, 0.0))
        (variable(10.), variable(5.))
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp: primals and tangents must be tuples, with an item for each argument")
    call = RecordedCall("jvp", lambda xs: f(*xs), tuple(primals), has_aux)
    (slopes,) = _along(call, call.x.flatten_like(tuple(tangents), "jvp: tangents"), [1])
    return call.value, call.y.unflatten(slopes), *call.aux


def laplacian(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Make a function that computes the Laplacian of `f`: the trace of its Hessian.

    The Laplacian takes one forward pass, which carries a first derivative for each input element
    and a single sum of second derivatives. For a batch of points, wrap the result in
    `ct.func.vmap`.

    Args:
        f: Function that returns a tree.
        argnums: Position of the argument to differentiate with respect to, 0 by default. With a
            tuple of positions, the sum runs over the elements of all those arguments.

    Returns:
        A function with the arguments of `f`, whose result has the structure and shapes of `f`'s.

    Example:
        >>> ct.func.laplacian(lambda x: F.sum(x**3))(numpy.array([1.0, 2.0]))
        variable(18.)
    """

    def transformed(*args: Any, **kwargs: Any) -> Any:
        call = RecordedCall("laplacian", *bind_args("laplacian", f, argnums, args, kwargs))
        if not call.inputs:
            raise ValueError("laplacian: the argument holds no arrays")

        def sums() -> list[Variable]:
            return over_rows(
                lambda vs: _along(call, vs, [2])[0], standard_basis(call.inputs), add_up=True
            )

        # Wrap all the rows in one pass. A NaN check for each row would force each to be computed
        # separately.
        return call.y.unflatten(maybe_detach(differentiate(sums, iter)))

    return with_module_of(f, transformed)

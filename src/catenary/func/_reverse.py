"""The transforms that rest on reverse mode."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from catenary._autograd import backward, ongoing
from catenary._autograd.variable import Variable, wrap
from catenary._backend.arrays import get_array_module
from catenary._backend.config import config, force_backprop_mode
from catenary._backend.tracing import needing_graph
from catenary.func._rows import over_rows
from catenary.func._series import independent
from catenary.func._trees import Tree, delivered, of_chosen, or_zeros, split_aux, standing_for
from catenary.functions._shape import reshaped


class Recorded:
    """One call of a function of a tree, with a graph from new places for its leaves.

    So a derivative by them is apart from every other, and from what the function closes over.
    """

    def __init__(self, name: str, f: Callable[[Any], Any], x: Any, has_aux: bool = False) -> None:
        self.x = Tree(x, f"{name}: the argument", floats=True)
        with force_backprop_mode(), needing_graph():
            self.inputs = [independent(leaf) for leaf in self.x.leaves]
            with ongoing.transforming(x._node for x in self.inputs):
                y, aux = split_aux(name, f(self.x.holding(self.inputs)), has_aux)
        self.y = Tree(y, f"{name}: the result", floats=True)
        self.value, self.aux = delivered((self.y.holding(self.y.leaves), aux))

    def pull(self, ys: Sequence[Variable], gs: Sequence[Variable | None]) -> list[Variable]:
        """The gradient of each leaf of the argument."""
        found = backward.grad(ys, self.inputs, gs, enable_double_backprop=config.enable_backprop)
        return list(or_zeros(found, self.inputs))

    def gradient(self, name: str) -> Any:
        ys = self.y.leaves
        if not self.y.structure.is_leaf() or ys[0].size != 1:
            found = self.y.holding([y.shape for y in ys])
            raise TypeError(
                f"{name}: the function must return one number, but the result has the shape "
                f"{found}. Sum it, pass has_aux=True, or use jacobian."
            )
        return self.x.holding(self.pull(ys, [None]))


def bases(leaves: Sequence[Variable]) -> list[Variable]:
    """For each leaf, its part of every unit vector of all the leaves together."""
    xp, sizes = get_array_module(*leaves), [x.size for x in leaves]
    rows = xp.arange(sum(sizes)).reshape(-1, 1)
    return [
        wrap((rows == xp.arange(end - x.size, end)).astype(x.dtype).reshape(len(rows), *x.shape))
        for x, end in zip(leaves, itertools.accumulate(sizes), strict=True)
    ]


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `grad`, but the function returns `(value, gradient)`, or `((value, aux), gradient)`."""

    def transformed(*args: Any, **kwargs: Any) -> Any:
        name = "value_and_grad"
        call = Recorded(name, *of_chosen(name, f, argnums, args, kwargs), has_aux)
        return (call.value, *call.aux) if has_aux else call.value, call.gradient(name)

    return standing_for(f, transformed)


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives the gradient of `f`, which returns one number.

    Args:
        f: The function. It gets the chosen arguments as trees of Variables.
        argnums: The position of the argument to differentiate by. A tuple gives a tuple of results.
        has_aux: `f` returns `(value, aux)`, and the result is `(gradient, aux)`.

    >>> ct.func.grad(ct.func.grad(lambda x: x**3))(2.0)
    variable(12.)
    """

    def transformed(*args: Any, **kwargs: Any) -> Any:
        call = Recorded("grad", *of_chosen("grad", f, argnums, args, kwargs), has_aux)
        return (call.gradient("grad"), *call.aux) if has_aux else call.gradient("grad")

    return standing_for(f, transformed)


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)`, and the function that multiplies by its Jacobian from the left.

    That takes a tree like the value, and returns a tuple with a gradient for each of `primals`. It
    can be called many times. With `has_aux`, `f` returns `(value, aux)`, and `aux` comes third.

    >>> y, pullback = ct.func.vjp(lambda a, b: a * b, 2.0, 5.0)
    >>> pullback(10.0)
    (variable(50.), variable(20.))
    """
    call = Recorded("vjp", lambda xs: f(*xs), primals, has_aux)

    def pullback(cotangent: Any) -> Any:
        gs = call.y.matching(cotangent, "vjp: cotangent")
        return call.x.holding(call.pull(call.y.leaves, gs))

    return call.value, pullback, *call.aux


def jacobian(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives the Jacobian of `f`, by one backward pass under `vmap`.

    Each leaf `y` of the value is replaced by a tree like the argument, in which a leaf `x` has
    become a block of the shape `y.shape + x.shape`. `argnums` and `has_aux` are as for `grad`.

    >>> ct.func.jacobian(lambda x: x * x[0])(numpy.array([2.0, 3.0]))
    variable([[4., 0.],
              [3., 2.]])
    """

    def transformed(*args: Any, **kwargs: Any) -> Any:
        call = Recorded("jacobian", *of_chosen("jacobian", f, argnums, args, kwargs), has_aux)

        def blocks(y: Variable) -> Any:
            rows = over_rows(lambda gs: call.pull([y], gs), bases([y]))
            return call.x.holding([reshaped(row, y.shape + row.shape[1:]) for row in rows])

        result = call.y.holding(map(blocks, call.y.leaves))
        return (result, *call.aux) if has_aux else result

    return standing_for(f, transformed)


def hessian(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives the second derivatives of `f`: the `jacobian` of its `jacobian`.

    >>> ct.func.hessian(lambda x: x[0] * x[1] ** 2)(numpy.array([2.0, 3.0]))
    variable([[0., 6.],
              [6., 4.]])
    """
    return jacobian(jacobian(f, argnums, has_aux), argnums, has_aux)


def hvp(f: Callable[[Any], Any], x: Any, v: Any) -> Any:
    """The Hessian of `f`, which returns one number, at `x`, times `v`. All three are like `x`.

    It takes two backward passes and never forms the matrix.

    >>> ct.func.hvp(lambda x: F.sum(x**3), numpy.array([1.0, 2.0]), numpy.array([1.0, 0.5]))
    variable([6., 6.])
    """
    call = Recorded("hvp", lambda x: Recorded("hvp", f, x).gradient("hvp"), x)
    return call.x.holding(call.pull(call.y.leaves, call.x.matching(v, "hvp: v")))

"""Reverse-mode transforms: `grad`, `value_and_grad`, `vjp`, `jacobian`, `hessian` and `hvp`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from catenary._src.autograd.passes import transforming
from catenary._src.autograd.reverse import backward
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.base.arrays import get_array_module
from catenary._src.base.config import config, force_backprop_mode
from catenary._src.base.modes import using_modes
from catenary._src.functions.array.shape import reshaped
from catenary._src.transforms.taylor import independent
from catenary._src.transforms.trees import (
    Tree,
    bind_args,
    maybe_detach,
    or_zeros,
    split_aux,
    with_module_of,
)
from catenary._src.transforms.vmap.runner import over_rows


class RecordedCall:
    """One call of a function on a tree, recorded with a fresh graph node for each input leaf.

    The fresh nodes keep a derivative with respect to the inputs separate from any enclosing
    derivative, and from Variables that the function closes over.
    """

    def __init__(self, name: str, f: Callable[[Any], Any], x: Any, has_aux: bool = False) -> None:
        self.x = Tree(x, f"{name}: the argument", floats=True)
        with force_backprop_mode(), using_modes(needs_graph=True):
            self.inputs = [independent(leaf) for leaf in self.x.leaves]
            with transforming(x.node for x in self.inputs):
                y, aux = split_aux(name, f(self.x.unflatten(self.inputs)), has_aux)
        self.y = Tree(y, f"{name}: the result", floats=True)
        self.value, self.aux = maybe_detach((self.y.unflatten(self.y.leaves), aux))

    def backpropagate(
        self, ys: Sequence[Variable], gs: Sequence[Variable | None]
    ) -> list[Variable]:
        """Backpropagate the cotangents `gs` from `ys`. Return a gradient for each input leaf."""
        found = backward.grad(ys, self.inputs, gs, enable_double_backprop=config.enable_backprop)
        return list(or_zeros(found, self.inputs))

    def gradient(self, name: str) -> Any:
        ys = self.y.leaves
        if not self.y.structure.is_leaf() or ys[0].size != 1:
            found = self.y.unflatten([y.shape for y in ys])
            raise TypeError(
                f"{name}: the function must return one number, but the result has the shape "
                f"{found}. Sum it, pass has_aux=True, or use jacobian."
            )
        return self.x.unflatten(self.backpropagate(ys, [None]))


def standard_basis(leaves: Sequence[Variable]) -> list[Variable]:
    """Return the standard basis of all the leaves taken as one vector, split by leaf.

    The part for a leaf `x` has the shape `(total size, *x.shape)`.
    """
    xp, sizes = get_array_module(*leaves), [x.size for x in leaves]
    rows = xp.arange(sum(sizes)).reshape(-1, 1)
    return [
        wrap((rows == xp.arange(end - x.size, end)).astype(x.dtype).reshape(len(rows), *x.shape))
        for x, end in zip(leaves, itertools.accumulate(sizes), strict=True)
    ]


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Make a function that computes both the value and the gradient of `f`, in one call.

    Args:
        f: Function that returns a single number. It receives the arguments in `argnums` as trees of
            Variables.
        argnums: Position of the argument to differentiate with respect to, 0 by default. A tuple of
            positions gives a tuple of derivatives.
        has_aux: If true, `f` returns `(value, aux)`, and `aux` is not differentiated.

    Returns:
        A function with the arguments of `f`. It returns `(value, gradient)`, or
        `((value, aux), gradient)` with `has_aux`. The gradient is as for `ct.func.grad`.

    Example:
        >>> ct.func.value_and_grad(lambda x: x**2)(3.0)
        (variable(9.), variable(6.))
    """

    def transformed(*args: Any, **kwargs: Any) -> Any:
        name = "value_and_grad"
        call = RecordedCall(name, *bind_args(name, f, argnums, args, kwargs), has_aux)
        return (call.value, *call.aux) if has_aux else call.value, call.gradient(name)

    return with_module_of(f, transformed)


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Make a function that computes the gradient of the scalar function `f`.

    Args:
        f: Function that returns a single number. It receives the arguments in `argnums` as trees of
            Variables.
        argnums: Position of the argument to differentiate with respect to, 0 by default. A tuple of
            positions gives a tuple of derivatives.
        has_aux: If true, `f` returns `(value, aux)`, and `aux` is not differentiated.

    Returns:
        A function with the arguments of `f`. It returns the gradient, which has the structure and
        shapes of the chosen argument, or `(gradient, aux)` with `has_aux`.

    Example:
        >>> ct.func.grad(ct.func.grad(lambda x: x**3))(2.0)
        variable(12.)
    """

    def transformed(*args: Any, **kwargs: Any) -> Any:
        call = RecordedCall("grad", *bind_args("grad", f, argnums, args, kwargs), has_aux)
        return (call.gradient("grad"), *call.aux) if has_aux else call.gradient("grad")

    return with_module_of(f, transformed)


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Evaluate `f`, and make a function that computes its vector-Jacobian products.

    Args:
        f: Function of one or more trees, which returns a tree.
        primals: The arguments of `f`.
        has_aux: If true, `f` returns `(value, aux)`, and `aux` is not differentiated.

    Returns:
        `(value, pullback)`, or `(value, pullback, aux)` with `has_aux`. `pullback` takes a
        cotangent with the structure and shapes of `value`, and returns a tuple with a gradient for
        each of `primals`. It can be called many times.

    Example:
        >>> y, pullback = ct.func.vjp(lambda a, b: a * b, 2.0, 5.0)
        >>> pullback(10.0)
        (variable(50.), variable(20.))
    """
    call = RecordedCall("vjp", lambda xs: f(*xs), primals, has_aux)

    def pullback(cotangent: Any) -> Any:
        gs = call.y.flatten_like(cotangent, "vjp: cotangent")
        return call.x.unflatten(call.backpropagate(call.y.leaves, gs))

    return call.value, pullback, *call.aux


def jacobian(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Make a function that computes the Jacobian of `f`, by a vectorised backward pass.

    Args:
        f: Function that returns a tree.
        argnums: Position of the argument to differentiate with respect to, 0 by default. A tuple of
            positions gives a tuple of derivatives.
        has_aux: If true, `f` returns `(value, aux)`, and `aux` is not differentiated.

    Returns:
        A function with the arguments of `f`. It returns the Jacobian, or `(jacobian, aux)` with
        `has_aux`. For an array input `x` and output `y`, the Jacobian has the shape
        `y.shape + x.shape`. For trees, each leaf of the output is replaced by a tree with the
        structure of the argument, which holds those blocks.

    Example:
        >>> ct.func.jacobian(lambda x: x * x[0])(numpy.array([2.0, 3.0]))
        variable([[4., 0.],
                  [3., 2.]])
    """

    def transformed(*args: Any, **kwargs: Any) -> Any:
        call = RecordedCall("jacobian", *bind_args("jacobian", f, argnums, args, kwargs), has_aux)

        def blocks(y: Variable) -> Any:
            rows = over_rows(lambda gs: call.backpropagate([y], gs), standard_basis([y]))
            return call.x.unflatten([reshaped(row, y.shape + row.shape[1:]) for row in rows])

        result = call.y.unflatten(map(blocks, call.y.leaves))
        return (result, *call.aux) if has_aux else result

    return with_module_of(f, transformed)


def hessian(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Make a function that computes the Hessian of `f`: the Jacobian of its Jacobian.

    Args:
        f: Function that returns a tree.
        argnums: Position of the argument to differentiate with respect to, 0 by default. A tuple of
            positions gives a tuple of derivatives.
        has_aux: If true, `f` returns `(value, aux)`, and `aux` is not differentiated.

    Returns:
        A function with the arguments of `f`. It returns the Hessian, or `(hessian, aux)` with
        `has_aux`. For an array input `x` and output `y`, the Hessian has the shape
        `y.shape + x.shape + x.shape`. Trees nest as for `ct.func.jacobian`.

    Example:
        >>> ct.func.hessian(lambda x: x[0] * x[1] ** 2)(numpy.array([2.0, 3.0]))
        variable([[0., 6.],
                  [6., 4.]])
    """
    return jacobian(jacobian(f, argnums, has_aux), argnums, has_aux)


def hvp(f: Callable[[Any], Any], x: Any, v: Any) -> Any:
    """Compute a Hessian-vector product by two backward passes, without forming the Hessian.

    Args:
        f: Function of one tree, which returns a single number.
        x: Point at which the Hessian is taken.
        v: Vector to multiply by, with the structure and shapes of `x`.

    Returns:
        The product, with the structure and shapes of `x`.

    Example:
        >>> x, v = numpy.array([1.0, 2.0]), numpy.array([1.0, 0.5])
        >>> ct.func.hvp(lambda x: F.sum(x**3), x, v)
        variable([6., 6.])
    """
    call = RecordedCall("hvp", lambda x: RecordedCall("hvp", f, x).gradient("hvp"), x)
    return call.x.unflatten(call.backpropagate(call.y.leaves, call.x.flatten_like(v, "hvp: v")))

"""Helpers for the arguments and results of transforms, which are trees of arrays.

A tree is a nesting of tuples, lists, dicts and None, with arrays, numbers or Variables as leaves.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy

from catenary._src.autograd.analysis.structural_zeros import zeros
from catenary._src.autograd.internals import raw_array
from catenary._src.autograd.variable import Variable, wrap
from catenary._src.base.arrays import force_array, is_array
from catenary._src.base.config import config
from catenary._src.base.dtypes import is_floating
from catenary._src.functions.array.shape import broadcast_to
from catenary._src.functions.operands import broadcasts_to, variable


class Tree:
    """A flattened tree: its structure, and its leaves as Variables.

    Args:
        tree: The tree to flatten.
        name: The tree's name in error messages, such as `grad: x`.
        floats: Require each leaf to be floating-point.
    """

    def __init__(self, tree: Any, name: str, floats: bool = False) -> None:
        import optree

        leaves, self.structure = optree.tree_flatten(tree)
        self.root_name = name
        self.leaves = [self._variable(index, leaf) for index, leaf in enumerate(leaves)]
        for index, leaf in enumerate(self.leaves):
            if floats and not is_floating(leaf.dtype):
                raise TypeError(f"{self.name(index)} must be floating-point, not {leaf.dtype}")

    def name(self, index: int) -> str:
        return self.structure.accessors()[index].codify(self.root_name)

    def _variable(self, index: int, leaf: Any) -> Variable:
        if isinstance(leaf, int | float):
            return wrap(force_array(leaf))
        if not (isinstance(leaf, Variable | numpy.generic) or is_array(leaf)):
            kind = leaf.__class__.__name__
            raise TypeError(f"{self.name(index)} is a {kind}, not an array, a number or a Variable")
        return variable(self.root_name, leaf)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """Build a tree with this structure from the given leaves."""
        return self.structure.unflatten(leaves)

    def flatten_like(self, tree: Any, name: str, broadcast: bool = False) -> list[Variable]:
        """Flatten a tree of tangents or cotangents, and match each leaf's shape and dtype here."""
        other = Tree(tree, name)
        if other.structure != self.structure:
            raise ValueError(f"{name} has the structure {other.structure}, not {self.structure}")
        fitted = []
        for index, (x, v) in enumerate(zip(self.leaves, other.leaves, strict=True)):
            if v.dtype != x.dtype:
                if v.requires_grad:
                    raise TypeError(f"{other.name(index)} has dtype {v.dtype}, not {x.dtype}")
                v = wrap(force_array(raw_array(v), x.dtype))
            if not v.ndim and not v.requires_grad:  # a scalar may come from the host
                v = wrap(x.device.send(raw_array(v)))
            if not (broadcasts_to(v.shape, x.shape) if broadcast else v.shape == x.shape):
                raise ValueError(f"{other.name(index)} has the shape {v.shape}, not {x.shape}")
            fitted.append(v if v.shape == x.shape else broadcast_to(v, x.shape))
        return fitted


def or_zeros(terms: Iterable[Variable | None], likes: Iterable[Variable]) -> Iterator[Variable]:
    """Yield each derivative, replacing None with zeros like the matching item of `likes`."""
    for term, like in zip(terms, likes, strict=True):
        yield zeros(like.shape, like.dtype, like.xp) if term is None else term


def maybe_detach(tree: Any) -> Any:
    """Detach the Variables in a transform's result if the caller has disabled backpropagation."""
    if config.enable_backprop:
        return tree
    import optree

    def detached(x: Any) -> Any:
        return wrap(raw_array(x), x.requires_grad) if isinstance(x, Variable) else x

    return optree.tree_map(detached, tree)


def split_aux(name: str, result: Any, has_aux: bool) -> tuple[Any, tuple[Any, ...]]:
    """Split a function's result into its output and `(aux,)`, or `()` without `has_aux`."""
    if not has_aux:
        return result, ()
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{name}: with has_aux, the function must return a pair (output, aux)")
    return result[0], (result[1],)


def bind_args(
    name: str,
    f: Callable[..., Any],
    argnums: int | Sequence[int],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Callable[[Any], Any], Any]:
    """Fix all arguments of `f` but those in `argnums`. Return that function and its argument.

    The argument is one tree: `args[argnums]` for an integer, and otherwise a tuple of arguments.
    """
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-len(args) <= number < len(args) for number in numbers):
        raise TypeError(f"{name}: argnums is {argnums}, but {len(args)} arguments are positional")
    numbers = [number % len(args) for number in numbers]
    if len(set(numbers)) != len(numbers):
        raise ValueError(f"{name}: an argument is repeated in argnums {argnums}")

    def partial(tree: Any) -> Any:
        chosen = dict(zip(numbers, [tree] if isinstance(argnums, int) else tree, strict=True))
        return f(*[chosen.get(i, arg) for i, arg in enumerate(args)], **kwargs)

    return partial, args[argnums] if isinstance(argnums, int) else tuple(args[i] for i in numbers)


def with_module_of(f: Callable[..., Any], transformed: Callable[..., Any]) -> Callable[..., Any]:
    """Give `transformed` the `__module__` of `f`, so `compile` can find the user's package."""
    if not callable(f):
        raise TypeError(f"a transform takes a function, not {type(f).__name__}")
    transformed.__module__ = getattr(f, "__module__", None) or transformed.__module__
    return transformed

"""The trees that transforms take and return: tuples, lists, dicts and None over arrays."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy

from catenary._autograd.structural_zeros import zeros
from catenary._autograd.variable import Variable, wrap
from catenary._backend.arrays import force_array, is_array
from catenary._backend.config import config
from catenary.functions._operands import broadcasts_to, variable
from catenary.functions._shape import broadcast_to


class Tree:
    """The leaves of a tree, as Variables.

    Args:
        tree: The tree.
        name: What messages call it, such as `grad: x`.
        floats: Whether each leaf must be floating-point.
    """

    def __init__(self, tree: Any, name: str, floats: bool = False) -> None:
        import optree

        leaves, self.structure = optree.tree_flatten(tree)
        self._name = name
        self.leaves = [self._variable(index, leaf) for index, leaf in enumerate(leaves)]
        for index, leaf in enumerate(self.leaves):
            if floats and leaf.dtype.kind != "f":
                raise TypeError(f"{self.name(index)} must be floating-point, not {leaf.dtype}")

    def name(self, index: int) -> str:
        return self.structure.accessors()[index].codify(self._name)

    def _variable(self, index: int, leaf: Any) -> Variable:
        if isinstance(leaf, int | float):
            return wrap(force_array(leaf))
        if not (isinstance(leaf, Variable | numpy.generic) or is_array(leaf)):
            kind = leaf.__class__.__name__
            raise TypeError(f"{self.name(index)} is a {kind}, not an array, a number or a Variable")
        return variable(self._name, leaf)

    def holding(self, leaves: Iterable[Any]) -> Any:
        """The tree with other leaves."""
        return self.structure.unflatten(leaves)

    def matching(self, tree: Any, name: str, broadcast: bool = False) -> list[Variable]:
        """The leaves of a tree of directions, each with the shape and dtype of ours."""
        other = Tree(tree, name)
        if other.structure != self.structure:
            raise ValueError(f"{name} has the structure {other.structure}, not {self.structure}")
        fitted = []
        for index, (x, v) in enumerate(zip(self.leaves, other.leaves, strict=True)):
            if v.dtype != x.dtype:
                if v.requires_grad:
                    raise TypeError(f"{other.name(index)} has dtype {v.dtype}, not {x.dtype}")
                v = wrap(force_array(v._array, x.dtype))
            if not v.ndim and not v.requires_grad:  # a single number may come from the host
                v = wrap(x.device.send(v._array))
            if not (broadcasts_to(v.shape, x.shape) if broadcast else v.shape == x.shape):
                raise ValueError(f"{other.name(index)} has the shape {v.shape}, not {x.shape}")
            fitted.append(v if v.shape == x.shape else broadcast_to(v, x.shape))
        return fitted


def or_zeros(terms: Iterable[Variable | None], likes: Iterable[Variable]) -> Iterator[Variable]:
    """Each derivative, with zeros for None."""
    for term, like in zip(terms, likes, strict=True):
        yield zeros(like.shape, like.dtype, like.xp) if term is None else term


def delivered(tree: Any) -> Any:
    """A result, less the graph that a transform needed if the caller does not want one."""
    if config.enable_backprop:
        return tree
    import optree

    def detached(x: Any) -> Any:
        return wrap(x._array, x.requires_grad) if isinstance(x, Variable) else x

    return optree.tree_map(detached, tree)


def split_aux(name: str, result: Any, has_aux: bool) -> tuple[Any, tuple[Any, ...]]:
    """The output of a function, and a tuple that holds its auxiliary data if it has any."""
    if not has_aux:
        return result, ()
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{name}: with has_aux, the function must return a pair (output, aux)")
    return result[0], (result[1],)


def of_chosen(
    name: str,
    f: Callable[..., Any],
    argnums: int | Sequence[int],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Callable[[Any], Any], Any]:
    """`f` as a function of one tree, and that tree: an argument, or a tuple of them."""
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


def standing_for(f: Callable[..., Any], transformed: Callable[..., Any]) -> Callable[..., Any]:
    """`transformed`, in the module of `f`, which is how `compile` knows the user's package."""
    if not callable(f):
        raise TypeError(f"a transform takes a function, not {type(f).__name__}")
    transformed.__module__ = getattr(f, "__module__", None) or transformed.__module__
    return transformed

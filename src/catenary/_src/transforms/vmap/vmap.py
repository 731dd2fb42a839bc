"""`vmap`, which vectorises a function over a batch axis.

This file handles the arguments and axes. `runner.py` runs the function in one of the compiler's
subtraces, and `nodes.py` differentiates the result.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from catenary._src.autograd.variable import Variable
from catenary._src.base.modes import modes, using_modes
from catenary._src.compiler.api import own_generators, shared_draws_error
from catenary._src.functions.array.shape import transpose
from catenary._src.functions.operands import one_axis
from catenary._src.transforms.trees import Tree, with_module_of
from catenary._src.transforms.vmap.runner import over_rows


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Turn a function of one example into a function of a batch of examples.

    The Python code of `f` runs once, and each of its array operations then runs on the whole batch.
    So `f` must not branch on a value that differs between examples, or store such a value outside
    itself. Either raises a `ct.CompileError`.

    `F.dropout` and `ct.random` draw separately for each example, and a draw from any other
    generator raises an error. `ct.report` reports the mean over the examples.

    Args:
        f: Function of one example. It receives each mapped argument as a Variable without the
            mapped axis, and may close over links.
        in_axes: Axis to map over, 0 by default, or None for an argument that all examples share. A
            tuple has an entry for each positional argument, and an entry may be a tree that follows
            the structure of that argument. Keyword arguments are always shared. All mapped axes
            must have the same length.
        out_axes: Position of the batch axis in each result, 0 by default: one integer, or a tree of
            integers.

    Returns:
        A function with the arguments of `f`, which returns the results of `f` stacked over the
        examples.

    Example:
        >>> gradient = ct.func.grad(lambda w, x: F.sum(w * x) ** 2)
        >>> w, xs = numpy.ones(2), numpy.array([[1.0, 2.0], [0.0, 3.0]])
        >>> ct.func.vmap(gradient, in_axes=(None, 0))(w, xs)
        variable([[ 6., 12.],
                  [ 0., 18.]])
    """

    def mapped(*args: Any, **kwargs: Any) -> Any:
        axes, structure, parts = _axes("in_axes", _as_tuple(in_axes), args)
        inputs = Tree(
            [None if i is None else x for i, x in zip(axes, parts, strict=True)], "vmap: "
        )
        leaf_axes = _for_each_leaf(axes, inputs)
        batches = [_moved(x, axis, 0) for x, axis in zip(inputs.leaves, leaf_axes, strict=True)]
        sizes = sorted({len(x) for x in batches})
        if len(sizes) != 1:
            found = f"the mapped axes have the lengths {sizes}" if sizes else "nothing is mapped"
            raise ValueError(f"vmap: {found}")
        output: Any = None
        generators = own_generators((f, args, kwargs))

        def body(rows: Sequence[Variable]) -> list[Variable]:
            nonlocal output
            chosen = zip(axes, parts, inputs.unflatten(rows), strict=True)
            arguments = structure.unflatten([x if i is None else y for i, x, y in chosen])
            with using_modes(needs_graph=True), _without_draws(generators):
                result = f(*arguments, **kwargs)
            tree = Tree(result, "vmap: the result")
            output = tree.structure
            return tree.leaves

        stacked = over_rows(body, batches)
        places, shell, results = _axes("out_axes", out_axes, output.unflatten(stacked))
        if None in places:
            raise TypeError("vmap: out_axes must hold integers, not None")
        outputs = Tree(results, "vmap: the result")
        moved = map(_moved, outputs.leaves, [0] * len(stacked), _for_each_leaf(places, outputs))
        return shell.unflatten(outputs.unflatten(moved))

    return with_module_of(f, mapped)


@contextlib.contextmanager
def _without_draws(generators: list[Any]) -> Iterator[None]:
    """Raise if the vectorised run draws from `generators`. The fallback loop may draw."""

    def states() -> list[Any]:
        return [x.getstate() if hasattr(x, "getstate") else pickle.dumps(x) for x in generators]

    before = states()
    yield
    if modes.vmap_scope is not None and states() != before:
        raise shared_draws_error("`random` or a generator of your own")


def _as_tuple(axes: Any) -> Any:
    return tuple(axes) if isinstance(axes, list) else axes


def _axes(name: str, axes: Any, tree: Any) -> tuple[list[Any], Any, list[Any]]:
    """Return the leaves of `axes`, its structure, and the subtree of `tree` for each leaf."""
    import optree

    leaves, structure = optree.tree_flatten(axes, none_is_leaf=True)
    if not all(axis is None or isinstance(axis, int) for axis in leaves):
        raise TypeError(f"vmap: {name} must hold integers or None: {axes}")
    try:
        return leaves, structure, structure.flatten_up_to(tree)
    except ValueError:
        shape = optree.tree_structure(tree)
        raise ValueError(f"vmap: {name} is {axes}, which does not fit {shape}") from None


def _for_each_leaf(axes: list[Any], parts: Tree) -> list[int]:
    children = zip(axes, parts.structure.children(), strict=True)
    return [axis for axis, child in children for _ in range(child.num_leaves)]


def _moved(x: Variable, source: int, target: int) -> Variable:
    source, target = one_axis("vmap", source, x.ndim), one_axis("vmap", target, x.ndim)
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(target, source)
    return x if source == target else transpose(x, order)

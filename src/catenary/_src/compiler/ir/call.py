"""The payload of a CALL node, which calls back into Python for a function with no rule.

`map_leaves` and `leaves` walk the nested arguments and results of such calls.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from catenary._src.base.arrays import Array, Shape
from catenary._src.compiler.ir.graph import DType, Node
from catenary._src.compiler.ir.ops import Op

_NESTS = (tuple, list, dict, slice)


@dataclass(frozen=True)
class Operand:
    """A placeholder, among a function's arguments, for input `number` of the CALL node."""

    number: int
    is_scalar: bool


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Apply `function` within the tuples, lists, dicts and slices that NumPy takes and returns."""
    kind = type(nest)
    if kind is tuple or kind is list:
        return kind(
            [map_leaves(function, x) if issubclass(type(x), _NESTS) else function(x) for x in nest]
        )
    if kind is dict:
        return {key: map_leaves(function, item) for key, item in nest.items()} if nest else {}
    if kind is slice:
        return slice(*map_leaves(function, (nest.start, nest.stop, nest.step)))
    if issubclass(kind, tuple) and not hasattr(kind, "n_fields"):  # C's have hidden fields
        new = tuple.__new__(kind, [map_leaves(function, item) for item in nest])
        if attributes := getattr(nest, "__dict__", None):  # as in the results of `scipy.stats`
            vars(new).update(map_leaves(function, attributes))
        return new
    return function(nest)


def leaves(nest: Any) -> list[Any]:
    if not issubclass(type(nest), _NESTS):
        return [nest]
    found: list[Any] = []
    map_leaves(found.append, nest)
    return found


@dataclass(frozen=True, repr=False)
class Call:
    """A function, its fixed arguments, and the shapes and dtypes that it must return."""

    function: Callable[..., Any]
    results: tuple[tuple[Shape, DType], ...]
    arguments: tuple[Any, dict[str, Any]] = field(compare=False)
    key: Hashable  # stands for the arguments in comparisons

    def __call__(self, operands: Sequence[Array]) -> list[Array] | None:
        """Call the function. Return None if it raises, or its results change shape or dtype."""

        def fill(leaf: Any) -> Any:
            if not isinstance(leaf, Operand):
                return leaf
            return operands[leaf.number][()] if leaf.is_scalar else operands[leaf.number]

        args, kwargs = map_leaves(fill, self.arguments)
        try:
            results = [numpy.asarray(x) for x in leaves(self.function(*args, **kwargs))]
        except Exception:  # the eager fallback raises it again, in context
            return None
        return results if tuple((x.shape, x.dtype) for x in results) == self.results else None

    def __repr__(self) -> str:
        results = ", ".join(f"{dtype}{list(shape)}" for shape, dtype in self.results)
        return f"{getattr(self.function, '__name__', 'function')} -> ({results})"


def results_of(call: Node) -> list[Node]:
    """The RESULTs of a CALL or a LOOP."""
    kinds = enumerate(call.detail.results)
    return [Node(Op.RESULT, (call,), shape, dtype, i) for i, (shape, dtype) in kinds]

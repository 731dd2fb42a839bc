"""Splitting the arguments of a loss into single examples."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy

from catenary._src.autograd.reverse.backward import ancestors
from catenary._src.autograd.variable import Variable, as_array
from catenary._src.base.arrays import Array, get_array_module

#: The positional and the keyword arguments for one example, and the columns among them.
Arguments = tuple[tuple[Any, ...], dict[str, Any], list[Any]]

_SHARED = (type(None), bool, int, float, str, numpy.generic)


class Batch:
    """The arguments of a loss, viewed as a batch of examples.

    Arrays, Variables and lists have one example per row, and may be nested in tuples and dicts.
    Scalars, strings and None are shared by all examples.

    Attributes:
        columns: Each array or list among the arguments.
        size: The number of examples.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._arguments = args, kwargs
        self.columns: list[Any] = []
        _each_column(lambda column: self.columns.append(as_array(column)), self._arguments)
        sizes = sorted({len(column) for column in self.columns})
        if not sizes:
            raise ValueError("there is no batch: give lossfun's arrays as arguments, after it")
        if len(sizes) > 1:
            raise ValueError(
                f"each array must have one row for each example, but their lengths are {sizes}. "
                "Let lossfun close over what all the examples share."
            )
        self.size = sizes[0]

    def shared(self) -> Iterator[tuple[str, Any]]:
        """Yield a name for error messages, and the value, of each shared argument."""
        args, kwargs = self._arguments
        for key, value in [*enumerate(args), *kwargs.items()]:
            if _is_shared(value):
                yield f"its argument {key!r}", as_array(value)

    def refuse_outputs_of(self, weights: Iterable[Iterable[Variable]]) -> None:
        """Raise if an argument was computed from `weights`.

        Such an argument would contribute either no gradient or that of other examples too.
        """
        roots = [x.node for x in _variables(self._arguments) if x.creator_node is not None]
        if not roots:
            return
        reached = {node for function in ancestors(roots) for node in function.inputs}
        if any(parameter.node in reached for weight in weights for parameter in weight):
            raise ValueError(
                "an argument was computed from the model's parameters, outside lossfun. Pass the "
                "inputs and call the model in lossfun, or pass the argument's `array` as mere data."
            )

    def example(self, row: int) -> Arguments:
        """Copy one row into a batch of one."""
        return self._made_of([_copied(column[row : row + 1]) for column in self.columns])

    def blank(self, missing: int | None = None) -> Arguments:
        """Like `example`, but filled with zeros, and with NaN in column number `missing`."""
        columns = [_blank(column) for column in self.columns]
        if missing is not None:
            columns[missing][...] = numpy.nan
        return self._made_of(columns)

    def _made_of(self, columns: list[Any]) -> Arguments:
        remaining = iter(columns)
        args, kwargs = _each_column(lambda old: _like(old, next(remaining)), self._arguments)
        return args, kwargs, columns


def _is_shared(value: Any) -> bool:
    return isinstance(value, _SHARED) or getattr(value, "shape", None) == ()


def _each_column(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        items = [_each_column(function, item) for item in value]
        return getattr(type(value), "_make", tuple)(items)
    if isinstance(value, dict):
        return {key: _each_column(function, item) for key, item in value.items()}
    if _is_shared(value):
        return value
    if isinstance(value, list | Variable) or hasattr(value, "__array_function__"):
        return function(value)
    raise TypeError(
        f"cannot split a {type(value).__name__} into examples. Pass arrays with one row for each, "
        "and let lossfun close over what all the examples share."
    )


def _variables(value: Any) -> Iterator[Variable]:
    if isinstance(value, Variable):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _variables(item)


def _like(old: Any, array: Array) -> Any:
    return Variable(array, requires_grad=old.requires_grad) if isinstance(old, Variable) else array


def _copied(rows: Any) -> Any:
    return rows if isinstance(rows, list) else rows.copy()


def _blank(column: Any) -> Any:
    if isinstance(column, list):
        if not column:
            raise ValueError(
                "an empty list gives no example for lazy parameters to take their shapes from. "
                "Give the links their sizes, or call the model once on public data."
            )
        return [_like(column[0], numpy.zeros_like(as_array(column[0])))]
    return get_array_module(column).zeros((1, *column.shape[1:]), column.dtype)

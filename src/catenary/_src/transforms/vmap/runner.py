"""Runs a function on each row of some batches: vectorised if possible, and otherwise in a loop."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import optree

from catenary._src.autograd.families import elementwise
from catenary._src.autograd.variable import Variable, as_array
from catenary._src.base.arrays import is_array
from catenary._src.base.dtypes import is_floating
from catenary._src.base.modes import modes
from catenary._src.compiler.api import (
    Assignments,
    FunctionState,
    NotVectorisable,
    Subtrace,
    Tracer,
    invalidate,
)
from catenary._src.functions.array.joining import separate, stack
from catenary._src.functions.array.shape import SumTo
from catenary._src.reporting.reporter import collecting, report
from catenary._src.transforms.repeated import RowInput
from catenary._src.transforms.vmap.nodes import MappedResults

#: Takes one row of each batch, and returns its results.
Body = Callable[[Sequence[Variable]], Sequence[Variable]]

_zeros = elementwise("zeros", numpy.zeros_like, None)


def over_rows(body: Body, batches: Sequence[Variable], add_up: bool = False) -> list[Variable]:
    """Run `body` on each row of `batches`. Stack the results, or sum them with `add_up`."""
    size, abandoned = len(batches[0]), modes.abandon_count
    if not size:  # run on a dummy row for the shapes; it must give no gradient, not even a NaN
        ys = _dry_run([SumTo(x.shape[1:])(x) for x in batches], FunctionState(body))
        columns = [stack([_zeros(y)])[:0] for y in ys]
    else:
        with contextlib.suppress(NotVectorisable):
            return _vectorised(body, batches, add_up)
        if modes.vmap_scope is not None:
            raise NotVectorisable  # only the outermost `vmap` falls back to a loop
        # Tracing failed: the body did lazy initialisation, or an example is invalid or takes a rare
        # branch. After initialisation, try again to vectorise. Otherwise loop over the rows.
        rows = list(zip(*map(separate, batches), strict=True))
        stores = _find_stores(body, rows[0])
        if modes.abandon_count != abandoned:
            if stores is None:
                stores = _find_stores(body, rows[0])
            invalidate(stores or [])
            with contextlib.suppress(NotVectorisable):
                return _vectorised(body, batches, add_up)
        columns = [stack(column) for column in zip(*_loop_over_rows(body, rows), strict=True)]
    return [SumTo(y.shape[1:])(y) for y in columns] if add_up else columns


def _vectorised(body: Body, batches: Sequence[Variable], add_up: bool) -> list[Variable]:
    examples = Subtrace(len(batches[0]))

    def mean(value: Any) -> Any:
        array = as_array(value)
        if type(array) is not Tracer:
            return value
        return examples.total(array if is_floating(array.dtype) else array * 1.0) / examples.size

    with examples.entered():
        with collecting() as reports:
            ys = body([RowInput(examples)(x) for x in batches])
        results = MappedResults(examples, [(y, not add_up) for y in ys])
        nests: Any = [values for values, _ in reports]
        means: Any = optree.tree_map(mean, nests)
    for values, (_, observer) in zip(means, reports, strict=True):
        report(values, observer)
    return results.outside()


def _dry_run(row: Sequence[Variable], backup: FunctionState) -> Sequence[Variable]:
    """Run the body on `row`, discarding its reports and undoing its writes to arrays."""
    with collecting(), numpy.errstate(all="ignore"):
        ys = backup.run(row)
    backup.restore_arrays()
    return ys


def _find_stores(body: Body, row: Sequence[Variable]) -> Assignments | None:
    """Run `body` on one example, undo its assignments, and return them.

    If the run did lazy initialisation, keep the assignments and return None: those of the
    initialisation cannot be told apart from the others.
    """
    backup, abandoned = FunctionState(body), modes.abandon_count
    _dry_run(row, backup)
    return backup.undo_assignments() if modes.abandon_count == abandoned else None


def _loop_over_rows(body: Body, rows: Sequence[Sequence[Variable]]) -> list[Sequence[Variable]]:
    """Loop over the rows, starting each from the same state. Report the mean of their reports."""
    backup = FunctionState(body)
    results: list[Sequence[Variable]] = []
    reported: dict[tuple[int, str], list[Any]] = collections.defaultdict(list)
    observers: dict[int, object] = {}
    for row in rows:
        if results:
            backup.restore()
        with collecting() as reports:
            results.append(backup.run(row))
        observers |= {id(each.observer): each.observer for each in reports}
        last = {(id(x.observer), key): y for x in reports for key, y in x.values.items()}
        for label, value in last.items():
            reported[label].append(value)
    for (observer, key), values in reported.items():
        report({key: _mean(values)}, observers[observer])
    return results


def _mean(nests: list[Any]) -> Any:
    """Average the values that the examples reported under one key.

    A leaf that is not an array is the same for every example, so the last one is used.
    """
    columns = zip(*map(optree.tree_leaves, nests), strict=True)

    def mean(last: Any) -> Any:
        arrays = list(map(as_array, next(columns)))
        if not (is_array(arrays[0]) or isinstance(arrays[0], numpy.generic)):
            return last
        return sum(x * (1 / len(arrays)) for x in arrays)

    return optree.tree_map(mean, nests[-1])

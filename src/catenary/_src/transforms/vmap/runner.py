"""Runs a function on each row of some batches: vectorised if possible, and otherwise in a loop."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from catenary._src.autograd.families import elementwise
from catenary._src.autograd.variable import Variable, as_array, wrap
from catenary._src.base.arrays import is_array
from catenary._src.base.dtypes import is_floating
from catenary._src.base.modes import modes
from catenary._src.base.user_frames import user_line
from catenary._src.compiler.capture.discovery.discovery import discover
from catenary._src.compiler.capture.effects.bindings import Change
from catenary._src.compiler.capture.effects.snapshot import Backup
from catenary._src.compiler.ir.call import leaves, map_leaves
from catenary._src.compiler.trace.recording import escaped_tracer
from catenary._src.compiler.trace.tracer import Tracer
from catenary._src.functions.array.joining import separate, stack
from catenary._src.functions.array.shape import SumTo
from catenary._src.reporting.reporter import Report, collecting, report
from catenary._src.transforms.vmap.nodes import Results, VmapInput
from catenary._src.transforms.vmap.scope import NotVectorisable, VmapScope

#: Takes one row of each batch, and returns its results.
Body = Callable[[Sequence[Variable]], Sequence[Variable]]
#: Assignments that a run made to attributes or items, each paired with the object assigned to.
Stores = list[tuple[Any, Change]]

_zeros = elementwise("zeros", numpy.zeros_like, None)


def over_rows(body: Body, batches: Sequence[Variable], add_up: bool = False) -> list[Variable]:
    """Run `body` on each row of `batches`. Stack the results, or sum them with `add_up`."""
    size, abandoned = len(batches[0]), modes.abandon_count
    if not size:  # run on a dummy row for the shapes; it must give no gradient, not even a NaN
        ys = _dry_run([SumTo(x.shape[1:])(x) for x in batches], _backup(body)[0])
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
            _invalidate(stores or [])
            with contextlib.suppress(NotVectorisable):
                return _vectorised(body, batches, add_up)
        columns = [stack(column) for column in zip(*_loop_over_rows(body, rows), strict=True)]
    return [SumTo(y.shape[1:])(y) for y in columns] if add_up else columns


def _vectorised(body: Body, batches: Sequence[Variable], add_up: bool) -> list[Variable]:
    examples = VmapScope(len(batches[0]))

    def mean(value: Any) -> Any:
        array = as_array(value)
        if type(array) is not Tracer:
            return value
        return examples.total(array if is_floating(array.dtype) else array * 1.0) / examples.size

    with examples.entered():
        with collecting() as reports:
            ys = body([VmapInput(examples)(x) for x in batches])
        results = Results(examples, [(y, not add_up) for y in ys])
        means = [Report(map_leaves(mean, values), observer) for values, observer in reports]
    for each in means:
        report(*each)
    return results.outside()


def _backup(body: Body) -> tuple[Backup, tuple[Any, ...]]:
    """Snapshot all state that `body` can reach. Also return the reachable values."""
    layout, values = discover((body, (), {}), ())
    values = tuple(numpy.empty(0) if type(x) is Tracer and x._as_escaped() else x for x in values)
    return Backup(layout, values), values


def _dry_run(row: Sequence[Variable], backup: Backup) -> Sequence[Variable]:
    """Run the body on `row`, discarding its reports and undoing its writes to arrays."""
    with collecting(), numpy.errstate(all="ignore"):
        ys = backup.run(row)
    backup.restore_arrays()
    return ys


def _find_stores(body: Body, row: Sequence[Variable]) -> Stores | None:
    """Run `body` on one example, undo its assignments, and return them.

    If the run did lazy initialisation, keep the assignments and return None: those of the
    initialisation cannot be told apart from the others.
    """
    (backup, values), abandoned = _backup(body), modes.abandon_count
    _dry_run(row, backup)
    if modes.abandon_count != abandoned:
        return None
    stores = [(values[change.owner.number], change) for change in backup.bindings.changes()]
    backup.bindings.restore()
    return stores


def _invalidate(stores: Stores) -> None:
    """Replace the values that the initialising run left in `stores` with invalid tracers.

    The values belong to the first example, so an example that reads one must raise an error.
    """
    for holder, (_, place, key, _, new) in stores:
        is_shared = isinstance(holder, Variable) or type(new) in (bool, int, float, str, type(None))
        if place is not None and place.assign is not None and not is_shared:
            shape, dtype = getattr(new, "shape", ()), getattr(new, "dtype", numpy.dtype(float))
            array = escaped_tracer(shape, dtype, user_line())
            place.assign(holder, key, wrap(array) if isinstance(new, Variable) else array)


def _loop_over_rows(body: Body, rows: Sequence[Sequence[Variable]]) -> list[Sequence[Variable]]:
    """Loop over the rows, starting each from the same state. Report the mean of their reports."""
    backup, _ = _backup(body)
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
    columns = zip(*map(leaves, nests), strict=True)

    def mean(last: Any) -> Any:
        arrays = list(map(as_array, next(columns)))
        if not (is_array(arrays[0]) or isinstance(arrays[0], numpy.generic)):
            return last
        return sum(x * (1 / len(arrays)) for x in arrays)

    return map_leaves(mean, nests[-1])

"""`PrivateData`, which combines all the tests of whether a value holds private data."""

import collections
import functools
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import numpy

from catenary._src.autograd.internals import retained_arrays
from catenary._src.autograd.reverse.backward import ancestors
from catenary._src.autograd.variable import Variable
from catenary._src.base import gpu
from catenary._src.base.arrays import Array
from catenary._src.base.dtypes import is_real
from catenary._src.compiler.api import container_behind
from catenary._src.nn.aliasing.overlap import addresses_of
from catenary._src.nn.link import Link
from catenary._src.privacy.leaks.contents import dataset_parts, is_array, with_items
from catenary._src.privacy.leaks.dependence import DependenceSearch, is_centred
from catenary._src.privacy.leaks.lengths import LengthWatch
from catenary._src.privacy.leaks.rows import RowSearch, single_on_host
from catenary._src.privacy.leaks.taint import Taint

#: An allocation with more private views than this is private as a whole.
_MOST_VIEWS = 8
#: Smaller arrays may be equal by chance.
_SMALLEST_COPY = 16
#: The fewest examples with which a batch is tested for centring.
_FULL_BATCH = 8
#: The number of rows on which two arrays are compared.
_COMPARED_ROWS = 32


class _ObjectSet:
    """A set of containers and arrays, with fast tests for identity and for shared memory."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self._parts = {id(part): part for part in parts}
        self._views: dict[int, list[Array]] = collections.defaultdict(list)
        for array in filter(is_array, self._parts.values()):
            self._views[_allocation_key(array)].append(array)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._parts

    def overlaps(self, array: Array, allocation: int) -> bool:
        if not (views := self._views.get(allocation)):
            return False
        if array in self or len(views) > _MOST_VIEWS:
            return True
        return any(numpy.shares_memory(addresses_of(array), addresses_of(view)) for view in views)

    @functools.cached_property
    def _by_shape(self) -> dict[tuple[int, int], list[Array]]:
        """Up to `_MOST_VIEWS` arrays for each pair of length and size."""
        found: dict[tuple[int, int], list[Array]] = {}
        for array in filter(is_array, self._parts.values()):
            if array.ndim and array.size >= _SMALLEST_COPY:
                alike = found.setdefault((len(array), array.size), [])
                alike += [array][: _MOST_VIEWS - len(alike)]
        return found

    def long_arrays(self, least: int) -> list[Array]:
        """Up to `_MOST_VIEWS` arrays that have `least` rows or more."""
        arrays = filter(is_array, self._parts.values())
        return [x for x in arrays if x.ndim and len(x) >= least][:_MOST_VIEWS]

    def shaped_like(self, array: Array) -> list[Array]:
        return self._by_shape.get((len(array), array.size), [])


class PrivateData:
    """Tracks an optimizer's latest data set and live batches, and recognises data from them."""

    def __init__(self) -> None:
        self._dataset: Any = None
        self._in_dataset = self._in_batch = _ObjectSet(())
        #: For the allocation of each drawn array, a weak reference and the number of its draw.
        self._drawn: dict[int, tuple[weakref.ref[Any], int]] = {}
        self.last_drawn: Any = []
        self._last_arrays: list[Array] = []
        self._model = Link()
        self._trained: dict[int, Array] = {}
        self._in_parameters: set[int] | None = None
        #: The places that held weights or gradients. Identity would not do, since each step makes
        #: new gradient arrays.
        self._parameter_places: set[Hashable] = set()
        self._lengths = LengthWatch()
        self._rows = RowSearch(0)
        self._dependence = DependenceSearch()
        self._taint = Taint()
        self._has_passed_centring_test = False

    def note_dataset(self, dataset: Any) -> None:
        if (dataset := container_behind(dataset)) is not self._dataset:
            self._dataset, self._in_dataset = dataset, _ObjectSet(dataset_parts(dataset))
            self._rows = RowSearch(len(dataset))
            self._dependence = DependenceSearch(
                self._in_dataset.long_arrays(len(dataset)), len(dataset)
            )

    def note_draw(self, batch: Any, number: int) -> None:
        self.last_drawn = batch
        self._last_arrays = _arrays_of(batch)
        for array in self._last_arrays:
            allocation, key = _allocation(array), _allocation_key(array)
            if is_array(allocation) and (allocation.size == array.size or key in self._drawn):
                forget = functools.partial(self._drawn.pop, key)
                self._drawn[key] = weakref.ref(allocation, forget), number

    def draws_of(self, columns: list[Any]) -> set[int]:
        """The numbers of the draws that own the memory of any of `columns`."""
        return {number for number in map(self._draw_of, columns) if number is not None}

    def _draw_of(self, value: object) -> int | None:
        """The number of the draw that made this array, or the array that it is a view of."""
        found = self._drawn.get(_allocation_key(value)) if is_array(value) else None
        return None if found is None else found[1]

    def begin_update(self, columns: list[Any], length: int, model: Link) -> None:
        self._in_batch = _ObjectSet(part for column in columns for part in with_items(column))
        self._model, self._in_parameters = model, None
        self._lengths.begin_update(length)
        self._rows.look_for([*columns, *self._last_arrays])
        self._dependence.look_for([*columns, *self._last_arrays])
        self._taint.analyse_callers(self._is_batch)
        self._refuse_centring(columns)

    def note_weights(self, weights: Iterable[Iterable[Variable]]) -> None:
        """Exempt weights and gradients from this update's tests: they hold only released data."""
        arrays = (x for weight in weights for each in weight for x in (each.array, each.grad))
        self._trained = {id(array): array for array in arrays}

    def _refuse_centring(self, columns: list[Any]) -> None:
        """Raise if the first full batch was centred by its own mean after it was drawn."""
        length = len(columns[0])
        is_last_drawn = any(x.shape[:1] == (length,) for x in self._last_arrays)
        if self._has_passed_centring_test or not is_last_drawn or length < _FULL_BATCH:
            return
        transformed = (column for column in columns if self._draw_of(column) is None)
        if any(map(is_centred, transformed)) and not any(map(is_centred, self._last_arrays)):
            raise ValueError(
                "the batch has been centred by its own mean, through which one example moves every "
                "example's gradient. Normalise by public numbers, or each example by itself."
            )
        self._has_passed_centring_test = True

    def _is_batch(self, value: Any) -> bool:
        """Whether `value` is a column of this or any drawn batch, or a tuple or dict of columns."""
        kind = type(value)
        if kind is tuple or kind is dict:
            items = value.values() if kind is dict else value
            return bool(value) and all(map(self._is_column, items))
        return self._is_column(value)

    def _is_column(self, value: Any) -> bool:
        value = value.array if issubclass(type(value), Variable) else value
        if value in self._in_batch or value is self.last_drawn:
            return True
        return self._draw_of(value) is not None

    def end_update(self) -> None:
        """Release the batch, once the loss has run on all of its examples."""
        self._lengths.end_update()
        self._rows.look_for([])
        self._dependence.look_for([])
        self._taint.clear()
        self._in_batch, self._trained = _ObjectSet(()), {}

    def is_private(self, place: Hashable, value: Any) -> bool:
        """Whether `value`, which the loss finds in `place`, holds or reveals private examples."""
        if id(value) in self._trained:
            return False
        kind = type(value)
        if issubclass(kind, int | float | numpy.number):
            return self._is_private_number(place, value)
        if value in self._taint:
            return True
        if is_array(value):
            if self._holds_examples(value) or self._lengths.shape_follows(place, value.shape):
                return True
            return self._has_values_of_examples(place, value)
        if issubclass(kind, Variable):
            return self._is_computed_from_examples(place, value)
        if value in self._in_batch or value in self._in_dataset or value is self.last_drawn:
            return True
        return kind in (list, tuple) and self._lengths.count_follows(place, len(value))

    def _is_private_number(self, place: Hashable, number: Any) -> bool:
        name = place[-1] if isinstance(place, tuple) else None
        if self._taint.has_number(name, number):
            return True
        if type(number) is int:
            return self._lengths.count_follows(place, number)
        return self._dependence.finds(place, number)

    def _holds_examples(self, array: Array) -> bool:
        batch, dataset, allocation = self._in_batch, self._in_dataset, _allocation_key(array)
        if batch.overlaps(array, allocation) or dataset.overlaps(array, allocation):
            return True
        if allocation in self._drawn:
            return True
        if array.dtype.hasobject:
            return any(map(self._holds_examples, filter(is_array, array.flat)))
        alike = batch.shaped_like(array) + dataset.shaped_like(array) if array.ndim else []
        if not alike or self._is_in_a_parameter(array):
            return False
        return any(_is_copy(array, other) for other in alike)

    def _has_values_of_examples(self, place: Hashable, array: Array) -> bool:
        """Whether `array` holds copies of private rows, or values computed from them."""
        if place in self._parameter_places:
            return False
        if (has_rows := self._rows.cached_result(array)) is None:
            if self._is_in_a_parameter(array):
                self._parameter_places.add(place)
                return False
            has_rows = self._rows.finds_rows(place, array)
        return has_rows or self._dependence.finds(place, array)

    def was_let_through(self, places: set[Hashable]) -> bool:
        """Whether an earlier update was allowed to read one of `places`, now known as private."""
        allowed = self._lengths.following, self._rows.inconclusive, self._dependence.untested
        return any(places & each for each in allowed)

    def _is_computed_from_examples(self, place: Hashable, variable: Variable) -> bool:
        """Whether the graph behind `variable` holds private data, as a whole batch's loss does."""
        for number, function in enumerate(ancestors([variable.node])):
            if any(map(self._holds_examples, filter(is_array, retained_arrays(function)[0]))):
                return True
            for index, node in enumerate(function.inputs):
                if self._lengths.shape_follows(place, node.shape or (), (number, index)):
                    return True
        return False

    def _is_in_a_parameter(self, array: Array) -> bool:
        """Whether `array` is a weight or a gradient, which may equal simple data by chance."""
        if self._in_parameters is None:
            parameters = self._model.params()
            self._in_parameters = {id(x) for each in parameters for x in (each.array, each.grad)}
        return id(array) in self._in_parameters


def _arrays_of(batch: Any) -> list[Array]:
    fields = batch.values() if isinstance(batch, dict) else batch
    return list(filter(is_array, fields if isinstance(batch, tuple | dict) else [batch]))


def _allocation(array: Any) -> Any:
    """The object that owns an array's memory."""
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array


def _allocation_key(array: Any) -> int:
    """An integer that all views of one allocation share, valid while the allocation lives."""
    owner = _allocation(array)
    return owner.data.ptr if type(owner) is gpu.array_type() and owner.size else id(owner)


def _is_copy(a: Array, b: Array) -> bool:
    """Whether sampled rows are equal in float32. Constant rows and index ranges do not count."""
    if not is_real(a.dtype) or not is_real(b.dtype):
        return False
    last, other_last = (float(x[(-1,) * x.ndim]) for x in (a, b))
    if abs(last - other_last) > 1e-6 * abs(last) + 1e-37:  # a cheap test that rejects most arrays
        return False
    step = -(-len(a) // _COMPARED_ROWS)
    a, b = single_on_host(a[::step]), single_on_host(b[::step])
    is_varied = len(a) > 1 and (a != a[0]).any()
    is_range = a.size == len(a) and (numpy.diff(a.ravel()) == step).all()
    is_equal = numpy.array_equal(a.ravel(), b.ravel(), equal_nan=True)
    return bool(is_varied and not is_range and is_equal)

"""Finding the arrays and containers that a batch or a data set is made of."""

import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base import gpu
from catenary._src.base.object_graph import walk
from catenary._src.base.provenance import is_defined_in
from catenary._src.compiler.api import container_behind
from catenary._src.data.base import DatasetMixin
from catenary._src.data.datasets.splits import SubDataset


def is_array(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, numpy.ndarray) or kind is gpu.array_type()


def with_items(value: Any) -> Iterator[Any]:
    """Yield an array or a container, and recursively the arrays and containers inside it."""
    value = container_behind(value)  # inside a compiled step, a long list may have a proxy
    if is_array(value):
        yield value
        if value.dtype.hasobject:
            yield from with_items(value.ravel().tolist())
    elif isinstance(value, list | tuple | dict) and value:
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from with_items(item)
    elif isinstance(value, Variable):
        yield from with_items(value.array)


def dataset_parts(dataset: Any) -> Iterator[Any]:
    """A data set, and the data sets, lists and arrays that it takes its examples from."""
    for part in walk([dataset], lambda x: () if _is_storage(x) else _sources(x)):
        yield from with_items(part) if _is_storage(part) else [container_behind(part)]


def _is_storage(value: object) -> bool:
    return is_array(value) or isinstance(value, list | tuple)


def _sources(dataset: Any) -> Iterator[Any]:
    """Yield the attributes that hold a data set's examples, also from inside tuples and dicts."""
    attributes, length = getattr(dataset, "__dict__", {}), _length(dataset) or 0
    if hasattr(dataset, "nnz"):  # a sparse matrix, whose arrays may have any length
        yield from filter(is_array, attributes.values())
        return
    is_catenarys = type(dataset).__module__.startswith("catenary.")
    read = _names_read_for_an_example(type(dataset))
    for name, value in attributes.items():
        if isinstance(dataset, SubDataset) and name == "_order":
            continue
        if isinstance(value, tuple | Mapping) and len(value) < length:
            members = [*(value.values() if isinstance(value, Mapping) else value)]
            least = 0 if is_catenarys else length  # a ConcatenatedDataset has shorter parts
        else:
            members, least = [value], length
        for member in members:
            size = _length(member)
            if size is None:
                continue
            is_read = is_catenarys or (name in read and not _is_vocabulary(member))
            if _is_dataset(member) or size == length or (size >= least and is_read):
                yield member


def _length(value: Any) -> int | None:
    """The number of rows, or None. `shape` comes first, since `len` of a sparse matrix raises."""
    if isinstance(value, str | type):
        return None
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return shape[0] if shape else None
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def _is_dataset(value: object) -> bool:
    is_catenarys = is_defined_in(type(value), "data.datasets")
    return is_catenarys or isinstance(value, DatasetMixin)


def _is_vocabulary(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(x, int | str) for x in value.values())


def _names_read_for_an_example(kind: type) -> set[str]:
    """The names in the code of `__getitem__`, and of the methods and properties that it names."""

    def named_by(name: str) -> Iterator[str]:
        for member in (vars(base).get(name) for base in kind.__mro__):
            function = member.fget if isinstance(member, property) else member
            if callable(function) and hasattr(inner := inspect.unwrap(function), "__code__"):
                yield from _names_in(inner.__code__)

    return set(walk(["__getitem__"], named_by))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)

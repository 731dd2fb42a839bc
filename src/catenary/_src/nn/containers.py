"""The containers `Chain`, `ChainList` and `Sequential`: links that hold other links."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from typing import Any, Self

from catenary._src.io.protocol.base import AbstractSerializer
from catenary._src.nn.link import Link
from catenary._src.nn.saving.layer_table import list_names, sequential_names

Layer = Callable[..., Any]


class Chain(Link):
    """A link with named child links, and the usual base class of a model.

    Assigning a link to an attribute inside `init_scope` registers it as a child. The child's
    parameters are then trained, saved and moved with the chain. `chain[name]` returns an attribute
    by name.

    Args:
        links: Children to register, each under its keyword.

    Example:
        >>> class MLP(Chain):
        ...     def __init__(self):
        ...         super().__init__()
        ...         with self.init_scope():
        ...             self.hidden = L.Linear(4, 3)
        ...             self.out = L.Linear(3, 2, nobias=True)
        ...
        ...     def forward(self, x):
        ...         return self.out(F.relu(self.hidden(x)))
        >>> [path for path, _ in MLP().namedparams()]
        ['/hidden/W', '/hidden/b', '/out/W']
        >>> Chain(out=L.Linear(3, 2))["out"].W.shape
        (2, 3)
    """

    def __init__(self, **links: Link) -> None:
        super().__init__()
        self._children: set[str] = set()
        for name, link in links.items():
            self.add_link(name, link)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._children.discard(name)

    def _register(self, name: str, value: Any) -> None:
        if isinstance(value, Link):
            self._require_unused(name)
            if hasattr(type(self), name):
                raise AttributeError(f"cannot register {name!r}: the class has that attribute")
            value.name = name
            self._children.add(name)
        else:
            super()._register(name, value)

    def add_link(self, name: str, link: Link) -> None:
        """Register `link` as the child attribute `name`, which must not exist yet."""
        _require_link(link)
        with self.init_scope():
            setattr(self, name, link)

    def _named_children(self) -> list[tuple[str, Link]]:
        return [(name, getattr(self, name)) for name in sorted(self._children)]

    def copy(self, mode: str = "share") -> Self:
        clone = super().copy(mode)
        if mode == "share":
            clone._children = set(self._children)
            for name, child in self._named_children():
                vars(clone)[name] = child.copy(mode)
                clone[name].name = name
        return clone


class ChainList(Link, MutableSequence[Any]):
    """A link that is a mutable list of child links, like PyTorch's `ModuleList`.

    Each child is named by its position. A `ChainList` has no `forward`: define one in a subclass,
    or use `Sequential`.

    Args:
        links: The initial children.

    Example:
        >>> layers = ChainList(L.Linear(4, 3, nobias=True))
        >>> layers.append(L.Linear(3, 2))
        >>> [path for path, _ in layers.namedparams()]
        ['/0/W', '/1/W', '/1/b']
    """

    def __init__(self, *links: Link) -> None:
        super().__init__()
        self._store(list(links))

    def _check(self, item: Any) -> None:
        _require_link(item)

    def _links_among(self, items: list[Any]) -> list[Link]:
        """Return `items` uncopied: Chainer programs replace a child through `_children[i] = x`."""
        return items

    def _store(self, items: list[Any]) -> None:
        """Validate `items`, make them the list's contents, and rename the children by position."""
        for item in items:
            self._check(item)
        self._items = items
        self._children = self._links_among(items)
        for name, child in self._named_children():
            child.name = name

    def _register(self, name: str, value: Any) -> None:
        if isinstance(value, Link):
            kind = type(self).__name__
            raise TypeError(f"a {kind} has no named children: `append` {name!r}, or use a Chain")
        super()._register(name, value)

    def _named_children(self) -> list[tuple[str, Link]]:
        return [(str(index), child) for index, child in enumerate(self._children)]

    def _saved_children(
        self, serializer: AbstractSerializer, is_stored: Callable[[Link], bool]
    ) -> list[tuple[str, Link]]:
        return list_names(self._children, serializer, is_stored)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        items = list(self._items)
        items[index] = value
        self._store(items)

    def __delitem__(self, index: Any) -> None:
        items = list(self._items)
        del items[index]
        self._store(items)

    def insert(self, index: int, link: Any) -> None:
        """Insert the child `link` before position `index`."""
        self[index:index] = [link]

    def add_link(self, link: Link) -> None:
        """Append the child `link`."""
        self.append(link)

    def copy(self, mode: str = "share") -> Self:
        clone = super().copy(mode)
        if mode == "share":
            clone._store([item.copy(mode) if isinstance(item, Link) else item for item in self])
        return clone


class Sequential(ChainList):
    """A list of links and functions that are called in order, each on the previous one's output.

    If a layer returns a tuple, the items become separate arguments of the next layer. `a + b`
    concatenates two Sequentials.

    Parameter paths number only the links, in layer order. Files number them differently: npz and
    HDF5 use Chainer's numbers, and safetensors uses each link's position among all the layers, as
    PyTorch does. Loading matches the links in layer order, so functions such as dropout may be
    added or removed between a save and a load.

    Args:
        layers: The links and other callables, in order.

    Example:
        >>> model = Sequential(L.Linear(8), F.relu, L.Linear(2))
        >>> model(numpy.ones((5, 3), "f")).shape
        (5, 2)
        >>> [path for path, _ in model.namedparams()]
        ['/0/W', '/0/b', '/1/W', '/1/b']
    """

    def __init__(self, *layers: Layer) -> None:
        super().__init__()
        self._store(list(layers))

    def _check(self, item: Any) -> None:
        if not callable(item):
            raise ValueError(f"each layer of a Sequential must be callable, but {item!r} is not")

    def _links_among(self, items: list[Any]) -> list[Link]:
        return [item for item in items if isinstance(item, Link)]

    def _saved_children(
        self, serializer: AbstractSerializer, is_stored: Callable[[Link], bool]
    ) -> list[tuple[str, Link]]:
        positions = [i for i, layer in enumerate(self) if isinstance(layer, Link)]
        links = dict(zip(positions, self._children, strict=True))
        return sequential_names(links, serializer, is_stored)

    def forward(self, *x: Any) -> Any:
        """Call the first layer with the arguments `x`, and return the last layer's output."""
        if not self._items:
            raise RuntimeError("this Sequential has no layers")
        y: Any = x
        for layer in self._items:
            y = layer(*y) if isinstance(y, tuple) else layer(y)
        return y

    def __add__(self, other: Sequential) -> Sequential:
        if not isinstance(other, Sequential):
            raise ValueError(f"only a Sequential can be added to one, not {type(other).__name__}")
        return Sequential(*self, *other)

    def append(self, layer: Layer) -> None:
        """Add `layer` at the end."""
        self.extend([layer])

    def extend(self, sequential: Iterable[Layer]) -> None:
        """Add each layer of `sequential`, which may be any iterable, at the end."""
        self._store([*self, *sequential])

    def insert(self, i: int, layer: Layer) -> None:
        """Insert `layer` before position `i`."""
        super().insert(i, layer)

    def pop(self, i: int = -1) -> Layer:
        """Remove the layer at position `i`, and return it."""
        return super().pop(i)

    def remove(self, layer: Layer) -> None:
        """Remove the first occurrence of `layer`."""
        del self[self.index(layer)]

    def index(self, layer: Layer, start: int | None = None, end: int | None = None) -> int:
        """Return the first position of `layer`, searching from `start` to just before `end`."""
        return self._items.index(layer, start or 0, len(self) if end is None else end)

    def count(self, layer: Layer) -> int:
        """Return the number of occurrences of `layer`."""
        return self._items.count(layer)

    def count_by_layer_type(self, type_name: str) -> int:
        """Count the layers whose class or function is named `type_name`, such as "Linear"."""
        return [_type_name(layer) for layer in self].count(type_name)

    def remove_by_layer_type(self, type_name: str) -> None:
        """Remove the layers whose class or function is named `type_name`, such as "dropout"."""
        self._store([layer for layer in self if _type_name(layer) != type_name])

    def flatten(self) -> Sequential:
        """Return a new Sequential of the same layer objects, with nested Sequentials expanded."""
        flat = Sequential()
        for layer in self:
            flat.extend(layer.flatten() if isinstance(layer, Sequential) else [layer])
        return flat

    def _printable_layers(self) -> list[tuple[str, object]]:
        shown = [layer if isinstance(layer, Link) else _describe(layer) for layer in self]
        return [(str(index), layer) for index, layer in enumerate(shown)]


def layer_list(sequential: Sequential) -> list[Layer]:
    """Return the list in which a Sequential keeps its layers, not a copy."""
    return sequential._items


def _require_link(link: object) -> None:
    if not isinstance(link, Link):
        raise TypeError(f"a child must be a Link, not {type(link).__name__}")


def _describe(layer: Layer) -> str:
    if not isinstance(layer, functools.partial):
        return _type_name(layer)
    return f"{_describe(layer.func)}({', '.join(f'{k}={v!r}' for k, v in layer.keywords.items())})"


def _type_name(layer: Layer) -> str:
    return getattr(layer, "__name__", type(layer).__name__)

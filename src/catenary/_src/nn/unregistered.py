"""Detecting layers that `init_scope` could not register, such as those in a plain list.

Such layers would silently be neither trained nor saved, so they are an error.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from catenary._src.base import object_graph
from catenary._src.base.provenance import picklable
from catenary._src.base.tracing_hooks import tracing
from catenary._src.nn.parameter import Parameter, is_frozen

if TYPE_CHECKING:
    from catenary._src.nn.link import Link

PLAIN_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
#: The least number of a container's last items to inspect when its length changes.
_RECENT = 64


def refuse_unregistered(
    model: Link, is_exempt: Callable[[Link], bool] = lambda link: False
) -> None:
    """Raise if a value assigned in `init_scope` holds a trainable parameter that `model` lacks.

    The check takes the whole model, since a list may repeat layers that are registered elsewhere.
    """
    holders = [(path, x) for path, x in model.namedlinks() if x._unregistered and not is_exempt(x)]
    registered = set(model.params()) if holders else set()
    for path, link in holders:
        for name in link._unregistered:
            value = vars(link).get(name)
            if any(p not in registered and not is_frozen(p) for p in _parameters_in(value)):
                raise TypeError(
                    f"{path.rstrip('/')}/{name} is a {type(value).__name__} with parameters that "
                    f"the {type(link).__name__} has not registered, so they would be neither "
                    "trained nor saved. Make each layer an attribute of a Chain, or put the layers "
                    "in a ChainList or a Sequential. If they are not part of this model, assign "
                    f"{name} outside init_scope."
                )


@picklable
class PlainContainers:
    """Watches the lists, dicts and sets assigned in `init_scope` for layers added later."""

    def __init__(self, model: Link) -> None:
        self.model = model
        self._places = [(link, name) for link in model.links() for name in link._unregistered]
        self._lengths = [_length(vars(link).get(name)) for link, name in self._places]

    def check(self) -> None:
        """Raise if unregistered layers have been added.

        Only the last items are inspected, so a growing list of numbers costs little.
        """
        if self._places and tracing.current() is not None:  # tracing must not change `_lengths`
            refuse_unregistered(self.model)
            return
        for i, (link, name) in enumerate(self._places):
            value = vars(link).get(name)
            if (length := _length(value)) != self._lengths[i]:
                recent = _last_items(value, max(length - self._lengths[i], _RECENT))
                if any(True for _ in _parameters_in(recent)):
                    refuse_unregistered(self.model)
                self._lengths[i] = length


def _length(value: Any) -> int:
    return len(value) if isinstance(value, PLAIN_CONTAINERS) else 0


def _last_items(container: Any, count: int) -> list[Any]:
    items: Iterable[Any] = ()
    if isinstance(container, set | frozenset):
        items = container
    elif isinstance(container, dict):
        items = reversed(container.values())
    elif isinstance(container, list | tuple | collections.deque):
        items = reversed(container)
    return list(itertools.islice(items, count))


def _parameters_in(value: Any) -> Iterator[Parameter]:
    """Yield the parameters in nested plain containers, and those of the links there."""
    from catenary._src.nn.link import Link

    def children(item: Any) -> Iterable[Any]:
        if isinstance(item, Link):
            return item.params()
        items = item.values() if isinstance(item, dict) else item
        kinds = (Parameter, Link, *PLAIN_CONTAINERS)
        return (x for x in items if isinstance(x, kinds)) if _length(item) else ()

    return (x for x in object_graph.walk([value], children) if isinstance(x, Parameter))

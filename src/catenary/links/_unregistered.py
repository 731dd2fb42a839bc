"""Refusing layers that `init_scope` was given in a form that it cannot register."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from catenary.links._parameter import Parameter

if TYPE_CHECKING:
    from catenary.links._link import Link

PLAIN_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)


def refuse_unregistered(model: Link) -> None:
    """Raise if something assigned in `init_scope` holds a parameter that `model` does not list.

    It is checked on the whole model, since a list may repeat layers that are registered elsewhere.
    """
    registered = set(model.params())
    for path, link in model.namedlinks():
        for name in link._unregistered:
            value = vars(link).get(name)
            if any(p not in registered and not p._is_frozen for p in _parameters_in(value, set())):
                raise TypeError(
                    f"{path.rstrip('/')}/{name} is a {type(value).__name__} with parameters that "
                    f"the {type(link).__name__} has not registered, so they would be neither "
                    "trained nor saved. Make each layer an attribute of a Chain, or put the layers "
                    "in a ChainList or a Sequential. If they are not part of this model, assign "
                    f"{name} outside init_scope."
                )


def _parameters_in(value: Any, visited: set[int]) -> Iterator[Parameter]:
    from catenary.links._link import Link

    if isinstance(value, Parameter):
        yield value
    elif isinstance(value, Link):
        yield from value.params()
    elif isinstance(value, PLAIN_CONTAINERS) and id(value) not in visited:
        visited.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, (Parameter, Link, *PLAIN_CONTAINERS)):
                yield from _parameters_in(item, visited)

"""Saving the state that recurrent links carry from one update to the next.

It belongs to a run and not to a model, so it is in a snapshot and not in a model's own file.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

from catenary._autograd.variable import Variable
from catenary._backend.arrays import is_array
from catenary._serialization.entries import is_loading, key_error, optional_json
from catenary.links._link import Link
from catenary.links._parameter import Parameter

_INDEX = "_names"


def serialize_recurrent_state(model: Link, serializer: Any, key: str) -> None:
    """Save or load the Variables that each link with a `reset_state` method holds as attributes.

    They may be in lists and tuples. A loaded Variable has its value, and no graph.
    """
    links = dict(_recurrent_links(model))
    if not links:
        return
    serializer = serializer[key]
    if not is_loading(serializer):
        index = {
            path: {
                name: _save(value, serializer, f"{path.rstrip('/')}/{name}")
                for name, value in sorted(vars(link).items())
                if _is_state(value) or (value is not None and _is_blank(value))
            }
            for path, link in links.items()
        }
        serializer(_INDEX, json.dumps(index))
    elif (index := optional_json(serializer, _INDEX)) is not None:
        for path, link in links.items():
            if path in index:
                _load_state(link, index[path], serializer, path.rstrip("/"))


@contextlib.contextmanager
def recurrent_state_kept(models: Iterable[Link]) -> Iterator[None]:
    """A context in which a load gives the models no recurrent state."""
    before = [(link, dict(vars(link))) for model in models for _, link in _recurrent_links(model)]
    yield
    for link, attributes in before:
        vars(link).update({name: attributes.get(name) for name in _state_of(link)})


def _recurrent_links(model: Link) -> list[tuple[str, Link]]:
    return [(path, link) for path, link in model.namedlinks() if hasattr(link, "reset_state")]


def _state_of(link: Link) -> list[str]:
    return [name for name, value in vars(link).items() if _is_state(value)]


def _is_state(value: Any) -> bool:
    if type(value) in (list, tuple):
        return not _is_blank(value) and all(_is_blank(x) or _is_state(x) for x in value)
    return isinstance(value, Variable) and not isinstance(value, Parameter)


def _is_blank(value: Any) -> bool:
    """Whether it is what `reset_state` may leave: None, `[]` or `(None, None)`."""
    return value is None or (type(value) in (list, tuple) and all(map(_is_blank, value)))


def _save(value: Any, serializer: Any, key: str) -> Any:
    """Save the arrays in `value`, and return its structure as JSON data."""
    if value is None:
        return None
    if type(value) in (list, tuple):
        items = [_save(item, serializer, f"{key}/{i}") for i, item in enumerate(value)]
        return {type(value).__name__: items}
    serializer(key, value.array)
    return value.requires_grad


def _load_state(link: Link, structures: dict[str, Any], serializer: Any, path: str) -> None:
    for name in sorted({*_state_of(link), *structures}):
        key, held = f"{path}/{name}", getattr(link, name, None)
        value = _load(structures.get(name), link, serializer, key)
        if _is_state(held) or (_is_state(value) and (_is_blank(held) or is_array(held))):
            setattr(link, name, value)
        elif _is_state(value):
            problem = f"is recurrent state, but the link has a {type(held).__name__} there"
            raise key_error(serializer, key, problem)


def _load(structure: Any, link: Link, serializer: Any, key: str) -> Any:
    if structure is None:
        return None
    if isinstance(structure, bool):
        if (array := serializer(key, None)) is None:
            return None
        return Variable(link.device.send(array), requires_grad=structure)
    ((kind, items),) = structure.items()
    loaded = [_load(item, link, serializer, f"{key}/{i}") for i, item in enumerate(items)]
    return tuple(loaded) if kind == "tuple" else loaded

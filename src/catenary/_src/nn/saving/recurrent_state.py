"""Saving and restoring the state, such as an LSTM's `h` and `c`, that links carry across updates.

Recurrent state belongs to a training run, so a trainer's snapshot holds it and a model's own file
does not.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import is_array
from catenary._src.io.protocol.base import file_view
from catenary._src.io.protocol.entries import is_loading, optional_json
from catenary._src.nn.link import Link
from catenary._src.nn.parameter import Parameter

_INDEX = "_names"
_CONTAINERS = (list, tuple, dict)
_NUMBERS = (bool, int, float)


def serialize_recurrent_state(model: Link, serializer: Any, key: str) -> None:
    """Save or load the state attributes of every link that has a `reset_state` method.

    The state may be nested in lists, tuples and dicts. A loaded Variable has a value but no graph.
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
                if _is_state(link, name, value) or (value is not None and _is_cleared(value))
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
    """Return a context that undoes, on exit, any recurrent state loaded into `models`."""
    before = [(link, dict(vars(link))) for model in models for _, link in _recurrent_links(model)]
    yield
    for link, attributes in before:
        vars(link).update({name: attributes.get(name) for name in _state_of(link)})


def copied_state(link: Link) -> dict[str, Any]:
    """Copy the parts of one link's recurrent state that can be mutated in place."""
    return {
        name: _copied(value)
        for name, value in vars(link).items()
        if (type(value) in _CONTAINERS or is_array(value))
        and (_is_cleared(value) or _is_state(link, name, value))
    }


def restore_state(link: Link, attributes: dict[str, Any], copies: dict[str, Any]) -> None:
    """Restore a link's recurrent state.

    Args:
        link: The link to restore.
        attributes: An earlier shallow copy of `vars(link)`.
        copies: The result of `copied_state` at the same time.
    """
    earlier = attributes | copies
    for name in {*_state_of(link), *(k for k, x in earlier.items() if _is_state(link, k, x))}:
        if name in earlier:
            setattr(link, name, earlier[name])
        else:
            delattr(link, name)


def _recurrent_links(model: Link) -> list[tuple[str, Link]]:
    return [(path, link) for path, link in model.namedlinks() if hasattr(link, "reset_state")]


def _state_of(link: Link) -> list[str]:
    return [name for name, value in vars(link).items() if _is_state(link, name, value)]


def _is_state(link: Link, name: str, value: Any) -> bool:
    """Whether the attribute `name`, holding `value`, is recurrent state.

    State consists of Variables, and also of arrays and numbers if `reset_state` assigns the
    attribute. Any other array or number may be a constant or a setting, which loading must not
    replace.
    """
    if name in link._persistent or _is_cleared(value):
        return False
    kind: type = type(link)
    return _is_made_of_state(value, name in _assigned_by_reset(kind))


def _is_made_of_state(value: Any, may_be_plain: bool) -> bool:
    if type(value) in _CONTAINERS:
        return _holds_only(value, lambda item: _is_made_of_state(item, may_be_plain))
    if isinstance(value, Variable):
        return not isinstance(value, Parameter)
    return value is None or (may_be_plain and (is_array(value) or type(value) in _NUMBERS))


@functools.lru_cache(maxsize=256)
def _assigned_by_reset(kind: type) -> frozenset[str]:
    """Return the attributes that `reset_state` assigns in a class or any of its bases."""
    methods = [
        inspect.unwrap(vars(x)["reset_state"]) for x in kind.__mro__ if "reset_state" in vars(x)
    ]
    return frozenset(
        instruction.argval
        for method in filter(inspect.isfunction, methods)
        for instruction in dis.get_instructions(method)
        if instruction.opname == "STORE_ATTR"
    )


def _items(value: Any) -> Iterable[Any]:
    return value.values() if type(value) is dict else value


def _holds_only(container: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Whether all items satisfy `is_wanted`, and any dict keys are strings or ints, for JSON."""
    keys = container if type(container) is dict else ()
    return all(map(is_wanted, _items(container))) and all(type(key) in (str, int) for key in keys)


def _is_cleared(value: Any) -> bool:
    """Whether `value` is a cleared state, such as None, `[]` or `(None, None)`."""
    return value is None or (type(value) in _CONTAINERS and _holds_only(value, _is_cleared))


def _copied(value: Any) -> Any:
    """Copy the containers and arrays in `value`. Variables are shared, and keep their graphs."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.copy() if is_array(value) else value


def _save(value: Any, serializer: Any, key: str) -> Any:
    """Save the arrays in `value`, and return its structure as JSON data."""
    if value is None:
        return None
    if type(value) in _NUMBERS:
        return {"number": value}
    if type(value) in _CONTAINERS:
        saved = [_save(item, serializer, f"{key}/{i}") for i, item in enumerate(_items(value))]
        if type(value) is dict:
            saved = list(zip(value, saved, strict=True))
        return {type(value).__name__: saved}
    if is_array(value):
        serializer(key, value)
        return {"array": None}
    serializer(key, value.array)
    return value.requires_grad


def _load_state(link: Link, structures: dict[str, Any], serializer: Any, path: str) -> None:
    for name in sorted({*_state_of(link), *structures}):
        key, held = f"{path}/{name}", getattr(link, name, None)
        value = _load(structures.get(name), link, serializer, key)
        is_state = _is_state(link, name, value)
        if _is_state(link, name, held) or (is_state and (_is_cleared(held) or is_array(held))):
            setattr(link, name, value)
        elif is_state:
            problem = f"is recurrent state, but the link has a {type(held).__name__} there"
            raise file_view(serializer).error(key, problem)


def _load(structure: Any, link: Link, serializer: Any, key: str) -> Any:
    if structure is None:
        return None
    if isinstance(structure, bool):
        if (array := serializer(key, None)) is None:
            return None
        return Variable(link.device.send(array), requires_grad=structure)
    ((kind, items),) = structure.items()
    if kind == "number":
        return items
    if kind == "array":
        return None if (array := serializer(key, None)) is None else link.device.send(array)
    if kind == "dict":
        return {k: _load(x, link, serializer, f"{key}/{i}") for i, (k, x) in enumerate(items)}
    loaded = [_load(item, link, serializer, f"{key}/{i}") for i, item in enumerate(items)]
    return tuple(loaded) if kind == "tuple" else loaded

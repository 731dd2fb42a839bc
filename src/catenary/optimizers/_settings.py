"""Saving the hyperparameters that have changed during a run.

A file holds each such value with the one that it had at the first update. A load restores it only
into an optimizer that starts from that same value, so a user who picks another one keeps it.
Whether a parameter is frozen counts as such a value.
"""

from __future__ import annotations

import functools
import inspect
import json
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy

from catenary._backend import gpu, tracing
from catenary._backend.arrays import is_array
from catenary._serialization.entries import is_loading, optional_json
from catenary._serialization.transaction import at_end
from catenary.links._parameter import Parameter
from catenary.optimizers._hyperparameter import Hyperparameter

if TYPE_CHECKING:
    from catenary.optimizers._hookable import Hookable
    from catenary.optimizers._optimizer import Optimizer

#: The encoded values of one owner's hyperparameters. An unset one is absent, and encodes as None.
Values = dict[str, Any]

_KEY = "_changed_settings"
_HOOKS = "catenary.optimizer_hooks"


class _Replacement(NamedTuple):
    """The encoded value that the user chose, and what the library has put in its place."""

    chosen: Any
    current: Any
    is_loaded: bool


#: By owner and name. An entry counts only while the hyperparameter still has its `current` value.
_replacements: weakref.WeakKeyDictionary[Any, dict[str, _Replacement]] = weakref.WeakKeyDictionary()


def note_start(optimizer: Optimizer) -> None:
    """Remember the starting values. As text, they cost a compiled step a single guard."""
    tracing.abandon()
    starts = {place: _chosen(owner, values) for place, owner, values in _settings(optimizer)}
    optimizer._starting_settings = json.dumps({place: x for place, x in starts.items() if x})


def value_before_load(owner: Any, name: str) -> Any:
    """A hyperparameter of an optimizer or a hook, as it was before a load restored it."""
    value = getattr(owner, name)
    entry = _standing(_holder(owner), {name: _encoded(value)}).get(name)
    return _decoded(entry.chosen) if entry and entry.is_loaded and entry.chosen else value


def set_by_schedule(owner: Any, name: str, value: float) -> None:
    """Give a hyperparameter a schedule's first value, which is not the user's starting value."""
    holder = _holder(owner)
    chosen = _chosen(holder, _values(owner, [name])).get(name)
    setattr(owner, name, value)
    if holder is not None:
        _replacements.setdefault(holder, {})[name] = _Replacement(chosen, _encoded(value), False)


def _holder(owner: Any) -> Any:
    """What `_settings` yields for an optimizer, a rule or a hook. None for any other object."""
    holder = getattr(owner, "hyperparam", owner)
    return holder if isinstance(holder, Hyperparameter) or _arguments(holder) else None


def _standing(owner: Any, values: Values) -> dict[str, _Replacement]:
    entries = {} if owner is None else _replacements.get(owner, {})
    return {name: entry for name, entry in entries.items() if entry.current == values.get(name)}


def _chosen(owner: Any, values: Values) -> Values:
    """`values`, without what a load or a schedule has done to them."""
    chosen = values | {name: entry.chosen for name, entry in _standing(owner, values).items()}
    return {name: value for name, value in chosen.items() if value is not None}


def serialize_settings(optimizer: Optimizer, serializer: Any) -> None:
    """Save the changed hyperparameters of an optimizer, its rules and its hooks, or load them."""
    if is_loading(serializer):
        _restore(optimizer, optional_json(serializer, _KEY) or {})
        return
    starts = json.loads(optimizer._starting_settings or "null")
    changes = {}
    for place, owner, values in _settings(optimizer):
        start = _chosen(owner, values) if starts is None else starts.get(place, {})
        if names := [n for n in sorted(start | values) if start.get(n) != values.get(n)]:
            changes[place] = {name: [start.get(name), values.get(name)] for name in names}
    if changes:
        serializer(_KEY, json.dumps(changes))


def _restore(optimizer: Optimizer, changes: dict[str, Values]) -> None:
    for place, owner, values in _settings(optimizer):
        chosen = _chosen(owner, values)
        # What an earlier load restored goes back, unless this file restores it too.
        wanted = {n: x.chosen for n, x in _standing(owner, values).items() if x.is_loaded}
        for name, (start, saved) in changes.get(place, {}).items():
            if _same_number(start, chosen.get(name)):
                wanted[name] = saved
        for name, value in wanted.items():
            if value != values.get(name):
                _set(owner, name, value, place)
            _replacements.setdefault(owner, {})[name] = _Replacement(chosen.get(name), value, True)
    # A file from before the first update leaves that update to note the starting values.
    if optimizer.t and optimizer._starting_settings is None:
        note_start(optimizer)


def _set(owner: Any, name: str, encoded: Any, place: str) -> None:
    if isinstance(owner, Parameter):
        at_end(functools.partial(_set_frozen, owner, name, encoded is not None))
        return
    if name.startswith("_") or ("_hooks/" in place and name not in _arguments(owner)):
        raise ValueError(f"the saved setting {name!r} is no hyperparameter")
    if encoded is None:
        delattr(owner, name)
    else:
        setattr(owner, name, _decoded(encoded))


def _settings(optimizer: Optimizer) -> Iterator[tuple[str, Any, Values]]:
    """Each place that holds hyperparameters, with the object there and its own values."""
    yield from _settings_of("", optimizer)
    for path, parameter in optimizer._require_target().namedparams():
        if parameter.update_rule is not None:
            yield from _settings_of(f"{path}/", parameter.update_rule)
            yield f"{path}/_frozen", parameter, _ways_frozen(parameter)


def _ways_frozen(parameter: Parameter) -> Values:
    ways = {"disabled": parameter._is_disabled, "no_gradient": not parameter.requires_grad}
    return {way: _encoded(True) for way, holds in ways.items() if holds}


def _set_frozen(parameter: Parameter, way: str, is_frozen: bool) -> None:
    if way == "disabled":
        parameter.update_rule.enabled = not is_frozen
    else:
        parameter.requires_grad = not is_frozen


def _settings_of(place: str, owner: Hookable) -> Iterator[tuple[str, Any, Values]]:
    if isinstance(hyperparam := getattr(owner, "hyperparam", None), Hyperparameter):
        yield place, hyperparam, _values(hyperparam, list(vars(hyperparam)))
    for hooks in owner._hooks.values():
        for name, hook in hooks.items():
            if names := _arguments(hook):
                yield f"{place}_hooks/{name}", hook, _values(hook, names)


def _arguments(hook: Any) -> list[str]:
    """The names of a built-in hook's settings: the arguments of its constructor."""
    built_in = [k for k in type(hook).__mro__ if k.__module__.startswith(_HOOKS)]
    is_usable = built_in and type(hook).__hash__ is not None
    return list(inspect.signature(built_in[0]).parameters) if is_usable else []


def _values(owner: Any, names: list[str]) -> Values:
    public = [name for name in names if not name.startswith("_") and hasattr(owner, name)]
    encoded = {name: _encoded(getattr(owner, name)) for name in public}
    return {name: value for name, value in encoded.items() if value is not None}


def _encoded(value: Any) -> list[Any] | None:
    """A value as `[type, JSON text]`, or None for an object that JSON cannot hold."""
    if isinstance(value, numpy.generic) or is_array(value):
        array = numpy.asarray(gpu.to_host(value))
        if array.dtype.kind not in "biuf" or array.itemsize > 8:
            return None
        return [array.dtype.name + "[]" * is_array(value), json.dumps(array.tolist())]
    if isinstance(value, tuple | list) and all(type(x) in (bool, int, float) for x in value):
        return ["tuple" if isinstance(value, tuple) else "", json.dumps(value)]
    return ["", json.dumps(value)] if isinstance(value, int | float | str | None) else None


def _decoded(encoded: list[Any]) -> Any:
    kind, value = encoded[0], json.loads(encoded[1])
    if kind in ("", "tuple"):
        return tuple(value) if kind else value
    array = numpy.array(value, kind.removesuffix("[]"))
    return array if kind.endswith("[]") else array[()]


def _same_number(first: Any, second: Any) -> bool:
    """Whether two encoded values are equal, such as 1 and 1.0."""
    if first is None or second is None or first == second:
        return bool(first == second)
    return bool(json.loads(first[1]) == json.loads(second[1]))

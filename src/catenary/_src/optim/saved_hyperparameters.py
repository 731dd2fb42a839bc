"""Saving and restoring the hyperparameters that have changed during a run.

For each changed hyperparameter, a file stores the current value and the starting value, which is
the value at the first update. Loading restores the current value only if the optimizer has the same
starting value. So a user who resumes with another learning rate keeps that rate. Whether a
parameter is frozen is treated as a hyperparameter too.
"""

from __future__ import annotations

import functools
import inspect
import json
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import is_array
from catenary._src.base.dtypes import is_machine_number
from catenary._src.base.tracing_hooks import tracing
from catenary._src.io.protocol.entries import is_loading, optional_json
from catenary._src.io.protocol.transaction import on_commit
from catenary._src.nn.parameter import Parameter, is_disabled
from catenary._src.optim.hyperparameter import Hyperparameter
from catenary._src.optim.markers import built_in_bases

if TYPE_CHECKING:
    from catenary._src.optim.hookable import Hookable
    from catenary._src.optim.optimizer import Optimizer

#: The encoded values of one owner's hyperparameters. An unset one is absent, and encodes as None.
Values = dict[str, Any]

_KEY = "_changed_settings"


class _Override(NamedTuple):
    """A hyperparameter that a load or a schedule has overridden.

    Attributes:
        chosen: The encoded value that the user set.
        current: The encoded value that replaced it.
        is_loaded: Whether a load, rather than a schedule, replaced it.
    """

    chosen: Any
    current: Any
    is_loaded: bool


#: Overrides by owner and name. Each applies only while the hyperparameter equals `current`.
_all_overrides: weakref.WeakKeyDictionary[Any, dict[str, _Override]] = weakref.WeakKeyDictionary()


def record_initial_settings(optimizer: Optimizer) -> None:
    """Record the starting values, as one JSON string so that a compiled step needs one guard."""
    tracing.abandon()
    starts = {prefix: _user_values(owner, values) for prefix, owner, values in _settings(optimizer)}
    optimizer._starting_settings = json.dumps({prefix: x for prefix, x in starts.items() if x})


def value_before_load(owner: Any, name: str) -> Any:
    """Return the value that an optimizer's or a hook's hyperparameter had before any load."""
    value = getattr(owner, name)
    found = _overrides(_holder(owner), {name: _encoded(value)}).get(name)
    return _decoded(found.chosen) if found and found.is_loaded and found.chosen else value


def set_by_schedule(owner: Any, name: str, value: float) -> None:
    """Set a schedule's first value, without making it the user's starting value."""
    holder = _holder(owner)
    chosen = _user_values(holder, _values(owner, [name])).get(name)
    setattr(owner, name, value)
    if holder is not None:
        _all_overrides.setdefault(holder, {})[name] = _Override(chosen, _encoded(value), False)


def _holder(owner: Any) -> Any:
    """Return the object that holds the settings of an optimizer, a rule or a hook, else None."""
    holder = getattr(owner, "hyperparam", owner)
    return holder if isinstance(holder, Hyperparameter) or _arguments(holder) else None


def _overrides(owner: Any, values: Values) -> dict[str, _Override]:
    """Return the overrides of `owner` that still apply to `values`."""
    overrides = {} if owner is None else _all_overrides.get(owner, {})
    return {name: x for name, x in overrides.items() if x.current == values.get(name)}


def _user_values(owner: Any, values: Values) -> Values:
    """Return `values` as the user set them, undoing the overrides of loads and schedules."""
    chosen = values | {name: x.chosen for name, x in _overrides(owner, values).items()}
    return {name: value for name, value in chosen.items() if value is not None}


def serialize_settings(optimizer: Optimizer, serializer: Any) -> None:
    """Save the changed hyperparameters of an optimizer, its rules and its hooks, or load them."""
    if is_loading(serializer):
        _restore(optimizer, optional_json(serializer, _KEY) or {})
        return
    starts = json.loads(optimizer._starting_settings or "null")
    changes = {}
    for prefix, owner, values in _settings(optimizer):
        start = _user_values(owner, values) if starts is None else starts.get(prefix, {})
        if names := [n for n in sorted(start | values) if start.get(n) != values.get(n)]:
            changes[prefix] = {name: [start.get(name), values.get(name)] for name in names}
    if changes:
        serializer(_KEY, json.dumps(changes))


def _restore(optimizer: Optimizer, changes: dict[str, Values]) -> None:
    for prefix, owner, values in _settings(optimizer):
        chosen = _user_values(owner, values)
        # Revert the values that an earlier load restored, unless this file restores them too.
        wanted = {n: x.chosen for n, x in _overrides(owner, values).items() if x.is_loaded}
        for name, (start, saved) in changes.get(prefix, {}).items():
            if _same_number(start, chosen.get(name)):
                wanted[name] = saved
        for name, value in wanted.items():
            if value != values.get(name):
                _set(owner, name, value, prefix)
            _all_overrides.setdefault(owner, {})[name] = _Override(chosen.get(name), value, True)
    # If the file predates the first update, that update records the starting values.
    if optimizer.t and optimizer._starting_settings is None:
        record_initial_settings(optimizer)


def _set(owner: Any, name: str, encoded: Any, prefix: str) -> None:
    if isinstance(owner, Parameter):
        on_commit(functools.partial(_set_frozen, owner, name, encoded is not None))
        return
    if name.startswith("_") or ("_hooks/" in prefix and name not in _arguments(owner)):
        raise ValueError(f"the saved setting {name!r} is no hyperparameter")
    if encoded is None:
        delattr(owner, name)
    else:
        setattr(owner, name, _decoded(encoded))


def _settings(optimizer: Optimizer) -> Iterator[tuple[str, Any, Values]]:
    """Yield the key, the object and the encoded values of each holder of hyperparameters."""
    yield from _settings_of("", optimizer)
    for path, parameter in optimizer._require_target().namedparams():
        if parameter.update_rule is not None:
            yield from _settings_of(f"{path}/", parameter.update_rule)
            yield f"{path}/_frozen", parameter, _ways_frozen(parameter)


def _ways_frozen(parameter: Parameter) -> Values:
    ways = {"disabled": is_disabled(parameter), "no_gradient": not parameter.requires_grad}
    return {way: _encoded(True) for way, holds in ways.items() if holds}


def _set_frozen(parameter: Parameter, way: str, flag: bool) -> None:
    if way == "disabled":
        parameter.update_rule.enabled = not flag
    else:
        parameter.requires_grad = not flag


def _settings_of(prefix: str, owner: Hookable) -> Iterator[tuple[str, Any, Values]]:
    if isinstance(hyperparam := getattr(owner, "hyperparam", None), Hyperparameter):
        yield prefix, hyperparam, _values(hyperparam, list(vars(hyperparam)))
    for hooks in owner._hooks.values():
        for name, hook in hooks.items():
            if names := _arguments(hook):
                yield f"{prefix}_hooks/{name}", hook, _values(hook, names)


def _arguments(hook: Any) -> list[str]:
    """Return the names of a built-in hook's settings, which are its constructor's arguments."""
    built_in = built_in_bases(type(hook))
    is_usable = built_in and type(hook).__hash__ is not None
    return list(inspect.signature(built_in[0]).parameters) if is_usable else []


def _values(owner: Any, names: list[str]) -> Values:
    public = [name for name in names if not name.startswith("_") and hasattr(owner, name)]
    encoded = {name: _encoded(getattr(owner, name)) for name in public}
    return {name: value for name, value in encoded.items() if value is not None}


def _encoded(value: Any) -> list[Any] | None:
    """Encode a value as `[type, JSON text]`. Return None if JSON cannot represent it."""
    if isinstance(value, numpy.generic) or is_array(value):
        array = numpy.asarray(gpu.to_host(value))
        if not is_machine_number(array.dtype):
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

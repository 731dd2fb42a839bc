"""Saving and loading the state of optimizers, with the same keys as in Chainer's files."""

from __future__ import annotations

import copy
import functools
from typing import TYPE_CHECKING, Any

import numpy

from catenary._src.base.arrays import is_array
from catenary._src.base.dtypes import is_half
from catenary._src.base.modes import modes, using_modes
from catenary._src.io.protocol.base import AbstractSerializer, Deserializer, Owner, file_view
from catenary._src.io.protocol.entries import optional
from catenary._src.io.protocol.transaction import on_commit
from catenary._src.nn.aliasing.ties import tied_groups
from catenary._src.nn.parameter import Parameter
from catenary._src.nn.saving.serialize import saved_parameters
from catenary._src.optim.markers import built_in_bases, is_built_in, is_overridden
from catenary._src.optim.saved_hyperparameters import serialize_settings

if TYPE_CHECKING:
    from catenary._src.optim.hookable import Hookable
    from catenary._src.optim.optimizer import Optimizer
    from catenary._src.optim.rule import UpdateRule


def serialize_optimizer(optimizer: Optimizer, serializer: AbstractSerializer) -> None:
    """Save or load the counters and every rule. All paths to a tied weight share one rule."""
    target = optimizer._require_target()
    optimizer.t = serializer("t", optimizer.t)
    optimizer.epoch = serializer("epoch", optimizer.epoch)
    _serialize_hooks(optimizer, serializer)
    if (scaling := optimizer._scaling) is not None and scaling._interval is not None:
        scaling.value = optional(serializer, "_loss_scale", scaling.value)
        scaling.growth = optional(serializer, "_loss_scale_growth", scaling.growth)
    updated = {id(member): group[0][1] for group in tied_groups(target) for _, member in group}
    loaded = set()
    paths = list(saved_parameters(target, serializer))
    if isinstance(serializer, Deserializer) and file_view(serializer).supplies("t"):
        _require_some_rule([path for path, p in paths if p.update_rule is not None], serializer)
    for path, member in paths:
        parameter = updated.get(id(member), member)
        if parameter.update_rule is None or id(parameter) in loaded:
            continue
        if isinstance(serializer, Deserializer):
            loaded.add(id(parameter))
        with using_modes(serialized_parameter=(path, parameter)):
            parameter.update_rule.serialize(serializer[path])
    serialize_settings(optimizer, serializer)


def serialize_rule(rule: UpdateRule, serializer: AbstractSerializer) -> None:
    """Save or load a rule's count, its state and its float32 copy of a float16 parameter."""
    rule.t = serializer("t", rule.t)
    _serialize_hooks(rule, serializer)
    if isinstance(serializer, Deserializer):
        is_same_kind = False
        if file_view(serializer).supplies("t"):
            is_same_kind = _check_kind(rule, serializer)
            serializer = file_view(
                serializer
            ).strict_deserializer()  # a step count without state gives wrong updates
        path, parameter = modes.serialized_parameter or ("", None)
        _load_state(rule, serializer, path, parameter)
        if is_same_kind:
            _load_late_state(rule, serializer)
        rule._master = optional(serializer, "_fp32_value", None)
        return
    if rule.t or rule.state:
        # As bytes, so that every entry of the file is numeric.
        serializer("_kind", numpy.frombuffer(_kind(rule).encode(), numpy.uint8))
    for key, value in (rule.state or {}).items():
        serializer(key, value)
    if rule.state is None and rule.t:
        serializer("_no_state", True)  # the parameter was uninitialised at every update so far
    if rule._master is not None:
        serializer("_fp32_value", rule._master)


def _require_some_rule(paths: list[str], serializer: Deserializer) -> None:
    """Raise if the file is from another model's optimizer, so that only the counters match."""
    strict = file_view(serializer).strict_deserializer()
    if (
        strict is not serializer
        and paths
        and not any(file_view(strict).supplies(f"{p}/t") for p in paths)
    ):
        strict(f"{paths[0]}/t", 0)  # raises, unless the key is ignored


def _kind(rule: UpdateRule) -> str:
    """Return the name of the class that defines the state: the nearest built-in rule, if any."""
    *methods, _base = built_in_bases(type(rule))
    return (methods[0] if methods else type(rule)).__name__


def _check_kind(rule: UpdateRule, serializer: Deserializer) -> bool:
    """Raise if the file holds the state of another kind of optimizer.

    The "_kind" entry decides. Chainer's files have none, and are checked by their keys instead.

    Returns:
        Whether the file has a "_kind" entry.
    """
    stored, kind = optional(serializer, "_kind", None), _kind(rule)
    if stored is not None and (saved := stored.tobytes().decode(errors="replace")) != kind:
        problem = f"says that this is the state of {saved:.60}, which {kind} cannot use"
        raise file_view(serializer).error(
            "_kind", f"{problem}: another kind of optimizer wrote the file"
        )
    file_view(serializer).claim(Owner.RULE)
    return stored is not None


def _serialize_hooks(owner: Hookable, serializer: AbstractSerializer) -> None:
    """Save or load the hooks that have a `serialize` method, under keys that Chainer ignores.

    A hook that has no entry in the file keeps its state.
    """
    for hooks in owner._hooks.values():
        for name, hook in hooks.items():
            if hasattr(hook, "serialize"):
                child = serializer[f"_hooks/{name}"]
                if optional(child, "_saved", not isinstance(serializer, Deserializer)):
                    hook.serialize(child)


def _load_state(
    rule: UpdateRule, serializer: Deserializer, path: str, parameter: Parameter | None
) -> None:
    lazy = parameter is None or parameter.array is None
    state = rule.state
    if state is None:
        state = _initial_state(rule, parameter)
        if lazy:  # the file decides the shapes
            state = {k: None if is_array(v) else v for k, v in state.items()}
    loaded, missing = {}, []
    for key, value in state.items():
        try:
            loaded[key] = serializer(key, value)
        except KeyError as error:
            missing.append(error)
    if missing:
        never_made = not loaded and (rule.t == 0 or optional(serializer, "_no_state", False))
        if not never_made:
            if loaded or parameter is None or not lazy:
                raise missing[0]
            on_commit(functools.partial(_require_lazy, parameter, missing[0]))
        rule._state = None
    elif rule.state is not None:
        rule.state.update(loaded)
    elif rule.t or loaded:
        if lazy and any(value is None for value in loaded.values()):
            return  # a deserializer that is not strict found no state
        rule._state = loaded
        if lazy and parameter is not None:
            on_commit(functools.partial(_fit_state, rule, path, parameter))


def _load_late_state(rule: UpdateRule, serializer: Deserializer) -> None:
    """Load the state that a user-defined rule created during updates, not in `init_state`."""
    is_users = not is_built_in(type(rule))
    if is_users and rule.state is not None and not is_overridden(rule, "serialize"):
        for key in file_view(serializer).value_keys():
            is_state = key != "t" and not key.startswith("_")
            if is_state and key not in rule.state and file_view(serializer).supplies(key):
                rule.state[key] = serializer(key, None)


def _initial_state(rule: UpdateRule, parameter: Parameter | None) -> dict[str, Any]:
    """Return the state that `init_state` would create, without changing `rule`.

    A parameter with one element stands in for one that is missing or uninitialised.
    """
    if parameter is None or parameter.array is None:
        parameter = Parameter(numpy.zeros(1, "f" if parameter is None else parameter.dtype))
    elif rule._use_fp32_update and is_half(parameter.dtype):
        parameter = Parameter(parameter.array.astype(numpy.float32))
    probe = copy.copy(rule)
    probe._state = {}
    probe.init_state(parameter)
    return probe._state


def _require_lazy(parameter: Parameter, missing: KeyError) -> None:
    """Raise `missing` unless the parameter is uninitialised, for which Chainer saves no state."""
    if parameter.array is not None:
        raise missing


def _fit_state(rule: UpdateRule, path: str, parameter: Parameter) -> None:
    """Check and cast state that was loaded before its parameter, as in a Trainer's snapshot."""
    if parameter.array is None:
        return
    for key, first in _initial_state(rule, parameter).items():
        if is_array(first):
            if (shape := rule.state[key].shape) != first.shape:
                raise ValueError(
                    f"the optimizer's {path}/{key} has shape {shape} in the file, "
                    f"but its parameter needs {first.shape}"
                )
            if not numpy.can_cast(dtype := rule.state[key].dtype, first.dtype, "same_kind"):
                raise ValueError(f"the optimizer's {path}/{key} holds {dtype}, not {first.dtype}")
            try:
                with numpy.errstate(over="raise"):
                    rule.state[key] = rule.state[key].astype(first.dtype, copy=False)
            except FloatingPointError:
                raise ValueError(f"the optimizer's {path}/{key} overflows {first.dtype}") from None

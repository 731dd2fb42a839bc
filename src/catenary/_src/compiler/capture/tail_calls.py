"""Recognising an eager call that needs no backup, since it only calls a method that undoes itself.

In `lambda x, t: optimizer.update(loss, x, t)` nothing can be written before the inner call, and
nothing can fail after it. Any function of another form gets a backup.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

from catenary._src.base import object_graph
from catenary._src.compiler.capture.observation import references

F = TypeVar("F", bound=Callable[..., Any])
#: The instruction that loads a name, the name, and the attributes that are then loaded from it.
_Load = tuple[str, ...]

_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST")
_INERT = ("COPY_FREE_VARS", "RESUME", "KW_NAMES")
_ENDINGS = {"RETURN_VALUE", "RETURN_CONST", "POP_TOP", "LOAD_CONST", "STORE_FAST"}
_PLAIN_LOOKUPS = (object.__getattribute__, types.ModuleType.__getattribute__)
_UNKNOWN = object()

_conditions: dict[Callable[..., Any], Callable[[Any], bool]] = {}


def undoes_itself(condition: Callable[[Any], bool]) -> Callable[[F], F]:
    """Declare that a method changes nothing when it raises, if `condition(self)` held before."""

    def declare(method: F) -> F:
        _conditions[method] = condition
        return method

    return declare


def needs_no_backup(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether a call of `function` with these positional arguments would undo itself."""
    if type(function) is types.MethodType:
        function, args = function.__func__, (function.__self__, *args)
    if type(function) is not types.FunctionType:
        return False
    if function in _conditions:
        return bool(args) and _conditions[function](args[0])
    values = [_value(load, function, args) for load in _loads_of_only_call(function.__code__)]
    if not values or type(values[0]) is not types.MethodType or any(x is _UNKNOWN for x in values):
        return False
    return values[0].__func__ in _conditions and needs_no_backup(values[0], ())


@functools.lru_cache(maxsize=256)
def _loads_of_only_call(code: types.CodeType) -> list[_Load]:
    """If `code` only makes one call, its callee and the arguments that have attributes; or []."""
    loads: list[_Load] = []
    steps = [step for step in references.instructions(code) if step.name not in _INERT]
    for index, (name, argument, *_) in enumerate(steps):
        if name in _LOADS:
            loads.append((name, argument))
        elif name == "LOAD_ATTR":
            loads[-1] += (argument,)
        else:
            ending = steps[index + 1 :]
            stored = [step.argument for step in ending if step.name == "STORE_FAST"][:1]
            cannot_fail = all(
                step.name in _ENDINGS or (step.name == "LOAD_FAST" and step.argument in stored)
                for step in ending
            )
            is_tail_call = name in ("CALL", "CALL_KW") and cannot_fail
            return [loads[0], *(x for x in loads[1:] if len(x) > 2)] if is_tail_call else []
    return []


def _value(load: _Load, function: types.FunctionType, args: tuple[Any, ...]) -> Any:
    """Evaluate a load, or return `_UNKNOWN` if that might run code, as a property would."""
    (instruction, name, *attributes), code, value = load, function.__code__, _UNKNOWN
    if instruction == "LOAD_GLOBAL":
        value = function.__globals__.get(name, _UNKNOWN)
    elif instruction == "LOAD_DEREF" and function.__closure__:
        cell = function.__closure__[code.co_freevars.index(name)]
        value = next(iter(object_graph.contents(cell)), _UNKNOWN)
    elif instruction == "LOAD_FAST":
        value = dict(zip(code.co_varnames[: code.co_argcount], args, strict=False)).get(name, value)
    for attribute in attributes:
        owner, value = value, inspect.getattr_static(value, attribute, _UNKNOWN)
        if owner is _UNKNOWN or type(owner).__getattribute__ not in _PLAIN_LOOKUPS:
            return _UNKNOWN
        if type(value) is types.FunctionType:
            value = getattr(owner, attribute)  # bound, if it is a method
        elif hasattr(type(value), "__get__"):
            return _UNKNOWN
    return value

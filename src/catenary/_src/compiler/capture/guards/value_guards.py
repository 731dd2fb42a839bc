"""Guards on values outside the layout, such as an environment variable that a trace read."""

import logging
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from catenary._src.compiler.trace.tape import exact


@dataclass(frozen=True)
class ValueGuard:
    """A guard that holds while `function(*args)` returns what it returned during the trace.

    Attributes:
        name: The value's name in messages.
        value: The result during the trace.
        key: `exact(value)`, which `holds` compares.
        shortcut: None, or `(source, key, found)`. The guard then holds with no call of `function`
            while `source.get(key)` is the object `found`.
    """

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    value: Any
    key: Hashable
    shortcut: tuple[Any, Any, Any] | None

    @classmethod
    def take(
        cls,
        name: str,
        function: Callable[..., Any],
        *args: Any,
        variable: ContextVar[Any] | None = None,
    ) -> "ValueGuard":
        """Call `function(*args)`. Give `variable` if the result depends on nothing else."""
        value = function(*args)
        shortcut = (*args, value) if function is entry_of else None
        shortcut = (variable, None, variable.get(None)) if variable else shortcut
        return cls(name, function, args, value, exact(value), shortcut)

    def holds(self) -> bool:
        return exact(self.function(*self.args)) == self.key


def entry_of(namespace: Mapping[str, Any], name: str) -> Any:
    """Read an entry of a module or class. Generated guards inline this function."""
    return namespace.get(name)


def logger_level(logger: logging.Logger) -> int:
    """The lowest level that a logger lets through."""
    if logger.disabled:
        return logging.CRITICAL + 1
    return max(logger.getEffectiveLevel(), logger.manager.disable + 1)

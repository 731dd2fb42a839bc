"""Where the library's classes and functions are defined, and the public paths that they go by.

A pickle names a class by its `__module__`. That attribute is therefore set to a public path, which
stays the same when the source is rearranged. Code that needs the real module asks this file.

A definition's `Role` tells the compiler how to treat it in a step. The marker stands with the code,
so that moving or renaming the code changes nothing.
"""

import enum
import importlib
import sys
from collections.abc import Callable
from typing import Any, ForwardRef, TypeVar

T = TypeVar("T")

#: The public modules that `import catenary` leaves out, and that have `picklable` definitions.
_LAZY_MODULES = ("datasets", "distributed", "iterators", "optimizer_hooks", "privacy", "training")

#: By `id`, the real module of each definition whose `__module__` has been replaced.
_real_modules: dict[int, str] = {}
_picklable: dict[str, Any] = {}


def _set_module(definition: Any, path: str) -> None:
    _real_modules[id(definition)] = definition.__module__
    # `typing.get_type_hints` would look for the names in a class's annotations under `path`.
    annotations = vars(definition).get("__annotations__", {})
    for name, hint in annotations.items():
        if isinstance(hint, str):
            annotations[name] = ForwardRef(hint, module=definition.__module__, is_class=True)
    definition.__module__ = path


def publish(namespace: dict[str, Any]) -> None:
    """Give the definitions in a public module's `__all__` that module's path, if they have none."""
    for name in namespace["__all__"]:
        value = namespace.get(name)
        is_definition = callable(value) and getattr(value, "__qualname__", None) == name
        if is_definition and "._" in value.__module__:
            _set_module(value, namespace["__name__"])


def picklable(definition: T) -> T:
    """Mark a private class or function that pickles can hold. They name it in `catenary.pickled`.

    Users' files then depend on its name. To rename it, use `pickled_as`.
    """
    name = definition.__qualname__  # type: ignore[attr-defined]
    if _picklable.setdefault(name, definition) is not definition:
        raise ValueError(f"two picklable definitions are called {name}")
    _set_module(definition, "catenary.pickled")
    return definition


def pickled_as(name: str) -> Callable[[T], T]:
    """Like `picklable`, for a definition that users' files know by another name."""

    def decorate(definition: Any) -> Any:
        definition.__qualname__ = name
        return picklable(definition)

    return decorate


def find_picklable(name: str) -> Any:
    """Look up an attribute of `catenary.pickled`, importing the module that defines it."""
    for module in _LAZY_MODULES:
        if name not in _picklable and not name.startswith("__"):
            importlib.import_module(f"catenary.{module}")
    if name not in _picklable:
        raise AttributeError(f"catenary.pickled has no {name}. Is the file from a later version?")
    return _picklable[name]


def defining_module(definition: Any) -> str:
    """Return the name of the module whose source defines a class or a function."""
    return _real_modules.get(id(definition)) or str(getattr(definition, "__module__", ""))


def is_defined_in(definition: Any, package: str) -> bool:
    """Whether the source of a class or a function is in `package` of `_src`."""
    return f"{defining_module(definition)}.".startswith(f"catenary._src.{package}.")


class Role(enum.Enum):
    """How a compiled step may use a part of the library.

    A module or a package states its role as `__role__ = "impure"`, and a class or a function as
    `@Role.IMPURE.mark`. The innermost marker decides.
    """

    #: The default. Results and effects depend only on arguments, so the code can be traced.
    PURE = "pure"
    #: Uses files, clocks or `numpy.random`. A step that calls such code stays eager.
    IMPURE = "impure"
    #: Supports a trace. No result depends on its calls of other libraries, so any is allowed.
    MACHINERY = "machinery"
    #: Machinery that native code calls back into, so its objects need no guards.
    CALLBACK = "callback"
    #: The compiler. Its objects are caches and stand-ins, which are no part of a step's state.
    COMPILER = "compiler"

    def mark(self, definition: T) -> T:
        _roles[_dotted_name(definition)] = self
        return definition


_roles: dict[str, Role] = {}


def _dotted_name(definition: Any) -> str:
    return f"{defining_module(definition)}.{definition.__qualname__}"


def role_of(code: object) -> Role | None:
    """Return the role of a class, or of the code with a dotted name; None if it is not ours."""
    name = code if isinstance(code, str) else _dotted_name(code)
    if name.partition(".")[0] != "catenary":
        return None
    while name:
        marker = _roles.get(name) or getattr(sys.modules.get(name), "__dict__", {}).get("__role__")
        if marker:
            return Role(marker)
        name = name.rpartition(".")[0]
    return Role.PURE

"""The mark that tells catenary's own update rules and hooks from users' subclasses of them."""

from typing import TypeVar

_Class = TypeVar("_Class", bound=type)

_built_in: set[type] = set()


def built_in(kind: _Class) -> _Class:
    """Mark a class, but not its subclasses, as one whose state and settings are all known."""
    _built_in.add(kind)
    return kind


def is_built_in(kind: type) -> bool:
    return kind in _built_in


def built_in_bases(kind: type) -> list[type]:
    """Return the marked classes among `kind` and its bases, the nearest first."""
    return [base for base in kind.__mro__ if base in _built_in]


def is_overridden(instance: object, method: str) -> bool:
    """Whether the method of `instance` comes from anywhere but a marked class."""
    owners = (instance, *type(instance).__mro__)
    owner = next(each for each in owners if method in vars(each))
    return not (isinstance(owner, type) and owner in _built_in)

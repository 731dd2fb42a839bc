"""Walking a graph of Python objects: what each object holds, and visiting each object once.

`contents` and `attributes` give an object's children. `walk` and `flatten` traverse, with a
function from the caller that selects among those. `shallow_copy` and `refill` save and restore a
container. None of these runs a property or a `__getattr__`.
"""

import collections
import contextlib
import functools
import gc
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

#: The built-in containers whose items can change.
MUTABLE_CONTAINERS = (dict, list, set, collections.deque, bytearray)
#: The built-in types whose whole state is the objects that they refer to.
WRAPPERS = (
    *(functools.partial, operator.attrgetter, operator.itemgetter, operator.methodcaller),
    *(property, slice, types.CellType, types.MappingProxyType, types.MethodType),
)


def walk(
    roots: Iterable[Any],
    children: Callable[[Any], Iterable[Any]],
    seen: dict[int, Any] | None = None,
) -> Iterator[Any]:
    """Yield the roots and all that `children` leads to, breadth first, each object once.

    An object is yielded before its children are asked for, so the caller may stop at any time.
    The walk skips the objects in `seen`, and adds the others to it by `id`.
    """
    seen = {} if seen is None else seen  # holds each object, so that no `id` is reused
    queue = collections.deque([roots])
    while queue:
        for value in queue.popleft():
            if id(value) not in seen:
                seen[id(value)] = value
                yield value
                queue.append(children(value))


class Parent(NamedTuple):
    """An object with children, in the result of `flatten`. Objects are numbered as they are met."""

    kind: type
    number: int


def flatten(
    root: Any, children: Callable[[Any], Sequence[Any]], is_leaf: Callable[[Any], bool]
) -> list[Any]:
    """List the leaves of a graph, together with its structure, so that two graphs can be compared.

    The list starts with the root. Then, for each object that is not a leaf, it has the number of
    its children followed by those children. An `Parent` takes the place of each such object.
    """
    flat: list[Any] = []
    numbers: dict[int, int] = {}

    def record(values: Sequence[Any]) -> Iterator[Any]:
        flat.append(len(values))
        for value in values:
            if is_leaf(value):
                flat.append(value)
            else:
                flat.append(Parent(type(value), numbers.setdefault(id(value), len(numbers))))
                yield value

    collections.deque(walk(record([root]), lambda value: record(children(value))), maxlen=0)
    return flat[1:]


def contents(value: Any) -> list[Any]:
    """List what a built-in container, wrapper, closure or weak reference holds; [] for the rest.

    A dict gives its keys and then its values. The attributes of a subclass are left out.
    """
    kind = type(value)
    if issubclass(kind, dict):
        return [*value, *value.values()]
    if issubclass(kind, list | tuple | set | frozenset | collections.deque):
        return [*value]
    if kind is types.FunctionType:
        return [*(value.__closure__ or ())]
    if issubclass(kind, weakref.ref):
        return [value()]
    return gc.get_referents(value) if kind in WRAPPERS else []


@functools.lru_cache(maxsize=1024)
def slot_descriptors(cls: type) -> dict[str, Any]:
    """Map the name of each `__slots__` entry of a class and of its bases to its descriptor."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and not name.startswith("__")
    }


def attributes(value: Any) -> dict[str, Any]:
    """Return a new dict of an instance's own attributes, from its `__slots__` and `__dict__`."""
    kind: type = type(value)
    found = {}
    for name, descriptor in slot_descriptors(kind).items():
        with contextlib.suppress(AttributeError):  # the slot is empty
            found[name] = descriptor.__get__(value)
    if kind.__dictoffset__:
        found.update(object.__getattribute__(value, "__dict__"))
    return found


def shallow_copy(container: Any) -> Any:
    """Copy the items of one of the `MUTABLE_CONTAINERS` to a plain dict or list, for `refill`."""
    return dict(container) if isinstance(container, dict) else list(container)


def refill(container: Any, items: Any) -> None:
    """Make a container hold `items`, as `shallow_copy` gave them, in place of what it holds."""
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def holds(container: Any, items: Any) -> bool:
    """Whether a container still holds the very objects that `shallow_copy` gave, in that order."""
    now = contents(shallow_copy(container))
    return len(container) == len(items) and all(map(operator.is_, now, contents(items)))

"""`ContainerProxy`, the stand-in for a long container that discovery has left closed."""

import copy
import operator
import threading
from collections.abc import Callable
from typing import Any, Protocol

from catenary._src.compiler.capture.discovery.places import MISSING


class Listener(Protocol):
    """Is told how one call of a step uses one container."""

    def read(self, function: Callable[..., Any], *key: Any) -> Any:
        """Return the result of `function(container, *key)`, or a stand-in for that result."""

    def use(self, method: str) -> None:
        """Prepare for any other use of the container, through the method of that name."""


def item_of(container: Any, key: Any) -> Any:
    """Return `container[key]`, or `MISSING` for a dict without that key. Change nothing."""
    return container.get(key, MISSING) if isinstance(container, dict) else container[key]


class ContainerProxy:
    """Acts as a list, tuple, deque, dict or set, and tells a listener how it is used.

    It tells the listener nothing after `close`, or in other threads that are older than the proxy.
    """

    __slots__ = ("_listener", "_old_threads", "_real")

    def __init__(self, real: Any, listener: Listener) -> None:
        self._real = real
        self._listener: Listener | None = listener
        self._old_threads = set(threading.enumerate()) - {threading.current_thread()}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def _read(self, function: Callable[..., Any], *key: Any) -> Any:
        if self._listener is None or threading.current_thread() in self._old_threads:
            return function(self._real, *key)
        return self._listener.read(function, *key)

    def _opened(self, method: str) -> Any:
        if self._listener is not None and threading.current_thread() not in self._old_threads:
            self._listener.use(method)
        return self._real

    def __len__(self) -> int:
        return operator.index(self._read(len))

    def __bool__(self) -> bool:
        return bool(self._read(len))

    def __contains__(self, key: Any) -> bool:
        if isinstance(self._real, dict | set | frozenset):
            return self._read(operator.contains, key)
        return key in self._opened("__contains__")

    def __getitem__(self, key: Any) -> Any:
        item = self._read(item_of, key)
        if item is not MISSING:
            return item
        has_factory = hasattr(self._real, "default_factory")
        return (self._opened("__missing__") if has_factory else self._real)[key]

    def _get(self, key: Any, default: Any = None, /) -> Any:
        item = self._read(item_of, key)
        return default if item is MISSING else item

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._real, name)  # raises for a name that the container lacks
        return self._get if name == "get" else getattr(self._opened(name), name, method)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((self._opened("__reduce_ex__"),), 0)


def _forward(name: str, function: Callable[..., Any], is_reflected: bool = False) -> None:
    def method(self: ContainerProxy, *args: Any) -> Any:
        operands = [self._opened(name), *map(real_container, args)]
        return function(*(reversed(operands) if is_reflected else operands))

    setattr(ContainerProxy, name, method)


for _name in "setitem delitem eq ne lt le gt ge iadd imul ior iand isub ixor".split():
    _forward(f"__{_name}__", getattr(operator, _name))
for _name in "add mul or and sub xor".split():
    _forward(f"__{_name}__", getattr(operator, f"__{_name}__"))
    _forward(f"__r{_name}__", getattr(operator, f"__{_name}__"), is_reflected=True)
for _function in iter, reversed, repr, hash, copy.copy:
    _forward(f"__{_function.__name__}__", _function)


def real_container(value: Any) -> Any:
    """Unwrap a proxy, and report a use of the whole container. Return other values unchanged."""
    return value._opened("") if type(value) is ContainerProxy else value


def container_behind(value: Any) -> Any:
    """Unwrap a proxy without telling its listener. Return other values unchanged."""
    return value._real if type(value) is ContainerProxy else value


def length_of(value: Any, /) -> Any:
    """Stand in for `len`, which cannot return a host scalar."""
    return value._read(len) if type(value) is ContainerProxy else len(value)


def close(proxy: ContainerProxy) -> None:
    """Detach a proxy from its listener, once the call is over."""
    proxy._listener = None


def unless_closed(value: Any) -> Any:
    """Unwrap a proxy whose call is over; return other values unchanged."""
    return value._real if type(value) is ContainerProxy and value._listener is None else value

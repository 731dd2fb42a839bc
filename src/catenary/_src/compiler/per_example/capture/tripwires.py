"""Refusing a loss that reads private data other than through its arguments.

Discovery finds everything that a loss *could* read, which often includes the data set. So while the
loss runs, each private value is replaced by a *tripwire*, an object that raises when used. Only a
loss that really touches private data is refused.
"""

import collections
import contextlib
import functools
import gc
import inspect
import itertools
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

from catenary._src.autograd.variable import Variable
from catenary._src.base.object_graph import walk
from catenary._src.compiler.capture.discovery import places
from catenary._src.compiler.capture.discovery.discovery import is_number
from catenary._src.compiler.capture.discovery.slots import Kind, Layout, Slot
from catenary._src.compiler.capture.effects import substitution
from catenary._src.compiler.capture.effects.bindings import Bindings

#: A predicate on a place and its value: whether the value holds data of other examples.
IsPrivate = Callable[[Hashable, Any], bool]

#: The most objects to search inside one object of another library.
_SEARCHED = 512
_CODE = (type, types.ModuleType, types.FunctionType, types.FrameType)
_CACHE = type(functools.cache(len))
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor".split()
_SPECIAL_METHODS = [
    *"len iter next reversed contains getitem setitem delitem call bool index int float".split(),
    *"neg pos abs invert lt le eq ne gt ge array array_ufunc array_function".split(),
    *(side + name for name in _OPERATORS for side in ("", "r")),
]


class PrivateDataRead(ValueError):
    """Raised when a loss reads the batch or the data set. `name` and `places` say where."""

    def __init__(self, name: str, places: set[Hashable]) -> None:
        super().__init__(
            f"the loss reads {name}, which holds the batch or the data set, or was made from it. "
            "One example could then move every example's gradient, and clipping would bound "
            "nothing. Let the loss take all that is private from its one example, as in "
            "update(lambda x, t: ..., x, t), and give public data an array of its own."
        )
        self.name, self.places = name, places

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args  # places mean nothing in another process


class PrivateValue:
    """A tripwire: any use raises, except reading `dtype`, `ndim` or the shape of one example."""

    def __init__(self, trip: Callable[[], NoReturn], value: Any = None) -> None:
        object.__setattr__(self, "state", (trip, value))

    def __getattribute__(self, name: str) -> Any:
        trip, value = object.__getattribute__(self, "state")
        if name not in ("dtype", "ndim", "shape") or not hasattr(value, name):
            trip()
        return (PrivateValue(trip), *value.shape[1:]) if name == "shape" else getattr(value, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _touch(self)


class PrivateDataset(PrivateValue):
    """A tripwire for a data set, which allows the data attributes that `is_public` accepts."""

    def __init__(
        self, trip: Callable[[], NoReturn], value: Any, is_public: Callable[[str, Any], bool]
    ) -> None:
        super().__init__(trip, value)
        object.__setattr__(self, "is_public", is_public)

    def __getattribute__(self, name: str) -> Any:
        trip, dataset = object.__getattribute__(self, "state")
        if name in ("dtype", "ndim", "shape") or name.startswith("__"):
            return PrivateValue.__getattribute__(self, name)
        found = inspect.getattr_static(dataset, name, None)
        if type(found) is property and found.fget is not None:
            found = found.fget(self)
        else:
            found = getattr(dataset, name)
        if issubclass(type(found), PrivateValue):
            return found
        if callable(found) or not object.__getattribute__(self, "is_public")(name, found):
            trip()
        return found


def _touch(wire: PrivateValue, *args: Any, **kwargs: Any) -> None:
    object.__getattribute__(wire, "state")[0]()


for _name in _SPECIAL_METHODS:  # Python looks these up on the class
    setattr(PrivateValue, f"__{_name}__", _touch)


def may_hold_data(slot: Slot, value: Any) -> bool:
    """Whether a slot needs testing: it holds an array, container, data set, number or graph."""
    kind = type(value)
    if issubclass(kind, Variable):  # its array is a slot of its own
        return value.creator_node is not None
    if slot.kind in (Kind.VALUE, Kind.NUMBER):
        return is_number(value)
    return slot.place is not places.NAMESPACE and hasattr(kind, "__getitem__")


class Tripwires:
    """The private values in a layout. `armed` is a context in which touching one is an error."""

    def __init__(self, layout: Layout, values: tuple[Any, ...], is_private: IsPrivate) -> None:
        self._layout, self._values, self._is_private = layout, values, is_private
        self._error: PrivateDataRead | None = None
        #: The slots of each private value, by the number of the first slot that holds it.
        self._private: dict[int, list[Slot]] = collections.defaultdict(list)
        for slot, value in zip(layout, values, strict=True):
            is_data = may_hold_data(slot, value) and is_private(slot.path, value)
            if is_data or self._hides_data(slot, is_private):
                # A Variable accepts only real arrays, so replace the whole Variable.
                whole = (slot.place is places.VARIABLE_ARRAY and slot.parent) or slot
                first = whole.expected if whole.kind is Kind.ALIAS else whole.number
                self._private[first].append(slot)
                if whole is not slot and slot.kind is not Kind.ALIAS:
                    self._private[slot.number].append(slot)  # for the array's other names

    def __bool__(self) -> bool:
        return bool(self._private)

    def _hides_data(self, slot: Slot, is_private: IsPrivate) -> bool:
        """Whether `slot` holds an object that is opaque to discovery and contains private data."""
        value = self._values[slot.number]
        if not (slot.is_foreign or type(value) is _CACHE):
            return False
        own = (self._values[other.number] for other in self._layout if other.holder is slot)
        skipped = {id(x): x for x in own if x is not getattr(value, "__dict__", None)}
        parts = itertools.islice(walk(_data_in(value), _data_in, skipped), _SEARCHED)
        return any(is_private((slot.path, n), x) for n, x in enumerate(parts) if not is_number(x))

    @contextlib.contextmanager
    def armed(self) -> Iterator[None]:
        if not self._private:
            yield
            return
        bindings = Bindings(self._layout, self._values)
        installed = None
        try:
            self._install()
            installed = list(bindings.changes())
            yield
        except Exception:
            if self._error is None:
                raise
        finally:
            bindings.restore(installed)
        if self._error is not None:  # even if the loss, or NumPy, has swallowed the error
            raise self._error

    def _install(self) -> None:
        held = list(self._values)
        for number, slots in self._private.items():
            held[number] = self._wire(slots, held[number])
        layout = [slot for slot in self._layout if slot.place is not places.VARIABLE_ARRAY]
        for slot in substitution.install(layout, self._values, held):
            self._trip([slot])  # the value cannot be replaced, as in a bound method

    def _wire(self, slots: list[Slot], value: Any) -> PrivateValue:
        def is_public(name: str, found: Any) -> bool:
            return type(found) is int or not self._is_private((slots[0].path, name), found)

        trip = functools.partial(self._trip, slots)
        # Discovery looked inside such a data set, so its private values have tripwires of their
        # own.
        is_entered = not any(slot.is_foreign for slot in slots) and hasattr(value, "__dict__")
        is_data = isinstance(value, Variable | list | tuple | dict) or hasattr(value, "__array__")
        if is_entered and not is_data and hasattr(type(value), "__getitem__"):
            return PrivateDataset(trip, value, is_public)
        return PrivateValue(trip, value)

    def _trip(self, slots: list[Slot]) -> NoReturn:
        name = " or ".join(dict.fromkeys(slot.name for slot in slots[:3]))
        self._error = self._error or PrivateDataRead(name, {slot.path for slot in slots})
        raise self._error


def _data_in(value: object) -> list[Any]:
    return [x for x in gc.get_referents(value) if not issubclass(type(x), _CODE)]

"""A cheaper discovery for eager calls, which finds only the state that an undo must restore."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy

from catenary._src.base import gpu
from catenary._src.compiler.capture.discovery.discovery import Discovery
from catenary._src.compiler.capture.discovery.proxy import ContainerProxy
from catenary._src.compiler.capture.discovery.slots import ContainerUse, Kind, Slot
from catenary._src.compiler.trace.host import HostScalar
from catenary._src.compiler.trace.tracer import Tracer
from catenary._src.nn.initializers.fixed import Constant

#: Types that the walk does not enter. No call writes to a constant initializer's weights, and
#: `nested.py` backs up a trace's stand-ins separately.
_OPAQUE = (Constant, HostScalar, Tracer, ContainerProxy)


class StateWalk(Discovery):
    """A discovery that leaves out what only a trace needs."""

    def classify(self, slot: Slot) -> None:
        if (kind := type(self.values[slot.number])) in _OPAQUE:
            slot.kind, slot.expected = Kind.OBJECT, kind
        else:
            super().classify(slot)

    def classify_mutable(self, slot: Slot, value: Any, kind: type) -> None:
        if issubclass(kind, numpy.ndarray) or gpu.is_gpu_array(value):
            slot.kind, slot.expected = Kind.ARRAY, (kind, value.shape, value.dtype)
        else:
            super().classify_mutable(slot, value, kind)

    def add_foreign_state(self) -> None:
        """Skip other libraries' objects, since their state cannot be restored."""


class CallWalk(StateWalk):
    """Finds the state of an eager call, with long containers left closed where that is cheaper.

    Args:
        call: The tuple `(function, args, kwargs)`.
        lengths: The first length seen for each long container by its path, or None for one whose
            length has changed since. The walk updates this dict.
    """

    def __init__(self, call: tuple[Any, ...], lengths: dict[Hashable, int | None]) -> None:
        self._lengths = lengths
        super().__init__(call, (), is_lazy=True)

    def add_queries(self) -> None:
        """Add none: an eager call saves each item as it reads it."""

    def may_stay_closed(self, slot: Slot) -> bool:
        """Keep a container closed if its use allows, or if its length changes between calls."""
        length = len(self.values[slot.number])
        if self._lengths.setdefault(slot.path, length) != length:
            self._lengths[slot.path] = None
        return ContainerUse.ANY not in slot.access or self._lengths[slot.path] is None


class ItemWalk(StateWalk):
    """Finds the state in some items of a closed container, during the call that reads them."""

    def __init__(self, items: list[Any], hints: Collection[Any]) -> None:
        super().__init__((len, (items,), {}), hints)

    def unwrap(self, value: Any) -> Any:
        """Keep proxies, which save their own containers."""
        return value

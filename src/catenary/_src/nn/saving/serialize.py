"""Saving and loading links, with the same keys as in Chainer's files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array, Shape, is_array
from catenary._src.base.devices import overwrite
from catenary._src.base.modes import modes, using_modes
from catenary._src.io.protocol import transaction
from catenary._src.io.protocol.base import (
    AbstractSerializer,
    Deserializer,
    Owner,
    Serializer,
    file_view,
)
from catenary._src.io.protocol.casting import LossyCastError, cast_array
from catenary._src.nn.parameter import Parameter, adopt_array
from catenary._src.nn.saving.tied_loading import TiedValues
from catenary._src.nn.unregistered import refuse_unregistered

if TYPE_CHECKING:
    from catenary._src.nn.link import Link


def serialize_link(link: Link, serializer: AbstractSerializer) -> None:
    """Save or load a link's parameters, its persistent values and its children."""
    if not isinstance(serializer, Serializer) or modes.is_saving_child:
        _serialize_link(link, serializer)
        return
    if not _overrides_serialize(link):
        refuse_unregistered(link, is_exempt=_overrides_serialize)
    with using_modes(is_saving_child=True):
        _serialize_link(link, serializer)


def _serialize_link(link: Link, serializer: AbstractSerializer) -> None:
    names = [*sorted(link._params), *sorted(link._persistent)]
    if isinstance(serializer, Deserializer) and transaction.is_active():
        file_view(serializer).claim(Owner.LINK)
        tied = transaction.commit_check(TiedValues)
        tied.enter(link)
        for name in names:
            tied.load(link, name, serializer, _serialize_value)
    elif isinstance(serializer, Deserializer) and not _overrides_serialize(link):
        serializer.load(link)  # so a direct `link.serialize(...)` call gets every load check
        return
    else:
        for name in names:
            _serialize_value(link, name, serializer)
    for name, child in link._saved_children(serializer, _has_values):
        child.serialize(serializer[name])


def saved_parameters(link: Link, serializer: AbstractSerializer) -> Iterator[tuple[str, Parameter]]:
    """Yield each parameter with its path in the file. A tied parameter appears once per path."""
    for name in sorted(link._params):
        yield name, getattr(link, name)
    for name, child in link._saved_children(serializer, _has_parameters):
        if _has_parameters(child):
            for path, parameter in saved_parameters(child, serializer[name]):
                yield f"{name}/{path}", parameter


def _has_parameters(link: Link) -> bool:
    return bool(link._params) or any(map(_has_parameters, link.children()))


def _has_values(link: Link) -> bool:
    return bool(link._params or link._persistent) or any(map(_has_values, link.children()))


def _overrides_serialize(link: Link) -> bool:
    """Whether a subclass overrides `serialize`, and so may read more keys afterwards."""
    return sum("serialize" in vars(kind) for kind in (link, *type(link).__mro__)) > 1


def _serialize_value(link: Link, name: str, serializer: Any) -> None:
    """Save or load one value. A user-defined loader may fill the array or return a new one."""
    value = getattr(link, name)
    if name not in link._params:
        if (stored := serializer(name, value)) is not value:
            if value is None and isinstance(stored, numpy.ndarray):
                stored = _cast_to(stored, *link._lazy_persistent(name, stored), name, serializer)
            setattr(link, name, link.device.send(stored) if is_array(stored) else stored)
        return
    stored = serializer(name, value.array)
    if stored is None or stored is value.array or isinstance(serializer, Serializer):
        return
    stored = numpy.asarray(gpu.to_host(stored))
    if value.array is None:
        # The initializer is not run, so that loading draws no random numbers.
        shape = link._lazy_shape(name, stored.shape)
        adopt_array(value, _cast_to(stored, shape, value.dtype, name, serializer).copy())
    else:
        array = _cast_to(stored, value.shape, value.dtype, name, serializer)
        transaction.before_writing(value.array)
        overwrite(value.array, array)


def _cast_to(
    stored: Array, shape: Shape, dtype: numpy.dtype[Any], name: str, serializer: Any
) -> Array:
    """Check that `stored` has `shape`, and cast it to `dtype`. An error names the file's key."""
    try:
        if stored.shape != shape:
            raise LossyCastError(f"has shape {stored.shape}, but its target has {shape}")
        return cast_array(stored, dtype)
    except LossyCastError as problem:
        raise file_view(serializer).error(name, str(problem)) from None

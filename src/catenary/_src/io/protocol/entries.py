"""Helpers for `serialize` methods: optional entries, nested objects and JSON values."""

import contextlib
import json
from typing import Any

from catenary._src.io.protocol.base import AbstractSerializer, Deserializer


def optional(serializer: AbstractSerializer, key: str, value: Any) -> Any:
    """`serializer(key, value)`, or `value` if the file has no such key."""
    try:
        return serializer(key, value)
    except KeyError:
        return value


def is_loading(serializer: Any) -> bool:
    """Whether `serializer` loads values, as opposed to saving them."""
    return isinstance(serializer, Deserializer)


def optional_float(serializer: Any, key: str, value: float | None) -> float | None:
    """Save or load a number that may be None. A file without the key gives None."""
    stored = optional(serializer, key, None if is_loading(serializer) else value)
    return None if stored is None else float(stored)


def serialize_child(serializer: Any, key: str, child: Any) -> None:
    """Save or load `child` under `key`, if `child` has a `serialize` method."""
    if hasattr(child, "serialize"):
        child.serialize(serializer[key])


def optional_child(serializer: Any, key: str, child: Any) -> None:
    """Like `serialize_child`, but allow missing keys, for state that Chainer's files lack."""
    with contextlib.suppress(KeyError):
        serialize_child(serializer, key, child)


def as_json(serializer: Any, key: str, value: Any) -> Any:
    """Save `value` as JSON text, or load it."""
    return json.loads(serializer(key, json.dumps(value)))


def optional_json(serializer: Any, key: str) -> Any:
    """Load what `as_json` saved, or None if the file has no such key."""
    return json.loads(optional(serializer, key, "null"))

"""Saving to, and loading from, NumPy's npz format."""

import contextlib
import copy
import functools
import operator
import re
import zipfile
from collections.abc import Mapping
from typing import IO, Any, Self

import numpy

from catenary._src.base.arrays import Array
from catenary._src.io.formats.archive import (
    CORRUPTION_ERRORS,
    NONE_DTYPE,
    ArchiveReader,
    MappingReader,
    write_archive,
)
from catenary._src.io.formats.deserializer import FileDeserializer, Patterns
from catenary._src.io.formats.values import save_into, to_array
from catenary._src.io.protocol.base import BY_POSITION, LAYERS_KEY, Serializer, link_key_format
from catenary._src.io.protocol.files import Path, atomic_write, opened_for_reading

_BOTH_WAYS, _PAIR = "\0{number}:{position}\0", re.compile(r"\0(\d+):(\d+)\0")


class DictionarySerializer(Serializer):
    """Copies an object's values into a flat dict of arrays, like PyTorch's `state_dict`.

    Args:
        target: The dict to fill. The default is a new dict.
        path: A prefix for every key, such as 'model/'.

    Attributes:
        target: The dict of arrays, by key. `NpzDeserializer` can load from it.

    Example:
        >>> serializer = DictionarySerializer()
        >>> serializer.save(ct.Chain(out=L.Linear(3, 2)))
        >>> sorted(serializer.target)
        ['out/W', 'out/b']
    """

    def __init__(self, target: dict[str, Array] | None = None, path: str = "") -> None:
        self.target = {} if target is None else target
        self.path = path

    def __getitem__(self, key: str) -> Self:
        child = copy.copy(self)
        child.path = f"{self.path}{key.strip('/')}/"
        return child

    def __call__(self, key: str, value: Any) -> Any:
        key = self.path + key.lstrip("/")
        name = _PAIR.sub(r"\1", key)
        self.target[key] = numpy.zeros(0, NONE_DTYPE) if value is None else to_array(name, value)
        return value


class NpzDeserializer(FileDeserializer):
    """Loads an object from an open npz file or from a dict of arrays.

    Args:
        npz: The result of `numpy.load` for an npz file, or a dict of arrays by key.
        path: The prefix of the object's keys, such as 'predictor/'.
        strict: Require the arrays and the object to match, as in `load_npz`.
        ignore_names: Keys to skip, as in `load_npz`.

    Example:
        >>> layer = L.Linear(2, 1, nobias=True)
        >>> NpzDeserializer({"W": numpy.array([[1.0, 2.0]])}).load(layer)
        >>> layer.W
        variable W([[1., 2.]])
    """

    def __init__(
        self,
        npz: Any,
        path: str = "",
        strict: bool = True,
        ignore_names: Patterns = None,
    ) -> None:
        if isinstance(npz, numpy.lib.npyio.NpzFile) and npz.zip is None:
            raise ValueError("the npz file is closed")
        archive = getattr(npz, "zip", npz)
        is_zip = isinstance(archive, zipfile.ZipFile)
        reader = ArchiveReader(archive) if is_zip else MappingReader(npz)
        super().__init__(reader, path, strict, ignore_names)
        self.npz = npz


def save_npz(file: Path | IO[bytes], obj: Any, compression: bool = True) -> None:
    """Save a link, an optimizer, a trainer or anything else that has a `serialize` method.

    An existing file is replaced atomically, so a failed save leaves it intact.

    Args:
        file: A path, or an open binary file. No suffix is added to a path.
        obj: The object to save. It may also be a dict of arrays, such as the `target` of a
            `DictionarySerializer`.
        compression: Compress the arrays with deflate.

    Example:
        >>> import io
        >>> file, layer = io.BytesIO(), L.Linear(None, 1)
        >>> save_npz(file, L.Linear(2, 1, initialW=3.0))
        >>> load_npz(file, layer)
        >>> layer.W
        variable W([[3., 3.]])
    """
    save_into(serializer := DictionarySerializer(), obj)
    with atomic_write(file) as stream:
        write_archive(stream, serializer.target, compression)


def load_npz(
    file: Path | IO[bytes],
    obj: Any,
    path: str = "",
    strict: bool = True,
    ignore_names: Patterns = None,
) -> None:
    """Load a file from `save_npz` into `obj`, in place. If loading fails, `obj` is left unchanged.

    Args:
        file: A path, or an open binary file.
        obj: The object to load into: anything that has a `serialize` method.
        path: The prefix of `obj`'s keys in the file, such as 'predictor/', to load only one part of
            the file. The default is the whole file.
        strict: If true, a key that the file lacks is an error, and so is a parameter in the file
            that its link lacks; a whole link that the model lacks gives a warning. If false, the
            matching keys are loaded and the other values are left unchanged.
        ignore_names: Keys to skip, each given in full: a string, a function from a key to a bool,
            or a list of strings and functions.

    Raises:
        KeyError: The file lacks a key or, with `strict=False`, lacks every key.
        ValueError: A value does not fit its target or has no target, two values for a tied weight
            differ, the file is damaged, or its arrays exceed `config.max_load_bytes`.
    """
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(opened_for_reading(file))
        try:
            archive = stack.enter_context(zipfile.ZipFile(file))
        except CORRUPTION_ERRORS as error:
            name = getattr(file, "name", "the file")
            raise ValueError(f"{name} is truncated, damaged or not an npz file ({error})") from None
        NpzDeserializer(archive, path, strict, ignore_names).load(obj)


class SavedArrays(dict[str, Any]):
    """A copy of an object's state as a dict of arrays, which any format can save later."""

    #: Each key in the form that numbers a Sequential's links by position, as safetensors does.
    _by_position: Mapping[str, str] = {}

    @classmethod
    def of(cls, obj: Any) -> Self:
        serializer = DictionarySerializer()
        serializer._numbering = _BOTH_WAYS
        serializer.save(obj)
        arrays = cls({_PAIR.sub(r"\1", key): array for key, array in serializer.target.items()})
        arrays._by_position = {
            _PAIR.sub(r"\1", key): _PAIR.sub(r"\2", key) for key in serializer.target
        }
        return arrays

    def serialize(self, serializer: Any) -> None:
        keys = self._by_position if link_key_format(serializer) == BY_POSITION else {}
        for key, array in self.items():
            *parents, name = keys.get(key, key).split("/")
            # The layer table is needed only with Chainer's numbering.
            if keys and name == LAYERS_KEY:
                continue
            group = functools.reduce(operator.getitem, parents, serializer)
            group(name, None if array.dtype == NONE_DTYPE else array)

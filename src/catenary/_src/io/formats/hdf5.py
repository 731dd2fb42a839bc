"""Saving to, and loading from, HDF5: a group per part of an object, and a dataset per value."""

import contextlib
import copy
import functools
import io
import math
import os
from collections.abc import Iterator
from typing import IO, Any, Self

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.config import config
from catenary._src.base.optional import require
from catenary._src.io.formats.deserializer import FileDeserializer, Patterns
from catenary._src.io.formats.values import (
    DEFLATE_RATIO,
    MALFORMED_DATA_ERRORS,
    ArrayHeader,
    Reader,
    save_into,
    to_array,
)
from catenary._src.io.protocol.base import Serializer
from catenary._src.io.protocol.files import Path, atomic_write

_COMPRESSORS = {1, 4, 32000}  # the filters gzip, szip and lzf
_OTHER_FILTERS = {2, 3}  # shuffle and fletcher32; any other would make HDF5 load a plug-in


def _h5py() -> Any:
    return require("h5py", "hdf5")


class HDF5Serializer(Serializer):
    """Saves an object into a group of an open HDF5 file.

    Args:
        group: The `h5py.Group` or `h5py.File` to write to.
        compression: A gzip level from 0 to 9, 'lzf', or None for no compression.
    """

    def __init__(self, group: Any, compression: int | str | None = 4) -> None:
        self.group, self.compression = group, compression

    def __getitem__(self, key: str) -> Self:
        child = copy.copy(self)
        child.group = self.group.require_group(key.strip("/") or ".")
        return child

    def __call__(self, key: str, value: Any) -> Any:
        key = key.lstrip("/")
        if key in self.group:
            del self.group[key]
        if value is None:
            self.group.create_dataset(key, data=_h5py().Empty("f"))
            return None
        array = to_array(f"{self.group.name}/{key}".lstrip("/"), value)
        if array.dtype.kind == "U":
            array = numpy.asarray(numpy.strings.encode(array, "utf-8"))
            array = array.astype(_h5py().string_dtype("utf-8", max(array.itemsize, 1)))
        compression = self.compression if array.size > 1 else None
        self.group.create_dataset(key, data=array, compression=compression)
        return value


class HDF5Deserializer(FileDeserializer):
    """Loads an object from a group of an open HDF5 file.

    Args:
        group: The `h5py.Group` or `h5py.File` to read from.
        strict: Require the group and the object to match, as in `load_npz`.
        ignore_names: Keys to skip, as in `load_npz`.
    """

    _reader: "_GroupReader"

    def __init__(self, group: Any, strict: bool = True, *, ignore_names: Patterns = None) -> None:
        super().__init__(_GroupReader(group), "", strict, ignore_names)
        self.group = group

    def __getitem__(self, key: str) -> Self:
        child = super().__getitem__(key)
        child.group = self._reader.follow(child.path)
        return child


class _GroupReader(Reader):
    """Finds arrays in an HDF5 group, and never follows a link or reads from another file."""

    def __init__(self, group: Any) -> None:
        super().__init__(group.file.filename)
        self._group = group
        self._size = group.file.id.get_filesize()
        self._latest: tuple[str | None, Any] = None, None  # each key is looked up several times

    @contextlib.contextmanager
    def _reading(self, key: str) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, *MALFORMED_DATA_ERRORS) as error:
            if self.is_named_in(error):
                raise
            raise self.error(key, f"is truncated or damaged ({error})") from None

    def names(self) -> list[str]:
        return self._names

    @functools.cached_property
    def _names(self) -> list[str]:
        """The names of all datasets. `h5o.visit` follows no soft link, external link or cycle."""
        names, h5o = [], _h5py().h5o

        def note(name: bytes, info: Any) -> None:
            if info.type == h5o.TYPE_DATASET:
                names.append(name.decode(errors="replace"))

        with self._reading("/"):
            h5o.visit(self._group.id, note, info=True)
        return names

    def has_name(self, name: str) -> bool:
        return self.follow(name) is not None

    def find_name(self, name: str) -> ArrayHeader | None:
        return self._describe(name, self.follow(name))

    def follow(self, path: str) -> Any:
        """The group or dataset at `path`, or None."""
        if self._latest[0] != path:
            self._latest = path, self._follow(path)
        return self._latest[1]

    def _follow(self, path: str) -> Any:
        h5py, node = _h5py(), self._group
        with self._reading(path):
            for name in filter(None, path.split("/")):
                link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
                if link is None:
                    return None
                if not isinstance(link, h5py.HardLink):
                    raise self.error(path, "is behind a soft or external link: none is followed")
                node = node[name]
        return node

    def _describe(self, key: str, dataset: Any) -> ArrayHeader | None:
        """Validate a dataset and return its header, or None if the saved value was None."""
        if not isinstance(dataset, _h5py().Dataset):
            raise self.error(key, "is a group, where an array was expected")
        with self._reading(key):
            if dataset.shape is None:
                return None
            if dataset.dtype.kind not in "biufcS":
                raise self.error(key, f"holds {dataset.dtype}, not numbers or fixed-length text")
            self._check_storage(key, dataset)
        text = _h5py().check_string_dtype(dataset.dtype)
        is_unicode = text is not None and text.encoding == "utf-8"
        dtype = numpy.dtype(f"U{text.length}") if is_unicode else dataset.dtype
        return ArrayHeader(
            dataset.shape, dtype, functools.partial(self._read, key, dataset, is_unicode)
        )

    def _check_storage(self, key: str, dataset: Any) -> None:
        properties = dataset.id.get_create_plist()
        if properties.get_external_count() or dataset.is_virtual:
            raise self.error(key, "keeps its data in other files, which are never read")
        filters = [properties.get_filter(i)[0] for i in range(properties.get_nfilters())]
        compressors = [code for code in filters if code not in _OTHER_FILTERS]
        if len(compressors) > 1 or not _COMPRESSORS.issuperset(compressors):
            raise self.error(key, f"uses the filters {filters}: only gzip, szip or lzf is read")
        held = min(dataset.id.get_storage_size(), self._size)
        held *= DEFLATE_RATIO if compressors else 1
        size = math.prod(dataset.shape) * dataset.dtype.itemsize
        chunk = math.prod(dataset.chunks or (0,)) * dataset.dtype.itemsize if size else 0
        if max(size, chunk) > held:
            claim = f"shape {dataset.shape} of {dataset.dtype}, or {max(size, chunk):,} bytes"
            raise self.error(key, f"is damaged: it claims {claim}, but can hold {held:,}")
        if chunk > max(size, config.max_load_bytes):  # a chunk is read whole
            raise self.error(key, f"has chunks of {chunk:,} bytes, above config.max_load_bytes")

    def _read(self, key: str, dataset: Any, is_unicode: bool) -> Array:
        with self._reading(key):
            # Start from zeros: HDF5 may leave the buffer untouched where a chunk was never written.
            array = numpy.zeros(dataset.shape, dataset.dtype)
            if array.size:
                dataset.read_direct(array)
            return numpy.asarray(numpy.strings.decode(array, "utf-8")) if is_unicode else array


def save_hdf5(filename: Path | IO[bytes], obj: Any, compression: int | str | None = 4) -> None:
    """Save an object as an HDF5 file, with h5py. An existing file is replaced atomically.

    Args:
        filename: A path, or an open binary file.
        obj: Anything that has a `serialize` method, or a dict of arrays.
        compression: A gzip level from 0 to 9, 'lzf', or None for no compression.
    """
    # Build the file in memory: HDF5 does not recover from a failed write, as on a full disk.
    image = io.BytesIO()
    with _h5py().File(image, "w") as file:
        save_into(HDF5Serializer(file, compression), obj)
    with atomic_write(filename) as stream:
        stream.write(image.getbuffer())


def load_hdf5(
    filename: Path | IO[bytes],
    obj: Any,
    path: str = "",
    strict: bool = True,
    ignore_names: Patterns = None,
) -> None:
    """Load a file from `save_hdf5` into `obj`, in place. If loading fails, `obj` is unchanged.

    The errors are those of `load_npz`. This function needs h5py.

    Args:
        filename: A path, or an open binary file.
        obj: The object to load into: anything that has a `serialize` method.
        path: The prefix of `obj`'s keys in the file, such as 'predictor/'.
        strict: Require the file and `obj` to match, as in `load_npz`.
        ignore_names: Keys to skip, as in `load_npz`.
    """
    try:
        file = _h5py().File(filename, "r")
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None):
            raise
        name = os.fspath(filename) if isinstance(filename, str | os.PathLike) else "the file"
        raise ValueError(f"{name} is truncated, damaged or not an HDF5 file ({error})") from None
    with file:
        FileDeserializer(_GroupReader(file), path, strict, ignore_names).load(obj)

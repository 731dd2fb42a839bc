"""Saving to, and loading from, the safetensors format."""

import contextlib
import functools
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from typing import IO, Any, TypeAlias

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.optional import require
from catenary._src.io.formats.archive import NONE_DTYPE, MappingReader
from catenary._src.io.formats.deserializer import FileDeserializer, Patterns
from catenary._src.io.formats.npz import DictionarySerializer
from catenary._src.io.formats.shards import find_index, read_index
from catenary._src.io.formats.values import (
    MALFORMED_DATA_ERRORS,
    ArgumentError,
    ArrayHeader,
    Reader,
    save_into,
)
from catenary._src.io.protocol.base import BY_POSITION
from catenary._src.io.protocol.files import Path, atomic_write, opened_for_reading

Rename: TypeAlias = Callable[[str], str | None] | Mapping[str, str | None] | None

#: safetensors cannot store text, None or complex128, so such values go in this metadata entry, as
#: JSON.
_EXTRAS = "catenary"
_UNUSED_NUMBER = "987654321"
_DTYPES = {
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "C64": "<c8",
    "BOOL": "?",
}
_PYTORCH_NAMES = {
    **dict.fromkeys(["W", "gamma"], "weight"),
    **dict.fromkeys(["b", "beta"], "bias"),
    "avg_mean": "running_mean",
    "avg_var": "running_var",
    "N": "num_batches_tracked",
}


def pytorch_key(key: str) -> str:
    """Translate a link's key to the name that PyTorch's `state_dict` uses.

    Pass this function as `rename` to `save_safetensors` or `load_safetensors`. Slashes become dots,
    `W` and `gamma` become `weight`, `b` and `beta` become `bias`, and batch normalization's
    statistics get PyTorch's names.

    Args:
        key: A key such as 'encoder/0/W'.

    Returns:
        PyTorch's name for that key.

    Example:
        >>> pytorch_key("encoder/0/W"), pytorch_key("bn/avg_mean")
        ('encoder.0.weight', 'bn.running_mean')
    """
    *links, last = key.split("/")
    return ".".join([*links, _PYTORCH_NAMES.get(last, last)])


def save_safetensors(file: Path | IO[bytes], obj: Any, *, rename: Rename = None) -> None:
    """Save an object as a safetensors file. An existing file is replaced atomically.

    The keys are those of an npz file, except that the link `sequential[i]` is stored under its
    position `i`. A plain dict keeps its keys, so to convert an npz file for PyTorch, load it into
    the model first and save the model. This function needs the package safetensors.

    Args:
        file: A path, or an open binary file.
        obj: Anything that has a `serialize` method, or a dict of arrays.
        rename: Maps each key to its name in the file, or to None to omit the entry. Either a
            function, such as `pytorch_key`, or a dict; keys that the dict lacks are unchanged. By
            default nothing is renamed.

    Example:
        >>> import io
        >>> file, layer = io.BytesIO(), L.Linear(None, 1)
        >>> save_safetensors(file, L.Linear(2, 1, initialW=3.0), rename=pytorch_key)
        >>> load_safetensors(file, layer, rename={"W": "weight", "b": "bias"})
        >>> layer.W
        variable W([[3., 3.]])
    """
    library, renamed = require("safetensors.numpy", "safetensors"), _renaming(rename)
    tensors, extras, sources = {}, {}, {"__metadata__": "the format's own entry"}
    serializer = DictionarySerializer()
    serializer._numbering = BY_POSITION
    save_into(serializer, obj)
    for key, array in serializer.target.items():
        if (name := renamed(key)) is None:
            continue
        if name in sources:
            raise ValueError(f"cannot save {key!r} as {name!r}, which is taken by {sources[name]}")
        sources[name] = repr(key)
        if (dtype := array.dtype.newbyteorder("<")) in map(numpy.dtype, _DTYPES.values()):
            tensors[name] = numpy.asarray(array, dtype, order="C")
        elif array.dtype == NONE_DTYPE or array.dtype.kind in "USc":
            extras[name] = _encoded(array)
        else:
            raise TypeError(f"cannot save {key!r}: safetensors has no dtype {array.dtype}")
    data = library.save(tensors, {_EXTRAS: json.dumps(extras)} if extras else None)
    with atomic_write(file) as stream:
        stream.write(data)


def load_safetensors(
    file: Path | IO[bytes],
    obj: Any,
    path: str = "",
    strict: bool = True,
    ignore_names: Patterns = None,
    *,
    rename: Rename = None,
) -> None:
    """Load a safetensors file into `obj`, in place. If loading fails, `obj` is left unchanged.

    bfloat16 tensors are read as float32. The errors are those of `load_npz`.

    Args:
        file: A path, or an open binary file. For a sharded checkpoint, the index, such as
            `model.safetensors.index.json`, or the folder that holds the index.
        obj: The object to load into: anything that has a `serialize` method.
        path: The prefix of `obj`'s keys, before renaming, such as 'predictor/'.
        strict: Require the file and `obj` to match, as in `load_npz`.
        ignore_names: Keys to skip, as in `load_npz`, before renaming. An entry that the model lacks
            may also be given by its name in the file.
        rename: Maps each of `obj`'s keys to its name in the file, as in `save_safetensors`.
    """
    with contextlib.ExitStack() as stack:
        reader = _open(file, rename, stack)
        deserializer = FileDeserializer(reader, path, strict, ignore_names)
        deserializer._numbering = BY_POSITION
        deserializer.load(obj)


def _open(file: Path | IO[bytes], rename: Rename, stack: contextlib.ExitStack) -> "_Reader":
    """Open one file, or all the shards of an index. The files close when `stack` does."""
    location = file if isinstance(file, str | bytes | os.PathLike) else getattr(file, "name", None)
    is_path = isinstance(location, str | bytes | os.PathLike)
    if is_path and (index_path := find_index(os.fsdecode(location))):  # type: ignore[arg-type]
        index = read_index(index_path)
        shards = {path: _File(path, path, stack) for path in dict.fromkeys(index.shards.values())}
        tensors = {name: shards[path] for name, path in index.shards.items()}
        for name, shard in tensors.items():
            if name not in shard.tensors:
                raise ValueError(f"{index_path} puts {name!r} in {shard.name}, which lacks it")
        return _Reader(index_path, tensors, list(shards.values()), index.metadata, rename)
    stream = stack.enter_context(opened_for_reading(file))
    name = path = getattr(stream, "name", "the file")
    if stream is file or not os.path.isfile(name):  # safe_open accepts only paths
        path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "copy")
        if stream.seekable():  # as for npz, an open file need not be rewound
            stream.seek(0)
        with open(path, "wb") as copy:
            shutil.copyfileobj(stream, copy, 2**16)
    single = _File(str(name), path, stack)
    return _Reader(name, dict.fromkeys(sorted(single.tensors), single), [single], {}, rename)


def _renaming(rename: Rename) -> Callable[[str], str | None]:
    if rename is not None and not callable(rename) and not isinstance(rename, Mapping):
        raise TypeError(f"rename must be a function or a dict, not {type(rename).__name__}")

    @functools.cache
    def renamed(key: str) -> str | None:
        name = rename(key) if callable(rename) else (rename or {}).get(key, key)
        if not isinstance(name, str | None):
            fault = f"gives {name!r} for {key!r}"
            raise ArgumentError(f"rename must give a string or None, but {fault}")
        return name

    return renamed


def _encoded(array: Array) -> Any:
    """Encode for JSON a value that safetensors has no dtype for."""
    if array.dtype == NONE_DTYPE:
        return None
    if array.dtype.kind == "U":
        return array.tolist()
    return {"dtype": array.dtype.str, "shape": array.shape, "hex": array.tobytes().hex()}


def _decoded(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return None if entry is None else numpy.array(entry, str)
    return numpy.frombuffer(bytes.fromhex(entry["hex"]), entry["dtype"]).reshape(entry["shape"])


class _File:
    """One open safetensors file, which closes when `stack` does."""

    def __init__(self, name: str, path: str, stack: contextlib.ExitStack) -> None:
        library = require("safetensors", "safetensors")
        self.name, self._path = name, path
        try:
            self._file = stack.enter_context(library.safe_open(path, "numpy"))
            self.metadata: dict[str, str] = self._file.metadata() or {}
            extras = dict(json.loads(self.metadata.get(_EXTRAS, "{}")))
            self.extras = {key: _decoded(entry) for key, entry in extras.items()}
        except (library.SafetensorError, *MALFORMED_DATA_ERRORS) as error:
            problem = f"{name} is truncated, damaged or not a safetensors file ({error})"
            raise ValueError(problem) from None
        self.tensors = set(self._file.keys())

    def find(self, name: str) -> ArrayHeader:
        tensor = self._file.get_slice(name)
        kind, shape = tensor.get_dtype(), tuple(tensor.get_shape())
        del tensor  # in a traceback it would keep the file mapped, which Windows cannot delete
        if kind == "BF16":
            return ArrayHeader(
                shape, numpy.dtype("f4"), lambda: self._read_bf16(name).reshape(shape)
            )
        if kind not in _DTYPES:
            raise ValueError(f"{self.name}: {name!r} has the dtype {kind}, which NumPy lacks")
        return ArrayHeader(shape, numpy.dtype(_DTYPES[kind]), lambda: self._file.get_tensor(name))

    def _read_bf16(self, name: str) -> Array:
        """Read bfloat16, which NumPy lacks, as float32: a bfloat16 is a float32's top 16 bits."""
        data_start, header = self._header
        start, stop = header[name]["data_offsets"]
        halves = numpy.fromfile(self._path, "<u2", (stop - start) // 2, offset=data_start + start)
        return (halves.astype("u4") << 16).view("f4")

    @functools.cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        """The offset of the data, and the tensor table, which `safe_open` has validated."""
        with open(self._path, "rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            return 8 + length, json.loads(stream.read(length))


class _Reader(Reader):
    """Finds arrays by their renamed keys, in one safetensors file or in several shards.

    Args:
        name: The name of the file or of the index, for error messages.
        tensors: The file that holds each tensor, by tensor name.
        files: All the files.
        metadata: The index's metadata; empty for a single file.
        rename: As in `save_safetensors`.
    """

    def __init__(
        self,
        name: object,
        tensors: dict[str, _File],
        files: list[_File],
        metadata: Mapping[str, Any],
        rename: Rename,
    ) -> None:
        super().__init__(name)
        self._tensors, self._rename, self._renamed = tensors, rename, _renaming(rename)
        self._extras = MappingReader({k: x for file in files for k, x in file.extras.items()})
        # Writers that store a tied tensor only once map each dropped name to the kept name in the
        # metadata.
        self._aliases = {
            dropped: kept
            for entries in (*(file.metadata for file in files), metadata)
            for dropped, kept in entries.items()
            if isinstance(kept, str) and kept in tensors and dropped not in tensors
        }
        self.separators = "/" if rename is None else "/."

    def names(self) -> list[str]:
        return [*self._tensors, *self._extras.names()]

    def has_name(self, name: str) -> bool:
        return name in self._tensors or self._extras.has_name(name)

    def find_name(self, name: str) -> ArrayHeader | None:
        file = self._tensors.get(name)
        return self._extras.find_name(name) if file is None else file.find(name)

    def name_of(self, key: str) -> str | None:
        name = self._renamed(key)
        return None if name is None else self._aliases.get(name, name)

    def keys_for(self, name: str) -> list[str]:
        if isinstance(self._rename, Mapping):
            return [key for key, new in self._rename.items() if new == name]
        if self._rename is not pytorch_key:
            return []
        *links, last = name.split(".")
        ours = [key for key, theirs in _PYTORCH_NAMES.items() if theirs == last]
        return ["/".join([*links, key]) for key in ours or [last]]

    def folder_of(self, path: str) -> str | None:
        if self._rename is None:
            return path
        return path.replace("/", ".") if self._rename is pytorch_key else None

    def subfolders(self, path: str, expected: list[str]) -> list[str]:
        if not callable(self._rename) or self._rename is pytorch_key:
            return super().subfolders(path, expected)
        # Probe the user's function with a dummy layer number. If the function preserves layer
        # numbers, as adding a prefix does, the numbers in the file can be matched in order.
        folder = self._folder_before(path, _UNUSED_NUMBER)
        found = self.inside(folder, are_folders=True)
        numbers = filter(str.isdecimal, [*found, *expected])
        return found if all(self._folder_before(path, n) == folder for n in numbers) else []

    def _folder_before(self, path: str, number: str) -> str | None:
        """Rename a key under `path/number`, and return the folder above `number` there, or None."""
        try:
            above = self.folders_above(self._renamed(f"{path}{number}/W") or "")
        except Exception:  # `rename` may reject keys that are not the model's own
            return None
        return above[-2] if len(above) > 1 and above[-1][len(above[-2]) : -1] == number else None

    def _listed_names(self) -> list[str]:
        return [*self.names(), *self._aliases]

    def missing(self, key: str) -> KeyError:
        known = ", ".join(map(repr, itertools.islice(self._tensors, 3)))
        return KeyError(f"{self.name} has no {self.name_of(key)!r}. Its first keys are [{known}]")

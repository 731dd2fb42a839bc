"""Reading and writing the arrays of an npz file, without pickle and with every header checked."""

import contextlib
import functools
import io
import pickletools
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy
from numpy.lib import format as npy

from catenary._src.base import gpu
from catenary._src.base.arrays import Array
from catenary._src.io.formats.values import (
    DEFLATE_RATIO,
    MALFORMED_DATA_ERRORS,
    ArrayHeader,
    Reader,
)

#: An empty array of this dtype stands for None.
NONE_DTYPE = numpy.dtype([("none", "u1")])
_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: DEFLATE_RATIO}
_HEADER_READERS: dict[tuple[int, int], Any] = {
    (1, 0): npy.read_array_header_1_0,
    (2, 0): npy.read_array_header_2_0,
}
_HEADER_LIMIT = 10_240
_ENTRY = b"PK\1\2"
#: The exceptions that zipfile and NumPy raise for corrupt data.
CORRUPTION_ERRORS = (
    zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, OSError, RuntimeError,
    SyntaxError, *MALFORMED_DATA_ERRORS,
)  # fmt: skip


def write_archive(file: IO[bytes], arrays: Mapping[str, Array], compression: bool) -> None:
    """Write the format of `numpy.savez`, allowing any key. Equal arrays give equal bytes."""
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            member = zipfile.ZipInfo(f"{key}.npy")
            member.compress_type = zipfile.ZIP_DEFLATED if compression else zipfile.ZIP_STORED
            with archive.open(member, "w", force_zip64=True) as stream:
                npy.write_array(stream, array, allow_pickle=False)


class ArchiveReader(Reader):
    """Finds arrays in an open zip file."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        super().__init__(archive.filename or "the npz file")
        if archive.fp is None:
            raise ValueError(f"{self.name} is closed")
        self._archive = archive
        self._size = archive.fp.seek(0, io.SEEK_END) or archive.fp.tell()
        self._members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        self._is_directory_checked = False

    def names(self) -> list[str]:
        self._check_directory()
        return [name for name in self._members if not name.endswith("/")]

    def has_name(self, name: str) -> bool:
        if name not in self._members:
            self._check_directory()
        return name in self._members

    def _check_directory(self) -> None:
        """Check the zip's central directory once, before concluding that a key is absent.

        The directory has no checksum, so a key hidden by damage would look like one never saved.
        """
        if self._is_directory_checked:
            return
        for member in self._archive.infolist():
            key = member.filename.removesuffix(".npy")
            if self._members[key] is not member or _ENTRY in member.extra + member.comment:
                raise self.error(key, "is damaged: its entry in the directory hides another")
            if member.compress_type in _RATIOS:
                with self._open(key):  # opening compares the name with the local header's
                    pass
        self._is_directory_checked = True

    def find_name(self, name: str) -> ArrayHeader | None:
        member = self._members[name]
        if member.compress_type not in _RATIOS:
            raise self.error(name, "is compressed by a method other than deflate")
        room = min(member.compress_size, self._size) * _RATIOS[member.compress_type]
        with self._open(name) as stream:
            start = io.BytesIO(stream.read(_HEADER_LIMIT))
            if (version := npy.read_magic(start)) not in _HEADER_READERS:
                raise ValueError(f"npy version {version} is not supported")
            try:
                shape, _, dtype = _HEADER_READERS[version](start)
            except MemoryError:  # raised by Python's parser on stack overflow
                raise ValueError("its header is nested too deeply") from None
        if dtype == NONE_DTYPE:
            return None
        if dtype.hasobject:
            if shape == () and _is_pickled_none(start.read()):
                return None
            raise self.error(name, "holds pickled objects, which are never loaded")
        header = ArrayHeader(shape, dtype, functools.partial(self._read, name))
        held = min(room, member.file_size) - start.tell()
        if min(shape, default=0) < 0 or (header.nbytes != held and dtype.itemsize):
            claim = f"shape {shape} of {dtype}, or {header.nbytes:,} bytes"
            raise self.error(name, f"is damaged: it claims {claim}, but can hold {held:,}")
        return header

    def _read(self, key: str) -> Array:
        with self._open(key) as stream:  # zipfile checks the CRC on reading the last byte
            return npy.read_array(stream, allow_pickle=False)

    @contextlib.contextmanager
    def _open(self, key: str) -> Iterator[IO[bytes]]:
        try:
            with self._archive.open(self._members[key]) as stream:
                yield stream
        except CORRUPTION_ERRORS as error:
            raise self.error(key, f"is truncated or damaged ({error})") from None


class MappingReader(Reader):
    """Finds arrays in a dict, such as the target of a `DictionarySerializer`."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        super().__init__("the dictionary")
        self._arrays = arrays

    def names(self) -> list[str]:
        return [name for name in self._arrays if isinstance(name, str)]

    def has_name(self, name: str) -> bool:
        return name in self._arrays

    def find_name(self, name: str) -> ArrayHeader | None:
        array = numpy.asarray(gpu.to_host(self._arrays[name]))
        if array.dtype == NONE_DTYPE or (array.shape == () and array[()] is None):
            return None
        return ArrayHeader(array.shape, array.dtype, array.copy)


def _is_pickled_none(data: bytes) -> bool:
    """Whether `data` is the pickle of a 0-d array that holds None. Opcodes are scanned, not run."""
    try:
        names = [opcode.name for opcode, _, _ in pickletools.genops(data)]
    except ValueError:
        return False
    names = [name for name in names if name not in ("BINPUT", "MEMOIZE", "FRAME")]
    return names[-6:] == ["EMPTY_LIST", "NONE", "APPEND", "TUPLE", "BUILD", "STOP"]

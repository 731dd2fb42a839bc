"""Reading and writing MXNet's `.params` files, for `nd.save` and `nd.load`.

All fields are little-endian. A file consists of u64 0x112, u64 0, the u64 number of arrays, the
arrays, the u64 number of names (0 for a list), and for each name a u64 length and its bytes. An
array consists of a u32 magic number, i32 storage type (absent in version 1), i32 rank, an i64 for
each axis, i32 device type, i32 device id, i32 dtype code, and the elements.
"""

import math
import os
import struct
from typing import Any, BinaryIO

import numpy

from catenary._src.base.config import config
from catenary._src.io.protocol.files import atomic_write, size_limit_message
from catenary.compat._mxnet.base import MXNetError
from catenary.compat._mxnet.ndarray import NDArray, from_array

__role__ = "impure"  # see `base.provenance.Role`

_FILE_MAGIC = 0x112
_VERSION_1, _VERSION_2, _VERSION_3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DTYPES = [numpy.dtype(code) for code in "<f4 <f8 <f2 u1 <i4 i1 <i8 ?".split()]
_MAX_RANK = 32


def save(fname: str | os.PathLike[str], data: Any) -> None:
    """Save an NDArray, a list of them, or a dict of them by name. The write is atomic."""
    names = list(data) if isinstance(data, dict) else []
    arrays = [data] if isinstance(data, NDArray) else list(data.values() if names else data)
    if not all(isinstance(x, NDArray) for x in arrays) or not all(type(n) is str for n in names):
        raise TypeError("nd.save takes an NDArray, a list of them, or a dict of them by name")
    with atomic_write(fname) as file:
        file.write(struct.pack("<3Q", _FILE_MAGIC, 0, len(arrays)))
        for array in (x._variable.array for x in arrays):
            dtype = array.dtype.newbyteorder("<")
            if dtype not in _DTYPES:
                raise MXNetError(f"a .params file cannot hold the dtype {array.dtype}")
            header = (_VERSION_2, 0, array.ndim, *array.shape, 1, 0, _DTYPES.index(dtype))
            file.write(struct.pack(f"<I2i{array.ndim}q3i", *header))
            file.write(array.astype(dtype, copy=False).tobytes())
        file.write(struct.pack("<Q", len(names)))
        for name in names:
            file.write(struct.pack("<Q", len(name.encode())) + name.encode())


def load(fname: str | os.PathLike[str]) -> Any:
    """Load a file as a dict of NDArrays, or as a list if the arrays have no names."""
    with open(fname, "rb") as file:
        try:
            return _Reader(file).contents()
        except ValueError as error:
            raise MXNetError(f"{os.fspath(fname)} is not a whole .params file: {error}") from None


class _Reader:
    """Parses a `.params` file, checking each size against the file's length before allocating."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.remaining = file, os.fstat(file.fileno()).st_size

    def read(self, size: int, what: str) -> bytearray:
        if size > self.remaining:
            raise ValueError(f"{what} needs {size:,} bytes, but only {self.remaining:,} are left")
        if self.file.tell() + size > config.max_load_bytes:
            raise MXNetError(f"{self.file.name}: {what} {size_limit_message(size)}")
        self.remaining -= size
        return bytearray(self.file.read(size))

    def numbers(self, layout: str, what: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.read(struct.calcsize(f"<{layout}"), what))

    def contents(self) -> Any:
        magic, _, count = self.numbers("3Q", "the header")
        if magic != _FILE_MAGIC:
            raise ValueError("it does not start as one")
        arrays = [self.array(f"array {i}") for i in range(count)]
        (count,) = self.numbers("Q", "the number of names")
        if count not in (0, len(arrays)):
            raise ValueError(f"it has {count} names for {len(arrays)} arrays")
        names = [self.name() for _ in range(count)]
        if len(set(names)) < count:
            raise ValueError("a name appears twice")
        return dict(zip(names, arrays, strict=True)) if names else arrays

    def name(self) -> str:
        (length,) = self.numbers("Q", "a name")
        return self.read(length, "a name").decode()

    def array(self, what: str) -> NDArray:
        (magic,) = self.numbers("I", what)
        if magic in (_VERSION_2, _VERSION_3) and self.numbers("i", what) != (0,):
            raise ValueError(f"{what} is sparse, and only dense arrays are supported")
        is_versioned = magic in (_VERSION_1, _VERSION_2, _VERSION_3)
        # The oldest format has the rank in place of a magic number.
        rank = self.numbers("i", what)[0] if is_versioned else magic
        if not (0 if magic == _VERSION_3 else 1) <= rank <= _MAX_RANK:
            raise ValueError(f"{what} claims to have {rank} axes")
        *shape, _, _, code = self.numbers(f"{rank}{'q' if is_versioned else 'I'}3i", what)
        if not 0 <= code < len(_DTYPES) or min(shape, default=0) < 0:
            raise ValueError(f"{what} claims the shape {tuple(shape)} and dtype number {code}")
        dtype = _DTYPES[code]
        elements = numpy.frombuffer(self.read(math.prod(shape) * dtype.itemsize, what), dtype)
        return from_array(elements.reshape(shape).astype(dtype.newbyteorder("="), copy=False))

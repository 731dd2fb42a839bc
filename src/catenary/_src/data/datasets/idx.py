"""Reading IDX, the file format of MNIST.

A file has two zero bytes, a dtype code, the number of axes, the shape, and big-endian data.
"""

import gzip
import io
import math
import os
import struct
import zlib

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.config import config
from catenary._src.io.protocol.files import size_limit_message

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 20


def read_idx(path: str | os.PathLike[str]) -> Array:
    """Read the array in an IDX file, such as MNIST's.

    Args:
        path: The file, which may be gzipped, whatever its name.

    Returns:
        An array with the file's shape and dtype, in native byte order.

    Raises:
        ValueError: The file is damaged, is of another format, or exceeds `config.max_load_bytes`.
            The message starts with `path`.
        OSError: The file cannot be opened.
    """
    name = os.fspath(path)
    with open(name, "rb") as file:
        try:
            if file.peek(2).startswith(_GZIP_MAGIC):
                with gzip.GzipFile(fileobj=file) as stream:
                    return _parse(stream)
            return _parse(file)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{name}: the gzip data is truncated or damaged ({error})") from None
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None


def _parse(stream: io.BufferedIOBase) -> Array:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES:
        start = f"it starts with {magic!r}" if magic else "it is empty"
        raise ValueError(f"not an IDX file: {start}")
    dtype, rank = numpy.dtype(_DTYPES[magic[2]]), magic[3]
    shape = struct.unpack(f">{rank}I", _read(stream, 4 * rank, "the shape in its header"))
    size, what = math.prod(shape) * dtype.itemsize, f"data of shape {shape}"
    if size > config.max_load_bytes:
        raise ValueError(f"{what} {size_limit_message(size)}")
    data = _read(stream, size, what)
    if stream.read(1):  # reaching the end also makes gzip verify its checksum
        raise ValueError(f"there is more in it than the shape {shape} in its header accounts for")
    return numpy.frombuffer(data, dtype).astype(dtype.newbyteorder("="), copy=False).reshape(shape)


def _read(stream: io.BufferedIOBase, size: int, what: str) -> bytearray:
    """Read exactly `size` bytes, in chunks, so that a false header causes no huge allocation."""
    data = bytearray()
    while len(data) < size:
        chunk = stream.read(min(_CHUNK, size - len(data)))
        if not chunk:
            raise ValueError(f"truncated: {what} needs {size:,} bytes, but {len(data):,} are left")
        data += chunk
    return data

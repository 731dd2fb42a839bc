"""CIFAR-10 and CIFAR-100, read from their binary versions, which need no unpickling.

Each record has one byte per label, with the fine label last, and then 3 x 32 x 32 pixel bytes.
"""

import os
import pathlib
import tarfile
import zlib
from typing import Any, NamedTuple

import numpy
from numpy.typing import DTypeLike

from catenary._src.base.arrays import Array
from catenary._src.base.checks import check_choice
from catenary._src.data.datasets.combined import TupleDataset
from catenary._src.data.datasets.sources import PublishedFiles, as_images, chainer_cache

_PIXELS = 3 * 32 * 32
_MAX_RECORDS = 50_000
_MAX_HEADER = 1 << 20
_MIRRORS = ["https://www.cs.toronto.edu/~kriz/", "https://cave.cs.toronto.edu/kriz/"]


class _ArchiveFormat(NamedTuple):
    folder: str  # the top-level folder inside the archive
    files: list[str]  # the training files, then the test file
    label_bytes: int
    classes: int


CIFAR10 = PublishedFiles(
    "cifar-10",
    _MIRRORS,
    {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
)
CIFAR100 = PublishedFiles(
    "cifar-100",
    _MIRRORS,
    {"cifar-100-binary.tar.gz": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"},
)


def get_cifar10(
    withlabel: bool = True, ndim: int = 3, scale: float = 1.0, dtype: DTypeLike | None = None
) -> tuple[Any, Any]:
    """Load the 50,000 training and 10,000 test images of CIFAR-10 (Krizhevsky 2009).

    The images are read from the folder `cifar-10` in `ct.dataset.get_dataset_root()`, which may
    hold the binary archive or its unpacked files. The archive is downloaded if neither is there.

    Args:
        withlabel: Pair each image with its int32 label, from 0 to 9.
        ndim: 3 for images of shape `(3, 32, 32)`, or 1 for `(3072,)`.
        scale: Pixels range from 0 to `scale`. An integer `dtype` needs `scale=255`.
        dtype: The dtype of the images. The default is `config.dtype`.

    Returns:
        `(train, test)`. Each is a `TupleDataset` of `(image, label)`, or without `withlabel` an
        array of images.
    """
    files = [*(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin"]
    archive_format = _ArchiveFormat("cifar-10-batches-bin", files, 1, 10)
    return _get(CIFAR10, archive_format, withlabel, ndim, scale, dtype)


def get_cifar100(
    withlabel: bool = True, ndim: int = 3, scale: float = 1.0, dtype: DTypeLike | None = None
) -> tuple[Any, Any]:
    """Load the 50,000 training and 10,000 test images of CIFAR-100, with the 100 fine labels.

    The files are found or downloaded as in `get_cifar10`, in the folder `cifar-100`.

    Args:
        withlabel: Pair each image with its int32 label, from 0 to 99.
        ndim: 3 for images of shape `(3, 32, 32)`, or 1 for `(3072,)`.
        scale: Pixels range from 0 to `scale`. An integer `dtype` needs `scale=255`.
        dtype: The dtype of the images. The default is `config.dtype`.

    Returns:
        `(train, test)`. Each is a `TupleDataset` of `(image, label)`, or without `withlabel` an
        array of images.
    """
    archive_format = _ArchiveFormat("cifar-100-binary", ["train.bin", "test.bin"], 2, 100)
    return _get(CIFAR100, archive_format, withlabel, ndim, scale, dtype)


def _get(
    source: PublishedFiles,
    archive_format: _ArchiveFormat,
    withlabel: bool,
    ndim: int,
    scale: float,
    dtype: DTypeLike | None,
) -> tuple[Any, Any]:
    shapes = {1: (_PIXELS,), 3: (3, 32, 32)}
    check_choice("ndim", ndim, *shapes)

    def split(pixels: Array, labels: Array) -> Any:
        images = as_images(pixels, shapes[ndim], scale, dtype)
        return TupleDataset(images, labels.astype(numpy.int32)) if withlabel else images

    arrays = _read(source, archive_format)
    return split(*arrays[:2]), split(*arrays[2:])


def _read(source: PublishedFiles, archive_format: _ArchiveFormat) -> list[Array]:
    """Return `[train_pixels, train_labels, test_pixels, test_labels]`, downloading if needed."""
    (archive,) = source.hashes
    if test_file := source.find(
        f"{archive_format.folder}/{archive_format.files[-1]}", archive_format.files[-1]
    ):
        where = os.path.dirname(test_file)
        contents = {name: pathlib.Path(where, name).read_bytes() for name in archive_format.files}
    else:
        found, keys = source.find(archive), ("train_x", "train_y", "test_x", "test_y")
        if not found and (cached := chainer_cache(f"cifar/{source.name}.npz", *keys)):
            return cached
        where = found or source.download(archive)
        contents = _unpack(where, archive_format)
    *train, test = [
        _records(f"{where}/{name}", contents[name], archive_format) for name in archive_format.files
    ]
    start = archive_format.label_bytes
    return [x for r in (numpy.concatenate(train), test) for x in (r[:, start:], r[:, start - 1])]


def _unpack(path: str, archive_format: _ArchiveFormat) -> dict[str, bytes]:
    def check(member: tarfile.TarInfo) -> None:
        most = (
            _MAX_RECORDS * (archive_format.label_bytes + _PIXELS)
            if member.isfile()
            else _MAX_HEADER
        )
        if not 0 <= member.size <= most:
            raise tarfile.TarError(f"{member.name} claims {member.size:,} bytes, too many")

    class Member(tarfile.TarInfo):
        def _proc_member(self, archive: tarfile.TarFile) -> Any:
            # Check first: tarfile allocates whatever size a long name or a pax header claims.
            check(self)
            return super()._proc_member(archive)  # type: ignore[misc]

    contents = {}
    try:
        with tarfile.open(path, tarinfo=Member) as archive:
            for member in archive:
                check(member)  # check again: a pax header may have changed the size
                name = os.path.basename(member.name)
                if name in archive_format.files and member.isfile():
                    contents[name] = archive.extractfile(member).read()  # type: ignore[union-attr]
            while archive.fileobj and archive.fileobj.read(1 << 20):
                pass  # read to the end, where gzip verifies its checksum
    except (tarfile.TarError, EOFError, IndexError, OSError, ValueError, zlib.error) as error:
        if getattr(error, "errno", None):
            raise
        raise ValueError(f"{path} is truncated or damaged, so delete it ({error})") from None
    if missing := [name for name in archive_format.files if name not in contents]:
        raise ValueError(f"{path} has no {missing[0]}: it must be CIFAR's binary version")
    return contents


def _records(name: str, data: bytes, archive_format: _ArchiveFormat) -> Array:
    size = archive_format.label_bytes + _PIXELS
    if not data or len(data) % size:
        raise ValueError(f"{name} is truncated: {len(data):,} bytes are not records of {size:,}")
    records = numpy.frombuffer(data, numpy.uint8).reshape(-1, size)
    if (label := records[:, archive_format.label_bytes - 1].max()) >= archive_format.classes:
        raise ValueError(
            f"{name} is damaged: it has the label {label}, of {archive_format.classes}"
        )
    return records

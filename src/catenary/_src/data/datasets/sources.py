"""Finding the files of a published data set on disk, or downloading them."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from catenary._src.base.arrays import Array
from catenary._src.base.dtypes import is_floating
from catenary._src.base.optional import require
from catenary._src.data.download import get_dataset_root
from catenary._src.io.formats.npz import load_npz


@dataclasses.dataclass(frozen=True)
class PublishedFiles:
    """Where the files of a published data set are kept, and where to download them from.

    Attributes:
        name: The name of the data set's folder in the data set root.
        mirrors: The base URLs that file names are appended to, in the order to try them.
        hashes: The SHA-256 of each file, by file name.
    """

    name: str
    mirrors: Sequence[str]
    hashes: Mapping[str, str]

    @property
    def folder(self) -> str:
        """The folder `root/name`; or the root, if that is called `name` and has no such folder."""
        root = get_dataset_root()
        inside = os.path.join(root, self.name)
        is_root = os.path.basename(os.path.abspath(root)) == self.name
        return root if is_root and not os.path.isdir(inside) else inside

    def find(self, *names: str) -> str | None:
        """Return the path of the first of `names` that exists in `folder`, or None."""
        paths = (os.path.join(self.folder, name) for name in names)
        return next(filter(os.path.exists, paths), None)

    def download(self, name: str) -> str:
        """Download a file from the first mirror that gives the right checksum. Return its path."""
        advice = f"Without a download, put {self.mirrors[0]}{name} in {self.folder}"
        try:
            pooch = require("pooch", "datasets")
            require("tqdm", "datasets")
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"{error}. {advice}", name=error.name) from None
        failures = []
        for mirror in self.mirrors:
            try:
                checksum = f"sha256:{self.hashes[name]}"
                return pooch.retrieve(mirror + name, checksum, name, self.folder, progressbar=True)
            except (OSError, ValueError) as error:  # a ValueError is a wrong checksum
                failures.append(f"\n  {mirror}: {error}")
        raise OSError(f"could not download {name}. {advice}.{''.join(failures)}")


def chainer_cache(path: str, *keys: str) -> list[Any] | None:
    """Load `keys` from Chainer's npz cache of a data set, or return None if there is no cache."""
    path = os.path.join(get_dataset_root(), "pfnet", "chainer", path)
    if not os.path.exists(path):
        return None
    arrays = _Arrays(keys)
    load_npz(path, arrays)
    return arrays.values


class _Arrays:
    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self.values: list[Any] = []

    def serialize(self, serializer: Any) -> None:
        self.values = [serializer(key, None) for key in self._keys]


def scaled(pixels: Array, scale: float, dtype: numpy.dtype[Any]) -> Array:
    """Convert uint8 pixels to `dtype`, mapping the range 0 to 255 onto 0 to `scale`."""
    if not is_floating(dtype):
        if scale != 255:
            raise ValueError(f"images of dtype {dtype} cannot be scaled: pass scale=255")
        return pixels.astype(dtype)
    images = pixels.astype(dtype)
    images *= scale / 255
    return images

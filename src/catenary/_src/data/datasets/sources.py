"""Finding the files of a published data set on disk, or downloading them."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from numpy.typing import DTypeLike

from catenary._src.base.arrays import Array, Shape
from catenary._src.base.config import get_dtype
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
    arrays: list[Any] = []
    load_npz(
        path, SimpleNamespace(serialize=lambda read: arrays.extend(read(x, None) for x in keys))
    )
    return arrays


def as_images(pixels: Array, shape: Shape, scale: float, dtype: DTypeLike | None) -> Array:
    """Convert rows of uint8 pixels to images of `shape`, mapping 0 to 255 onto 0 to `scale`."""
    images = pixels.reshape(len(pixels), *shape).astype(get_dtype(dtype))
    if is_floating(images.dtype):
        images *= scale / 255
    elif scale != 255:
        raise ValueError(f"images of dtype {images.dtype} cannot be scaled: pass scale=255")
    return images

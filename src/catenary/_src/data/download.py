"""The root folder of data sets, and its cache of downloads."""

import hashlib
import os
import shutil

from catenary._src.io.protocol.files import Path, atomic_write

__role__ = "impure"  # see `base.provenance.Role`

_TIMEOUT = 60
_root: str | None = None


def get_dataset_root() -> str:
    """Return the path of the folder that holds data sets.

    The root is the first of these that is set:

    1. The path given to `set_dataset_root`.
    2. The environment variable `CATENARY_DATASET_ROOT`.
    3. The environment variable `CHAINER_DATASET_ROOT`.
    4. `~/.chainer/dataset`, if that folder exists.
    5. `~/.catenary/dataset`.
    """
    if _root is not None:
        return _root
    for variable in "CATENARY_DATASET_ROOT", "CHAINER_DATASET_ROOT":
        if chosen := os.environ.get(variable):
            return chosen
    home = os.path.expanduser("~")
    old = os.path.join(home, ".chainer", "dataset")
    return old if os.path.isdir(old) else os.path.join(home, ".catenary", "dataset")


def set_dataset_root(path: Path) -> None:
    """Make `path` the folder that holds data sets, for this process."""
    global _root
    _root = os.fspath(path)


def get_dataset_directory(dataset_name: str, create_directory: bool = True) -> str:
    """Return the path of a data set's folder inside `get_dataset_root()`.

    Args:
        dataset_name: The folder's path, relative to the root.
        create_directory: Create the folder if it does not exist.
    """
    path = os.path.join(get_dataset_root(), dataset_name)
    if create_directory:
        os.makedirs(path, exist_ok=True)
    return path


def cached_download(url: str) -> str:
    """Download a file into a cache in the data set root, unless the cache already has it.

    Args:
        url: The file's address, which is also its key in the cache.

    Returns:
        The path of the cached file.

    Raises:
        OSError: The download failed or was incomplete. Nothing is cached in that case.
    """
    name = hashlib.md5(url.encode(), usedforsecurity=False).hexdigest()
    path = os.path.join(get_dataset_directory("_dl_cache"), name)
    if not os.path.exists(path):
        import urllib.request

        with urllib.request.urlopen(url, timeout=_TIMEOUT) as response, atomic_write(path) as file:
            shutil.copyfileobj(response, file)
            if file.tell() < int(size := response.headers.get("Content-Length", 0)):
                raise OSError(f"the download of {url} ended after {file.tell()} of {size} bytes")
    return path

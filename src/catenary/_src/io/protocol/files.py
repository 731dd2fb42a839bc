"""Opening files, and replacing a file atomically so that it is never seen half written."""

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Iterator
from typing import IO, TypeAlias

from catenary._src.base.config import config

Path: TypeAlias = str | os.PathLike[str]

#: The seconds between attempts to replace a file. Windows refuses while any process has the old or
#: the new one open, as virus scanners and indexers do for a moment.
_RETRY_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0, 2.0) if sys.platform == "win32" else ()


def size_limit_message(size: int) -> str:
    """Return the end of the error message for data that exceeds `config.max_load_bytes`."""
    return (
        f"claims {size:,} bytes, which takes this load past the limit of "
        f"{config.max_load_bytes:,}. If you trust the file, raise config.max_load_bytes"
    )


@contextlib.contextmanager
def atomic_write(path: Path | IO[bytes]) -> Iterator[IO[bytes]]:
    """Yield a temporary binary file that replaces `path` if the block ends without an exception.

    If `path` is a symbolic link, the link's target is replaced. The new file gets the old file's
    owner and mode, but not its access control list. A read-only file raises PermissionError. An
    open file, a pipe or a device cannot be replaced, so it is written directly; an open file is
    left open.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        if not hasattr(path, "write"):
            raise TypeError(f"expected a path or an open binary file, not {type(path).__name__}")
        yield path
        return
    name = os.fsdecode(path)
    try:
        old = os.stat(name)
    except FileNotFoundError:
        old = None
    if old is not None and not stat.S_ISREG(old.st_mode):
        with open(name, "wb") as stream:
            yield stream
        return
    if old is not None and not os.access(name, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), name)
    target = os.path.realpath(name)
    folder, base = os.path.split(target)
    temporary = os.path.join(folder, f".{base[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "x+b") as file:
            if old is not None:
                _copy_permissions(temporary, old)
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(temporary, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno and error.filename in (None, temporary):
            error.filename = name
        raise
    _sync_folder(folder)


def opened_for_reading(path: Path | IO[bytes]) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Return a context that opens `path`. An already open file is passed through, and left open."""
    if isinstance(path, str | bytes | os.PathLike):
        return open(os.fsdecode(path), "rb")
    if not hasattr(path, "read"):
        raise TypeError(f"expected a path or an open binary file, not {type(path).__name__}")
    return contextlib.nullcontext(path)


def _replace(source: str, target: str) -> None:
    for pause in _RETRY_PAUSES:
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    return os.replace(source, target)


def _copy_permissions(path: str, old: os.stat_result) -> None:
    """Give `path` the owner, group and mode of `old`, as far as the user and file system allow."""
    if sys.platform != "win32":
        for owner in (old.st_uid, -1), (-1, old.st_gid):
            with contextlib.suppress(OSError):
                os.chown(path, *owner)
    with contextlib.suppress(OSError):
        os.chmod(path, stat.S_IMODE(old.st_mode))


def _sync_folder(folder: str) -> None:
    """Flush a folder so that a rename survives a power cut, on systems that can open folders."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

"""Snapshot writers, which write a snapshot's file in the training thread or in another one."""

from __future__ import annotations

import collections
import os
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from catenary._src.io.formats.npz import save_npz
from catenary._src.io.protocol.files import atomic_write

Folder = str | os.PathLike[str]


class Writer:
    """The base class of snapshot writers. A subclass defines `__call__`."""

    def __call__(self, filename: str, outdir: Folder, target: dict[str, Any]) -> None:
        """Write one snapshot.

        Args:
            filename: The file name, relative to `outdir`.
            outdir: The trainer's output folder.
            target: The state to write, as a dict of arrays.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define __call__")

    def finalize(self) -> None:
        """Wait until all pending snapshots are written."""

    def save(
        self, filename: str, outdir: Folder, target: Any, savefun: Callable[..., Any], **kwds: Any
    ) -> None:
        """Write a file atomically, so that a partly written file never appears.

        Args:
            filename: The file name, relative to `outdir`. Missing folders are created.
            outdir: The output folder.
            target: The object to save.
            savefun: Called as `savefun(path, target, **kwds)`. The path may be a temporary one.
            **kwds: Extra keyword arguments for `savefun`.
        """
        path = os.path.join(outdir, filename)
        folder, name = os.path.split(path)
        os.makedirs(folder or ".", exist_ok=True)
        if savefun is save_npz:  # already atomic
            save_npz(path, target, **kwds)
            return
        with tempfile.TemporaryDirectory(prefix=".", dir=folder or ".") as scratch:
            draft = os.path.join(scratch, name)
            savefun(draft, target, **kwds)
            with open(draft, "rb") as source, atomic_write(path) as file:
                shutil.copyfileobj(source, file)


class SimpleWriter(Writer):
    """Writes each snapshot synchronously, before training continues.

    Args:
        savefun: Called as `savefun(path, arrays, **kwds)`. The default is
            `ct.serializers.save_npz`.
        **kwds: Extra keyword arguments for `savefun`, such as `compression=False`.
    """

    def __init__(self, savefun: Callable[..., Any] = save_npz, **kwds: Any) -> None:
        self._savefun, self._kwds = savefun, kwds

    def __call__(self, filename: str, outdir: Folder, target: dict[str, Any]) -> None:
        self.save(filename, outdir, target, self._savefun, **self._kwds)


class ThreadQueueWriter(SimpleWriter):
    """Queues snapshots for a background thread, which writes them in order.

    An error in writing is raised by a later call, or by `finalize`.

    Args:
        savefun: Called as `savefun(path, arrays, **kwds)`. The default is
            `ct.serializers.save_npz`.
        **kwds: Extra keyword arguments for `savefun`, such as `compression=False`.
    """

    def __init__(self, savefun: Callable[..., Any] = save_npz, **kwds: Any) -> None:
        super().__init__(savefun, **kwds)
        self._thread: ThreadPoolExecutor | None = None
        self._jobs: collections.deque[Future[None]] = collections.deque()

    def __call__(self, filename: str, outdir: Folder, target: dict[str, Any]) -> None:
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()
        self._thread = self._thread or ThreadPoolExecutor(1)
        self._jobs.append(self._thread.submit(super().__call__, filename, outdir, target))

    def finalize(self) -> None:
        if self._thread is not None:
            self._thread.shutdown()
            self._thread = None
        while self._jobs:
            self._jobs.popleft().result()


class ThreadWriter(ThreadQueueWriter):
    """Writes each snapshot in a background thread, after waiting for the previous snapshot.

    Unlike with `ThreadQueueWriter`, unwritten snapshots cannot pile up in memory.

    Args:
        savefun: Called as `savefun(path, arrays, **kwds)`. The default is
            `ct.serializers.save_npz`.
        **kwds: Extra keyword arguments for `savefun`, such as `compression=False`.
    """

    def __call__(self, filename: str, outdir: Folder, target: dict[str, Any]) -> None:
        self.finalize()
        super().__call__(filename, outdir, target)

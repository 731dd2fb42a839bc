"""Saving the state of a run, or of one object, at intervals."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any

from catenary._src.base.provenance import picklable
from catenary._src.io.formats.npz import SavedArrays, save_npz
from catenary._src.training.extension import Extension
from catenary._src.training.extensions.snapshot_files import SnapshotFiles, load, stored_iteration
from catenary._src.training.extensions.writers import SimpleWriter

if TYPE_CHECKING:
    from catenary._src.training.trainer import Trainer

Filename = str | Callable[["Trainer"], str]


def snapshot(
    savefun: Callable[..., Any] | None = None,
    filename: Filename = "snapshot_iter_{.updater.iteration}",
    *,
    target: Any = None,
    condition: Callable[[], bool] | None = None,
    writer: Callable[..., Any] | None = None,
    snapshot_on_error: bool = False,
    n_retains: int = -1,
    num_retain: int | None = None,
    autoload: bool = False,
) -> Extension:
    """Return an extension that saves the trainer, by default once an epoch and after all others.

    To resume, build the same trainer and call `ct.serializers.load_npz(path, trainer)` before
    `run`, or pass `autoload=True`.

    Args:
        savefun: Called with a path and a dict of arrays to write the file. The default is
            `ct.serializers.save_npz`.
        filename: The file name in the trainer's output folder: a template that is formatted with
            the trainer, or a function of the trainer. `autoload` and `n_retains` need a template.
        target: The object to save. The default is the trainer.
        condition: Called with no arguments when the trigger fires. A false result skips the save.
        writer: A writer from `snapshot_writers`, in place of `savefun`.
        snapshot_on_error: Also save when an exception ends the run. Saving that file does not make
            `n_retains` delete an older one.
        n_retains: If positive, keep only this many of the latest files that match `filename`. Files
            from later in training than this run has reached are never deleted. The default keeps
            all files.
        num_retain: An older name of `n_retains`.
        autoload: When the run starts, load the latest file that matches `filename`, if any. Files
            are ordered by the iteration or epoch in their name or content, never by their time.
    """
    if savefun is not None and writer is not None:
        raise TypeError("give savefun or writer, not both: a writer takes its own savefun")
    n_retains = n_retains if num_retain is None else num_retain
    if callable(filename) and (autoload or n_retains > 0):
        raise TypeError("autoload and n_retains find files by their names: filename must be a str")
    writer = SimpleWriter(savefun or save_npz) if writer is None else writer
    return Snapshot(target, filename, condition, writer, snapshot_on_error, n_retains, autoload)


def snapshot_object(
    target: Any, filename: Filename, savefun: Callable[..., Any] | None = None, **kwargs: Any
) -> Extension:
    """Return an extension that saves one object, such as the model, by default once an epoch.

    Args:
        target: The object to save: anything with a `serialize` method.
        filename: A template such as 'model_{.updater.epoch}', or a function of the trainer.
        savefun: The function that writes the file. The default is `ct.serializers.save_npz`.
        **kwargs: The other keyword arguments of `snapshot`.
    """
    return snapshot(savefun, filename, target=target, **kwargs)


@picklable
class Snapshot(Extension):
    """The extension that `snapshot` returns. See that function for the arguments."""

    default_name = "_Snapshot"  # a key in Chainer's files
    trigger = (1, "epoch")
    priority = -100
    _is_output = _is_repeatable = _reads_only_numbers = True

    def __init__(
        self,
        target: Any,
        filename: Filename,
        condition: Callable[[], bool] | None,
        writer: Callable[..., Any],
        on_error: bool,
        n_retains: int,
        autoload: bool,
    ) -> None:
        self.filename, self.condition, self.writer = filename, condition, writer
        self.n_retains, self.autoload = n_retains, autoload
        self._target, self._saves_on_error = target, on_error
        self._has_started = self._has_warned = False
        # The file saved on an error may hold bad weights, so `n_retains` does not count it.
        self._error_file: str | None = None
        self._written: dict[str, int] = {}  # the iteration of each file of this run, by its name
        self._newest: tuple[SnapshotFiles, str] | None = None  # the last file this run wrote

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._has_started = self._has_warned = False  # pickles from version 0.1 lack these five
        self._error_file, self._written, self._newest = None, {}, None
        vars(self).update({name: value for name, value in state.items() if name != "_files"})

    @property
    def saves_trainer(self) -> bool:
        """Whether the files hold the whole trainer, as opposed to one target."""
        return self._target is None

    @property
    def saves_trainer_on_error(self) -> bool:
        return self._target is None and self._saves_on_error

    def initialize(self, trainer: Trainer) -> None:
        has_started, self._has_started = self._has_started, True
        # When an interrupted run continues, do not reload a lone target: its weights would go back
        # in time while the iterators did not.
        if not self.autoload or (has_started and self._target is not None):
            return
        if (path := self._files(trainer).latest()) is None:
            return
        if self._target is None:
            trainer._resume_from(functools.partial(load, path, trainer), stored_iteration(path))
        else:
            load(path, self._target)

    def __call__(self, trainer: Trainer) -> None:
        if self.condition is None or self.condition():
            name, self._error_file = self._save(trainer), None
            if self.n_retains > 0:
                self._written[name] = trainer.updater.iteration
                self._newest = self._files(trainer), name
                self._delete_old_files()

    def on_error(self, trainer: Trainer, exc: Exception, tb: TracebackType | None) -> None:
        if self._saves_on_error:
            self._error_file = self._save(trainer)

    def finalize(self) -> None:
        if hasattr(self.writer, "finalize"):
            self.writer.finalize()
        self._delete_old_files()  # a background writer may only just have finished its last file

    def _save(self, trainer: Trainer) -> str:
        arrays = SavedArrays.of(trainer if self._target is None else self._target)
        name = self.filename(trainer) if callable(self.filename) else self.filename.format(trainer)
        self.writer(name, trainer.out, arrays)
        return name

    def _files(self, trainer: Trainer) -> SnapshotFiles:
        assert isinstance(self.filename, str)
        return SnapshotFiles(self.filename, trainer, self._written)

    def _delete_old_files(self) -> None:
        """Among the files no later than this run's newest, delete all but the last `n_retains`."""
        if self._newest is None:
            return
        files, newest = self._newest
        if (now := files.progress(newest)) is None:
            return
        ranked = sorted(
            (progress, name == newest, name)
            for name in files.names()
            if name != self._error_file and (progress := files.progress(name)) is not None
        )
        behind = [name for progress, _, name in ranked if progress <= now]
        for name in behind[: -self.n_retains]:
            files.path(name).unlink(missing_ok=True)
        if len(behind) < len(ranked) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{files.path(ranked[-1][-1])} is from further on in training than this run. It "
                "is kept, and autoload would resume from it: move it if it is another run's",
                stacklevel=2,
            )

"""Finding the files that a snapshot extension has written, in the order of training.

File times are never used: copying a folder changes them.
"""

from __future__ import annotations

import contextlib
import os
import re
import string
from pathlib import Path
from typing import TYPE_CHECKING, Any

from catenary._src.io.formats.hdf5 import load_hdf5
from catenary._src.io.formats.npz import load_npz
from catenary._src.io.formats.safetensors import load_safetensors

if TYPE_CHECKING:
    from catenary._src.training.trainer import Trainer

#: How far a run had come. Tuples from the same `SnapshotFiles` compare in the order of training.
Progress = tuple[float, ...]

_NUMBER = r" *-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_GROUPED_NUMBER = r" *-?\d[\d,_]*(?:\.\d+)?"
#: The attributes that grow with training, in the order in which they are compared.
_PROGRESS_FIELDS = ("iteration", "t", "epoch_detail", "epoch", "elapsed_time")
#: Splits a path after each separator. Windows has two kinds.
_AFTER_SEPARATOR = re.compile(r"(?<=[/\\])" if os.name == "nt" else "(?<=/)")
_HDF5_MAGIC = b"\x89HDF"


class SnapshotFiles:
    """The files in the trainer's output folder that match the template `filename`.

    The match is strict, because matching files may be deleted: a user's 'snapshot_iter_best' does
    not match 'snapshot_iter_{.updater.iteration}'.

    Args:
        filename: A template for `str.format`.
        trainer: The trainer that the template is formatted with.
        written: The iteration of each file that this process has written, by file name.
    """

    def __init__(self, filename: str, trainer: Trainer, written: dict[str, int]) -> None:
        self._folder, self._written = Path(trainer.out), written
        self._fields: list[str] = []  # the attribute behind each group of the pattern
        self._pattern = ""
        self._example = ""  # one name that matches it
        for text, field, style, _ in string.Formatter().parse(filename):
            self._pattern += re.escape(text)
            self._example += text
            if field is None:
                continue
            try:
                value = f"{{{field}}}".format(trainer)
            except KeyError:  # the template uses an observation that has not been reported yet
                value = "0"
            if re.fullmatch(_NUMBER, value):
                is_grouped = re.search("[,_]", style or "")
                self._pattern += f"({_GROUPED_NUMBER if is_grouped else _NUMBER})"
                self._example += "0"
                self._fields.append(field.rpartition(".")[2])
            else:
                self._pattern += re.escape(value)
                self._example += value

    def names(self) -> list[str]:
        """List the existing files that match the template, relative to the output folder."""
        found = [""]
        for number, part in enumerate(parts := _AFTER_SEPARATOR.split(self._example), 1):
            separator = "" if number == len(parts) else part[-1]
            found = [
                prefix + entry
                for prefix in found
                for entry in {part, *(name + separator for name in self._listing(prefix))}
                if re.fullmatch(self._pattern, prefix + entry + "".join(parts[number:]))
            ]
        return sorted(name for name in found if self.path(name).is_file())

    def _listing(self, prefix: str) -> list[str]:
        folder = self._folder / prefix
        return os.listdir(folder) if folder.is_dir() else []

    def path(self, name: str) -> Path:
        return self._folder / name

    def progress(self, name: str) -> Progress | None:
        """Return a file's position in training, from its name or else its content, or None."""
        if not (match := re.fullmatch(self._pattern, name)):
            return None
        numbers = dict(zip(self._fields, match.groups(), strict=True))
        named = [float(numbers[key].replace(",", "")) for key in _PROGRESS_FIELDS if key in numbers]
        if "iteration" in numbers:
            return tuple(named)
        iteration = self._written.get(name)
        if iteration is None:
            iteration = stored_iteration(self.path(name))
        if iteration is None:
            return (*named, -1) if named else None
        return (*named, iteration)

    def latest(self) -> Path | None:
        """Return the path of the file from latest in training, or None if no file matches."""
        names = self.names()
        if len(names) < 2:
            return self.path(names[0]) if names else None
        ranked = []
        for name in names:
            if (progress := self.progress(name)) is None:
                raise ValueError(
                    f"autoload cannot tell which of {len(names)} files is the latest: neither the "
                    f"name nor the content of {self.path(name)} gives an iteration. Load one "
                    "yourself, and put {.updater.iteration} in the filename"
                )
            ranked.append((progress, name))
        return self.path(max(ranked)[1])


class _Iteration:
    value: int | None = None

    def serialize(self, serializer: Any) -> None:
        self.value = serializer["updater"]("iteration", 0)


def stored_iteration(path: Path) -> int | None:
    """Return the iteration stored in a trainer's snapshot, or None for any other file."""
    iteration = _Iteration()
    with contextlib.suppress(KeyError, ValueError):
        load(path, iteration)
    return iteration.value


def load(path: Path, target: Any) -> None:
    """Load an npz, HDF5 or safetensors file into `target`, detecting the format by content."""
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(_HDF5_MAGIC):
        load_hdf5(os.fspath(path), target)
    # Safetensors: a JSON header follows an 8-byte length. In an npz file, this byte is the
    # compression method.
    elif start[8:] == b"{":
        load_safetensors(path, target)
    else:
        load_npz(path, target)

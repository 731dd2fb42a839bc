"""Data sets of text files, with one example for each line."""

import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from catenary._src.base.provenance import picklable
from catenary._src.data.base import DatasetMixin
from catenary._src.io.protocol.files import Path

Option = str | Sequence[str | None] | None


@picklable
class TextFile:
    """A text file that is open only while it is read, so threads and processes can share it."""

    def __init__(
        self,
        path: Path,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> None:
        self.name, self._path = os.fspath(path), os.path.abspath(path)
        self._encoding = encoding or self._marked_encoding()
        self._errors, self._newline = errors, newline

    def _marked_encoding(self) -> str:
        """Return the encoding that the file's byte-order mark names, or else UTF-8."""
        with open(self._path, "rb") as file:
            encoding = json.detect_encoding(start := file.read(256))
        if b"\0" in start and encoding not in ("utf-8-sig", "utf-16", "utf-32"):
            raise ValueError(
                f"{self.name} has zero bytes, so it is not text, or is UTF-16 with no byte-order "
                "mark: save it as UTF-8, or name its encoding"
            )
        return encoding

    def _open(self, errors: str | None) -> IO[str]:
        return open(self._path, encoding=self._encoding, errors=errors, newline=self._newline)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield `(offset, line)` for each line, where `line_at(offset)` reads that line again."""
        with self._open(self._errors) as file:
            try:
                if file.read(1) != "\ufeff":  # an encoding such as "utf-16-le" keeps the mark
                    file.seek(0)
                offset = file.tell()
                while line := file.readline():
                    yield offset, line
                    offset = file.tell()
            except UnicodeError as error:
                raise ValueError(
                    f"{self.name}, line {self._first_bad_line()}, is not {self._encoding}: save "
                    "the file as UTF-8, or name its encoding"
                ) from error

    def _first_bad_line(self) -> int:
        with self._open("replace") as file:
            return next((i for i, line in enumerate(file, 1) if "\ufffd" in line), 1)

    def line_at(self, offset: int) -> str:
        """Read the line at an offset from `lines`."""
        with self._open(self._errors) as file:
            file.seek(offset)
            line = file.readline()
        if not line:
            raise ValueError(f"{self.name} has become shorter since the data set was made")
        return line


class TextDataset(DatasetMixin):
    """A data set of the lines of a text file, or of tuples of the matching lines of several files.

    Only the lines' offsets are kept in memory. Each line includes its line ending. A blank line is
    an example too, so that parallel files stay aligned; for a single file, `filter_func=str.strip`
    drops blank lines.

    Args:
        paths: A path, or a list of paths to files with the same number of lines.
        encoding: As for `open`, or a list with one for each file. The default is the encoding that
            a byte-order mark names, or else UTF-8. The mark is never part of the first line.
        errors: As for `open`, or a list with one for each file.
        newline: As for `open`, or a list with one for each file. By default every line ending
            becomes a line feed.
        filter_func: Called with one line from each file, and returns whether to keep that example.
            By default all examples are kept.
    """

    _outside_loading = ("_places",)

    def __init__(
        self,
        paths: Path | Sequence[Path],
        encoding: Option = None,
        errors: Option = None,
        newline: Option = None,
        filter_func: Callable[..., object] | None = None,
    ) -> None:
        names = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        if not names:
            raise ValueError("at least one text file is needed")
        given = {"encoding": encoding, "errors": errors, "newline": newline}
        options = [_for_each(name, option, len(names)) for name, option in given.items()]
        self._files = [TextFile(*arguments) for arguments in zip(names, *options, strict=True)]
        self._places: list[list[int]] = [[] for _ in names]
        for count, row in enumerate(itertools.zip_longest(*(f.lines() for f in self._files))):
            if None in row:
                short = self._files[row.index(None)].name
                raise ValueError(f"{short} ends after {count} lines, but another file goes on")
            if filter_func is None or filter_func(*(line for _, line in row)):
                for offsets, (offset, _) in zip(self._places, row, strict=True):
                    offsets.append(offset)

    def __len__(self) -> int:
        return len(self._places[0])

    def get_example(self, i: int) -> Any:
        if not 0 <= i < len(self):
            raise IndexError(f"index {i} is not from 0 to {len(self) - 1}")
        pairs = zip(self._files, self._places, strict=True)
        lines = tuple(file.line_at(offsets[i]) for file, offsets in pairs)
        return lines[0] if len(lines) == 1 else lines

    def close(self) -> None:
        """Do nothing, since no file stays open between reads."""


def _for_each(name: str, option: Option, count: int) -> Sequence[str | None]:
    options = [option] * count if option is None or isinstance(option, str) else option
    if len(options) != count:
        raise ValueError(f"{name} has {len(options)} entries, for {count} files")
    return options

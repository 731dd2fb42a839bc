"""The deserializer that all formats share. A format supplies only its `Reader`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any, Self

from catenary._src.io.formats.unread_keys import Coverage
from catenary._src.io.formats.values import Reader
from catenary._src.io.protocol.base import LAYERS_KEY, Deserializer, FileView, Owner

Pattern = str | Callable[[str], bool]
Patterns = Pattern | Iterable[Pattern] | None


class FileDeserializer(Deserializer):
    """Loads what a `Reader` finds. The other arguments are those of `load_npz`."""

    def __init__(self, reader: Reader, path: str, strict: bool, ignore_names: Patterns) -> None:
        self._reader, self.path, self.strict = reader, path, strict
        if isinstance(ignore_names, str) or callable(ignore_names):
            ignore_names = [ignore_names]
        self.ignore_names = list(ignore_names or ())
        for pattern in self.ignore_names:
            if not isinstance(pattern, str) and not callable(pattern):
                raise ValueError(f"ignore_names takes strings and functions, not {pattern!r}")

    def load(self, obj: Any) -> None:
        with self._reader.named_in_errors():
            super().load(obj)

    def _load_into(self, obj: Any) -> None:
        reader = self._reader
        if reader.coverage is not None:  # a nested load, from inside a `serialize` method
            obj.serialize(self)
            return
        reader.coverage = Coverage(reader, self._is_name_ignored)
        try:
            obj.serialize(self)
            reader.coverage.check(self.path, self.strict)
        finally:
            reader.coverage = None

    def __getitem__(self, key: str) -> Self:
        child = copy.copy(self)
        child.path = f"{self.path}{key.strip('/')}/"
        return child

    def __call__(self, key: str, value: Any) -> Any:
        key, reader = self._full_key(key), self._reader
        coverage = reader.coverage or Coverage(reader, self._is_name_ignored)
        if self._is_ignored(key):
            coverage.ignored.add(key)
            return value
        if key not in reader:
            coverage.absent.append(key)
            if self.strict:
                raise reader.missing(key)
            return value
        coverage.found.add(key)
        header = reader.find(key)
        return None if header is None else reader.load(key, header, value)

    def _full_key(self, key: str) -> str:
        return self.path + key.lstrip("/")

    def _is_ignored(self, key: str) -> bool:
        return self._matches(key) or self._reader.name_of(key) is None

    def _is_name_ignored(self, name: str) -> bool:
        """Whether `ignore_names` matches a file's entry, by the entry's name or by its key."""
        return self._matches(name) or any(map(self._matches, self._reader.keys_for(name)))

    def _matches(self, key: str) -> bool:
        return any(p(key) if callable(p) else p == key for p in self.ignore_names)

    def _view(self) -> FileView:
        return _ReaderView(self)


class _ReaderView(FileView):
    """The `FileView` of a `FileDeserializer`, which gets its answers from the reader."""

    def __init__(self, deserializer: FileDeserializer) -> None:
        super().__init__(deserializer)
        self._reader, self._path = deserializer._reader, deserializer.path

    def supplies(self, key: str) -> bool:
        key = self._deserializer._full_key(key)
        return not self._deserializer._is_ignored(key) and key in self._reader

    def error(self, key: str, problem: str) -> ValueError:
        return self._reader.error(self._deserializer._full_key(key), problem)

    def claim(self, owner: Owner) -> None:
        if self._reader.coverage is not None:
            self._reader.coverage.owners[self._path] = owner

    def strict_deserializer(self) -> Deserializer:
        strict = copy.copy(self._deserializer)
        strict.strict = True
        return strict

    def layer_table(self) -> Any:
        reader, folder = self._reader, self._reader.folder_of(self._path)
        if folder is None or not reader.has_name(name := folder + LAYERS_KEY):
            return None
        header = reader.find_name(name)
        return None if header is None else reader.load(self._path + LAYERS_KEY, header, None)

    def subfolders(self, expected: list[str]) -> list[str]:
        return self._reader.subfolders(self._path, expected)

    def value_keys(self) -> list[str]:
        return self._reader.inside(self._reader.folder_of(self._path), are_folders=False)

    def lists_in_layer_order(self) -> bool:
        # Only catenary's snapshots have `_random_state`. Had the keys been sorted, it would come
        # before 'updater/'.
        reader = self._reader
        return reader.has_name("_random_state") and reader.names()[0].startswith("updater/")

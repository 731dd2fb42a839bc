"""Checking after a load that the file has no unread entries, like PyTorch's unexpected keys."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from catenary._src.base.dtypes import is_inexact
from catenary._src.base.user_frames import user_line
from catenary._src.io.protocol.base import LAYERS_KEY, Owner

if TYPE_CHECKING:
    from catenary._src.io.formats.values import Reader

_MAX_LISTED = 20


class Coverage:
    """The keys that one load has requested. See `Reader` for *key*, *name*, *path* and *folder*.

    Attributes:
        found: The requested keys that the file has.
        absent: The requested keys that the file lacks.
        ignored: The requested keys that `ignore_names` or `rename` excludes.
        owners: The paths whose direct entries all belong to one link or to one update rule.
    """

    def __init__(self, reader: Reader, is_name_ignored: Callable[[str], bool]) -> None:
        self._reader, self._is_name_ignored = reader, is_name_ignored
        self.found: set[str] = set()
        self.absent: list[str] = []
        self.ignored: set[str] = set()
        self.owners: dict[str, Owner] = {}

    def check(self, path: str, strict: bool) -> None:
        """Check the finished load of the object at `path` against all the entries in the file.

        Raise if nothing matched, or if a parameter or an optimizer's state was left unread. Only
        warn about whole links that the model lacks. Without `strict`, links are not checked.
        """
        if not self.found:
            self._refuse_no_match(path)
        folders = self._owned_folders(strict)
        if not folders:
            return
        reader = self._reader
        handled = {reader.name_of(key) for key in self.found | self.ignored}
        entered = {folder for name in handled if name for folder in reader.folders_above(name)}
        if folders.get("", Owner.RULE) is not Owner.RULE and reader.folder_of("") is None:
            folders = dict.fromkeys(entered) | folders  # a renamed model may be in any folder
        unread: dict[str, None] = {}
        for name in reader.names():
            above = reader.folders_above(name)
            last = name.removeprefix(above[-1])
            if name in handled or last == LAYERS_KEY or self._is_name_ignored(name):
                continue
            owner = folders.get(above[-1])
            if owner is Owner.RULE:
                if not last.startswith("_"):
                    raise reader.error_at(
                        name,
                        "is state that this optimizer lacks, so another kind seems to have "
                        "written the file. If the rest does fit, put such keys in ignore_names",
                    )
            elif owner is Owner.LINK and self._may_be_parameter(name):
                raise reader.error_at(
                    name,
                    "is in the file, but the link has no such parameter. To load without it, "
                    f"pass ignore_names={name!r} or strict=False",
                )
            else:  # find the outermost unread folder, and report it if its parent is a link
                for outer, inner in itertools.pairwise([*above, name]):
                    if inner not in entered:
                        if folders.get(outer, Owner.RULE) is not Owner.RULE:
                            unread[inner] = None
                        break
        if unread:
            message = (
                f"{reader.name}: the load passed over {_listed(list(unread))}, which the "
                "model lacks. If that is meant, pass ignore_names or strict=False"
            )
            warnings.warn_explicit(message, UserWarning, *user_line())

    def _refuse_no_match(self, path: str) -> None:
        reader = self._reader
        if self.absent:
            wanted = f"such as {reader.name_of(self.absent[0])!r}"
        elif self.ignored or not self.owners:
            return
        else:
            wanted = "which has no registered parameters"
        names = sorted(name for name in reader.names() if not name.endswith(LAYERS_KEY))
        if self.absent or any(name.startswith(reader.folder_of(path) or path) for name in names):
            raise KeyError(
                f"{reader.name} has no key of the object being loaded, {wanted}. "
                f"Its first keys are {names[:3]}"
            )

    def _owned_folders(self, strict: bool) -> dict[str, Owner | None]:
        """Map the file's folders to their owners. None marks a link whose entries are unknown."""
        reader = self._reader
        owners = {p: owner for p, owner in self.owners.items() if strict or owner is Owner.RULE}
        folders: dict[str, Owner | None] = {"": None} if owners.get("") is Owner.LINK else {}
        places = {(path, reader.folder_of(path)) for path in owners}
        places |= {
            (_path_of(key), reader.folders_above(str(reader.name_of(key)))[-1])
            for key in self.found
        }
        # A key that `rename` maps to None could correspond to any name in its link's folder.
        unknown = {_path_of(key) for key in self.ignored if reader.name_of(key) is None}
        for path, folder in sorted((p, f) for p, f in places if f is not None and p in owners):
            if folder or not path:  # top-level names may belong to many different links
                folders[folder] = None if path in unknown else owners[path]
        return folders

    def _may_be_parameter(self, name: str) -> bool:
        """Whether an entry is float or complex, unlike a count or a note saved beside a model."""
        header = self._reader.find_name(name)
        return header is not None and is_inexact(header.dtype)


def _path_of(key: str) -> str:
    return key[: key.rfind("/") + 1]


def _listed(names: list[str]) -> str:
    rest = len(names) - _MAX_LISTED
    return ", ".join(map(repr, names[:_MAX_LISTED])) + (f" and {rest} more" if rest > 0 else "")

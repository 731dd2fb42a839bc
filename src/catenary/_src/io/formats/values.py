"""Value conversion shared by all formats: `to_array` for saving, and `Reader` for loading."""

import contextlib
import dataclasses
import functools
import itertools
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy

from catenary._src.autograd.variable import Variable
from catenary._src.base import gpu
from catenary._src.base.arrays import Array, Shape, is_array, is_writeable
from catenary._src.base.config import config
from catenary._src.base.devices import overwrite
from catenary._src.base.user_frames import is_users_frame
from catenary._src.io.protocol.base import Serializer
from catenary._src.io.protocol.casting import LossyCastError, cast_array, cast_scalar
from catenary._src.io.protocol.files import size_limit_message
from catenary._src.io.protocol.transaction import before_writing

if TYPE_CHECKING:
    from catenary._src.io.formats.unread_keys import Coverage

#: The greatest expansion ratio of a deflate stream: 2 bits can encode 258 bytes.
DEFLATE_RATIO = 1032
#: The exceptions that code raises when data has an unexpected structure.
MALFORMED_DATA_ERRORS = (
    AttributeError,
    LookupError,
    OverflowError,
    RecursionError,
    TypeError,
    ValueError,
)
#: The limit on the rows of an empty array, which take no space in a file but do in a list.
_MAX_EMPTY_ROWS = 1 << 16


class ArgumentError(TypeError):
    """A fault in an argument of the load, such as `rename`, for which the file is not to blame."""


def save_into(serializer: Serializer, obj: Any) -> None:
    """Save an object that has a `serialize` method, or the values of a dict."""
    if isinstance(obj, dict) and not hasattr(obj, "serialize"):
        for key, value in obj.items():
            serializer(key, value)
    else:
        serializer.save(obj)


def to_array(key: str, value: Any) -> Array:
    """Copy `value` into a host array of numbers or text. `key` is for error messages."""
    if isinstance(value, Variable):
        raise TypeError(f"cannot save {key!r}: it is a Variable, so pass its `array`")
    try:
        array = numpy.array(gpu.to_host(value))
    except ValueError as error:
        raise ValueError(f"cannot save {key!r}: {error}") from None
    if array.dtype.hasobject:
        raise TypeError(
            f"cannot save {key!r}: this {type(value).__name__} would need pickling. Save numbers, "
            "strings (such as JSON), arrays of those, or None"
        )
    return array


@dataclasses.dataclass(frozen=True)
class ArrayHeader:
    """The header of an array in a file. `read()` loads the data."""

    shape: Shape
    dtype: numpy.dtype[Any]
    read: Callable[[], Array]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * max(self.dtype.itemsize, 1)


class Reader:
    """Reads one file's arrays, and converts each to the type of the value that it replaces.

    The total size of the arrays read is limited by `config.max_load_bytes`. A subclass for a format
    defines `names`, `has_name` and `find_name`.

    A *key* is what a `serialize` method asks for, and a *name* is what the file calls the entry.
    The two differ only under safetensors' `rename`. A *path* is a prefix of keys, such as 'a/b/',
    and a *folder* is a prefix of names.
    """

    #: The keys that the current load has requested.
    coverage: "Coverage | None" = None
    #: The characters that end a folder in a name.
    separators = "/"

    def __init__(self, name: object) -> None:
        self.name = str(name)
        self._sizes: dict[str, int] = {}
        self._total = 0

    def names(self) -> list[str]:
        """The names of all entries, in the file's order."""
        raise NotImplementedError

    def has_name(self, name: str) -> bool:
        """Whether the file has an entry called `name`."""
        raise NotImplementedError

    def find_name(self, name: str) -> ArrayHeader | None:
        """Return the header of an entry, or None if the saved value was None."""
        raise NotImplementedError

    def name_of(self, key: str) -> str | None:
        """Return the file's name for `key`, or None if the key is to be skipped."""
        return key

    def keys_for(self, name: str) -> list[str]:
        """Return the keys, other than `name` itself, that are known to map to `name`."""
        return []

    def folder_of(self, path: str) -> str | None:
        """Return the folder that holds the keys under `path`, or None if it is unknown."""
        return path

    def folders_above(self, name: str) -> list[str]:
        """List the folders that contain an entry: '', 'a/' and 'a/b/' for 'a/b/W'."""
        return ["", *(name[: i + 1] for i, x in enumerate(name) if x in self.separators)]

    def subfolders(self, path: str, expected: list[str]) -> list[str]:
        """The folders directly under `path`. See `FileView.subfolders`."""
        return self.inside(self.folder_of(path), are_folders=True)

    def inside(self, folder: str | None, are_folders: bool) -> list[str]:
        """List the subfolders, or else the entries, directly in `folder`, in file order."""
        return list(self._tree.get((folder, are_folders), ()))

    def _listed_names(self) -> list[str]:
        return self.names()

    @functools.cached_property
    def _tree(self) -> dict[tuple[str | None, bool], dict[str, None]]:
        """Map `(folder, are_folders)` to the folder's subfolders or entries, in file order."""
        tree: dict[tuple[str | None, bool], dict[str, None]] = {}
        for name in self._listed_names():
            above = self.folders_above(name)
            for outer, inner in itertools.pairwise(above):
                tree.setdefault((outer, True), {})[inner[len(outer) : -1]] = None
            tree.setdefault((above[-1], False), {})[name[len(above[-1]) :]] = None
        return tree

    def __contains__(self, key: str) -> bool:
        return (name := self.name_of(key)) is not None and self.has_name(name)

    def find(self, key: str) -> ArrayHeader | None:
        """Return the header for a key that the file has, or None if the saved value was None."""
        return self.find_name(str(self.name_of(key)))

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Add the file's name to errors from a load, since `serialize` methods do not know it.

        An error inside catenary's own `serialize` methods means that the file is bad, and becomes a
        ValueError. An error that passed through user code may be a bug in that code, so it keeps
        its type and gains a note.
        """
        try:
            yield
        except MALFORMED_DATA_ERRORS as error:
            if not self._sizes or self.is_named_in(error) or isinstance(error, ArgumentError):
                raise
            if not _is_library_error(error):
                error.add_note(f"while loading {self.name}")
                raise
            problem = str(error) if type(error) is ValueError else repr(error)
            last = next(reversed(self._sizes))
            raise ValueError(f"{self.name}: {problem} (the last key read was {last!r})") from error

    def error(self, key: str, problem: str) -> ValueError:
        """An error that names the file and the key."""
        return self.error_at(self.name_of(key) or key, problem)

    def error_at(self, name: str, problem: str) -> ValueError:
        """Like `error`, but for an entry's name in the file instead of a key."""
        return ValueError(f"{self.name}: {name!r} {problem}")

    def is_named_in(self, error: Exception) -> bool:
        """Whether the message starts with the file's name, as from `error` and `missing`."""
        return bool(error.args) and str(error.args[0]).startswith(self.name)

    def missing(self, key: str) -> KeyError:
        """The error for a key that the file lacks."""
        return KeyError(f"{self.name} has no {key!r}")

    def load(self, key: str, header: ArrayHeader, value: Any) -> Any:
        """Read `header`, and convert it to the type of `value`. An array is filled in place."""
        if is_array(value) and header.shape != value.shape:
            raise self.error(key, f"has shape {header.shape}, but its target has {value.shape}")
        is_scalar = isinstance(value, int | float | complex | str | bytes | numpy.generic)
        if is_scalar and math.prod(header.shape) != 1:
            raise self.error(key, f"has shape {header.shape}, but its target is a single value")
        self._count(key, header)
        array = header.read()
        array = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
        if array.dtype.kind == "U" and (array.reshape(-1).view("u4") > sys.maxunicode).any():
            raise self.error(key, "is damaged: its text is not Unicode")
        if value is None:
            return array
        if is_array(value):
            if not is_writeable(value):
                raise self.error(key, "cannot be loaded: its target is read-only")
            array = self._cast(key, cast_array, array, value.dtype)
            before_writing(value)
            overwrite(value, array)
            return value
        if is_scalar:
            return self._cast(key, cast_scalar, array, value)
        if array.ndim == 0:
            raise self.error(key, f"is a single value, but its target is a {type(value).__name__}")
        if not array.nbytes and len(array) > _MAX_EMPTY_ROWS:
            raise self.error(key, f"is damaged: it claims {len(array):,} empty rows")
        return type(value)(array.tolist() if array.ndim == 1 else array)

    def _count(self, key: str, header: ArrayHeader) -> None:
        total = self._total - self._sizes.get(key, 0) + header.nbytes
        if total > config.max_load_bytes:
            raise self.error(key, size_limit_message(header.nbytes))
        self._total, self._sizes[key] = total, header.nbytes

    def _cast(self, key: str, cast: Callable[[Array, Any], Any], array: Array, target: Any) -> Any:
        try:
            return cast(array, target)
        except LossyCastError as problem:
            raise self.error(key, str(problem)) from None


def _is_library_error(error: Exception) -> bool:
    """Whether the traceback of `error` has only catenary, NumPy and the standard library."""
    return not any(
        is_users_frame(frame)
        and str(frame.f_globals.get("__name__")).partition(".")[0] not in sys.stdlib_module_names
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )

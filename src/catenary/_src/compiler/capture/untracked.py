"""`Untracked`, which hides the library's bookkeeping from a compiled step that can reach it."""

from typing import Any, Generic, TypeVar

from catenary._src.base.provenance import pickled_as

T = TypeVar("T")


@pickled_as("Sealed")
class Untracked(Generic[T]):
    """A box whose contents are neither guarded by a step nor restored after an error.

    It works because discovery does not look inside the compiler's own classes.
    """

    _skips_load_rollback = True  # see io/protocol/transaction.py

    def __init__(self, contents: T) -> None:
        self._contents = contents

    def __setstate__(self, state: dict[str, Any]) -> None:
        (self._contents,) = state.values()  # older files have another name for it

    def get(self) -> T:
        return self._contents

"""Keeping the steps' choices of shapes in a snapshot, so that a resumed run makes the same ones."""

from typing import Any

from catenary._src.base.provenance import picklable
from catenary._src.io.protocol.entries import as_json, is_loading, optional_json


@picklable
class SavedShapes:
    """The state of each compiled step's `ShapePolicy`, by the name of its function.

    Steps read and write it while it is `modes.saved_shapes`. It is not a plain dict, since a step
    that can reach a dict guards its items.
    """

    def __init__(self) -> None:
        self._states_by_step: dict[str, dict[str, Any]] = {}
        self._at_start: tuple[int, dict[str, dict[str, Any]]] | None = None

    def begin(self, iteration: int) -> None:
        """Start an iteration. If that is a repeat after an error, forget the calls that it made."""
        if self._at_start is not None and self._at_start[0] == iteration:
            self._states_by_step = self._at_start[1]
        self._at_start = iteration, dict(self._states_by_step)

    def __getitem__(self, name: str) -> dict[str, Any]:
        return self._states_by_step.get(name, {})

    def __setitem__(self, name: str, state: dict[str, Any]) -> None:
        self._states_by_step[name] = state

    def serialize(self, serializer: Any, key: str) -> None:
        """Save or load the states. A run with no compiled step has no such key."""
        if is_loading(serializer):
            self._states_by_step, self._at_start = optional_json(serializer, key) or {}, None
        elif self._states_by_step:
            as_json(serializer, key, self._states_by_step)

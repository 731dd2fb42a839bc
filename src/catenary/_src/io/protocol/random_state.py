"""Finding the global random generators, and validating a generator's loaded state."""

import random
from typing import Any

import numpy


def checked_state(state: Any) -> Any:
    """Return `state` after a bounds check of its buffer position, since a bad one crashes NumPy."""
    if not isinstance(state, dict):
        raise ValueError(f"a saved random state must be a dict, not {type(state).__name__}")
    if state.get("bit_generator") == "MT19937":
        position, size = state["state"]["pos"], 624
    else:  # of the other bit generators, only Philox has a buffer
        position, size = state.get("buffer_pos", 0), 4
    if not 0 <= position <= size:
        raise ValueError(f"a saved random state has the position {position}, in a table of {size}")
    return state


def global_generators() -> list[Any]:
    """Return the objects behind the functions of `numpy.random` and of `random`."""
    return [getattr(draw, "__self__", None) for draw in (numpy.random.rand, random.random)]

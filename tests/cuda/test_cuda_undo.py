"""A call that raises leaves large arrays on a GPU as they were."""

import copy

import numpy as np
import pytest

import catenary as ct
from catenary._compiler.front import snapshot


@pytest.mark.parametrize("has_room", [True, False])
def test_a_large_array_is_restored(cupy, has_room, monkeypatch):
    data = cupy.zeros(1000)

    @ct.compile
    def step():
        data[3:] += 1
        raise KeyError

    monkeypatch.setattr(snapshot, "LARGE_BYTES", 100)
    if not has_room:
        monkeypatch.setattr(copy, "deepcopy", lambda _: np.empty(2**60, np.uint8))
    with pytest.raises(KeyError):
        step()
    assert not data.get().any()

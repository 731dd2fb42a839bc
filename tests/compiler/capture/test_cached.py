"""The result of an `lru_cache` is compared whole before each native call."""

import argparse
import collections
import dataclasses
import functools
import io
import pathlib

import numpy as np
import pytest

from tests.compiler.capture.twins import SETTLE, like_eager, warnings_like_eager

X = np.arange(3, dtype="f")


@dataclasses.dataclass
class Settings:
    scale: float = 2.0
    folder: pathlib.Path = pathlib.Path("out")
    shift = 1.0

    def factor(self):
        return self.scale + self.shift


def cyclic():
    items = [2.0]
    items.append(items)
    return items


def rename(table):
    table["longer"] = table.pop("a")


#: How to make the result, to read a number from it, and to change that number.
CASES = {
    "a key": (lambda: {"a": 1}, lambda c: len(next(iter(c))), rename),
    "the nesting": (lambda: [[1], []], lambda c: len(c[0]), list.reverse),
    "an order": (
        lambda: collections.OrderedDict(a=1, bb=1),
        lambda c: len(next(iter(c))),
        lambda c: c.move_to_end("a"),
    ),
    "a namespace": (
        lambda: argparse.Namespace(scale=2.0),
        lambda c: c.scale,
        lambda c: setattr(c, "scale", 3.0),
    ),
    "a cycle": (cyclic, lambda c: c[1][0], lambda c: c.__setitem__(0, 3.0)),
    "a field": (Settings, lambda c: c.factor(), lambda c: setattr(c, "scale", 3.0)),
    "a class's attribute": (Settings, lambda c: c.shift, lambda c: setattr(type(c), "shift", 3.0)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_cached_result_is_native_and_current(name, monkeypatch):
    make, read, change = CASES[name]

    def scenario(wrap):
        monkeypatch.setattr(Settings, "shift", 1.0)
        cached = functools.cache(make)
        step = wrap(lambda x: x * read(cached()))
        yield [step(X) for _ in range(SETTLE)]
        change(cached())
        yield [step(X) for _ in range(SETTLE)]

    like_eager(scenario)


def test_a_step_that_writes_into_a_cached_result_does_so_on_each_call():
    def scenario(wrap):
        cached = functools.cache(lambda: {"calls": 0})

        @wrap
        def step(x):
            cached()["calls"] += 1
            return x * 2

        for _ in range(2 * SETTLE):
            yield step(X), cached()["calls"]
            cached()["calls"] = 0

    (warning,) = warnings_like_eager(scenario)
    assert "changes the cached result" in warning


def test_a_cached_result_that_cannot_be_compared_is_eager():
    def scenario(wrap):
        cached = functools.cache(lambda: argparse.Namespace(scale=2.0))
        cached().other = io.StringIO()
        step = wrap(lambda x: x * cached().scale)
        yield [step(X) for _ in range(SETTLE)]

    (warning,) = warnings_like_eager(scenario)
    assert "no guard can read" in warning

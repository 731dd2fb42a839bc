"""Changes that leave every shape, length and key as it was."""

import typing

import numpy as np
import pytest

from tests.compiler.capture.twins import SETTLE, like_eager


@pytest.mark.parametrize("is_argument", [True, False])
def test_another_dtype_of_the_same_size_gets_its_own_variant(is_argument):
    def scenario(wrap):
        held = {}
        step = wrap(lambda x=None: (held["x"] if x is None else x) * 3)
        for dtype in np.float32, np.int32, np.uint32:
            held["x"] = np.arange(4, dtype=dtype)
            for _ in range(SETTLE):
                yield step(held["x"].copy()) if is_argument else step()

    like_eager(scenario, compilations=3)


@pytest.mark.parametrize("keys", ["ab", (1, 2)], ids=["strings", "numbers"])
def test_the_order_of_a_dict_is_watched(keys):
    def scenario(wrap):
        parts = {key: np.full(2, float(i)) for i, key in enumerate(keys)}
        step = wrap(lambda: np.concatenate(list(parts.values())))
        for key in keys:
            for _ in range(SETTLE):
                yield step()
            parts[key] = parts.pop(key)

    like_eager(scenario)


def test_a_step_can_tell_whether_two_tuples_are_one():
    def scenario(wrap):
        array = np.ones(2)
        kept = [(array, 1)]
        step = wrap(lambda batch: batch[0] * (2 if batch is kept[0] else 3))
        for batch in kept[0], (array, 1), kept[0]:
            yield [step(batch) for _ in range(SETTLE)]

    like_eager(scenario)


class Weights(typing.NamedTuple):
    scale: np.ndarray
    rest: tuple

    def apply(self, x):
        return x * self.scale + self.rest[0]


@pytest.mark.parametrize("way", ["the step", "a method", "an array of objects", "directly in one"])
def test_an_array_in_a_tuple_that_cannot_be_replaced_is_current(way):
    def scenario(wrap):
        weights = Weights(np.ones(2), (np.ones(2),))
        apply, boxed = weights.apply, np.empty(2, object)
        boxed[0], boxed[1] = weights, weights.scale
        ways = {"a method": lambda x: apply(x), "an array of objects": lambda x: boxed[0].apply(x)}
        ways["directly in one"] = lambda x: x * boxed[1]
        step = wrap(ways.get(way, apply))
        for array in weights.scale, weights.rest[0], weights.scale:
            array += 1
            yield [step(np.ones(2)) for _ in range(SETTLE)]

    like_eager(scenario)

"""Walks of object graphs visit each object once, whatever their shape and depth."""

import collections
import functools

import pytest

from catenary._src.base import object_graph
from catenary._src.base.object_graph import contents


def flat(value):
    return object_graph.flatten(value, contents, lambda x: type(x) in (int, str))


def test_a_walk_is_breadth_first_and_ends_on_a_cycle():
    shared = ["c"]
    root = [{"a": shared}, (shared,), "b"]
    shared.append(root)
    found = list(object_graph.walk([root], contents))
    assert list(map(id, found)) == list(map(id, [root, *root, "a", shared, "c"]))


def test_a_walk_needs_no_recursion():
    chain = functools.reduce(lambda inner, _: [inner], range(5000), "end")
    assert list(object_graph.walk([chain], contents))[-1] == "end"


def test_flat_forms_are_equal_only_for_graphs_of_one_shape():
    def graphs():
        shared = [1]
        return [[1], []], [[], [1]], [[1], [1]], [shared, shared], [(1,), [1]], [1, 1], {1: 1}

    for i, first in enumerate(graphs()):
        assert [flat(first) == flat(x) for x in graphs()] == [i == j for j in range(7)]


def test_attributes_come_from_slots_and_the_dict_and_run_no_code():
    class Base:
        __slots__ = ("empty", "filled")

    class Derived(Base):
        def __getattr__(self, name):
            raise AssertionError(name)

    value = Derived()
    value.filled, value.other = 1, 2
    assert object_graph.attributes(value) == {"filled": 1, "other": 2}


@pytest.mark.parametrize("kind", [list, set, collections.deque, collections.Counter, bytearray])
def test_a_container_is_refilled_with_what_it_held(kind):
    container = kind([1, 2, 2])
    items = object_graph.shallow_copy(container)
    assert object_graph.holds(container, items)
    container.clear()
    assert not object_graph.holds(container, items)
    object_graph.refill(container, items)
    assert container == kind([1, 2, 2])

"""The loop op: its meaning against plain Python loops, and its invariants."""

import numpy as np
import pytest

from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.build import apply
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.ir.interpreter import interpret
from catenary._src.compiler.ir.loop import loop
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.verify import InvalidGraph, verify
from tests.compiler.ir.nodes import given

CARRY, ROW, FACTOR = given(0, (2,)), given(1, (2,)), given(2, ())
NEXT = apply(Op.ADD, apply(Op.MULTIPLY, CARRY, FACTOR), ROW)
START, ROWS = np.array([1, -2], "f4"), np.arange(10, dtype="f4").reshape(5, 2)


def horner(checks=(), **options):
    body = Graph((NEXT, CARRY), checks=checks)
    results, checks = loop(body, [given(0, (2,))], [given(1, (5, 2))], [FACTOR], 5, **options)
    graph = Graph(tuple(results), checks=tuple(checks))
    verify(graph)
    return graph


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("trips", [-1, 0, 1, 3, 5, 9])
def test_a_loop_visits_the_first_rows_and_leaves_the_others_zero(trips, reverse):
    graph = horner(trips=given(3, (), "i4"), reverse=reverse)
    last, stack = interpret(graph, [START, ROWS, np.array(3, "f4"), np.array(trips, "i4")])
    carry, expected = START, np.zeros_like(ROWS)
    for t in list(range(5))[: max(trips, 0)][:: -1 if reverse else 1]:
        expected[t], carry = carry, 3 * carry + ROWS[t]
    np.testing.assert_array_equal(last, carry, strict=True)
    np.testing.assert_array_equal(stack, expected, strict=True)


@pytest.mark.parametrize(("start", "doublings"), [(1, 7), (60, 1), (100, 0), (0, 9)])
def test_a_while_loop_tests_its_condition_before_each_iteration(start, doublings):
    x = given(0, ())
    twice = apply(Op.ADD, x, x)
    body = Graph((twice, apply(Op.LESS, twice, 100), build.constant(1)))
    results, _ = loop(body, [x, apply(Op.LESS, x, 100)], [], [], 9, condition=1)
    last, going, ran = interpret(Graph(tuple(results)), [np.array(start, "f4")])
    assert (last, going, ran.sum()) == (start * 2**doublings, start == 0, doublings)


@pytest.mark.parametrize(("trips", "holds"), [(3, True), (4, False), (5, False)])
def test_a_check_counts_only_in_the_iterations_that_run(trips, holds):
    is_not_six = build.everywhere(apply(Op.NOT_EQUAL, ROW, 6))
    graph = horner((is_not_six,), trips=build.constant(trips))
    assert (interpret(graph, [START, ROWS, np.array(3, "f4")]) is not None) == holds


@pytest.mark.parametrize(
    ("carry", "sequence", "rule"),
    [
        (given(0, (3,)), given(1, (5, 2)), "keeps its shape"),
        (given(0, (2,)), given(1, (4, 2)), "have its length"),
        (given(0, (2,)), given(1, (5, 2), "f8"), "feeds its body"),
    ],
)
def test_operands_that_do_not_fit_the_body_are_invalid(carry, sequence, rule):
    results, _ = loop(Graph((NEXT,)), [carry], [sequence], [FACTOR], 5)
    with pytest.raises(InvalidGraph, match=rule):
        verify(Graph(tuple(results)))


def test_the_text_of_a_graph_tells_different_loops_apart():
    other_body = loop(Graph((ROW, CARRY)), [CARRY], [given(1, (5, 2))], [FACTOR], 5)[0]
    assert len({*map(str, [horner(), horner(reverse=True), Graph(tuple(other_body))])}) == 3

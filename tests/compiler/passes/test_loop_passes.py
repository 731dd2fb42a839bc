"""Pruning and hoisting keep a loop's meaning, and take out of it what they should."""

import pytest

from catenary._src.compiler.ir import build
from catenary._src.compiler.ir.build import apply
from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.ir.loop import loop
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.verify import verify
from catenary._src.compiler.passes.pipeline import PASSES, optimize
from tests.compiler.ir.nodes import given
from tests.compiler.ir.random_graphs import assert_same_run
from tests.compiler.ir.random_loops import random_loop
from tests.compiler.passes.test_pipeline import interpreted

A, B, C = (given(i, (3,)) for i in range(3))


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 1000), marks=pytest.mark.slow)], ids=str
)
def test_each_pass_keeps_the_meaning_of_loops(seeds):
    kinds = set()
    for seed in seeds:
        graph, inputs = random_loop(seed)
        verify(graph)
        expected = interpreted(graph, inputs)
        for x in loops_of(graph):
            kinds |= {("reverse", x.reverse), ("while", x.condition is not None)}
            kinds.add(("nested", bool(loops_of(x.body))))
        for transform in PASSES:
            print(seed, transform.__name__)
            graph = transform(graph)
            verify(graph)
            assert_same_run(interpreted(graph, inputs), expected)
    assert len(kinds) == 6


def loops_of(graph):
    return [node.detail for node in graph.nodes() if node.op is Op.LOOP]


def ops_of(graph):
    return {node.op for node in graph.nodes()} - {Op.INPUT, Op.CONSTANT, Op.VIEW}


def test_what_only_an_unused_result_needs_is_dropped_from_earlier_loops_too():
    (a, stack), _ = loop(Graph((apply(Op.SIN, A), apply(Op.EXP, A))), [A], [], [], 9)
    (b, _), _ = loop(Graph((apply(Op.COS, A), apply(Op.ADD, B, C))), [a, B], [stack], [], 9)
    assert [ops_of(x.body) for x in loops_of(optimize(Graph((b,))))] == [{Op.SIN}, {Op.COS}]


@pytest.mark.parametrize(("length", "inside"), [(9, {Op.ADD}), (1, {Op.ADD, Op.EXP})])
def test_invariant_code_leaves_a_loop_but_not_a_branch(length, inside):
    body = Graph((apply(Op.ADD, A, apply(Op.EXP, B)), B))
    (y, _), _ = loop(body, [A, B], [], [], length, trips=given(2, (), "?"))
    assert [ops_of(x.body) for x in loops_of(optimize(Graph((y,))))] == [inside]


def test_a_sequence_that_repeats_one_row_is_never_written_out():
    rows = build.broadcast(B, (10**9, 3))
    (y,), _ = loop(Graph((apply(Op.ADD, A, B),)), [A], [rows], [], 10**9)
    assert max(node.size for node in optimize(Graph((y,))).nested_nodes()) == 3

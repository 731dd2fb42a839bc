import pytest

from catenary._src.compiler.ir.interpreter import interpret
from catenary._src.compiler.ir.ops import Op
from catenary._src.compiler.ir.verify import verify
from catenary._src.compiler.passes.pipeline import PASSES
from tests.compiler.ir.random_graphs import assert_same_run, random_graph


def interpreted(graph, inputs):
    stored = [x.copy() for x in inputs]
    return interpret(graph, stored), stored


@pytest.mark.parametrize(
    "seeds", [range(400), pytest.param(range(400, 5000), marks=pytest.mark.slow)], ids=str
)
def test_each_pass_keeps_a_graph_valid_and_its_meaning_the_same(seeds):
    seen, failed_checks = set(), 0
    for seed in seeds:
        graph, inputs = random_graph(seed)
        verify(graph)
        expected = interpreted(graph, inputs)
        seen |= {node.op for node in graph.nodes()}
        failed_checks += expected[0] is None
        for transform in PASSES:
            print(seed, transform.__name__)
            graph = transform(graph)
            verify(graph)
            assert_same_run(interpreted(graph, inputs), expected)
    assert seen == set(Op) - {Op.LOOP}  # loops have random graphs of their own
    assert 0 < failed_checks < len(seeds) / 4

"""The pass pipeline: the order in which the graph-to-graph passes run."""

from catenary._src.compiler.ir.graph import Graph
from catenary._src.compiler.ir.verify import verify
from catenary._src.compiler.passes.half import widen_half
from catenary._src.compiler.passes.layout import follow_memory_order
from catenary._src.compiler.passes.long_sums import widen_scatters
from catenary._src.compiler.passes.loops import optimize_loops
from catenary._src.compiler.passes.padding import read_from_padded
from catenary._src.compiler.passes.products import join_products, put_windows_first, trim_products
from catenary._src.compiler.passes.scatters import join_scatters
from catenary._src.compiler.passes.simplify import simplify
from catenary._src.compiler.passes.sums import reuse_sums


def optimize_bodies(graph: Graph) -> Graph:
    """Run all the passes inside each loop. The later passes see what it hoists."""
    return optimize_loops(graph, optimize)


PASSES = (
    optimize_bodies,
    widen_half,
    join_scatters,
    widen_scatters,
    simplify,
    join_products,
    reuse_sums,
    trim_products,
    put_windows_first,
    follow_memory_order,
    read_from_padded,
)


def optimize(graph: Graph) -> Graph:
    """An equivalent graph that is ready for `fuse`."""
    verify(graph)
    for transform in PASSES:
        graph = transform(graph)
    verify(graph)
    return graph

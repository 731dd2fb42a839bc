"""From the graph of one example's gradients to the graph that clips and sums those of a chunk.

Start with `plans.py`, which says what to compute, and `chunk_graph.py`, which builds the result.
`factors.py` and `norms.py` find a gradient's norm without forming the gradient. The import rule of
`compiler/per_example` applies.
"""

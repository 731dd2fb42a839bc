"""Per-example gradients: their clipped sum, their norms, and the gradients themselves.

Start with `runner.py`. `capture` traces a loss for one example and runs it over a `Batch`. `passes`
rewrite that example's graph into the graph for a chunk. `results.py` collects what the chunks and
the eager loop give, and `rounding.py` bounds the error of the sum.

This package may import all of the compiler but `api.py`, and `nn` and the layers below it.
"""

"""Gradient clipping inside the graph (`in_graph.py`) and on trees of arrays (`trees.py`).

Start with `in_graph.py`. The arithmetic is in the `clipping` package. The import rule of
`functions` applies.
"""

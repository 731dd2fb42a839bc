"""Reverse mode.

Start with `backward.py`, which walks the graph and calls `steps.py` for each node. The import rule
of `autograd` applies.
"""

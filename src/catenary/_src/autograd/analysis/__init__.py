"""Questions about a recorded graph: which zeros are structural, and which nodes are equal.

Start with `structural_zeros.py`. The import rule of `autograd` applies.
"""

"""The differentiable functions of `catenary.functions`, by subject.

A function checks its arguments with `operands.py`, and then either composes other functions or
applies a node of a family in `autograd/families.py`. Start with `math/elementary.py`.

This package may import `base`, `exports`, `autograd`, `clipping` and `io`.
"""

"""Collecting values, such as a loss, from inside a model, and averaging them.

Start with `reporter.py`.

This package may import `base`, `exports`, `autograd`, `clipping` and `io`.
"""

"""Solvers that minimise a fixed loss by themselves.

Start with `minimize.py`, which drives SciPy's. The import rule of `optim` applies.
"""

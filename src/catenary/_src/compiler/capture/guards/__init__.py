"""Guards: the checks before each call that a compiled variant still fits the step's state.

Start with `guards.py`. The import rule of `compiler/capture` applies.
"""

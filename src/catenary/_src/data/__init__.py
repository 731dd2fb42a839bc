"""Data sets and their batches.

Start with `base.py`, which has the base classes, and `convert.py`, which stacks examples.

This package may import `transforms`, `nn` and the layers below `nn`, but not the compiler.
"""

"""Emitting CUDA C for each kind of kernel.

Start with `parts.py`. The import rule of `compiler/cuda` applies.
"""

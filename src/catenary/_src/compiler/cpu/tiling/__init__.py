"""Cutting kernels into tiles of rows that stay in cache, and choosing their layouts.

Start with `stages.py`. The import rule of `compiler/cpu` applies.
"""

"""The lowering rules, which say how each NumPy function becomes graph nodes.

Start with `registry.py`. The import rule of `compiler/trace` applies.
"""

"""Functions that reshape, index, join, split and pad arrays. Nearly all are linear nodes.

Start with `shape.py`. The import rule of `functions` applies.
"""

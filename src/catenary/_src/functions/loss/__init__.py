"""Losses, and the metrics that have no gradient.

Start with `cross_entropy.py`. The import rule of `functions` applies.
"""

"""Functions that combine the elements along axes: sums, extremes, products, variances and norms.

Start with `reduction.py`. The import rule of `functions` applies.
"""

"""Elementwise functions.

Start with `arithmetic.py` for the nodes behind the operators, and `elementary.py` for the one-line
definition of a smooth function. The import rule of `functions` applies.
"""

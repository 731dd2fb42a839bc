"""The ways to fill a new parameter.

Start with `base.py`. The import rule of `nn` applies.
"""

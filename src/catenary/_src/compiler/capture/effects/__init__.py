"""The changes that a step makes to Python objects: finding, replaying and undoing them.

Start with `effects.py`. The import rule of `compiler/capture` applies.
"""

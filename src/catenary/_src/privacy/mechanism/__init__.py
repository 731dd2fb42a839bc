"""The Gaussian mechanism: the clipping styles, random bits, and exact noise.

Start with `mechanism.py`. The import rule of `privacy` applies.
"""

"""The Gaussian mechanism: the clipping styles, random bits, and exact noise.

Start with `mechanism.py`.
"""

"""The layers of `catenary.links`. Each owns parameters, and calls a function on them.

Start with `connections.py`, which has `Linear`. The import rule of `nn` applies.
"""

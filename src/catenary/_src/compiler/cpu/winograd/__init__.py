"""Convolutions by Winograd's minimal filtering.

Start with `filtering.py` for the algebra, and `convolutions.py` for the terms. `patterns.py` finds
the convolutions, and `winograd.py` emits their code. The import rule of `compiler/cpu` applies.
"""

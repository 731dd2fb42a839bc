"""Saving and loading links.

Start with `serialize.py`. The other files handle the layers of a `Sequential`, recurrent state and
tied weights. The import rule of `nn` applies.
"""

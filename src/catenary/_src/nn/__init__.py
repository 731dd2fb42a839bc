"""Links: the objects that own parameters.

Start with `parameter.py` and `link.py`. `containers.py` has the links that hold other links, and
`layers` the ready-made ones.

This package may import `functions`, `reporting` and the layers below them, but not the compiler.
"""

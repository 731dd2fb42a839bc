"""Define-by-run differentiation: Variables, the graph that they record, and passes over it.

Start with `variable.py` and `function_node.py`, which build the graph, and then read
`reverse/backward.py`. A built-in function states its derivative through a class in `families.py`.
Other packages reach private state through `internals.py`.

This package may import only `base` and `exports`.
"""

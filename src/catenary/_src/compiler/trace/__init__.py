"""Tracers: proxies for arrays and numbers, which record the operations on them as a graph.

Start with `tracer.py` and `recording.py`. `dispatch.py` sends each NumPy call to `rules`, and
`subtrace` traces the function of a `vmap` or a loop.
"""

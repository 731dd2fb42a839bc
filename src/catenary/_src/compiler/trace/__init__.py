"""Tracers: proxies for arrays and numbers, which record the operations on them as a graph.

Start with `tracer.py` and `recording.py`. `dispatch.py` sends each NumPy call to `rules`, and
`subtrace` traces the function of a `vmap` or a loop. `callbacks.py`, `library_calls.py` and
`scipy_calls.py` record the calls that have no native form.

Of the other compiler folders, this one may import `ir`, `passes` and `schedule`. It may not import
`autograd`.
"""

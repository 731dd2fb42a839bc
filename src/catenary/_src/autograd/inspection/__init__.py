"""Tools for looking at a graph: drawing it with Graphviz, and timing its functions.

Start with `graphviz.py` or `timer_hook.py`. The import rule of `autograd` applies.
"""

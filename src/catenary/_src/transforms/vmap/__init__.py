"""`vmap`, which traces a function for one example and evaluates that graph for all of them.

Start with `vmap.py`, and then read `runner.py`. The import rule of `transforms` applies.
"""

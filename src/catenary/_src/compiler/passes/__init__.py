"""Graph-to-graph optimization passes, which every back end shares.

Start with `pipeline.py`, which lists them in order.

Of the other compiler folders, this one may import only `ir`. It may not import `autograd`.
"""

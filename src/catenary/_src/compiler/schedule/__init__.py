"""From a graph to kernels over buffers: fusion, the order of writes, and the memory plan.

Start with `kernels.py`, and then read `fuse.py`.

Of the other compiler folders, this one may import `ir` and `passes`. It may not import `autograd`.
"""

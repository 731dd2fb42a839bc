"""Optimizer hooks, which change gradients before an update: clipping, decay and noise.

Start with `clipping.py`. `norm_clipping.py` has what the hooks that clip by norm share. The import
rule of `optim` applies.
"""

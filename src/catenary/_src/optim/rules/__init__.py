"""The built-in optimizers, each with its update rule.

Start with `sgd.py`. `builtin.py` has what they share. The import rule of `optim` applies.
"""

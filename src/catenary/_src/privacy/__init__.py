"""Differentially private training (DP-SGD). docs/privacy.md has the argument.

Start with `optimizer.py`, which orders a private step. `mechanism` computes what is released,
`accounting` what that costs, and `leaks` refuses losses that bypass the clipping.

This package may import any package but `training` and `distributed`, and of the compiler only
`api.py`.
"""

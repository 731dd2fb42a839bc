"""Norms and clipping on plain arrays, shared by the hooks, the functions and the tree functions.

Start with `Rescaling` in `by_norm.py`. `by_other_norms.py` builds p-norm, RMS and unit-wise
clipping on it, and `by_value.py` has the bounds for elementwise clipping. `norms.py` computes
norms, and `exact.py` decides the comparisons that their rounding leaves open. `arithmetic.py` wraps
the array namespace, and `checks.py` validates arguments.

The code uses an Array API namespace and does not branch on values, so it works for NumPy, the
compiler's tracers and other libraries alike. Its error bounds hold for any order of summation, and
with fused multiply-add.

This package may import only `base` and `exports`, so it sees no Variable.
"""

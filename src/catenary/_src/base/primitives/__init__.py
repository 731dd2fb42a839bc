"""Array operations that NumPy lacks or computes inaccurately, and that have a native form.

`sums.py` has the accurate sums, `scatters.py` the sum of a dense and a sparse array, and
`windows.py` the sliding windows of convolutions. `contraction.py` plans an `einsum`, and
`barrier.py` serves `F.forget`. Start with `sums.py`. The import rule of `base` applies.
"""

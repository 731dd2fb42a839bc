"""The back end for NVIDIA GPUs: CUDA C from the fused kernels, run through CuPy.

Start with `program.py`, and then read `plan.py`.

This package may import any compiler folder but `capture` and `per_example`. It may not import
`autograd`.
"""

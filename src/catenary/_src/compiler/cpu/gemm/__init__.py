"""Matrix products (GEMM) on the CPU.

Start with `products.py`, which describes a product. `microkernels.py` emits the register-blocked
inner loops, and `gemm.py` the loops around them. The import rule of `compiler/cpu` applies.
"""

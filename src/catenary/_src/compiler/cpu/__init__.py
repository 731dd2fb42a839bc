"""The CPU back end, which generates LLVM IR.

Start with `program.py`. `plan.py` arranges the kernels with `tiling`, `codegen` emits them, and
`runtime` loads and calls the code.

Of the other compiler folders, this one may import `ir`, `passes` and `schedule`. It may not import
`autograd`.
"""

"""Emitting LLVM IR for the kernels other than products and convolutions, and for the whole step.

Start with `module.py`, and `emitter.py`, which wraps llvmlite. `loops.py` emits fused elementwise
loops, and `repeats.py` the LOOP node of a `scan`, a `while_loop` or a `cond`. The import rule of
`compiler/cpu` applies.
"""

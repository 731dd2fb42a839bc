"""Tracing a function inside a trace, on placeholders, and closing its graph over many rows.

`subtrace.py` is the interface, which `vmap` uses as it is, and `loops.py` adds carries to it.
`eager.py` is the recording that they use outside a compiled step. Start with `subtrace.py`. The
import rule of `compiler/trace` applies.
"""

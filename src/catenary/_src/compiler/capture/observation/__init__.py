"""Watching a trace, to confirm that guards cover all that it reads and that its calls are pure.

Start with `observer.py`. `purity.py` lists the library code that a native step may call. The import
rule of `compiler/capture` applies.
"""

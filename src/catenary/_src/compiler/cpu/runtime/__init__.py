"""Compiling, linking and calling native code, and the thread pool that runs it.

Start with `compilation.py`, which drives `jit.py`. A call gets its addresses from `binding.py`, its
scratch memory from `arenas.py`, and its threads from `pool.py` and `scheduler.py`. The import rule
of `compiler/cpu` applies.
"""

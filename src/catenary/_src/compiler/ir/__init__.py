"""The intermediate representation: an array graph, its verifier and a reference interpreter.

Start with `ops.py` and `graph.py`.

Of the compiler, this package may import only `cache.py`, `errors.py` and `profiling.py`. It may not
import `autograd`.
"""

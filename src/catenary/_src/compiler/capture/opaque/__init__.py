"""`opaque`: functions that a native step calls back on each call, and never traces.

Start with `decorator.py`. `recorder.py` puts a call in the graph, `journal.py` makes it once
however often the step's call is attempted, and `sharing.py` handles the state that both sides can
reach. The import rule of `compiler/capture` applies.
"""

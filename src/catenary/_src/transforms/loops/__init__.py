"""`scan`, `while_loop` and `cond`: Python loops in eager code, and one node each under a trace.

`control_flow.py` has the public functions, and `scan.py` chooses the form of a scan. `traced.py`
traces a body once, and `nodes.py` differentiates the result. Start with `control_flow.py`. The
import rule of `transforms` applies.
"""

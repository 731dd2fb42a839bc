"""Detecting private data that a loss reaches other than through its arguments.

Start with `private_data.py`, which combines the tests: copies of a batch's rows (`rows.py`),
statistical dependence (`dependence.py`), lengths (`lengths.py`), and a taint analysis of the
callers' source (`taint.py`, `assignments.py`). The import rule of `privacy` applies.
"""

"""Privacy accounting: the steps that were taken, and the epsilon that they add up to.

Start with `ledger.py`. The import rule of `privacy` applies.
"""

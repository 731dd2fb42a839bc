"""Iterators, which give the examples of a data set in batches.

Start with `serial.py`, on which the prefetching iterators build. The import rule of `data` applies.
"""

__role__ = "impure"  # see `base.provenance.Role`

"""Iterators, which give the examples of a data set in batches.

Start with `serial.py`, on which the prefetching iterators build.
"""

__role__ = "impure"  # see `base.provenance.Role`

"""Import machinery for the public modules: lazy loading, missing names, and old pickles.

The three files are independent of each other. `catenary/__init__.py` uses all of them.

This package may import only `base`.
"""

__role__ = "machinery"  # see `base.provenance.Role`

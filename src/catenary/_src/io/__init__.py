"""Saving and loading.

Start with `protocol`, which every saved object uses. `formats` has the file formats.

This package may import `base`, `exports`, `autograd` and `clipping`.
"""

__role__ = "impure"  # see `base.provenance.Role`

"""Saving and loading.

Start with `protocol`, which every saved object uses. `formats` has the file formats.
"""

__role__ = "impure"  # see `base.provenance.Role`

"""The training loop.

Start with `trainer.py`, which calls an updater (`updater.py`) and then the extensions whose
triggers fire.

This package may import any package but `privacy` and `distributed`, and of the compiler only
`api.py`.
"""

__role__ = "impure"  # see `base.provenance.Role`

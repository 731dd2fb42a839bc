"""The training loop.

Start with `trainer.py`, which calls an updater (`updater.py`) and then the extensions whose
triggers fire.
"""

__role__ = "impure"  # see `base.provenance.Role`

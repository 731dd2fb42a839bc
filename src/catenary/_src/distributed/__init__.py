"""Data-parallel training on MPI.

Start with `communicator.py` and `optimizer.py`. `channel.py` turns any mismatch between ranks into
an error.
"""

__role__ = "callback"  # see `base.provenance.Role`

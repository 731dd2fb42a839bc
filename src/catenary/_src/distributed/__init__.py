"""Data-parallel training on MPI.

Start with `communicator.py` and `optimizer.py`. `channel.py` turns any mismatch between ranks into
an error.

This is the top layer: it may import any package, and of the compiler only `api.py`.
"""

__role__ = "callback"  # see `base.provenance.Role`

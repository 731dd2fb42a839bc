"""The `serialize` protocol and safe file handling, used by everything that saves or loads.

Start with `base.py`, which defines the protocol. `entries.py` has helpers for `serialize` methods,
`transaction.py` rolls back a failed load, and `files.py` writes files atomically. The file formats
are in `io/formats`. The import rule of `io` applies.
"""

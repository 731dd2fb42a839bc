"""The lowest layer: arrays, devices, settings and random numbers.

Start with `arrays.py` and `config.py`. `tracing_hooks` is the interface through which eager code
cooperates with the compiler.

This package may import no other package of `_src`.
"""

__role__ = "machinery"  # see `base.provenance.Role`

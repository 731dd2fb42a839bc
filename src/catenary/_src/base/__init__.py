"""The lowest layer: arrays, devices, settings and random numbers.

Start with `arrays.py` and `config.py`. `tracing_hooks` is the interface through which eager code
cooperates with the compiler.
"""

__role__ = "machinery"  # see `base.provenance.Role`

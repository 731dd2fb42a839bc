"""Random numbers that are the same eagerly and in native code.

Start with `bits.py`, the generator. `distributions.py` shapes its output. The import rule of `base`
applies.
"""

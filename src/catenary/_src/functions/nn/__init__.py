"""The building blocks of networks: activations, normalisations, convolutions and recurrent cells.

Most are composed of other functions. Start with `activation.py` or `convolution.py`. The import
rule of `functions` applies.
"""

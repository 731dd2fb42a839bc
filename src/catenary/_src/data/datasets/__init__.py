"""The ready-made data sets, and the readers of MNIST, CIFAR, images and text.

Start with `combined.py`. The import rule of `data` applies.
"""

__role__ = "impure"  # see `base.provenance.Role`

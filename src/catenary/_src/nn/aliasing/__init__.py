"""Parameters that share memory: finding them, and keeping them tied in copies.

Start with `ties.py`, for parameters of one array. `overlap.py` and `views.py` handle views. The
import rule of `nn` applies.
"""

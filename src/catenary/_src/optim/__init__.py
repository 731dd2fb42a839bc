"""Optimizers.

Start with `optimizer.py`, which orders a step, and `rule.py`, which updates one parameter. The
methods themselves are in `rules`, and clipping and decay in `hooks`.

This package may import `transforms`, `nn` and the layers below `nn`. Only `solvers/minimize.py` may
import `compiler/api.py`.
"""

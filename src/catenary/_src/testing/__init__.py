"""Helpers for users' own tests: parameterised cases, marks, retries and gradient checks.

Start with `gradient_check`.

This package may import `transforms` and the layers below it, and of the compiler only `api.py`.
"""

__role__ = "impure"  # see `base.provenance.Role`

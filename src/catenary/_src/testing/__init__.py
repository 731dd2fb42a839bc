"""Helpers for users' own tests: parameterised cases, marks, retries and gradient checks."""

__role__ = "impure"  # see `base.provenance.Role`

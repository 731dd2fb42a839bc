"""Python's operators and NumPy's functions on Variables.

`operators.py` installs the methods, and `numpy_rules.py` maps each NumPy call to our functions. The
import rule of `functions` applies.
"""

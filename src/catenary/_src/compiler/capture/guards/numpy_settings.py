"""NumPy's settings that a step's result can depend on: error handling, and printing."""

import contextvars
from collections.abc import Callable
from typing import Any

import numpy


def _variable_set_by(setter: Callable[[], object]) -> contextvars.ContextVar[Any]:
    context = contextvars.Context()
    context.run(setter)
    (variable,) = context
    return variable


#: NumPy puts a new object in these variables at each change, so a guard can start by testing that.
ERROR_STATE = _variable_set_by(numpy.seterr)
PRINT_OPTIONS = _variable_set_by(numpy.set_printoptions)


def traps_errors() -> bool:
    """Whether an overflow or an invalid value makes NumPy do more than warn."""
    return not {"ignore", "warn"}.issuperset(numpy.geterr().values())


def scalar_format() -> object:
    """Return the one print option that changes the text of a NumPy scalar."""
    return numpy.get_printoptions()["legacy"]


def array_format() -> str:
    """Return all the print options, in a form that can be compared."""
    return repr(numpy.get_printoptions())

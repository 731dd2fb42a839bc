"""Telling when a gradient may be written over, from the references to it."""

import sys
from typing import Any

import numpy

from catenary._src.autograd.variable import Variable


def _gradient_holders(x: Any) -> tuple[int, int]:
    return sys.getrefcount(x._grad), sys.getrefcount(x._grad._array)


# What the counts include differs between versions of Python, so they are compared with a sample.
_UNSHARED = _gradient_holders(Variable(numpy.zeros(1), grad=numpy.zeros(1)))


def has_unshared_gradient(x: Variable) -> bool:
    """Whether the gradient of `x` is memory that can be reached only through `x`, with no graph.

    Writing over it then looks the same as replacing it. A view or a buffer holds a reference too.
    """
    if _gradient_holders(x) != _UNSHARED or x._grad is None or x._grad.node.creator_node:
        return False
    array = x._grad._array
    return type(array) is numpy.ndarray and array.flags.owndata and array.flags.writeable

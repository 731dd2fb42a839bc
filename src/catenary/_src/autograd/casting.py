"""The node that converts a dtype, which backward passes need for their own sums."""

from typing import Any

import numpy

from catenary._src.autograd.families import Linear
from catenary._src.autograd.variable import Variable
from catenary._src.base.arrays import Array


class Cast(Linear):
    is_pointwise = True
    _discards = False

    def __init__(self, dtype: numpy.dtype[Any]) -> None:
        self.dtype = dtype

    def compute(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def transpose(self, gy: Variable) -> Variable:
        return Cast(self.inputs[0].dtype)(gy)

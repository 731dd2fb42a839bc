"""The node that stands for a Variable in the graph.

The graph holds nodes, not Variables, and every edge towards an output is weak. So an array that no
backward pass needs is freed with its Variable, and a graph is freed without the cycle collector.
"""

from __future__ import annotations

import enum
import weakref
from typing import TYPE_CHECKING, Any

from catenary._src.base.arrays import Array
from catenary._src.base.dtypes import is_differentiable

if TYPE_CHECKING:
    from catenary._src.autograd.function_node import FunctionNode
    from catenary._src.autograd.variable import Variable


class Writer(enum.Enum):
    """Who may write to the memory of a Variable after a function has used it."""

    #: The user, at any time, because the array was passed in from outside.
    USER = enum.auto()
    #: An optimizer, a load or a compiled step, each of which calls `before_write` first.
    LIBRARY = enum.auto()
    #: The library alone, at any time: the array is a gradient that a backward pass made and stored,
    #: and that neither `grad` nor `grad_var` has handed out since.
    OWNER = enum.auto()


class VariableNode:
    """A Variable's place in the graph.

    Attributes:
        writer: Who may write to the array, or None for memory that a function allocated.
    """

    __slots__ = (
        "__weakref__",
        "_suspended",
        "_variable",
        "creator_node",
        "dtype",
        "requires_grad",
        "shape",
        "writer",
    )

    #: The node that the Variable had before `requires_grad = False` gave it this one.
    _suspended: VariableNode

    def __init__(
        self, variable: Variable, array: Array | None, requires_grad: bool, writer: Writer | None
    ) -> None:
        self._variable = weakref.ref(variable)
        self.writer = writer
        self.creator_node: FunctionNode | None = None
        self.requires_grad = requires_grad
        self.shape: Any = None if array is None else array.shape
        self.dtype: Any = None if array is None else array.dtype

    @property
    def creator(self) -> Any:
        """The `FunctionNode` or old-style `Function` that computed the Variable, if any."""
        return None if self.creator_node is None else self.creator_node._public

    @property
    def rank(self) -> int:
        """The length of the longest chain of functions that leads to the Variable."""
        return 0 if self.creator_node is None else self.creator_node.rank + 1

    @property
    def name(self) -> str | None:
        """The Variable's name, while it is alive."""
        return getattr(self._variable(), "name", None)

    @property
    def label(self) -> str:
        """The shape and the dtype, as text."""
        if not self.shape:
            return str(self.dtype)
        return f"({', '.join(map(str, self.shape))}), {self.dtype}"

    def get_variable_or_none(self) -> Variable | None:
        """The Variable, if it is still alive."""
        return self._variable()

    def unchain(self) -> None:
        """Forget the creator."""
        self.creator_node = None


def check_differentiable(node: VariableNode) -> None:
    """Raise if a derivative has to pass through a dtype that has none."""
    if not is_differentiable(node.dtype):
        creator = node.creator_node
        what = f"the result of {creator.label}" if creator else node.name or "a Variable"
        raise TypeError(
            f"{what} has the dtype {node.dtype}, which cannot be differentiated. Use real float16, "
            "float32 or float64 arrays. If no gradient should flow there, pass on its `array`, or "
            "make the Variable with requires_grad=False."
        )

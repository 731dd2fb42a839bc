"""The kinds of place that hold a value, and how each is read, assigned and named in messages."""

import enum
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class _Missing(enum.Enum):
    MISSING = "nothing"


#: The value of an empty place. Assigning `MISSING` deletes the attribute or entry.
MISSING = _Missing.MISSING


@dataclass(frozen=True, eq=False)
class Place:
    """A way to reach a value from an owner and a key, such as an attribute or a list item.

    Attributes:
        source: A template of the Python expression that reads the value, for generated guards.
        assign: Sets the value, given the owner, the key and the new value. None if the place is
            read-only.
        spelling: A template of the place's name in messages.
    """

    source: str
    assign: Callable[[Any, Any, Any], None] | None
    spelling: str

    @functools.cached_property
    def read(self) -> Callable[[Any, Any], Any]:
        expression = self.source.format(owner="owner", key="key")
        return eval(
            f"lambda owner, key: {expression}",
            {**HELPERS, "__name__": __name__, "__file__": __file__},
        )


def _cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


#: The names that `Place.source` uses.
HELPERS: dict[str, Any] = {"MISSING": MISSING, "cell_contents": _cell_contents}


def _assign_entry(owner: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        owner.pop(key, None)
    else:
        owner[key] = value


def _assigner(assign: Callable[..., None], delete: Callable[..., None]) -> Any:
    return lambda owner, key, x: delete(owner, key) if x is MISSING else assign(owner, key, x)


def _assign_arguments(partial: Any, _: object, value: Any) -> None:
    partial.__setstate__((partial.func, value, partial.keywords, vars(partial)))


_assign_attribute = _assigner(object.__setattr__, object.__delattr__)
_GETATTR = "getattr({owner}, {key}, MISSING)"

ROOT = Place("{key}", None, "")
ARGUMENT = Place("{owner}[{key}]", None, "{key}")
ITEM = Place("{owner}[{key}]", operator.setitem, "{owner}[{key!r}]")
TUPLE_ITEM = Place("{owner}[{key}]", None, "{owner}[{key!r}]")
DICT_ITEM = Place("{owner}.get({key}, MISSING)", _assign_entry, "{owner}[{key!r}]")
ENTRY = Place("{owner}[{key}]", None, "{owner}[{key!r}]")
#: The key is a `queries.Query`, whose operands are in the slots `Slot.operands`.
QUERY = Place("{key}.answer({owner})", None, "")
REFERENT = Place("{owner}()", None, "{owner}()")
GLOBAL = Place("{owner}.get({key}, MISSING)", _assign_entry, "{key}")
#: `NAMESPACE` is an object's `__dict__`, and `ATTRIBUTE` is an entry of that dict.
NAMESPACE = Place("{owner}.__dict__", None, "{owner}")
ATTRIBUTE = Place("{owner}.get({key}, MISSING)", _assign_entry, "{owner}.{key}")
SLOT = Place(_GETATTR, _assign_attribute, "{owner}.{key}")
FIXED_ATTRIBUTE = Place(_GETATTR, None, "{owner}.{key}")
CLASS_ATTRIBUTE = Place(
    "{owner}.__dict__.get({key}, MISSING)",
    _assigner(type.__setattr__, type.__delattr__),
    "{owner}.{key}",
)
ATTRIBUTES = (ATTRIBUTE, SLOT, CLASS_ATTRIBUTE)
SIZE = Place("len({owner}.__dict__)", None, "the number of attributes of {owner}")
#: The key is a `foreign.StateReader`.
FOREIGN_STATE = Place("{key}.read({owner})", None, "the state inside {owner}")
CELL = Place("{owner}.__closure__[{key}]", None, "{owner}")
CELL_CONTENTS = Place(
    "cell_contents({owner})",
    lambda cell, _, value: _assign_attribute(cell, "cell_contents", value),
    "{key}",
)
PARTIAL_ARGUMENTS = Place("{owner}.args", _assign_arguments, "{owner}.args")
VARIABLE_ARRAY = Place("{owner}._array", _assign_attribute, "{owner}.array")
# The public getter notes that the gradient has been handed out, as a native call may do.
VARIABLE_GRAD = Place("{owner}.grad_var", _assign_attribute, "{owner}.grad_var")
LOSS_SCALE = Place("{owner}._loss_scale", _assign_attribute, "the loss scale of {owner}")
VARIABLE_NAME = Place("{owner}.name", _assign_attribute, "{owner}.name")
REQUIRES_GRAD = Place(
    "{owner}.node.requires_grad",
    lambda variable, _, value: setattr(variable, "requires_grad", value),
    "{owner}.requires_grad",
)
CREATOR = Place(
    "{owner}.node.creator_node",
    lambda variable, key, value: setattr(variable.node, key, value),
    "{owner}.creator",
)

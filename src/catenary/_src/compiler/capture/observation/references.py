"""Decoding bytecode to find the names that each line loads, such as `os.path.join` or `.weight`.

This is the only module that decodes bytecode.
"""

import dis
import enum
import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

#: Each minor version of Python has its own instructions, and may give an old name a new meaning. On
#: an unknown version this module decodes nothing, and steps stay eager.
KNOWS_THIS_PYTHON = sys.implementation.name == "cpython" and sys.version_info < (3, 15)


class NameScope(enum.Enum):
    """Where a reference starts."""

    GLOBAL = enum.auto()
    CELL = enum.auto()
    LOCAL = enum.auto()
    CONSTANT = enum.auto()
    #: The result of an expression, as in `f(x).shape`.
    RESULT = enum.auto()


@dataclass
class Reference:
    """A name, and the chain of attributes that is loaded from it.

    Attributes:
        offset: The bytecode offset of the reference's first instruction.
        is_assigned_to: An attribute of the loaded value is then set or deleted.
        is_class_test: The value is only used as the class in `isinstance(x, cls)`.
        is_conditional: The line may run without loading the reference, as for the message of an
            `assert`.
        keys: The constant keys that are looked up along the chain, as in
            `options["model"].get("size")`, indexed by the number of attributes loaded before them.
    """

    scope: NameScope
    name: Any
    offset: int
    attributes: list[str] = field(default_factory=list)
    is_assigned_to: bool = False
    is_class_test: bool = False
    is_conditional: bool = False
    keys: dict[int, tuple[str, ...]] = field(default_factory=dict)

    def keys_before(self, remaining: int) -> tuple[str, ...]:
        """Return the keys looked up in the value reached before the last `remaining` attributes."""
        return self.keys.get(len(self.attributes) - remaining, ())


@dataclass
class SourceLine:
    """What one line of source loads and assigns.

    Attributes:
        assigned: The local variables that the line sets.
        may_read_whole_objects: The line formats or compares values, which reads all their
            attributes.
        matches_by_position: The line has a class pattern such as `case Point(x, y)`.
    """

    references: list[Reference] = field(default_factory=list)
    assigned: set[str] = field(default_factory=set)
    may_read_whole_objects: bool = False
    matches_by_position: bool = False


class Import(NamedTuple):
    """An import statement's binding of `target`, to `attributes` of a module.

    Attributes:
        module: The module's name, with a leading dot for each level of a relative import.
    """

    target: str
    module: str
    attributes: tuple[str, ...]


class Bytecode(NamedTuple):
    """An instruction, under a name that is the same for each supported version of Python.

    Attributes:
        effect: The change in the height of the stack, if the instruction does not jump.
    """

    name: str
    argument: Any
    line: int
    is_jump_target: bool
    offset: int
    effect: int


_SKIPPED = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL"})
_SYNONYMS = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SUPER_ATTR": "LOAD_ATTR",
    "LOAD_NAME": "LOAD_GLOBAL",
    "LOAD_FROM_DICT_OR_GLOBALS": "LOAD_GLOBAL",
    "LOAD_CLASSDEREF": "LOAD_DEREF",
    "LOAD_FROM_DICT_OR_DEREF": "LOAD_DEREF",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_SMALL_INT": "LOAD_CONST",
}
_SCOPES = {
    "LOAD_GLOBAL": NameScope.GLOBAL,
    "LOAD_DEREF": NameScope.CELL,
    "LOAD_FAST": NameScope.LOCAL,
    "LOAD_CONST": NameScope.CONSTANT,
}
_FORMATTERS = frozenset({"ascii", "format", "repr", "str"})


@functools.lru_cache(maxsize=4096)
def instructions(code: CodeType) -> tuple[Bytecode, ...]:
    """Return the normalised instructions of `code`, with each superinstruction split in two."""
    return tuple(_instructions(code)) if KNOWS_THIS_PYTHON else ()


def _instructions(code: CodeType) -> Iterator[Bytecode]:
    line, is_target = code.co_firstlineno, False
    offset, is_extended, effect = 0, False, 0
    for each in dis.get_instructions(code):
        offset = offset if is_extended else each.offset  # an instruction starts at its prefix
        is_extended = each.opname == "EXTENDED_ARG"
        line = (each.positions and each.positions.lineno) or line
        is_target |= each.is_jump_target
        effect += dis.stack_effect(each.opcode, each.arg, jump=False)
        if each.opname in _SKIPPED:
            continue
        name = each.opname.replace("_BORROW", "")
        if name.count("_FAST") == 2:
            first, second = name.replace("FAST_", "FAST ").split()
            last = 1 if second == "LOAD_FAST" else -1
            yield Bytecode(first, each.argval[0], line, is_target, offset, effect - last)
            yield Bytecode(second, each.argval[1], line, False, offset, last)
        else:
            argument = each.argrepr if name == "BINARY_OP" else each.argval
            name = "BINARY_SUBSCR" if (name, argument) == ("BINARY_OP", "[]") else name
            yield Bytecode(_SYNONYMS.get(name, name), argument, line, is_target, offset, effect)
        is_target, effect = False, 0


def consumer(steps: Sequence[Bytecode], index: int) -> tuple[int, int]:
    """Follow the value that instruction `index` leaves on top of the stack.

    Returns:
        The index of the first instruction that may use the value or that jumps, and the number of
        values that are above it on the stack by then.
    """
    depth = 0
    for i in range(index + 1, len(steps)):
        name, argument, *_, effect = steps[i]
        reaches = argument > depth if name in ("COPY", "SWAP") else depth + effect <= 0
        if reaches or "JUMP" in name or (depth == 0 and name not in _SCOPES):
            return i, depth
        depth += effect
    return len(steps) - 1, depth


def callee(steps: Sequence[Bytecode], index: int, arguments: int) -> int:
    """Return the index of the instruction before the `arguments` expressions ending at `index`."""
    height = 0
    while height < arguments and index > 0:
        height, index = height + steps[index].effect, index - 1
    return index


def assigned_globals(code: CodeType) -> list[str]:
    """List the globals that `code` assigns. Most code assigns none, and needs no decoding."""
    may_assign = dis.opmap["STORE_GLOBAL"] in code.co_code[::2]
    return (
        [x.argument for x in instructions(code) if x.name == "STORE_GLOBAL"] if may_assign else []
    )


def has_docstring(code: CodeType) -> bool:
    """Whether the first constant of `code` is reserved for a docstring."""
    if sys.version_info >= (3, 14):
        return bool(code.co_flags & inspect.CO_HAS_DOCSTRING)
    return bool(code.co_flags & inspect.CO_OPTIMIZED) and not code.co_name.startswith("<")


@functools.lru_cache(maxsize=4096)
def source_lines(code: CodeType) -> dict[int, SourceLine]:
    """Map each line number to a `SourceLine`. A multi-line reference belongs to its first line."""
    lines: dict[int, SourceLine] = {}
    branching: set[int] = set()  # the lines that have had a conditional jump so far
    current: Reference | None = None
    steps = instructions(code)
    for following, (name, argument, number, is_jump_target, offset, _) in enumerate(steps, 1):
        line = lines.setdefault(number, SourceLine())
        previous, current = current, None
        for earlier in line.references if is_jump_target and name == "JUMP_BACKWARD" else ():
            earlier.is_conditional = True  # a comprehension's filter jumps to the end of this line
        if name in _SCOPES:
            current = Reference(_SCOPES[name], argument, offset, is_conditional=number in branching)
            line.references.append(current)
            line.may_read_whole_objects |= name == "LOAD_GLOBAL" and argument in _FORMATTERS
        elif name == "LOAD_ATTR":
            current = None if is_jump_target else previous
            if current is None:
                current = Reference(NameScope.RESULT, None, offset)
                line.references.append(current)
            current.attributes.append(argument)
            line.may_read_whole_objects |= argument in _FORMATTERS
        elif name in ("STORE_ATTR", "DELETE_ATTR") and previous is not None:
            previous.is_assigned_to = True
        elif name == "STORE_FAST":
            line.assigned.add(argument)
        elif name == "CALL" and previous is not None:
            has_test = any(x.name in ("isinstance", "issubclass") for x in line.references)
            previous.is_class_test = has_test and argument == 2
        elif "JUMP" in name and "_IF_" in name:
            branching.add(number)
        elif name == "MATCH_CLASS" and previous is not None:
            line.references.append(Reference(NameScope.RESULT, None, offset, list(previous.name)))
            line.matches_by_position |= argument > 0
        elif name == "COMPARE_OP" and argument in ("==", "!="):
            line.may_read_whole_objects |= (
                previous is None or previous.scope is not NameScope.CONSTANT
            )
        elif name == "BINARY_OP" and argument == "%":
            line.may_read_whole_objects |= any(type(x.name) is str for x in _constants(line))
        else:
            line.may_read_whole_objects |= name.startswith(("FORMAT_", "BUILD_INTERPOLATION"))
        if current is not None:
            current.keys[len(current.attributes)] = tuple(_keys_from(steps, following))
    return lines


@functools.lru_cache(maxsize=4096)
def conditional(code: CodeType) -> dict[int, list[tuple[SourceLine, Reference]]]:
    """Map bytecode offsets to the conditional references that start there, each with its line."""
    found: dict[int, list[tuple[SourceLine, Reference]]] = {}
    for line in source_lines(code).values():
        for reference in line.references:
            if reference.is_conditional:
                found.setdefault(reference.offset, []).append((line, reference))
    return found


def _keys_from(steps: Sequence[Bytecode], start: int) -> Iterator[str]:
    """Yield the constant keys of the chain of lookups that begins at instruction `start`."""
    while True:
        match [(x.name, x.argument) for x in steps[start : start + 4]]:
            case [("LOAD_CONST", str(key)), ("BINARY_SUBSCR", _), *_]:
                start += 2
            case [("LOAD_ATTR", "get"), ("LOAD_CONST", str(key)), ("CALL", 1), *_]:
                start += 3
            case [("LOAD_ATTR", "get"), ("LOAD_CONST", str(key)), (default, _), ("CALL", 2)] if (
                default in _SCOPES
            ):
                start += 4
            case _:
                return
        yield key


def _constants(line: SourceLine) -> Iterator[Reference]:
    return (x for x in line.references if x.scope is NameScope.CONSTANT)


def matches_container(code: CodeType) -> bool:
    """Whether `code` has a `match` statement with a sequence or a mapping pattern."""
    return any(each.name in ("MATCH_SEQUENCE", "MATCH_MAPPING") for each in instructions(code))


@functools.lru_cache(maxsize=4096)
def has_handler(code: CodeType) -> bool:
    """Whether `code` may have a `try` or a `with` statement."""
    return not KNOWS_THIS_PYTHON or any(x.name == "PUSH_EXC_INFO" for x in instructions(code))


def has_try(code: CodeType) -> bool:
    """Whether `code` may have an exception handler other than those of `with` blocks."""
    names = [each.name for each in instructions(code)]
    return not names or names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START")


@functools.lru_cache(maxsize=4096)
def imports(code: CodeType) -> tuple[Import, ...]:
    """The names that import statements bind in `code`."""
    found, steps = [], instructions(code)
    module, is_from = "", False
    attributes: list[str] | None = None
    for i, (name, argument, *_) in enumerate(steps):
        if name == "IMPORT_NAME":
            level, is_from = steps[i - 2].argument, bool(steps[i - 1].argument)
            module = "." * level + (argument if is_from else argument.partition(".")[0])
            attributes = []
        elif name == "IMPORT_FROM":
            attributes = [*(attributes or ()), argument]
        elif name.startswith("STORE_") and attributes is not None:
            found.append(Import(argument, module, tuple(attributes)))
            attributes = None
    return tuple(found)

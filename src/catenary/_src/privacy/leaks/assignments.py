"""Parsing a frame's source for the assignments that precede the line that it is running.

`taint.py` follows these assignments, to find the variables that the callers of a private update
have computed from its batch. The source is only parsed, and never run.
"""

import ast
import functools
import linecache
import warnings
from collections.abc import Hashable, Iterator, Sequence
from types import FrameType
from typing import NamedTuple

#: A variable, and the attributes and constant keys that follow it: `a.b["c"]` is `("a", "b", "c")`.
AccessPath = tuple[Hashable, ...]

#: Attributes and functions that reveal none of an array's values. `lengths.py` checks lengths at
#: run time.
_METADATA = {"shape", "size", "ndim", "dtype", "device", "xp"}
_OF_METADATA = {
    *("len", "type", "isinstance", "get_array_module", "get_device_from_array"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "result_type"),
}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.While)


class Assignment(NamedTuple):
    """One assignment in the source, reduced to its data flow.

    Attributes:
        sources: The paths from which the target's value is computed.
        is_certain: False if the assignment is in a branch that may not have been taken.
    """

    target: AccessPath
    sources: frozenset[AccessPath]
    is_certain: bool


def assignments_before(frame: FrameType) -> list[Assignment]:
    """The assignments before the frame's current line, in order, or none if it has no source.

    Each enclosing loop contributes one earlier iteration.
    """
    name = frame.f_code.co_name
    if name.startswith("<") and name != "<module>":  # a lambda or a comprehension
        return []
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return _leading_to(frame.f_lineno, _parsed(source), [])


@functools.lru_cache(maxsize=4)
def _parsed(source: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source).body
    except SyntaxError:  # the file has been edited since it was loaded
        return []


def _leading_to(line: int, block: Sequence[ast.stmt], before: list[Assignment]) -> list[Assignment]:
    """Extend `before` by the assignments of `block` that can run before `line`, in its scope."""
    for statement in block:
        if not _spans([statement], line):
            before = [*before, *_made_by(statement, True, line)]
            continue
        inner = next((each for each in _blocks(statement) if _spans(each, line)), None)
        if inner is None:
            return before
        if isinstance(statement, _SCOPES):
            return _leading_to(line, inner, [])
        if isinstance(statement, _LOOPS):
            before = [*before, *_made_by(statement, True, line), *_direct(statement, True)]
        return _leading_to(line, inner, before)
    return []


def _spans(block: Sequence[ast.stmt], line: int) -> bool:
    return bool(block) and block[0].lineno <= line <= (block[-1].end_lineno or 0)


def _blocks(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    for owner in statement, *clauses:
        yield from (getattr(owner, field, []) for field in ("body", "orelse", "finalbody"))


def _made_by(statement: ast.stmt, is_certain: bool, line: int) -> Iterator[Assignment]:
    """Yield the assignments of a statement and of the statements nested in it.

    `line` is the running line, which calls the update. A variable that passes through, as in
    `step = train(x, t, step)`, is usually a counter, so its assignment counts as uncertain.
    """
    is_running = not any(_blocks(statement)) and _spans([statement], line)
    for each in _direct(statement, is_certain):
        yield (
            each._replace(is_certain=False) if is_running and each.target in each.sources else each
        )
    is_certain &= isinstance(statement, (*_LOOPS, ast.With))
    for block in () if isinstance(statement, _SCOPES) else _blocks(statement):
        for inner in block:
            yield from _made_by(inner, is_certain, line)


def _direct(statement: ast.stmt, is_certain: bool) -> Iterator[Assignment]:
    """Yield the assignments of a statement itself, without those of its nested blocks."""
    match statement:
        case ast.Assign(targets, value):
            for target in targets:
                yield from _assigning(target, [value], is_certain)
        case ast.AnnAssign(target, _, ast.expr() as value) | ast.For(target, value):
            yield from _assigning(target, [value], is_certain)
        case ast.AugAssign(target, _, value):
            yield from _assigning(target, [value, target], is_certain)


def _assigning(target: ast.expr, values: list[ast.expr], is_certain: bool) -> Iterator[Assignment]:
    match target, values:
        case ast.Tuple(targets), [ast.Tuple(items)] if len(targets) == len(items):
            for each, item in zip(targets, items, strict=True):
                yield from _assigning(each, [item], is_certain)
        case ast.Tuple(targets) | ast.List(targets), _:
            for each in targets:
                yield from _assigning(each, values, is_certain)
        case ast.Subscript(array), _ if _path(target) is None:  # the array keeps its other elements
            yield from _assigning(array, [*values, array], is_certain)
        case _ if (path := _path(target)) is not None:
            yield Assignment(path, frozenset().union(*map(_sources, values)), is_certain)


def _path(node: ast.AST) -> AccessPath | None:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, key) | ast.Subscript(owner, ast.Constant(str() | int() as key)):
            start = _path(owner)
            return start and (*start, key)
    return None


def _sources(node: ast.AST) -> set[AccessPath]:
    """The paths that an expression's value depends on in every branch, metadata aside."""
    match node:
        # The length of a Poisson batch is private.
        case ast.Call(ast.Name("len"), [ast.Name(name)]):
            return {(name,)}
        case ast.Subscript(ast.Attribute(ast.Name(name), "shape"), ast.Constant(0)):
            return {(name,)}
        case ast.Attribute(_, name) if name in _METADATA:
            return set()
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name in _OF_METADATA:
            return set()
        case ast.Lambda():
            return set()
        case ast.IfExp(_, body, orelse):  # either branch may have been taken
            return _sources(body) & _sources(orelse)
    if (path := _path(node)) is not None:
        return {path} if _METADATA.isdisjoint(path[1:]) else set()
    found = set().union(*map(_sources, ast.iter_child_nodes(node)))
    for loop in getattr(node, "generators", ()):  # a comprehension's targets are local to it
        own = {x.id for x in ast.walk(loop.target) if isinstance(x, ast.Name)}
        found = {path for path in found if path[0] not in own} | _sources(loop.iter)
    return found

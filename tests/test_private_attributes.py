"""No package uses a private attribute of another, except through inheritance."""

import ast
import collections
import pathlib

import catenary

#: Private by name only: the interfaces of Python, NumPy and ctypes.
OF_OTHER_LIBRARIES = {
    *("_asdict", "_fields", "_getframe", "_make", "_replace"),
    *("_ARRAY_API", "_SimpleCData", "_bit_generator"),
}


def _is_on_self(node):
    owner = node.value.func if isinstance(node.value, ast.Call) else node.value
    return isinstance(owner, ast.Name) and owner.id in ("self", "cls", "super")


def _defined(tree):
    """The names in the bodies of the classes, and the attributes that their methods assign."""
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and _is_on_self(node)
        ):
            yield node.attr
        for line in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(line, ast.FunctionDef):
                yield line.name
            elif isinstance(line, ast.Assign | ast.AnnAssign):
                yield from (x.id for x in ast.walk(line) if isinstance(x, ast.Name))


def trespasses(sources):
    """List (attribute, place) for each such use, from the (package, path, text) of each file."""
    owners, uses = collections.defaultdict(set), []
    for package, path, text in sources:
        tree = ast.parse(text)
        for name in _defined(tree):
            owners[name].add(package)
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and not _is_on_self(node):
                uses.append((node.attr, package, f"{path}:{node.lineno}"))
    return [
        (name, place)
        for name, package, place in uses
        if name[0] == "_" and name[1] != "_" and package not in owners[name]
        if name not in OF_OTHER_LIBRARIES
    ]


def test_the_check_tells_packages_apart():
    owner = "class A:\n  def f(self, other):\n    self._x = other._x"
    heir = "class B(A):\n  def f(self):\n    return self._x + super()._x"
    sources = [("a", "a.py", owner), ("b", "b.py", heir), ("c", "c.py", "A()._x")]
    assert trespasses(sources) == [("_x", "c.py:1")]


def test_no_package_uses_a_private_attribute_of_another():
    root = pathlib.Path(catenary.__file__).parent
    sources = []
    for file in root.rglob("*.py"):
        path = file.relative_to(root)
        package = path.parts[1] if path.parts[0] == "_src" else path.parts[0]
        sources.append((package, path, file.read_text(encoding="utf-8")))
    assert trespasses(sources) == []

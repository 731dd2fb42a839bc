"""Each name that a release's docs show stays, and a public module shows only its `__all__`.

`python tests/test_public_names.py` prints today's names. A release pins those among them that its
manual or its API reference shows.
"""

import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import catenary as ct

RELEASES = sorted(Path(__file__).with_name("golden").glob("public_names_*.txt"))


def public_modules():
    paths = ["catenary", *[found.name for found in pkgutil.walk_packages(ct.__path__, "catenary.")]]
    return {path: importlib.import_module(path) for path in paths if "._" not in path}


def print_names():
    """A line for what each module shows, and one for the members that we give each class."""
    for path, module in public_modules().items():
        lines = {path: {*vars(module), *module.__all__}}
        for name in module.__all__:
            if isinstance(kind := getattr(module, name), type):
                ours = [base for base in kind.__mro__ if base.__module__.startswith("catenary")]
                lines[f"{path}:{name}"] = {member for base in ours for member in vars(base)}
        for owner, names in lines.items():
            print(owner, *sorted(name for name in names if not name.startswith("_")))


def parsed(text):
    return {(owner, name) for owner, *names in map(str.split, text.splitlines()) for name in names}


@pytest.fixture(scope="module")
def today():
    """From a new process, since importing `chainer` adds names."""
    return parsed(subprocess.check_output([sys.executable, "-P", __file__], text=True))


def test_no_name_of_a_release_is_gone(today):
    released = parsed("".join(release.read_text() for release in RELEASES))
    assert {("catenary.functions", "tanh"), ("catenary:Link", "cleargrads")} < released
    assert released - today == set()


def test_a_public_module_shows_its_all_and_nothing_else(today):
    modules = public_modules()
    for path, module in modules.items():
        shown = {name for owner, name in today if owner == path}
        assert {x for x in shown - {*module.__all__} if f"{path}.{x}" not in modules} == set(), path
        assert [name for name in module.__all__ if not hasattr(module, name)] == [], path


if __name__ == "__main__":
    print_names()

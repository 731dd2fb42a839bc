"""The site that `make docs` builds: the manual, and a page of docstrings for each public module."""

import builtins
import importlib
import inspect
import re
import shutil
from pathlib import Path

from docutils import nodes
from sphinx import addnodes

import catenary

project, release = "catenary", catenary.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", project, False
myst_heading_anchors = 3
default_role = "literal"
add_module_names = False
python_maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"
napoleon_use_ivar = True
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True

#: The other public modules only repeat names from these, under Chainer's paths.
MODULES = """backend backends.cuda compat computational_graph dataset datasets distributed
func function_hooks functions gradient_check initializer initializers iterators link_hooks
links optimizer_hooks optimizer optimizers privacy random serializers testing testing.attr
testing.condition training training.extensions training.extensions.snapshot_writers
training.triggers utils utils.argument utils.type_check""".split()
#: Public names that, without a module, more often mean a method, an attribute or an argument.
COMMON_WORDS = """backward bias cast copy grad identity mean normal product profile report reshape
scale to_cpu to_device to_gpu transpose uniform""".split()


def entry(name, value):
    if inspect.isclass(value):
        # A private base class has no page, so its methods are shown in each subclass.
        shown = [base.__name__ for base in value.__mro__[1:] if id(base) in public_classes]
        left_out = ", ".join([*shown, "BaseException, Exception, object, dict, list, tuple"])
        options = [
            ":members:",
            f":inherited-members: {left_out}",
            *[":show-inheritance:"] * bool(shown),
        ]
        return "\n   ".join([f".. autoclass:: {name}", *options])
    return f".. autofunction:: {name}" if inspect.isfunction(value) else f".. autodata:: {name}"


def write_reference(app):
    """Each object is described on the first page that has it, and linked from the later ones."""
    folder = Path(app.srcdir, "api")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for module in modules:
        title = module.__name__
        parts = [f"{title}\n{'=' * len(title)}", f".. automodule:: {title}"]
        for name in module.__all__:
            if inspect.ismodule(value := getattr(module, name)):
                continue
            home = home_of(name, value)
            is_home = home == f"{title}.{name}"
            parts.append(entry(name, value) if is_home else f"``{name}`` is :py:obj:`{home}`.")
        (folder / f"{title}.rst").write_text("\n\n".join(parts) + "\n", "utf-8")


modules = [catenary, *[importlib.import_module(f"catenary.{name}") for name in MODULES]]
public_classes = {id(getattr(module, name)) for module in modules for name in module.__all__}
#: The path under which each public object is described, and the paths that each name may mean.
homes, meanings = {}, {}


def home_of(name, value):
    return homes.get(id(value) if callable(value) else name)


for module in modules:
    for name in module.__all__:
        if not inspect.ismodule(value := getattr(module, name)):
            homes.setdefault(id(value) if callable(value) else name, f"{module.__name__}.{name}")
            meanings.setdefault(name, set()).add(home_of(name, value))
ALIASES = {"ct": "catenary", "F": "catenary.functions", "L": "catenary.links"}


def target_of(text, local_names):
    """The path that describes the code `text`, such as `F.relu`, `Trainer.run` or `vmap`.

    A name without a module is linked if it has only one meaning, and is not among `local_names`.
    """
    first, *rest = text.removesuffix("()").split(".")
    if first in ALIASES or first == "catenary":
        value = importlib.import_module(ALIASES.get(first, first))
        while rest and inspect.ismodule(value):
            value = getattr(value, name := rest.pop(0), None)
        home = None if value is None or inspect.ismodule(value) else home_of(name, value)
    else:
        is_clear = len(meanings.get(first, ())) == 1 and first not in local_names
        home = min(meanings[first]) if is_clear else None
    return home and ".".join([home, *rest])


def link_names(app, doctree):
    """Turn each public name in code font into a link, in the manual and in the docstrings."""
    for literal in list(doctree.findall(nodes.literal)):
        around = list(ancestors(literal))
        if any(
            isinstance(x, nodes.reference | addnodes.pending_xref | nodes.title) for x in around
        ):
            continue
        # Inside an entry, its arguments and members hide public names such as `grad` and `mean`.
        local_names = {*dir(builtins), *COMMON_WORDS}
        for described in (x for x in around if isinstance(x, addnodes.desc)):
            for kind in addnodes.desc_name, addnodes.desc_sig_name, addnodes.literal_strong:
                local_names.update(x.astext() for x in described.findall(kind))
        if target := target_of(literal.astext(), local_names):
            link = addnodes.pending_xref(refdomain="py", reftype="obj", reftarget=target)
            literal.replace_self(link)
            link += literal


def ancestors(node):
    while (node := node.parent) is not None:
        yield node


def as_markup(app, kind, name, value, options, lines):
    """A docstring is plain text with `code` in it, so its other signs are not markup."""

    def converted(match):
        example, code, page, sign = match.groups()
        if code:
            return code + "\\ " * match.string[match.end() :][:1].isalnum()
        return example or (f":doc:`/{page}`" if page else f"\\{sign}")

    parts = r"(>>> .*(?:\n.+)*)|(`[^`]+`)|docs/([\w-]+)\.md|([*|\\])"
    lines[:] = re.sub(parts, converted, "\n".join(lines)).split("\n")


def public_bases(app, name, value, options, bases):
    """Show the nearest public class in place of a private base."""
    bases[:] = [base for base in value.__mro__[1:] if id(base) in public_classes][:1] or bases


def setup(app):
    app.connect("autodoc-process-bases", public_bases)
    app.connect("autodoc-process-docstring", as_markup, priority=400)  # before napoleon's
    app.connect("doctree-read", link_names)
    app.connect("builder-inited", write_reference)

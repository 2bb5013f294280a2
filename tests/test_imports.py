"""Rules on the import graph of the source, counting imports inside functions and under `TYPE_CHECKING` too.

Which library may import which is in `pyproject.toml`, for import-linter.
"""

import ast
import graphlib
import importlib.util
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PACKAGES = {path.name: path for path in sorted(ROOT.glob("*/*/src/samebits_*"))}
IMPORT_NAMES = {"fla-core": "fla", "flashinfer-python": "flashinfer", "pillow": "PIL"}
each_package = pytest.mark.parametrize("package", PACKAGES.values(), ids=PACKAGES)


def imports(package):
    """For each module, the dotted names that it imports, and the attributes that it reads from those."""
    found = {}
    for file in package.rglob("*.py"):
        parts, tree = file.relative_to(package.parent).with_suffix("").parts, ast.parse(file.read_bytes())
        names, bound = set(), {}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
                bound |= {alias.asname or alias.name: alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                names |= {f"{source}.{alias.name}" for alias in node.names}
                bound |= {alias.asname or alias.name: f"{source}.{alias.name}" for alias in node.names}
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in bound:
                names.add(f"{bound[node.value.id]}.{node.attr}")
        found[".".join(parts).removesuffix(".__init__")] = names
    return found


def circle(package):
    """A circle between modules, or between the modules and sub-packages that share a folder; None if there is none."""
    modules = imports(package)
    between_modules, between_siblings = defaultdict(set), defaultdict(set)
    for importer, names in modules.items():
        for name in names:
            while name and name not in modules:
                name = name.rpartition(".")[0]
            if name and name != importer:
                between_modules[importer].add(name)
                ours, theirs = importer.split("."), name.split(".")
                pairs = enumerate(zip(ours, theirs, strict=False), start=1)
                if depth := next((depth for depth, (one, other) in pairs if one != other), None):
                    between_siblings[".".join(ours[:depth])].add(".".join(theirs[:depth]))
    try:
        for graph in (between_modules, between_siblings):
            graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def foreign_private_names(package):
    return sorted(
        f"{module} uses {name}"
        for module, names in imports(package).items()
        for name in names
        if name.startswith("samebits_") and name.partition(".")[0] != package.name
        if any(part.startswith("_") and not part.endswith("__") for part in name.split("."))
    )


def declared(package):
    """The import names of its dependencies and extras, and of those that it gets through its sibling libraries."""
    project = tomllib.loads((package.parents[1] / "pyproject.toml").read_text())["project"]
    extras = [need for needs in project.get("optional-dependencies", {}).values() for need in needs]
    names = [Requirement(need).name for need in project["dependencies"] + extras]
    direct = {IMPORT_NAMES.get(name, name.replace("-", "_")) for name in names}
    return direct.union(*(declared(PACKAGES[name]) for name in direct & PACKAGES.keys()))


def undeclared(package):
    imported = {name.partition(".")[0] for names in imports(package).values() for name in names}
    return imported - {package.name} - sys.stdlib_module_names - declared(package)


@each_package
def test_there_is_no_import_circle(package):
    assert circle(package) is None


@each_package
def test_no_private_name_of_another_library_is_used(package):
    assert foreign_private_names(package) == []


@each_package
def test_every_import_is_a_declared_dependency(package):
    assert undeclared(package) == set()


def write_package(folder, modules):
    package = folder / "src" / "samebits_example"
    for name, source in ({"__init__": ""} | modules).items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / f"{name}.py").write_text(source)
    (folder / "pyproject.toml").write_text("[project]\ndependencies = ['samebits-radix']")
    return package


@pytest.mark.parametrize(
    ("modules", "members"),
    [
        ({"a": "from .b import x", "b": "def f():\n from . import a"}, {"a", "b"}),
        ({"__init__": "from .a import x", "a": "from . import y"}, {"", "a"}),
        ({"a/x": "from ..b.x import f", "a/y": "", "b/x": "", "b/y": "import samebits_example.a.y"}, {"a", "b"}),
        ({"__init__": "from .a.x import f", "a/x": "from .. import b", "b": "import os"}, set()),
    ],
)
def test_circles_are_found(tmp_path, modules, members):
    found = circle(write_package(tmp_path, modules)) or []
    assert {name.partition(".")[2] for name in found} == members


@pytest.mark.parametrize(
    "source",
    [
        "from samebits_radix._tree import Tree",
        "from samebits_radix import _tree",
        "import samebits_radix as r\nr._tree",
    ],
)
def test_private_names_are_found(tmp_path, source):
    assert foreign_private_names(write_package(tmp_path, {"a": source, "b": "from ._c import d"}))


def test_undeclared_imports_are_found(tmp_path):
    source = "import attrs, os, samebits_radix\ndef f():\n import numpy"
    assert undeclared(write_package(tmp_path, {"a": source})) == {"numpy"}

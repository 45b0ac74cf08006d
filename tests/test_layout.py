"""What import-linter cannot see: names, and modules that are named in strings."""

import ast
import graphlib
import re

import grimp
from support import ROOT

PLATFORMS = re.compile(
    r"torch_?serve|sagemaker|vertex_?ai|konduit|greengrass|triton|kserve|tf_?serving|rbln|open_?inference",
    re.I,
)
MAY_KNOW_THEM = {"protocols", "platforms", "app", "deploy", "client", "cli"}


def names_in(node):
    """Messages and comments may name a platform, to tell a user or a reader where a rule comes from."""
    for field in ("id", "attr", "name", "arg", "module"):
        if isinstance(value := getattr(node, field, None), str):
            yield value
    if isinstance(node, ast.Constant) and str(node.value).startswith("haizen.platforms."):
        yield node.value


def test_the_core_names_no_platform():
    files = (ROOT / "src/haizen").glob("*/**/*.py")
    core = [path for path in files if path.relative_to(ROOT / "src/haizen").parts[0] not in MAY_KNOW_THEM]
    assert len(core) > 100
    found = {
        (path.name, name)
        for path in core
        for node in ast.walk(ast.parse(path.read_text()))
        for name in names_in(node)
        if PLATFORMS.search(name) or name.startswith("haizen.platforms.")
    }
    assert not found


def siblings_of(importer, imported):
    """Returns the two children of the nearest package that holds both, or that package and its child."""
    one, other = importer.split("."), imported.split(".")
    depth = 1
    while one[:depth] == other[:depth]:
        depth += 1
    return ".".join(one[:depth]), ".".join(other[:depth])


def a_cycle_in(imports):
    sorter = graphlib.TopologicalSorter()
    for importer, imported in imports:
        sorter.add(imported, importer)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return " -> ".join(error.args[1])
    return None


def test_no_import_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("haizen", cache_dir=None)
    imports = [(a, b) for a in graph.modules for b in graph.find_modules_directly_imported_by(a) - {a}]
    assert ("haizen", "haizen.client.client") in imports  # That one stands under TYPE_CHECKING.
    assert a_cycle_in([*imports, ("haizen.core.errors", "haizen.core.strict")])
    assert a_cycle_in(imports) is None
    assert a_cycle_in(siblings_of(*each) for each in imports) is None

"""What import-linter cannot see: names, and modules that are named in strings."""

import ast
import re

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

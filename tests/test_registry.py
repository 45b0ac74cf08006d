"""Every part that plugs in can be found, and no import string goes around the registry or up the layers."""

import ast
import importlib
import importlib.util
import inspect
import pkgutil
import re
import tomllib

import pytest
from support import ROOT

from haizen import HaizenError
from haizen.core.predictor import PREDICTORS
from haizen.core.registry import BUILT_IN, Registry

SOURCE = ROOT / "src/haizen"
METHODS = {
    "codecs": ("decode", "encode_error"),
    "engines": ("version", "load"),
    "job_layouts": ("records", "publish"),
    "modalities": ("conversions", "bodies"),
    "tasks": ("compiler", "prepare", "read", "present", "agrees"),
    "predictors": ("predict",),
}


def test_each_table_is_declared_by_a_module_and_filled_by_the_app():
    for path in SOURCE.rglob("*.py"):
        if re.search(r"^\w+ = Registry\[", path.read_text(), re.MULTILINE):
            importlib.import_module(".".join(path.relative_to(SOURCE.parent).with_suffix("").parts))
    assert Registry.declared == BUILT_IN.keys()


@pytest.mark.parametrize(("table", "name"), [(table, name) for table in BUILT_IN for name in BUILT_IN[table]])
def test_each_part_resolves_to_what_its_table_holds(table, name):
    part = pkgutil.resolve_name(BUILT_IN[table][name])
    assert all(inspect.isfunction(getattr(part, method)) for method in METHODS.get(table, ()))
    if table == "child_functions":
        argument, *optional = inspect.signature(part).parameters.values()
        assert argument.annotation is not argument.empty
        assert all(each.default is not each.empty for each in optional)


def test_another_package_adds_a_part_and_an_unknown_name_lists_the_known():
    assert PREDICTORS["scripted"].__name__ == "Scripted"
    with pytest.raises(HaizenError, match=r"'bundel' is not among the installed predictors: bundle, rows"):
        PREDICTORS["bundel"]


def test_no_string_names_a_module_of_a_higher_layer():
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    depth = {name: n for n, layer in enumerate(contract["layers"]) for name in layer.split(" | ")}
    for path in set(SOURCE.glob("*/**/*.py")) - {SOURCE / "app/registry.py"}:
        own = path.relative_to(SOURCE).parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            text = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
            if (named := re.fullmatch(r"haizen\.(\w+)\.[\w.:]*", text)) and named[1] in depth:
                assert ":" not in text, f"{path} should find {text} through the registry"
                assert named[1] == own or depth[named[1]] > depth[own], f"{path} names {text}"
                assert importlib.util.find_spec(text.rstrip(".")), f"{path} names {text}"

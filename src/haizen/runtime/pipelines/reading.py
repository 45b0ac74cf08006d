"""From a pipeline's YAML or Python file to its graph."""

import os
import sys
from pathlib import Path
from typing import Any

import msgspec

from haizen.artifacts.relative import located
from haizen.core import strict
from haizen.core.errors import SetupError
from haizen.host import child
from haizen.runtime.pipelines.builder import Pipeline, definition_of
from haizen.runtime.pipelines.graph import Definition, Graph, graph_of
from haizen.runtime.python.importing import blaming, import_file
from haizen.runtime.python.prepare import packages_beside


def read_definition(value: Any, path: Path) -> Graph:
    """Builds the graph of a parsed definition. Relative paths start from the folder of `path`."""
    if not isinstance(value, dict) or not isinstance(value.get("steps"), dict):
        advice = "; give this one to --config" if isinstance(value, dict) and "endpoints" in value else ""
        raise SetupError(f"a pipeline's file has `steps:`, with each step's name under it{advice}")
    graph = graph_of(strict.convert(value, Definition), path.name)
    nodes = []
    for node in graph.nodes:
        keys = strict.plain(node.step) | {"source": node.step.script or node.step.source, "script": ""}
        step = msgspec.convert(located(keys, path.parent, must_exist=False), type(node.step))
        # A script's set-up code needs the parameters too, so they are passed when it loads.
        if node.step.script:
            node = msgspec.structs.replace(node, prepare="script", settings=step.parameters)
            step = msgspec.structs.replace(step, parameters={})
        nodes.append(msgspec.structs.replace(node, step=step))
    return msgspec.structs.replace(graph, nodes=tuple(nodes))


def definition_in_python(path: Path, name: str) -> Any:
    """Returns the definition that a Python file builds.

    The file is imported in a separate process, with the packages of its own requirements.txt.
    """
    overlay = os.pathsep.join(filter(None, (packages_beside(path), os.environ.get("PYTHONPATH"))))
    env = {"PYTHONPATH": overlay} if overlay else {}
    return child.call(_imported, (str(path), name), dict[str, Any], env)


def _imported(place: tuple[str, str]) -> Any:
    path, name = Path(place[0]), place[1]
    sys.path.insert(0, str(path.parent))
    with blaming("importing it"):
        module = import_file(path)
    found = {key: value for key, value in vars(module).items() if isinstance(value, Pipeline)}
    if name and name not in found:
        raise SetupError(f"{name} is not a haizen.Pipeline; {strict.hint(name, found, 'pipelines')}")
    if not name and len(set(found.values())) != 1:
        raise SetupError(
            f"it makes {', '.join(found)}; choose one, as in FILE.py:{next(iter(found))}"
            if found
            else "its haizen.Pipeline must be given a name at the top level of the file"
        )
    try:
        return msgspec.to_builtins(definition_of(found[name or next(iter(found))]), enc_hook=os.fspath)
    except TypeError:
        raise SetupError("a step's settings must be paths or what JSON can hold") from None

"""Check a graph's names and files, and say how each step of Python code is launched. Nothing is loaded."""

import os
from collections.abc import Callable
from dataclasses import replace as with_fields
from pathlib import Path

import msgspec
from msgspec.structs import replace

from haizen.artifacts.kinds import PIPELINE_FILE, PYTHON, kind_for
from haizen.artifacts.relative import files_named
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder
from haizen.core.predictor import Launch
from haizen.core.registry import Registry
from haizen.runtime.pipelines.functions import module_name_within
from haizen.runtime.pipelines.graph import Graph, Node, in_order, naming
from haizen.runtime.pipelines.scripts import compile_script
from haizen.runtime.python import prepare as python

_FUNCTION = "step-function"
STEP_PREPARERS = Registry[Callable[[Node, Path], Launch]]("step_preparers")


def planned(graph: Graph, order: CompileOrder) -> Graph:
    """Checks the graph, and adds a Launch to each step of Python code.

    `order` is the pipeline's own, and every such step inherits its environment variables.
    """
    graph, nodes = in_order(graph), []
    for node in graph.nodes:
        with naming(f"step {node.name!r}", "steps", node.name):
            node.step.scaling()
            for file in files_named(node.step):
                if not os.path.exists(file):  # noqa: PTH110 (it never raises)
                    raise SetupError(f"{file}: no such file or folder")
    for number, node in enumerate(graph.nodes):
        with naming(f"step {node.name!r}"):
            nodes.append(_launched(node, graph.folder, order, Path(order.output, f"step-{number}")))
    return replace(graph, nodes=tuple(nodes))


def _launched(node: Node, root: str, order: CompileOrder, scratch: Path) -> Node:
    if node.prepare:
        launch = STEP_PREPARERS[node.prepare](node, scratch)
    elif kind_for(own := node.step.order(node.name)) is PYTHON:
        launch = python.prepare(own)
        launch = with_fields(launch, predictor=_FUNCTION, arguments=launch.arguments | {"root": root})
    else:
        return node
    if file := launch.arguments.get("file"):  # Only a function or a script has a file.
        is_of_a_package = launch.predictor == _FUNCTION and module_name_within(root, Path(file))
        node = replace(node, code_folder=root if is_of_a_package else str(Path(file).parent))
        if root and Path(file).is_relative_to(root) and not Path(file).with_name("requirements.txt").exists():
            launch = with_fields(launch, packages=python.packages_beside(Path(root, PIPELINE_FILE)))
    environment = {**order.spec.env, **node.step.env, **launch.environment}
    return replace(node, launch=with_fields(launch, environment=environment))


def prepare_script(node: Node, scratch: Path) -> Launch:
    step, path = node.step, Path(node.step.source)
    if not path.is_file() or path.suffix != ".py":
        raise SetupError(f"a script is a .py file on this machine; got {step.source}")
    compile_script(path.read_bytes(), str(path))
    if isinstance(step.inputs, str):
        raise SetupError("a script's `inputs` name its variables, as in {photo: input} or [photo]")
    arguments = {
        "file": str(path),
        "inputs": dict.fromkeys(step.inputs or (), "any"),
        "constants": node.settings,
        "outputs": step.outputs if isinstance(step.outputs, dict) else dict.fromkeys(step.outputs, "any"),
    }
    return Launch(
        "step-script",
        msgspec.to_builtins(arguments),
        is_user_code=True,
        packages=python.packages_beside(path),
    )

"""Check a graph's names and files, and say how each step of Python code is launched. Nothing is loaded."""

import os
import pkgutil
from dataclasses import replace as with_fields
from pathlib import Path

import msgspec
from msgspec.structs import replace

from haizen.core.errors import SetupError
from haizen.core.predictor import Launch
from haizen.core.settings import CompileOrder
from haizen.pipelines.graph import Graph, Node, in_order, naming
from haizen.pipelines.scripts import compile_script
from haizen.sources.kinds import PYTHON, kind_for
from haizen.sources.relative import files_named
from haizen.usercode import prepare as python


def planned(graph: Graph, order: CompileOrder) -> Graph:
    """`order` is the pipeline's own, whose variables every step gets."""
    graph, nodes = in_order(graph), []
    for node in graph.nodes:
        with naming(f"step {node.name!r}"):
            node.step.scaling()
            for file in files_named(node.step):
                if not os.path.exists(file):  # noqa: PTH110 (it never raises)
                    raise SetupError(f"{file}: no such file or folder")
    for number, node in enumerate(graph.nodes):
        with naming(f"step {node.name!r}"):
            launch = _launch_of(node, order, Path(order.output, f"step-{number}"))
        code = launch.arguments.get("file") if launch else None  # A function's or a script's.
        nodes.append(
            replace(node, launch=launch, code_folder=str(Path(code).parent) if code else node.code_folder)
        )
    return replace(graph, nodes=tuple(nodes))


def _launch_of(node: Node, order: CompileOrder, scratch: Path) -> Launch | None:
    if node.prepare:
        launch: Launch = pkgutil.resolve_name(node.prepare)(node, scratch)
    elif kind_for(own := node.step.order(node.name)) is PYTHON:
        launch = with_fields(python.prepare(own), loader="haizen.pipelines.functions:StepFunction")
    else:
        return None
    return with_fields(launch, environment={**order.run.env, **node.step.env, **launch.environment})


def prepare_script(node: Node, scratch: Path) -> Launch:
    step, path = node.step, Path(node.step.source)
    if not path.is_file() or path.suffix != ".py":
        raise SetupError(f"a script is a .py file on this machine; got {step.source}")
    compile_script(path.read_bytes(), str(path))
    if isinstance(step.inputs, str):
        raise SetupError("a script's `inputs` name its variables, as in {photo: input} or [photo]")
    arguments = {
        "file": str(path),
        "inputs": dict.fromkeys((*(step.inputs or ()), *step.parameters), "any"),
        "outputs": step.outputs if isinstance(step.outputs, dict) else dict.fromkeys(step.outputs, "any"),
    }
    return Launch(
        "haizen.pipelines.scripts:ScriptPredictor",
        msgspec.to_builtins(arguments),
        is_user_code=True,
        packages=python.packages_beside(path),
    )

"""From a workflow archive to a pipeline. It runs in a process that exits."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from haizen.artifacts.locate import locate
from haizen.artifacts.unpack import unpack
from haizen.core import strict
from haizen.core.errors import BadInput, SetupError, under_key
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.predictor import Launch
from haizen.host.gpus import gpu_count
from haizen.platforms.torchserve import store
from haizen.platforms.torchserve.archive import Archive, open_archive, read_yaml
from haizen.platforms.torchserve.errors import Refusal
from haizen.platforms.torchserve.launch import gpus_for, launch_of, packages_of, spec_for
from haizen.platforms.torchserve.messages import (
    WORKFLOW_KEY,
    WORKFLOW_REQUEST,
    PlannedWorkflow,
    WorkflowOrder,
)
from haizen.runtime.pipelines.graph import Graph, Input, Node, Step, in_order, naming
from haizen.runtime.pipelines.planning import planned
from haizen.runtime.pipelines.references import quoted
from haizen.serialization.bounds import read_settings
from haizen.serialization.text import parse_json
from haizen.serialization.yaml_text import naming_lines

_MANIFEST = "WAR-INF/MANIFEST.json"
_Count = Annotated[int, Meta(ge=1, le=1024)]


class _Settings(Struct, frozen=True, rename="kebab"):
    min_workers: Annotated[int, Meta(ge=0, le=1024)] = 1
    max_workers: _Count = 1
    batch_size: _Count = 1
    max_batch_delay: Annotated[int, Meta(ge=0, le=60_000)] = 50
    retry_attempts: Annotated[int, Meta(ge=0, le=100)] = 1
    timeout_ms: Annotated[int, Meta(ge=1, le=10**9)] = 10_000
    url: str = ""


def read_workflow(file: Path, folder: Path, source_of: Callable[[str], str]) -> Graph:
    """Unpacks a .war to `folder` and returns its graph. `source_of` finds a model's archive by its `url`."""
    unpack(file, folder, "it")
    named = _manifest(folder)
    spec = read_yaml(spec_file := folder / Path(named["specFile"]).name, named["specFile"])
    models, dag = spec.get("models") or {}, spec.get("dag")
    is_a_dag = isinstance(dag, dict) and dag and all(isinstance(each, list) for each in dag.values())
    if not isinstance(models, dict) or not is_a_dag:
        raise SetupError(f"{named['specFile']} needs `models`, and a `dag` of lines like `node: [child]`")
    edges = {str(node): [str(each) for each in children] for node, children in spec["dag"].items()}
    shared = {key: value for key, value in models.items() if not isinstance(value, dict)}
    data, nodes = read_settings(spec_file), []
    with naming_lines(data), under_key("models"):
        usual = strict.convert(shared, _Settings)
    for name in dict.fromkeys(each for node, children in edges.items() for each in (node, *children)):
        parents = [node for node, children in edges.items() if name in children]
        fields = {"body" if len(parents) == 1 else each: quoted(each) for each in parents}
        inputs = (
            fields | {WORKFLOW_REQUEST: quoted(WORKFLOW_REQUEST)} if parents else quoted(WORKFLOW_REQUEST)
        )
        with naming(f"step {name!r}"):
            if isinstance(models.get(name), dict):
                with naming_lines(data), under_key("models", name):
                    own = strict.convert(shared | models[name], _Settings)
                nodes.append(_model(name, inputs, own, source_of))
            else:
                settings = {"folder": str(folder), "handler": f"{Path(named['handler']).name}:{name}"}
                function = Node(name=name, step=Step(inputs=inputs), settings=settings, keeps_bytes=True)
                nodes.append(replace(function, prepare="torchserve-function", code_folder=str(folder)))
    leaves = {node.name: quoted(node.name) for node in nodes if not edges.get(node.name)}
    drawn = ", ".join(f"{node}=[{', '.join(children)}]" for node, children in edges.items())
    about = {
        "workflowName": named.get("workflowName") or file.stem,
        **{key: asdict(usual)[field] for key, field in _DESCRIBED.items()},
        "workflowDag": f"{{{drawn}}}",
    }
    return Graph(
        origin=file.name,
        inputs={WORKFLOW_REQUEST: Input()},
        nodes=tuple(nodes),
        outputs=leaves,
        predictor="torchserve-workflow",
        about={WORKFLOW_KEY: about},
    )


_DESCRIBED = {
    "minWorkers": "min_workers", "maxWorkers": "max_workers", "batchSize": "batch_size",
    "maxBatchDelay": "max_batch_delay",
}  # fmt: skip


def _manifest(folder: Path) -> dict[str, str]:
    try:
        named = parse_json(read_settings(folder / _MANIFEST))["workflow"]
        if all(isinstance(named[key], str) for key in ("specFile", "handler")):
            return {key: value for key, value in named.items() if isinstance(value, str)}
    except (OSError, BadInput, LookupError, TypeError):
        pass
    raise SetupError(f"it needs a {_MANIFEST} whose workflow has a specFile and a handler")


def _model(name: str, inputs: Any, given: _Settings, source_of: Callable[[str], str]) -> Node:
    if not given.url:
        raise SetupError("it needs a url")
    step = Step(
        source=source_of(given.url),
        inputs=inputs,
        min_workers=given.min_workers,
        max_workers=max(given.min_workers, given.max_workers),
        timeout=given.timeout_ms / 1000,
    )
    settings = {"batch_size": given.batch_size, "batch_delay": given.max_batch_delay / 1000}
    node = Node(name=name, step=step, prepare="torchserve-model", settings=settings, keeps_bytes=True)
    return replace(node, attempts=max(given.retry_attempts, 1))


def prepare_function(node: Node, scratch: Path) -> Launch:
    archive = Archive("the workflow", node.settings["folder"], {"model": {}})
    spec = spec_for(archive, node.name, node.settings["handler"])
    return launch_of(replace(spec, **node.settings.get("server", {})), "1.0", None)


def prepare_model(node: Node, scratch: Path) -> Launch:
    files, settings = locate(node.step.source), dict(node.settings)
    archive = open_archive(
        files.root if files.is_folder else files.path(files.names[0]), scratch, Path(files.source).name
    )
    installs, server = settings.pop("installs", True), settings.pop("server", {})
    gpu = next(
        iter(gpus_for(archive.config_or_defaults, gpu_count() if settings.pop("has_gpus", True) else 0)),
        None,
    )
    spec = spec_for(archive, node.name, archive.field("handler"))
    spec = replace(spec, workers=node.step.max_workers or 1, gpu=gpu, **settings, **server)
    return launch_of(spec, archive.version, packages_of(archive) if installs else None)


def plan_workflow(order: WorkflowOrder) -> PlannedWorkflow:
    """Plans a workflow for `haizen torchserve`, whose stores and allowed URLs limit its archives."""
    scratch = Path(order.scratch)

    def fetched(url: str, folder: str, number: int) -> Path:
        asked = store.Order(url, folder, str(scratch / f"fetched-{number}"), order.allowed_urls, False, False)
        return store.find_or_download(asked)

    try:
        file = fetched(order.url, order.workflow_store, 0)
    except Refusal as error:
        kind, message = (each.replace("Model", "Workflow", 1) for each in (error.kind, error.message))
        if "://" not in order.url:
            message = message.replace("not found at:", "not found in workflow store:", 1)
        return PlannedWorkflow(refusal=(error.status, kind, message, error.cause))
    try:
        with naming(file.name):
            graph = read_workflow(file, scratch / "workflow", lambda url: url)
    except SetupError as error:
        return PlannedWorkflow(refusal=(400, "InvalidWorkflow", str(error), ""))
    try:
        in_order(graph)
    except SetupError as error:
        return PlannedWorkflow(refusal=(400, "InvalidDAG", "Not a valid DAG", str(error)))
    nodes = []
    try:
        for number, node in enumerate(graph.nodes, 1):
            with naming(f"step {node.name!r}"):
                url = node.step.source
                step = replace(
                    node.step, source=url and str(fetched(url, order.model_store, number).absolute())
                )
            nodes.append(replace(node, step=step, settings=node.settings | order.settings))
        graph = planned(
            replace(graph, nodes=tuple(nodes)),
            CompileOrder("", ModelSpec(source=str(file)), output=str(scratch)),
        )
    except SetupError as error:
        return PlannedWorkflow(msgspec.to_builtins(graph), failure=str(error))
    return PlannedWorkflow(msgspec.to_builtins(graph))

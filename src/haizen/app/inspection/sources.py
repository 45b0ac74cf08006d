"""Inspect any source that `haizen serve` takes."""

import dataclasses
import tempfile
from pathlib import Path

from msgspec.structs import replace

from haizen.app.inspection.models import inspect_model
from haizen.app.inspection.report import Inspection
from haizen.app.inspection.tasks import routes_for
from haizen.artifacts.files import ModelFiles
from haizen.artifacts.kinds import (
    ARCHIVE,
    MLFLOW,
    MODEL,
    PIPELINE,
    PIPELINE_FILE,
    Kind,
    is_fetched,
    kind_for,
    split_python_source,
)
from haizen.artifacts.preview import NotFetched, bytes_to_fetch, preview
from haizen.artifacts.relative import file_in
from haizen.artifacts.unpack import inside_wrappers, unpack
from haizen.artifacts.versions import list_versions
from haizen.compiler.flags import with_the_implied_task
from haizen.compiler.importers import neo
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder
from haizen.core.redaction import shown_source
from haizen.platforms.sagemaker.front.detect import handler_in

_BY_SUFFIX = {
    ".haizen": "a haizen bundle", ".onnx": "an ONNX graph", ".mar": "a TorchServe archive",
    ".war": "a TorchServe workflow", ".gz": "an archive", ".tgz": "an archive", ".zip": "an archive",
    ".pt": "a PyTorch file", ".pt2": "a PyTorch file", ".pth": "a PyTorch file", ".pb": "a TensorFlow model",
    ".keras": "a Keras model", ".h5": "a Keras model", ".tflite": "a TFLite model",
    ".joblib": "a pickled model", ".pkl": "a pickled model",
}  # fmt: skip


def inspect_source(order: CompileOrder, depth: int = 0) -> Inspection:
    """Raises the SetupError that serving would, if the source's names and config files show one."""
    order, source = with_the_implied_task(order), shown_source(order.source)
    notes: tuple[str, ...] = ()
    if kind_for(order) is MODEL and (versions := list_versions(order.source)):
        notes = (f"It holds the versions {', '.join(map(str, sorted(versions)))}, and this is the highest.",)
        order = order.changed(source=versions[max(versions)].source)
    with tempfile.TemporaryDirectory() as scratch:
        files = preview(file_in(order.source), order.spec.refresh, Path(scratch))
        files = dataclasses.replace(files, spec=order.spec)
        try:
            found = _inspect(order, files, Path(scratch, "unpacked"), depth)
        except NotFetched as unread:
            found = _by_its_name(files, unread.name)
        if not found.steps and not order.source.startswith("hf:"):  # Only the hub's files are fetched singly.
            found = replace(found, download_bytes=bytes_to_fetch(files, files.names))
    routes = tuple(dict.fromkeys(found.routes + routes_for(order.name, found.task)))
    return replace(found, source=source, name=order.name, routes=routes, notes=notes + found.notes)


def _inspect(order: CompileOrder, files: ModelFiles, scratch: Path, depth: int) -> Inspection:
    kind = kind_for(order)
    if python := split_python_source(order.source):
        from haizen.app.inspection.code import inspect_python

        found = inspect_python(files.path(files.names[0]), python[1], kind.noun)
        return _pipeline_in_python(found) if kind is PIPELINE else found
    if kind is PIPELINE:
        return _pipeline(
            order, files.path(PIPELINE_FILE if files.is_folder else files.names[0]), scratch, depth
        )
    if files.is_folder and is_fetched(order.source):
        if not order.source.startswith("hf:") and any(
            name.endswith(("inference.py", "MANIFEST.json")) for name in files.names
        ):
            return Inspection(format="a folder with a SageMaker or TorchServe handler")
        return inspect_model(order, files)
    path = files.root if files.is_folder else files.path(files.names[0])
    if not files.is_folder and (kind is ARCHIVE or neo.is_an_archive(path)):
        unpack(path, scratch, files.source)
        path = inside_wrappers(scratch)
        path = path.parent if path.name == "MAR-INF" else path
    elif not files.is_folder:
        return inspect_model(order, files)
    return _folder(order, files, path, kind, depth)


def _folder(order: CompileOrder, files: ModelFiles, folder: Path, kind: Kind, depth: int) -> Inspection:
    """Inspects a folder on this machine, which may be an archive's contents."""
    if (folder / "MAR-INF").is_dir() or (kind is ARCHIVE and files.names[0].endswith(".mar")):
        from haizen.app.inspection.code import inspect_torchserve
        from haizen.platforms.torchserve.archive import open_archive

        return inspect_torchserve(open_archive(folder, folder, files.source), order.name)
    if kind is MLFLOW:
        from haizen.app.inspection.code import inspect_mlflow

        return inspect_mlflow(folder, files.source)
    if handler := handler_in(folder, order.spec.env):
        from haizen.app.inspection.code import inspect_sagemaker

        return inspect_sagemaker(handler, order.name)
    is_plain = files.is_folder and any(
        name == "config.json" or name.endswith(".onnx") for name in files.names
    )
    graphs = [] if is_plain else sorted(folder.glob("*/*/**/saved_model.pb"))
    if files.is_folder and not graphs:
        return inspect_model(order, files)
    inside = graphs[-1].parent if graphs else folder
    try:
        return inspect_source(order.changed(source=str(inside)), depth)
    except SetupError as error:
        raise SetupError(str(error).replace(str(inside), files.source)) from None


def _pipeline(order: CompileOrder, file: Path, scratch: Path, depth: int) -> Inspection:
    from haizen.app.pipeline_files import naming_faults_in, read_graph
    from haizen.runtime.pipelines.graph import check_nesting, in_order, naming

    check_nesting(depth)
    graph, steps = read_graph(file, order, scratch), []
    with naming_faults_in(file):
        in_order(graph)
        for node in graph.nodes:
            is_beside = is_fetched(order.source) and not is_fetched(node.step.source)
            with naming(f"step {node.name!r}"):
                if node.prepare or is_beside or node.step.command:
                    steps.append(Inspection(name=node.name, format=Path(node.step.source).name or "code"))
                else:
                    steps.append(inspect_source(node.step.order(node.name), depth + 1))
    needy = min(
        filter(lambda step: step.extra, steps), key=lambda step: step.is_extra_installed, default=None
    )
    sizes = {step.source: step.download_bytes for step in steps}
    outputs = graph.outputs
    return Inspection(
        format="a pipeline",
        inputs=tuple(f"{name} ({each.type})" for name, each in graph.inputs.items()),
        outputs=(outputs,) if isinstance(outputs, str) else tuple(outputs),
        steps=tuple(replace(step, routes=()) for step in steps),
        download_bytes=None if None in sizes.values() else sum(filter(None, sizes.values())),
        extra=needy.extra if needy else None,
        is_extra_installed=needy.is_extra_installed if needy else True,
    )


def _pipeline_in_python(code: Inspection) -> Inspection:
    note = "Its steps are known only once the file has run."
    return Inspection(format="a pipeline, built in Python", notes=(note, *code.notes))


def _by_its_name(files: ModelFiles, name: str) -> Inspection:
    noun = _BY_SUFFIX.get(Path(name).suffix.lower())
    return Inspection(
        format=f"{noun}, by its name" if noun else "not shown by its name",
        download_bytes=bytes_to_fetch(files, [name]),
        notes=(f"Only {name} itself shows its task and any extra. Download it, and inspect the copy.",),
    )

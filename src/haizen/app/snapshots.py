"""Take a snapshot of any kind of model. Each `write_*` function runs in a short-lived child process."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from haizen.artifacts.changes import model_marks
from haizen.artifacts.kinds import MODEL, PIPELINE, PYTHON, is_a_path, kind_for, kind_of, split_python_source
from haizen.artifacts.relative import files_named
from haizen.artifacts.snapshots.blobs import link_blob
from haizen.artifacts.snapshots.take import Depth, SnapshotWriter, new_snapshot, snapshot_files
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder
from haizen.core.predictor import Launch
from haizen.core.version import __version__
from haizen.platforms.sagemaker.front.detect import may_be_an_archive
from haizen.runtime.pipelines.graph import Node, Step, check_nesting, in_order, naming
from haizen.server.state.records import Snapshot, SnapshotPaths

_BUNDLE = "model.haizen"


def write_exported(order: CompileOrder) -> SnapshotPaths:
    """Writes a snapshot to the new folder `order.output`, as the two functions below also do.

    A model that can be compiled is stored as its bundle.
    """
    return _write(order, "exported")[0]


def write_whole(order: CompileOrder) -> SnapshotPaths:
    return _write(with_its_samples(order), "whole")[0]


def write_light(order: CompileOrder) -> tuple[SnapshotPaths, Launch | None]:
    """Also returns the `Launch` of a compiled model, so that its first start need not prepare it again."""
    return _write(with_its_samples(order), "light")


def with_its_samples(order: CompileOrder) -> CompileOrder:
    """Keeps the samples that check int8 unless the user forbade it, as the build cache does.

    This is for snapshots that stay in the server's own state or cluster.
    """
    return order.changed(keep_samples=order.spec.keep_samples is not False)


def _write(order: CompileOrder, depth: Depth) -> tuple[SnapshotPaths, Launch | None]:
    folder, kind = Path(order.output), kind_for(order) if order.source else None
    if kind is PIPELINE:
        with new_snapshot(folder, depth) as snapshot:
            return SnapshotPaths(_add_a_pipeline(order, snapshot)), None
    if kind is MODEL and not may_be_an_archive(order.source, order.spec.env):
        with new_snapshot(folder, depth):
            return SnapshotPaths(_BUNDLE, is_compiled=True), _add_a_bundle(order, folder / _BUNDLE, depth)
    return SnapshotPaths(*snapshot_files(order, folder, depth)), None


def _add_a_bundle(order: CompileOrder, target: Path, depth: Depth) -> Launch | None:
    from haizen.compiler.prepare import prepare, write_bundle

    if depth != "light":
        write_bundle(replace(order, output=str(target)), is_whole=True)
        return None
    marks, launch = model_marks(order), prepare(order)

    def write(path: Path) -> None:
        write_bundle(replace(order.changed(refresh=False), output=str(path)), is_whole=True)
        if not marks.items() <= model_marks(order).items():
            raise SetupError(
                f"{order.source} changed while it was being compiled; try again once it is written"
            )

    build = Path(launch.arguments["folder"])
    version = __version__, launch.arguments, order.spec.keep_samples
    link_blob((order.name, build.name), version, write, target)
    return launch


def _add_a_pipeline(order: CompileOrder, snapshot: SnapshotWriter) -> str:
    """Adds the pipeline's folder to the snapshot, and each step that has a file outside that folder."""
    from haizen.app import pipeline_files
    from haizen.server.pipelines import step_snapshots

    check_nesting(order.output.count(step_snapshots.SUFFIX))
    original = pipeline_files.file_of(order)
    is_alone = original.suffix.lower() == ".war" or not is_a_path(order.source)
    place = Path(*snapshot.add(str(original), "files", refresh=False, with_neighbours=not is_alone))
    file = snapshot.folder / place
    steps = step_snapshots.folder_of_steps(file)
    if steps.is_symlink():
        steps.unlink()
    shutil.rmtree(steps, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        graph = pipeline_files.read_graph(original, order, Path(scratch, "original"))
        with pipeline_files.naming_faults_in(original):
            in_order(graph)  # A faulty graph is refused before any of its steps is compiled.
        # Only reading the copy shows where its paths lead, since a Python file may compute them.
        copy = pipeline_files.read_graph(file, order, Path(scratch, "copy"))
    left_out = {node.name for node in copy.nodes if _is_left_out(node.step, file.parent.resolve())}
    with naming(original.name):
        nodes = [node for node in graph.nodes if node.name in left_out]
        copies = _add_steps(nodes, order, steps, snapshot.depth)
    step_snapshots.write_index(file, copies, graph, original.parent)
    python = split_python_source(order.source)
    return f"{place}{f':{python[1]}' if python and python[1] else ''}"


def _is_left_out(step: Step, folder: Path) -> bool:
    """Whether the copy of a pipeline's folder lacks something that the step needs."""
    paths = map(Path, files_named(step))
    is_within = all(path.resolve().is_relative_to(folder) and path.exists() for path in paths)
    # A nested pipeline always gets its own snapshot, because its steps may lie outside the folder.
    return bool(step.source) and not (
        is_within and is_a_path(step.source) and kind_of(step.source) is not PIPELINE
    )


def _add_steps(nodes: list[Node], pipeline: CompileOrder, steps: Path, depth: Depth) -> dict[str, Snapshot]:
    """Writes a snapshot of each step under the folder `steps`, and returns them by the steps' names."""
    copies: dict[str, Snapshot] = {}
    # Steps whose code shares a folder also share it in the snapshot, so that they can still share a worker.
    by_folder: dict[Path, tuple[str, Path]] = {}
    for node in nodes:
        own, python = node.step.order(node.name), split_python_source(node.step.source)
        is_code = bool(python) and is_a_path(own.source) and kind_for(own) is PYTHON
        if is_code and (neighbour := by_folder.get(Path(own.source).parent)):
            id_, folder = neighbour
            copies[node.name] = Snapshot(
                id_, node.step.alone(), SnapshotPaths(str(folder / Path(own.source).name))
            )
            continue
        with naming(f"step {node.name!r}"):
            own, id_ = own.changed(keep_samples=_keeps_samples(own, pipeline)), str(len(copies))
            copy = _write(replace(own, output=str(steps / id_)), depth)[0]
        copies[node.name] = Snapshot(id_, node.step.alone(), copy)
        by_folder |= {Path(own.source).parent: (id_, Path(copy.source).parent)} if is_code else {}
    return copies


def _keeps_samples(step: CompileOrder, pipeline: CompileOrder) -> bool | None:
    own = step.spec.keep_samples
    return pipeline.spec.keep_samples if own is None else own

"""Copy a model, so that it outlives its source. It runs in a process that exits."""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from haizen.artifacts.changes import MAX_FILES, files_under
from haizen.artifacts.kinds import MODEL, PIPELINE, PYTHON, is_a_path, kind_for, kind_of, split_python_source
from haizen.artifacts.locate import locate
from haizen.artifacts.relative import files_named
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder
from haizen.core.settings import MB
from haizen.host.files import sync_tree
from haizen.platforms.sagemaker.front.detect import may_be_an_archive
from haizen.runtime.pipelines.graph import check_nesting, naming
from haizen.server.state.records import Snapshot, SnapshotPaths

_LIMIT = "HAIZEN_MAX_COPY_MB"
_MAX_MB = 4000
_BUNDLE = "model.haizen"


def write_private_copy(order: CompileOrder) -> SnapshotPaths:
    """For the server's own state or cluster. Like the cache, it keeps the samples that check int8."""
    return write_copy(order.changed(keep_samples=order.spec.keep_samples is not False))


def write_copy(order: CompileOrder) -> SnapshotPaths:
    """Into the new folder `order.output`. What can be compiled is kept as its bundle."""
    folder, spec = Path(order.output), order.spec
    folder.mkdir(parents=True)
    artifacts = None
    if spec.artifacts and not spec.artifacts.startswith("gs://"):
        _copy(spec.artifacts, folder / (artifacts := "artifacts"), order)
    if not order.source:
        (folder / "files").mkdir()
        copy = SnapshotPaths("files", artifacts)
    elif kind_for(order) is PIPELINE:
        copy = SnapshotPaths(_copy_a_pipeline(order, folder))
    elif kind_for(order) is MODEL and not may_be_an_archive(order.source, spec.env):
        from haizen.compiler.prepare import write_bundle

        write_bundle(replace(order, output=str(folder / _BUNDLE)), is_whole=True)
        copy = SnapshotPaths(_BUNDLE, is_compiled=True)
    elif python := split_python_source(order.source):
        name = _copy(python[0], folder / "files", order, with_its_neighbours="://" not in python[0])
        copy = SnapshotPaths(f"files/{name}{':' * bool(python[1])}{python[1]}", artifacts)
    else:
        copy = SnapshotPaths(str(Path("files", _copy(order.source, folder / "files", order))), artifacts)
    sync_tree(folder)
    return copy


def _copy_a_pipeline(order: CompileOrder, folder: Path) -> str:
    """Its folder, and each step that has a file anywhere else."""
    from haizen.app import pipeline_files
    from haizen.server.pipelines import step_snapshots

    check_nesting(order.output.count(step_snapshots.SUFFIX))
    original, files = pipeline_files.file_of(order), folder / "files"
    is_alone = original.suffix.lower() == ".war" or not is_a_path(order.source)
    file = files / _copy(str(original), files, order, with_its_neighbours=not is_alone)
    shutil.rmtree(steps := step_snapshots.folder_of_steps(file), ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        graph = pipeline_files.read_graph(original, order, Path(scratch, "original"))
        copied = {
            node.name: node.step
            for node in pipeline_files.read_graph(file, order, Path(scratch, "copy")).nodes
        }
    copies: dict[str, Snapshot] = {}
    by_folder: dict[
        Path, Snapshot
    ] = {}  # Steps whose code shares a folder go on sharing it, and so a worker.
    for node in graph.nodes:
        step = copied[node.name]
        is_within = all(
            Path(each).is_relative_to(files) and Path(each).exists() for each in files_named(step)
        )
        # A pipeline within it may have steps that lie elsewhere.
        if not step.source or (is_within and is_a_path(step.source) and kind_of(step.source) is not PIPELINE):
            continue
        own, python = node.step.order(node.name), split_python_source(node.step.source)
        is_code = bool(python) and is_a_path(own.source) and kind_for(own) is PYTHON
        if is_code and (neighbour := by_folder.get(Path(own.source).parent)):
            copies[node.name] = Snapshot(
                neighbour.id, node.step.alone(), SnapshotPaths(f"files/{Path(own.source).name}")
            )
            continue
        with naming(f"{original.name}: step {node.name!r}"):
            own = own.changed(keep_samples=_keeps_samples(own, order))
            copy = write_copy(replace(own, output=str(steps / str(len(copies)))))
        copies[node.name] = Snapshot(str(len(copies)), node.step.alone(), copy)
        by_folder |= {Path(own.source).parent: copies[node.name]} if is_code else {}
    step_snapshots.write_index(file, copies, graph, original.parent)
    python = split_python_source(order.source)
    return f"files/{file.name}{f':{python[1]}' if python and python[1] else ''}"


def _keeps_samples(step: CompileOrder, pipeline: CompileOrder) -> bool | None:
    own = step.spec.keep_samples
    return pipeline.spec.keep_samples if own is None else own


def _copy(source: str, destination: Path, order: CompileOrder, with_its_neighbours: bool = False) -> str:
    """Returns the name of a lone file, and nothing for a folder."""
    files = locate(source, order.spec.refresh)
    name = "" if files.is_folder else files.names[0]
    for each in files.names:
        files.fetch(each)
    found = [files.root / name] if name and not with_its_neighbours else _within_limits(files.root, name)
    destination.mkdir()
    for path in found:
        target = destination / path.relative_to(files.root)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    return name


def _within_limits(root: Path, name: str) -> list[Path]:
    found, size, limit = [], 0, float(os.environ.get(_LIMIT) or _MAX_MB)
    for path in files_under(root):
        found.append(path)
        size += path.stat().st_size
        if size > limit * MB or len(found) > MAX_FILES:
            raise SetupError(
                f"a copy is kept of {root}{f', which has {name},' if name else ''} and it holds "
                f"over {limit:,g} MB ({_LIMIT}) or {MAX_FILES:,} files; give the model a folder of its own"
            )
    return found

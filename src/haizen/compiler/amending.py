"""Change how a bundle's task prepares or presents, and keep its builds, which such a change leaves valid."""

import shutil
from pathlib import Path

from msgspec.structs import replace

from haizen.host.files import cache_folder, cache_key, lock_for, new_folder
from haizen.runtime.bundles import manifest as bundle
from haizen.runtime.bundles.checks import read_checks
from haizen.runtime.bundles.manifest import Manifest
from haizen.tasks.config import ClassifyImageConfig, ClassifyTextConfig, TaskConfig, with_exact_decoding


def amended(folder: Path, manifest: Manifest, is_exact: bool) -> tuple[Path, Manifest]:
    """The unpacked bundle itself if nothing changes, and otherwise a copy in the cache."""
    task = _with_one_activation(manifest.model.task, folder)
    task = with_exact_decoding(task) if is_exact else task
    if task == manifest.model.task:
        return folder, manifest
    manifest = replace(manifest, model=replace(manifest.model, task=task))
    copy = cache_folder("bundles") / cache_key(folder.name, task)
    with lock_for(copy):
        if not bundle.is_intact(copy):
            with new_folder(copy) as partial:
                shutil.copytree(folder, partial, dirs_exist_ok=True)
                bundle.write_manifest(partial, manifest)
    return copy, manifest


def _with_one_activation(task: TaskConfig, folder: Path) -> TaskConfig:
    """haizen 0.1.0 stored the config's activation without looking at how the graph ends."""
    if not isinstance(task, ClassifyImageConfig | ClassifyTextConfig) or task.classes.graph_gives:
        return task
    import onnx

    from haizen.compiler.activation import fitted_to_the_graph

    graph = onnx.load(folder / bundle.GRAPH_FILE, load_external_data=False)
    classes = fitted_to_the_graph(task.classes, graph, read_checks(folder / bundle.CHECKS_FILE))
    return task if classes.activation == task.classes.activation else replace(task, classes=classes)

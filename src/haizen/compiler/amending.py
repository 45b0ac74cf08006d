"""Change a stored bundle's task, and keep its builds."""

import shutil
from pathlib import Path

from msgspec.structs import replace

from haizen.compiler.cache import cached_bundle
from haizen.host.files import cache_key
from haizen.runtime.bundles import manifest as bundle
from haizen.runtime.bundles.checks import read_checks
from haizen.runtime.bundles.manifest import Manifest
from haizen.tasks.base import compiler_of
from haizen.tasks.config import TaskConfig


def amended(
    folder: Path, manifest: Manifest, is_exact: bool, labels: tuple[str, ...] = ()
) -> tuple[Path, Manifest]:
    """Returns the bundle with its task updated.

    That is the same folder if nothing changes, and otherwise a copy in the cache.
    """
    task = manifest.model.task
    task = _with_its_answers(task, folder) if task.needs_the_references_answers else task
    task = task.with_exact_decoding() if is_exact else task
    task = task.with_class_names(labels) if labels else task
    if task == manifest.model.task:
        return folder, manifest
    manifest = replace(manifest, model=replace(manifest.model, task=task))

    def copy(partial: Path) -> None:
        shutil.copytree(folder, partial, dirs_exist_ok=True)
        bundle.write_manifest(partial, manifest)

    return cached_bundle("bundles", cache_key(folder.name, task), copy)[0], manifest


def _with_its_answers(task: TaskConfig, folder: Path) -> TaskConfig:
    """Corrects a task from the stored reference answers and the graph. haizen 0.1.0 stored a classifier's
    activation without looking at how the graph ends.
    """
    import onnx

    graph = onnx.load(folder / bundle.GRAPH_FILE, load_external_data=False)
    answers = [check.expected for check in read_checks(folder / bundle.CHECKS_FILE) if check.expected]
    fitted, changes = compiler_of(task).with_answers(task, graph, answers)
    return fitted if changes else task

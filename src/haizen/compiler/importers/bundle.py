"""A bundle as a source: compile its graph again, or change its task and keep its builds."""

import shutil
from pathlib import Path

from msgspec.structs import replace

from haizen.compiler.cache import cached_bundle
from haizen.compiler.importers.base import Imported
from haizen.host.files import cache_key
from haizen.runtime.bundles import manifest as bundle
from haizen.runtime.bundles.checks import read_checks
from haizen.runtime.bundles.manifest import Manifest
from haizen.tasks.base import compiler_of
from haizen.tasks.classify_image.config import ClassifyImageConfig
from haizen.tasks.common.text.config import TOKENIZER_FILE
from haizen.tasks.config import TaskConfig


def portable_part(folder: Path, manifest: Manifest, has_a_new_task: bool = False) -> Imported:
    import onnx

    tokenizer = (folder / TOKENIZER_FILE).read_text("utf-8") if TOKENIZER_FILE in manifest.files else None
    graph, task = onnx.load(folder / bundle.GRAPH_FILE), manifest.model.task
    if not has_a_new_task:
        return Imported(graph, task, tokenizer)
    return Imported(graph, classes=task.classes if isinstance(task, ClassifyImageConfig) else None)


def amended(folder: Path, manifest: Manifest, is_exact: bool) -> tuple[Path, Manifest]:
    """Returns the unpacked bundle itself if its task stays as it is, and otherwise a copy in the cache."""
    task = manifest.model.task
    task = _with_its_answers(task, folder) if task.needs_the_references_answers else task
    task = task.with_exact_decoding() if is_exact else task
    if task == manifest.model.task:
        return folder, manifest
    manifest = replace(manifest, model=replace(manifest.model, task=task))

    def copy(partial: Path) -> None:
        shutil.copytree(folder, partial, dirs_exist_ok=True)
        bundle.write_manifest(partial, manifest)

    return cached_bundle("bundles", cache_key(folder.name, task), copy)[0], manifest


def _with_its_answers(task: TaskConfig, folder: Path) -> TaskConfig:
    """haizen 0.1.0 stored a classifier's activation without looking at how the graph ends."""
    import onnx

    graph = onnx.load(folder / bundle.GRAPH_FILE, load_external_data=False)
    answers = [check.expected for check in read_checks(folder / bundle.CHECKS_FILE) if check.expected]
    fitted, changes = compiler_of(task).with_answers(task, graph, answers)
    return fitted if changes else task

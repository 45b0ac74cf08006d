"""A bundle as a source, whose graph is compiled again."""

from pathlib import Path

from haizen.compiler.importers.base import Imported
from haizen.runtime.bundles import manifest as bundle
from haizen.runtime.bundles.manifest import Manifest
from haizen.tasks.classify_image.config import ClassifyImageConfig
from haizen.tasks.common.text.config import TOKENIZER_FILE


def portable_part(folder: Path, manifest: Manifest, has_a_new_task: bool = False) -> Imported:
    import onnx

    tokenizer = (folder / TOKENIZER_FILE).read_text("utf-8") if TOKENIZER_FILE in manifest.files else None
    graph, task = onnx.load(folder / bundle.GRAPH_FILE), manifest.model.task
    if not has_a_new_task:
        own_files = {name: (folder / name).read_bytes() for name in task.own_files}
        return Imported(graph, task, tokenizer, task_files=own_files)
    return Imported(
        graph,
        classes=task.classes if isinstance(task, ClassifyImageConfig) else None,
        why_no_task=f"it is a bundle for {task.task_name}, so give the model that it was compiled from",
    )

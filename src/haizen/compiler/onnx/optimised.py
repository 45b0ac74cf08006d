"""Give a transformer's bundle the rewritten graph that its builds run."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from haizen.compiler.rewrites.transformer.rewriting import rewritten
from haizen.core.errors import one_line
from haizen.runtime.bundles.checks import Check
from haizen.runtime.bundles.manifest import Model
from haizen.tasks.base import compiler_of

OPTIMISED_GRAPH_FILE = "optimised.onnx"


def with_an_optimised_graph(model: Model, folder: Path, checks: Sequence[Check]) -> tuple[Model, list[str]]:
    """Returns the model and any notes. The graph is checked later, as a part of each build."""
    compiler = compiler_of(model.task)
    example = next((check.feeds for check in checks if check.expected), None)
    if not compiler.family or not model.rows_are_independent or not example:
        return model, []
    # With --input-shapes, the user has asked for padding to fixed lengths.
    is_text, may_pack = compiler.family == "text", not model.buckets
    try:
        found = rewritten(folder / model.task_graph, example, is_text, may_pack, compiler.token_marks)
    except Exception as error:
        return model, [f"The graph's attention could not be rewritten: {one_line(error, 160)}"]
    if not found:
        return model, []
    (folder / OPTIMISED_GRAPH_FILE).write_bytes(found.model.SerializeToString())
    return replace(model, optimised_graph=OPTIMISED_GRAPH_FILE, packs=found.packs), []

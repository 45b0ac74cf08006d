"""Describe a task from its config and its signature."""

from typing import Any

import msgspec
from msgspec.structs import replace

from haizen.app.inspection.report import Inspection, Parameter
from haizen.core.bare_graph import how_to_give_a_task
from haizen.core.modality import modality_named
from haizen.core.predictor import Signature
from haizen.core.task_schema import Schema
from haizen.tasks.base import TASKS
from haizen.tasks.config import TaskConfig

_EVERY_MODEL = ("/predict/{}", "/v2/models/{}/infer", "/v1/models/{}:predict")
_CLIENTS_ROUTES = {
    "embed": ("/v1/embeddings", "/v2/embed", "/hf/{}/embed"),
    "rerank": ("/v1/rerank", "/v2/rerank", "/hf/{}/rerank"),
    "classify-text": ("/hf/{}/predict",),
}
# `lowercase` would mislead, since it leaves out what the tokenizer itself does. The last four are known only
# once the graph is compiled.
_NO_PREPROCESSING = (
    "type", "labels", "agree_on", "pad_id", "crop_rounding", "lowercase", "normalizes_again", "token_width",
    "gives_probabilities", "graph_gives", "has_logits", "scores_only_the_mask",
)  # fmt: skip


def routes_for(name: str, task: str | None) -> tuple[str, ...]:
    own = ("/hf/{}",) * (task not in (None, "tensors")) + _CLIENTS_ROUTES.get(task or "", ())
    return tuple(f"POST {path.format(name)}" for path in (*_EVERY_MODEL, *own))


def with_a_task(found: Inspection, config: TaskConfig, graph: Signature | None) -> Inspection:
    """`graph` is the model's own signature, if its file has been read."""
    settings = msgspec.to_builtins(config)
    found = replace(
        with_a_named_task(found, config.task_name),
        labels=tuple(config.class_names or ()),
        preprocessing={
            key: value for key, value in _flattened(settings).items() if value not in (None, "", {}, (), [])
        },
    )
    if config.task_name == "rows" and graph:
        columns = tuple(f"{each.name or n} ({each.kind})" for n, each in enumerate(graph.columns, 1))
        return replace(
            found, inputs=(f"rows of {', '.join(columns)}",) if columns else found.inputs, preprocessing={}
        )
    if config.task_name == "tensors" and graph:
        inputs, outputs = (tuple(map(str, side)) for side in (graph.inputs, graph.outputs))
        takes_numbers = all(spec.dtype != "object" for spec in graph.inputs)
        advice = (f"{how_to_give_a_task(graph)}.",) * takes_numbers
        return replace(found, inputs=inputs, outputs=outputs, notes=found.notes + advice)
    return found


def with_a_named_task(found: Inspection, task: str) -> Inspection:
    """Adds what is true of a task for every model."""
    if task == "rows":
        return replace(
            found, task=task, inputs=("rows, as JSON or CSV",), outputs=("ranked labels, or numbers",)
        )
    signature: Signature | None = getattr(TASKS[task], "signature", None)
    if signature is None:  # The task takes its signature from the graph.
        tensors = ("the graph's own named tensors",) * (task == "tensors")
        return replace(found, task=task, inputs=tensors, outputs=tensors)
    schema = signature.schema
    given = _outline(schema.instance) if schema.instance else modality_named(signature.takes).noun
    answer = "a picture" if schema.picture == "always" else f"{signature.gives}, as {_outline(schema.answer)}"
    parameters = tuple(Parameter(each.name, each.meaning) for each in schema.parameters)
    return replace(
        found, task=task, inputs=(given or signature.takes,), outputs=(answer,), parameters=parameters
    )


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key in ("image", "text", "classes") and isinstance(value, dict):
            flat |= _flattened(value)
        elif key not in _NO_PREPROCESSING:
            flat[key] = value
    return flat


def _outline(schema: Schema) -> str:
    """Returns a JSON Schema as the outline of a value, as in [{"label", "score"}, ...]."""
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(map(_outline, choices))
    if properties := schema.get("properties"):
        return "{" + ", ".join(f'"{name}"' for name in properties) + "}"
    if schema.get("type") == "array":
        return f"[{_outline(schema.get('items', {}))}, ...]"
    return str(schema.get("type", "JSON"))

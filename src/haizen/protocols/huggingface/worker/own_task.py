"""POST /hf/NAME. InferenceClient never names a task, so the model's own task decides how a body is read."""

import functools
from typing import Any

from msgspec import field

from haizen.core.errors import BadInput
from haizen.core.messages import Request, Result, header
from haizen.core.modality import modality_named
from haizen.core.predictor import Call, Description, Signature
from haizen.core.task_schema import EVERY_LABEL
from haizen.modalities.conversions import convert, convert_each
from haizen.modalities.values import as_file
from haizen.protocols.huggingface.worker import tei
from haizen.protocols.huggingface.worker.answers import presenter_of
from haizen.protocols.huggingface.worker.tables import decode_table
from haizen.protocols.model_apis.common import CLASSIFY, EMBED, RERANK, Empty, wrong_kind
from haizen.protocols.model_apis.worker.bodies import (
    Body,
    as_body,
    json_reply,
    read_object,
    task_parameters,
    without_nulls,
)
from haizen.runtime.codec import Encode
from haizen.serialization.bodies import is_json
from haizen.serialization.forms import once_each
from haizen.serialization.text import preview


class _Inputs(Body):
    inputs: Any
    parameters: dict[str, Any] = field(default_factory=dict)


def decode_own_task(name: str, description: Description, request: Request) -> tuple[Call, Encode]:
    signature = description.signatures[0]
    if signature.takes in ("tensors", "request") or signature.gives == "stream":
        raise wrong_kind(name, description, "has no task that InferenceClient knows")
    if request.body and not is_json(request.body, b"", may_be_any_text=False):
        if not _takes_a_file(signature):
            raise wrong_kind(name, description, 'takes JSON here, as in {"inputs": ...}, and no file')
        call = Call(
            signature, [convert(request.body, "blob", signature)], _picture_format(request, signature)
        )
        return call, functools.partial(_encode, False)
    given = read_object(request.body, name)
    given.pop("options", None)  # These ask the hub's service to wait for a model or to use its cache.
    if signature.takes == "rows":
        return decode_table(given, signature)
    has_sentences = isinstance(given.get("inputs"), dict) and "source_sentence" in given["inputs"]
    if has_sentences and all(each.name != "source_sentence" for each in signature.parameters):
        return tei.decode_similarity(name, description, given)
    if EMBED.matches(signature) or _has_embedding_options(given, signature):
        return tei.decode_embed(name, description, _with_parameters_beside(given))
    if "texts" in given or (RERANK.suits(description) and "inputs" not in given):
        return tei.decode_rerank(name, description, given)
    return _decode_inputs(as_body(given, _Inputs), description, request)


def _takes_a_file(signature: Signature) -> bool:
    if signature.takes == "arguments":
        return signature.parameters[0].takes in ("image", "bytes")
    return modality_named(signature.takes).is_a_file


def _has_embedding_options(given: dict[str, Any], signature: Signature) -> bool:
    """Whether a function is asked for embeddings, since only that call has options beside `inputs`."""
    return (
        signature.takes == "arguments" and "inputs" in given and bool(given.keys() - {"inputs", "parameters"})
    )


def _with_parameters_beside(given: dict[str, Any]) -> dict[str, Any]:
    """InferenceClient puts an embedding's options beside `inputs`, and other clients under `parameters`."""
    if not isinstance(given.get("parameters"), dict):
        return given
    return once_each([*without_nulls(given.pop("parameters")).items(), *given.items()])


def _picture_format(request: Request, signature: Signature) -> dict[str, Any]:
    wants_png = signature.schema.picture == "always" and header(request.headers, b"accept") == b"image/png"
    return {"format": "png"} if wants_png else {}


def _decode_inputs(body: _Inputs, description: Description, request: Request) -> tuple[Call, Encode]:
    parameters = without_nulls(body.parameters)
    signature = _signature_for(body.inputs, parameters, description)
    is_a_batch = isinstance(body.inputs, list) and (
        signature.takes != "arguments" or signature.parameters[0].takes in ("text", "image", "bytes")
    )
    items = body.inputs if is_a_batch else [body.inputs]
    if not items:
        raise Empty("inputs is empty")
    if signature.takes == "arguments":
        instances = convert_each(items, "value", signature)
        call = Call(signature, [once_each([*each.items(), *parameters.items()]) for each in instances], {})
        return call, functools.partial(_encode, is_a_batch)
    if signature.name == "zero-shot":
        labels = _candidate_labels(parameters.pop("candidate_labels", None))
        items = [{"text": each, "labels": labels} for each in items]
    elif signature.name == "segment" and parameters.pop("subtask", "semantic") != "semantic":
        raise BadInput("subtask can only be 'semantic', since the model tells no objects of one class apart")
    elif CLASSIFY.matches(signature):
        items, is_a_batch = list(map(tei.text_or_pair, items)), True  # The client expects a list of lists.
        parameters.setdefault("top_k", EVERY_LABEL)
    # A drawing in place of the answer is not something that the client could read.
    withheld = ("draw", "format") if signature.schema.picture == "on request" else ()
    parameters = _picture_format(request, signature) | task_parameters(parameters, signature, withheld)
    call = Call(signature, convert_each(items, "value", signature), parameters)
    return call, functools.partial(_encode, is_a_batch)


def _signature_for(inputs: Any, parameters: dict[str, Any], description: Description) -> Signature:
    """An NLI model and a reranker are classifiers of pairs too, which is how transformers runs them."""
    by_name = {each.name: each for each in description.signatures}
    if "candidate_labels" in parameters and "zero-shot" in by_name:
        return by_name["zero-shot"]
    first = inputs[0] if isinstance(inputs, list) and inputs else inputs
    if isinstance(first, dict) and "documents" in first and "rerank" in by_name:
        return by_name["rerank"]
    return next(filter(CLASSIFY.matches, description.signatures), description.signatures[0])


def _candidate_labels(given: Any) -> list[Any]:
    if isinstance(given, str):  # The pipeline reads a string as labels with commas between them.
        return [label.strip() for label in given.split(",") if label.strip()]
    if not isinstance(given, list):
        raise BadInput(f"parameters.candidate_labels must be a list of labels; got {preview(given)}")
    return given


def _encode(is_a_batch: bool, call: Call, answers: list[Any]) -> Result:
    if not is_a_batch and (file := as_file(answers[0])):
        return Result(200, [(b"content-type", file.media_type)], file.data)
    if call.signature.takes != "arguments":
        present = presenter_of(call.signature)
        answers = [present(each, call.parameters) for each in answers]
    return json_reply(answers if is_a_batch else answers[0])

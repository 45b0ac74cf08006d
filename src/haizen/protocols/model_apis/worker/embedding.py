"""Texts to vectors, from an embedding model or from a function or pipeline that does the same."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pybase64

from haizen.core.errors import BadInput, ModelError
from haizen.core.predictor import Call, Description, Signature
from haizen.core.tensors import Array
from haizen.modalities.text.modality import text_from_value
from haizen.modalities.values import as_array
from haizen.modalities.vectors import Vector, checked_vector
from haizen.protocols.model_apis.common import EMBED, Empty
from haizen.protocols.model_apis.worker.bodies import task_parameters, without_nulls
from haizen.serialization.bounds import check_count
from haizen.serialization.instances import each_instance
from haizen.serialization.text import preview

MAX_TEXTS = 2048  # This is OpenAI's limit, to which its users size their batches.
_TOKEN_IDS = (
    "the input is token ids, which would mean another text to this model's tokenizer; send the text itself. "
    "In LangChain, use OpenAIEmbeddings(..., check_embedding_ctx_length=False)"
)


def texts_in(given: Any, key: str) -> list[Any]:
    """Reads one text or a list of them. Token ids are refused, since nothing says whose they are."""
    texts = given if isinstance(given, list) else [given]
    if not texts:
        raise Empty(f"{key} is empty; send at least one text").at_key(key)
    for each in texts:
        if not isinstance(each, str):
            first = each[0] if isinstance(each, list) and each else each
            expected = f"{key} must be a string or a list of strings; got {preview(each)}"
            are_ids = isinstance(given, list) and type(first) is int
            raise BadInput(_TOKEN_IDS if are_ids else expected).at_key(key)
    return texts


def embedding_call(name: str, description: Description, texts: list[str], options: Mapping[str, Any]) -> Call:
    """Returns the call that embeds the texts. `options` are the embed task's parameters, or None."""
    check_count(len(texts), MAX_TEXTS, "texts")
    code = description.signatures[0]
    signature = code if _may_embed(code) else EMBED.signature(name, description)
    instances = each_instance(texts, lambda text: text_from_value(text, signature))
    if signature.takes == "text":
        return Call(signature, instances, task_parameters(options, signature))
    first, *others = (each.name for each in signature.parameters)
    if description.schemas.get("parameters", {}).get(first, {}).get("type") == "array":
        raise BadInput(
            f"the function or pipeline {name!r} takes a list as {first!r}, but it is called once for each "
            "text; write `def predict(text: str) -> list[float]`, or keep `list[str]` and add "
            "`@haizen.options(batch_size=32)` to get the texts in batches"
        )
    arguments = without_nulls(options)
    normalize = arguments.pop("normalize", False)  # `vectors_of` does this for any function.
    if unknown := arguments.keys() - others:
        key = min(unknown)
        raise BadInput(f"the function or pipeline {name!r} has no parameter {key!r}").at_key(key)
    if "normalize" in others and options.get("normalize") is not None:
        arguments["normalize"] = normalize
    return Call(signature, [{first: text, **arguments} for text in instances], {"normalize": normalize})


def _may_embed(signature: Signature) -> bool:
    """Whether users' code may take a text and give a vector. Only its answer tells for sure."""
    is_a_function = (signature.takes, signature.gives) == ("arguments", "value")
    # A parameter without a hint counts as an "object". One that does need an object refuses the text itself.
    return is_a_function and signature.parameters[0].takes in ("text", "value", "object")


def vectors_of(call: Call, answers: list[Any]) -> Array:
    """Returns the answers of an `embedding_call` as the rows of a float32 array."""
    if call.signature.takes == "text":
        return np.array(answers, np.float32)
    rows = each_instance(answers, _returned_vector)
    if len({len(row) for row in rows}) > 1:
        raise ModelError("the model's vectors for these texts differ in length")
    return unit_length(np.stack(rows)) if call.parameters["normalize"] else np.stack(rows)


def _returned_vector(answer: Any) -> Array:
    array = as_array(answer)
    if array is None and isinstance(answer, list | tuple):
        with contextlib.suppress(ValueError, TypeError):
            array = np.array(answer)
    if array is None or array.ndim != 1 or not array.size or array.dtype.kind not in "fiu":
        gave = type(answer).__name__ if array is None else f"{array.dtype.name} of shape {list(array.shape)}"
        raise BadInput(f"the model does not embed text: it returned {gave}, and not one list of numbers")
    with np.errstate(over="ignore"):
        return np.asarray(checked_vector(array))


def unit_length(vectors: Array) -> Array:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    scaled: Array = (vectors / np.maximum(lengths, 1e-12)).astype(np.float32)
    return scaled


def written(vectors: Array, form: str) -> list[Any]:
    """Returns each vector as numbers for "float", or for "base64" as its little-endian float32."""
    if form == "base64":
        return [pybase64.b64encode_as_string(row.tobytes()) for row in vectors.astype("<f4", copy=False)]
    return list(vectors.view(Vector))

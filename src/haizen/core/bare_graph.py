"""What a client is told when it sends a photo or a text to a graph that has no task."""

from typing import TypeVar

from haizen.core.errors import HaizenError
from haizen.core.predictor import Description, Signature
from haizen.core.tensors import TensorSpec

Error = TypeVar("Error", bound=HaizenError)

# These follow the advice where no command line is at hand.
IN_LOAD = ". haizen.load takes these flags as keywords"
IN_A_STEP = ". A pipeline's step takes these flags as keys"

_CLASSIFIER = "--task classify-image --labels labels.txt --preprocess imagenet"
_EMBEDDER = "--task embed --pooling mean"
_AS_TRAINED = "choosing the {} that it was trained with"
_TEXT_FILES = "its config.json and tokenizer.json"


def how_to_give_a_task(graph: Signature) -> str:
    """Returns a sentence with the flags that make the graph a task, as far as its tensors show which."""
    if graph.method or any(spec.node for spec in graph.inputs):
        return (
            "A TensorFlow model is served only as tensors; to send photos or text, convert it with tf2onnx "
            f"and serve that with a task, as in {_CLASSIFIER}"
        )
    if any(spec.name == "input_ids" for spec in graph.inputs):
        return f"To send text, serve a folder that holds the model, {_TEXT_FILES}, with {_for_text(graph)}"
    if len(graph.inputs) == 1 and _may_be_pictures(graph.inputs[0]):
        return f"To send photos, serve it with {_for_photos(graph)}"
    return (
        f"Its inputs look like neither pixels nor tokens. A graph on pixels takes photos with {_CLASSIFIER}, "
        f"one on tokens takes text with {_EMBEDDER}, and a model.py can prepare any other input"
    )


def _for_text(graph: Signature) -> str:
    names, first = {spec.name for spec in graph.outputs}, graph.outputs[0]
    if "start_logits" in names:
        return "--task answer"
    if len(first.shape or ()) == 2:
        return "--task classify-text, or --task rerank if it scores pairs"
    if first.name == "logits":
        return "--task tag-text or --task fill-mask"
    return f"{_EMBEDDER}, {_AS_TRAINED.format('pooling')}"


def _for_photos(graph: Signature) -> str:
    first, as_trained = graph.outputs[0], _AS_TRAINED.format("pre-processing")
    if any(spec.name in ("pooler_output", "image_embeds") for spec in graph.outputs):
        return f"--task embed-image --preprocess imagenet, {as_trained}"
    if len(graph.outputs) > 1 or len(first.shape or ()) == 3:
        return "--task detect if it is a detector, whose settings go in --detection FILE"
    if len(first.shape or ()) == 4 and (first.shape or ())[2:] != (1, 1):
        segmenter = f"--task segment --labels labels.txt --preprocess imagenet, {as_trained}"
        return f"--task image-to-image, or {segmenter}" if _may_be_pictures(first) else segmenter
    return f"{_CLASSIFIER}, {as_trained}; --task embed-image gives its output as a vector"


def _may_be_pictures(spec: TensorSpec) -> bool:
    return (
        spec.shape is not None and len(spec.shape) == 4 and (spec.shape[1] in (3, None) or spec.shape[3] == 3)
    )


def about_raw_input(error: Error, is_raw: bool = True) -> Error:
    """Marks the error as caused by a file or a text that stood where a graph takes numbers."""
    error.is_about_raw_input |= is_raw
    return error


def advise_on_raw_input(error: HaizenError, description: Description, ending: str = "") -> None:
    """Adds the flags to the message, if the model has no task and the error is about a file or a text.

    A codec may have put the marked error in its own protocol's words, so the errors behind it count too.
    """
    cause: BaseException | None = error
    while isinstance(cause, HaizenError) and not cause.is_about_raw_input:
        cause = cause.__context__
    graph = description.signatures[0]
    takes_numbers = graph.takes == "tensors" and all(spec.dtype != "object" for spec in graph.inputs)
    if isinstance(cause, HaizenError) and takes_numbers:
        error.args = (f"{error}. The model has no task. {how_to_give_a_task(graph)}{ending}",)

"""Triton's config.pbtxt. Each key is honoured, is known to change no answer, or is refused."""

import contextlib
import functools
from collections.abc import Collection
from itertools import pairwise
from math import prod
from typing import Any

from google.protobuf.text_format import ParseError

from haizen.artifacts.versions import FolderConfig
from haizen.core.errors import BadInput, one_line
from haizen.core.reshapes import Reshape
from haizen.protocols.open_inference.front import text_format
from haizen.protocols.open_inference.front.text_format import Message
from haizen.serialization.bounds import check_settings
from haizen.serialization.text import decode_text, parse_json, preview

# These keys affect only where and how fast a model runs.
_HARMLESS = {
    "name", "instance_group", "dynamic_batching", "optimization", "model_warmup", "response_cache",
    "metric_tags", "model_metrics", "cc_model_filenames",
}  # fmt: skip
_HONOURED = {
    "platform", "backend", "max_batch_size", "input", "output", "version_policy", "default_model_filename",
    "parameters", "model_transaction_policy",
}  # fmt: skip
# These keys of a tensor only make Triton refuse requests. Here the graph's own types and shapes decide that.
_OF_A_TENSOR = {"name", "data_type", "dims", "format", "optional"}
_HARMLESS_PARAMETERS = {
    "intra_op_thread_count", "inter_op_thread_count", "execution_mode", "enable_mem_arena",
    "enable_mem_pattern", "memory.enable_memory_arena_shrinkage", "cudnn_conv_algo_search",
    "cudnn_conv_use_max_workspace", "gpu_mem_limit", "arena_extend_strategy", "do_copy_in_default_stream",
    "INFERENCE_MODE", "DISABLE_OPTIMIZED_EXECUTION", "DISABLE_CUDNN", "ENABLE_WEIGHT_SHARING",
    "ENABLE_CACHE_CLEANING", "ENABLE_NVFUSER", "ENABLE_JIT_EXECUTOR", "ENABLE_JIT_PROFILING",
    "ENABLE_TENSOR_FUSER", "INTRA_OP_THREAD_COUNT", "INTER_OP_THREAD_COUNT", "TF_NUM_INTRA_THREADS",
    "TF_NUM_INTER_THREADS", "TF_USE_PER_SESSION_THREADS", "MAX_SESSION_SHARE_COUNT", "NUM_STREAMS",
    "INFERENCE_NUM_THREADS", "COMPILATION_NUM_THREADS", "PERFORMANCE_HINT",
}  # fmt: skip
_DEFAULT_PARAMETERS = {"TF_SIGNATURE_DEF": "serving_default", "TF_GRAPH_TAG": "serve"}
# The file that Triton loads for each platform and backend whose models haizen reads.
_FILES = {
    "onnxruntime_onnx": "model.onnx",
    "onnxruntime": "model.onnx",
    "openvino": "model.onnx",
    "pytorch_libtorch": "model.pt",
    "pytorch": "model.pt",
    "tensorflow_savedmodel": "model.savedmodel",
    "tensorflow": "model.savedmodel",
    "tensorflow_graphdef": "model.graphdef",
}
_ADVICE = {
    "ensemble_scheduling": "write the ensemble as a haizen pipeline",
    "sequence_batching": "haizen keeps no state for sequences",
    "label_filename": "without it, classification gives each class's score and index",
}
_UNSET = ("", "false", "False", 0)


@functools.lru_cache(64)  # The cache helps because a folder of versions is polled twice a second.
def read(data: bytes) -> FolderConfig:
    """Parses a config.pbtxt, and raises BadInput if it is malformed or unsupported."""
    try:
        config = text_format.parse(decode_text(check_settings(data)))
    except (ParseError, RecursionError) as error:
        raise BadInput(one_line(error)) from None
    _refuse_others(config, _HARMLESS | _HONOURED)
    _refuse_others(_one(config, "model_transaction_policy", dict) or {}, (), "model_transaction_policy.")
    for parameter in _all(config, "parameters", dict):
        _check_a_parameter(parameter)
    is_batched = (_one(config, "max_batch_size", int) or 0) > 0
    reshapes = [
        _reshape_of(tensor, side, is_batched)
        for side in ("input", "output")
        for tensor in _all(config, side, dict)
    ]
    file = _one(config, "default_model_filename", str) or ""
    if "/" in file or file in (".", ".."):
        raise BadInput(
            f"default_model_filename must be a name inside a version's folder; got {preview(file)}"
        )
    # Triton works out max_batch_size from the graph, unless both the inputs and the outputs are given.
    is_told = config.get("input") and config.get("output") and config.get("backend") != ["haizen"]
    is_unbatched = not is_batched if is_batched or is_told else None
    return FolderConfig(
        *_policy(config), file, _usual_file(config), tuple(filter(None, reshapes)), is_unbatched
    )


def as_text(config: Any) -> bytes:
    """Converts a config from JSON, as the repository's `load` call takes it, to the text format."""
    if not isinstance(config, str) or not isinstance(given := parse_json(config.encode()), dict):
        raise BadInput("expected a JSON object")
    return text_format.from_json(
        given, ("parameters", "metric_tags", "cc_model_filenames", "inputs")
    ).encode()


def _all(message: Message, key: str, kind: type) -> list[Any]:
    values = message.get(key, [])
    with contextlib.suppress(ValueError, TypeError):  # Protobuf's JSON writes a 64-bit integer as a string.
        values = [int(each) for each in values] if kind is int else values
    if not all(isinstance(each, kind) for each in values):
        expected = {dict: "a block in braces", int: "a whole number", str: "a string"}[kind]
        raise BadInput(f"{key} takes {expected}")
    return values


def _one(message: Message, key: str, kind: type) -> Any:
    if len(values := _all(message, key, kind)) > 1:
        raise BadInput(f"{key} is given {len(values)} times")
    return values[0] if values else None


def _refuse_others(message: Message, known: Collection[str], place: str = "") -> None:
    """Refuses unknown keys, unless they are empty or false: Triton's dump of a config lists every key."""
    for key, values in message.items():
        if key not in known and any(each not in _UNSET for each in values):
            advice = _ADVICE.get(key, "remove it only if it changes no answer")
            raise BadInput(f"{place}{key[:100]} is not supported; {advice}")


def _check_a_parameter(parameter: Message) -> None:
    key, value = _one(parameter, "key", str), _one(_one(parameter, "value", dict) or {}, "string_value", str)
    if key not in _HARMLESS_PARAMETERS and (key, value) not in _DEFAULT_PARAMETERS.items():
        raise BadInput(
            f"the parameter {preview(key or '')} is not supported; remove it only if it changes no answer"
        )


def _usual_file(config: Message) -> str:
    if _one(config, "backend", str) == "haizen":  # The configs that haizen itself serves have this.
        return ""
    named = [(key, name) for key in ("platform", "backend") if (name := _one(config, key, str))]
    for key, name in named:
        if name not in _FILES:
            raise BadInput(f"the {key} {preview(name)} is not supported; those that are: {', '.join(_FILES)}")
    return _FILES[named[0][1]] if named else ""


def _policy(config: Message) -> tuple[int | None, frozenset[int] | None]:
    policy = _one(config, "version_policy", dict) or {"latest": [{}]}
    _refuse_others(policy, ("latest", "all", "specific"), "version_policy.")
    if len(policy) > 1:
        raise BadInput(f"version_policy takes one of {', '.join(policy)}")
    ((kind, _),) = policy.items()
    given = _one(policy, kind, dict) or {}
    _refuse_others(given, {"latest": ["num_versions"], "specific": ["versions"]}.get(kind, []), f"{kind}.")
    if kind == "all":
        return None, None
    if kind == "specific":
        return None, frozenset(_all(given, "versions", int))
    if (count := _one(given, "num_versions", int)) is not None and count < 1:
        raise BadInput(f"num_versions must be 1 or more; got {count}")
    return count or 1, None


def _reshape_of(tensor: Message, side: str, is_batched: bool) -> Reshape | None:
    name = _one(tensor, "name", str) or ""
    _refuse_others(tensor, {*_OF_A_TENSOR, "reshape"}, f"{side} {preview(name)}: ")
    if (reshape := _one(tensor, "reshape", dict)) is None:
        return None
    _refuse_others(reshape, ["shape"], "reshape.")
    outer, inner = (
        (*[-1] * is_batched, *sizes) for sizes in (_all(tensor, "dims", int), _all(reshape, "shape", int))
    )
    if not all(size == -1 or 0 < size < 2**31 for size in outer + inner) or _counts(outer) != _counts(inner):
        raise BadInput(
            f"{side} {preview(name)}: dims {list(outer[is_batched:])} "
            f"cannot be reshaped to {list(inner[is_batched:])}"
        )
    return Reshape(name, side == "input", outer, inner) if outer != inner else None


def _counts(shape: tuple[int, ...]) -> list[int]:
    """Returns the number of elements before, between and after a shape's dynamic axes."""
    free = [-1, *(axis for axis, size in enumerate(shape) if size == -1), len(shape)]
    return [prod(shape[start + 1 : end]) for start, end in pairwise(free)]

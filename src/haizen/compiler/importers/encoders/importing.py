"""Import a transformer encoder from its safetensors. Its library, if installed, checks the result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx

from haizen.artifacts.files import ModelFiles
from haizen.compiler.importers.base import Imported, without_a_task
from haizen.compiler.importers.encoders.architecture import NO_HEAD, Architecture, read_architecture
from haizen.compiler.importers.encoders.checkpoint import Checkpoint
from haizen.compiler.importers.encoders.text import has_token_types, padded_graph
from haizen.compiler.importers.encoders.vision import image_graph
from haizen.compiler.importers.hub_task import picture_size, task_of
from haizen.core.errors import MissingExtra, SetupError
from haizen.core.tensors import Shapes
from haizen.serialization.text import preview
from haizen.tasks.base import compiler_of
from haizen.tasks.common.text.config import TOKEN_INPUTS
from haizen.tasks.common.text.library import load_tokenizer
from haizen.tasks.common.text.text_config import wants_lowercase
from haizen.tasks.common.text.tokenizer_classes import kind_of
from haizen.tasks.common.text.tokenizer_config import (
    add_lowercasing,
    input_names,
    read_tokenizer,
    tokenizer_class,
)
from haizen.tasks.compiling import Loaded
from haizen.tasks.config_files import UnknownTask, is_installed, read_config


def import_encoder(files: ModelFiles, shapes: Sequence[Shapes]) -> Imported:
    architecture = read_architecture(read_config(files, "config.json"))
    takes_images = architecture.family.takes_images
    task, reason = task_of(files, takes_images)
    compiler, loaded, tokenizer = compiler_of(task), None, None
    if not compiler.exports_the_head:
        architecture = replace(architecture, head=NO_HEAD)
    weights = Checkpoint(files, architecture.family.prefix)
    if takes_images:
        size = picture_size(task, shapes, architecture.settings.image_size)
        try:
            graph = image_graph(architecture, weights, size, compiler.exported_outputs)
        except ValueError as error:
            raise SetupError(
                f"{files.source} cannot take pictures of {size[0]} x {size[1]}: {error}"
            ) from None
    else:
        loaded, tokenizer = _tokenizer(files, is_needed=compiler.family == "text")
        names = (input_names(files) or TOKEN_INPUTS) if loaded is None else loaded.model_input_names
        inputs = [name for name in TOKEN_INPUTS if name in names or name == "input_ids"]
        inputs = [name for name in inputs if name != "token_type_ids" or has_token_types(architecture)]
        graph = padded_graph(architecture, weights, inputs, compiler.exported_outputs)
    model, original = _in_pytorch(files, architecture, graph)
    imported = Imported(graph, task, tokenizer, original)
    if reason:
        return without_a_task(imported, reason)
    return replace(imported, library=compiler.library(task, files, Loaded(model, loaded)))


def _tokenizer(files: ModelFiles, is_needed: bool) -> tuple[Any, str | None]:
    """Returns transformers' tokenizer if that is installed, and the text of the bundle's tokenizer.json."""
    if is_installed("transformers"):
        return load_tokenizer(files)
    if not is_needed:
        return None, None
    try:
        if not kind_of(named := tokenizer_class(files, may_guess=True)):
            raise UnknownTask(f"its `tokenizer_class` is {preview(named)}")
        tokenizer = read_tokenizer(files, may_guess=True)
    except UnknownTask as reason:
        raise MissingExtra(
            f"{files.source}, whose tokenizer only transformers can load ({reason}),", "torch"
        ) from None
    if wants_lowercase(files):
        add_lowercasing(tokenizer)
    return None, tokenizer.to_str()


def _in_pytorch(files: ModelFiles, architecture: Architecture, graph: onnx.ModelProto) -> tuple[Any, Any]:
    """Returns transformers' model and a function that runs it on the graph's inputs, or None twice."""
    if not is_installed("torch", "transformers"):
        return None, None
    from haizen.compiler.importers.torch_export import answers_of
    from haizen.compiler.importers.transformers_models import TensorsInTensorsOut, load_transformers

    model = load_transformers(files, encoder_only=architecture.head == NO_HEAD)
    # The attention kernels disagree on a row that is wholly masked, and the graph answers as this one does.
    model.set_attn_implementation("eager")
    inputs = [value.name for value in graph.graph.input]
    return model, answers_of(TensorsInTensorsOut(model, inputs, len(graph.graph.output)))

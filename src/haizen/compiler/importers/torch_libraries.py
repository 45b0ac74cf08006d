"""timm and transformers models, through their own libraries. Code in a model's repository is never run."""

import inspect
from collections.abc import Sequence
from dataclasses import replace

import torch

from haizen.artifacts.files import ModelFiles
from haizen.compiler.importers.base import Imported, without_a_task
from haizen.compiler.importers.eos_pooling import with_rows_apart
from haizen.compiler.importers.hub_task import picture_size, task_of
from haizen.compiler.importers.torch_export import answers_of, export
from haizen.compiler.importers.transformers_models import TensorsInTensorsOut, load_transformers
from haizen.core.errors import SetupError
from haizen.core.tensors import Shapes
from haizen.tasks.base import compiler_of
from haizen.tasks.common.images.image_config import describes_images
from haizen.tasks.common.images.library import load_timm
from haizen.tasks.common.text.config import TOKEN_INPUTS
from haizen.tasks.common.text.library import load_tokenizer
from haizen.tasks.compiling import Loaded
from haizen.tasks.config_files import read_config

_FREE = torch.export.Dim.AUTO
_EXAMPLE_PICTURE = (200, 328)


def import_timm(files: ModelFiles, shapes: Sequence[Shapes]) -> Imported:
    import timm

    task, reason = task_of(files, takes_images=True)
    model = load_timm(files, compiler_of(task).exports_the_head)
    size = timm.data.resolve_model_data_config(model)["input_size"]
    graph = export(
        files.source,
        model,
        (torch.zeros(2, *size),),
        input_names=["pixel_values"],
        output_names=["logits" if model.num_classes else "pooler_output"],
        dynamic_shapes=({0: _FREE},),
    )
    library = compiler_of(task).library(task, files, Loaded(model))
    imported = Imported(graph, task, original=answers_of(model), library=library)
    return without_a_task(imported, reason) if reason else imported


def import_transformers(files: ModelFiles, shapes: Sequence[Shapes]) -> Imported:
    task, reason = task_of(
        files, describes_images(files) or "num_channels" in read_config(files, "config.json")
    )
    compiler = compiler_of(task)
    model = load_transformers(files, not compiler.exports_the_head, compiler.transformers_class(files))
    loaded, tokenizer = None, None
    if model.main_input_name == "pixel_values":
        side = getattr(model.config, "image_size", 224)
        size = picture_size(task, shapes, (side, side))
        batch, free = 2, {0: _FREE}
        # The input size may follow each picture's, or a flag, so height and width stay dynamic.
        if not compiler.joins_requests and not task.input_shape:
            batch, size, free = 1, _EXAMPLE_PICTURE, {2: _FREE, 3: _FREE}
        examples = {"pixel_values": torch.zeros(batch, getattr(model.config, "num_channels", 3), *size)}
    elif model.main_input_name == "input_ids":
        loaded, tokenizer = load_tokenizer(files)
        accepted = inspect.signature(model.forward).parameters
        names = [name for name in TOKEN_INPUTS if name in loaded.model_input_names and name in accepted]
        examples = {name: torch.full((2, 9), int(name != "token_type_ids")) for name in names}
        free = {0: _FREE, 1: _FREE}
    else:
        raise SetupError(
            f"{files.source} takes {model.main_input_name}; only images and text can be imported"
        )

    module = TensorsInTensorsOut(with_rows_apart(model), list(examples), compiler.exported_outputs)
    with torch.no_grad():
        output_names = list(module.named_outputs(*examples.values()))
    graph = export(
        files.source,
        module.eval(),
        tuple(examples.values()),
        input_names=list(examples),
        output_names=output_names,
        dynamic_shapes=(tuple(free for _ in examples),),
    )
    is_guessed = "pixel_values" in examples and not shapes and not hasattr(model.config, "image_size")
    imported = Imported(
        graph, task, tokenizer, answers_of(module), is_shape_guessed=is_guessed and reason is not None
    )
    library = compiler.library(task, files, Loaded(model, loaded))
    return without_a_task(imported, reason) if reason else replace(imported, library=library)

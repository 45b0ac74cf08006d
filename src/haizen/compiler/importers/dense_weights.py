"""The weights of a sentence-transformers model's Dense modules, which lie in folders of their own."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from haizen.artifacts.files import ModelFiles
from haizen.compiler.importers.base import Imported, Recipe, Source
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Shapes, Tensors
from haizen.tasks.embed.config import DENSE_FILE, Dense, EmbedConfig
from haizen.tasks.embed.recognition import dense_weights_in, weights_of


def with_dense_weights(recipe: Recipe, files: ModelFiles) -> Recipe:
    """Makes a recipe depend on any Dense modules' weights, and put them in the bundle."""
    if files.spec.task not in (None, "embed") or not (names := dense_weights_in(files)):
        return recipe

    def convert(shapes: Sequence[Shapes]) -> Source:
        imported = recipe.convert(shapes)
        if not isinstance(imported, Imported) or not isinstance(imported.task, EmbedConfig):
            return imported
        tensors = {
            f"{position}.{name}": array
            for position, layer in enumerate(imported.task.dense)
            for name, array in _tensors_of(layer, files).items()
        }
        return replace(imported, task_files={DENSE_FILE: save(tensors)})

    return replace(recipe, files=[*recipe.files, *map(files.path, names)], convert=convert)


def _tensors_of(layer: Dense, files: ModelFiles) -> Tensors:
    name = str(weights_of(files, layer.path))
    path = files.path(name)
    try:
        tensors = _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)
    except Exception as error:
        raise SetupError(f"{files.source}: {name} cannot be read: {one_line(error)}") from error
    if (shapes := {key: array.shape for key, array in tensors.items()}) != layer.shapes:
        raise SetupError(f"{files.source}: {name} holds {shapes}, but its config.json needs {layer.shapes}")
    return {key: np.ascontiguousarray(array, np.float32) for key, array in tensors.items()}


def _read_safetensors(path: Path) -> Tensors:
    import onnx  # noqa: F401 (It registers bfloat16 with NumPy, which safetensors needs to read that type.)

    return dict(load_file(path))


def _read_pickle(path: Path) -> Tensors:
    import torch

    return {key: each.float().numpy() for key, each in torch.load(path, "cpu", weights_only=True).items()}

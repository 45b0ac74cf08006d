"""A model's safetensors, read one tensor at a time so that only the graph holds them all."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx  # noqa: F401 (It registers bfloat16 with NumPy, which safetensors needs to read that type.)
from safetensors import SafetensorError, safe_open

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Array
from haizen.tasks.config_files import read_config

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")
# Checkpoints converted from TensorFlow have the first two spellings. The others are the names that ViT and
# DINOv2 have inside transformers 5, which reach a file when a state_dict is saved directly.
_SPELLINGS = (
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
    (r"^layers\.(\d+)\.mlp\.fc1", r"layers.\1.intermediate.dense"),
    (r"^layers\.(\d+)\.mlp\.fc2", r"layers.\1.output.dense"),
    (r"^layers\.", "encoder.layer."),
    (r"\.q_proj\.", ".attention.query."),
    (r"\.k_proj\.", ".attention.key."),
    (r"\.v_proj\.", ".attention.value."),
    (r"\.o_proj\.", ".output.dense."),
    (r"\.down_proj\.", ".weights_out."),
)


class Checkpoint:
    """The weights by name, without the prefix that a model with a head puts before its encoder's."""

    def __init__(self, files: ModelFiles, prefix: str) -> None:
        self._files = files
        self._places: dict[str, tuple[str, str]] = {}  # Each weight's file, and its name there.
        for shard in _shards(files):
            with self._opened(shard) as file:
                stored_names = file.keys()
            for stored in stored_names:
                name = stored.removeprefix(f"{prefix}.")
                for spelling, usual in _SPELLINGS:
                    name = re.sub(spelling, usual, name)
                if name in self._places:
                    raise self.misfit(f"{name} is stored twice")
                self._places[name] = (shard, stored)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str, *shape: int) -> Array:
        """Returns a weight in float32. Raises a SetupError unless it is there, with that shape."""
        if name not in self._places:
            raise self.misfit(f"{name} is missing")
        shard, stored = self._places[name]
        # The file is mapped anew for each tensor, since a mapping keeps every page that was read resident.
        with self._opened(shard) as file:
            header = file.get_slice(stored)
            if tuple(header.get_shape()) != shape:
                raise self.misfit(f"{name} has the shape {header.get_shape()}, not {list(shape)}")
            if header.get_dtype() not in _FLOATS:
                raise self.misfit(f"{name} is of the type {header.get_dtype()}, as if it were quantised")
            return np.asarray(file.get_tensor(stored), np.float32)

    def misfit(self, problem: str) -> SetupError:
        return SetupError(f"{self._files.source}: the weights do not fit its config.json: {problem}")

    @contextmanager
    def _opened(self, shard: str) -> Iterator[Any]:
        try:
            with safe_open(self._files.path(shard), "numpy") as file:
                yield file
        except SafetensorError as error:
            raise SetupError(f"{self._files.source}: {shard} is corrupt: {one_line(error)}") from error


def _shards(files: ModelFiles) -> list[str]:
    if _WHOLE in files.names:
        return [_WHOLE]
    places = read_config(files, _INDEX).get("weight_map")
    if not places or not isinstance(places, dict):
        raise SetupError(f"{files.source} has no {_WHOLE}, and no {_INDEX} that lists its parts")
    shards = sorted(set(map(str, places.values())))
    if absent := [shard for shard in shards if shard not in files.names]:
        raise SetupError(f"{files.source} lacks {absent[0]}, which its {_INDEX} lists")
    return shards

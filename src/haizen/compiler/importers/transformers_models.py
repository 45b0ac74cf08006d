"""A transformers model in PyTorch, to export or to check a graph against."""

from typing import Any

import torch

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import SetupError, one_line
from haizen.host.imports import import_lightly
from haizen.tasks.config_files import read_config


def load_transformers(
    files: ModelFiles, encoder_only: bool, chosen: tuple[str, dict[str, Any]] | None = None
) -> Any:
    """`chosen` is from `TaskCompiler.transformers_class`."""
    import_lightly("transformers.modeling_utils")
    import transformers

    name = (read_config(files, "config.json").get("architectures") or ["AutoModel"])[0]
    name, settings = chosen or ("AutoModel" if encoder_only else name, {})
    try:
        model, loading = getattr(transformers, name).from_pretrained(
            files.root, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **settings
        )
    except Exception as error:
        raise SetupError(f"transformers cannot load {files.source}: {one_line(error)}") from error
    # transformers fills missing weights with random numbers and only warns.
    missing = [key for key in loading["missing_keys"] if not (encoder_only and key.startswith("pooler."))]
    if missing:
        raise SetupError(f"{files.source}: the weights do not fit its config.json: {min(missing)} is missing")
    # transformers 5 dropped BERT's relative positions, and runs such a model without them.
    if any(".distance_embedding." in key for key in loading["unexpected_keys"]):
        raise SetupError(
            f"{files.source} has a relative `position_embedding_type`, which transformers now ignores; "
            "export it to ONNX with transformers 4, and serve that"
        )
    if loading["missing_keys"] and model.main_input_name == "pixel_values":
        model.pooler = None  # Its output would be random, and would be taken for the picture's vector.
    model.config.use_cache = False
    return model


class TensorsInTensorsOut(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, input_names: list[str], count: int | None) -> None:
        super().__init__()
        self.model = model
        self._input_names = input_names
        self._count = count  # How many outputs are kept, or None for all.

    def named_outputs(self, *inputs: Any) -> dict[str, Any]:
        outputs = self.model(**dict(zip(self._input_names, inputs, strict=True)), return_dict=True)
        return dict([item for item in outputs.items() if isinstance(item[1], torch.Tensor)][: self._count])

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(self.named_outputs(*inputs).values())

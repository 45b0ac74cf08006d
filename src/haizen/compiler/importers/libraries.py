"""A model's own library, from a text or an image file onwards. Each is imported only when it is loaded."""

import functools
import io
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from haizen.artifacts.files import ModelFiles
from haizen.compiler.importers.base import Library, is_installed, read_config
from haizen.compiler.importers.image_config import timm_preprocessing
from haizen.compiler.importers.text_config import wants_lowercase
from haizen.compiler.importers.tokenizer_config import add_lowercasing
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Array, Tensors
from haizen.tasks.config import ClassifyTextConfig, EmbedConfig

_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


def load_tokenizer(files: ModelFiles) -> tuple[Any, str]:
    """transformers' tokenizer, and the text of the tokenizer.json that it amounts to."""
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(files.root, **_LOCAL)
        backend = tokenizer.backend_tokenizer
    except Exception as error:
        raise SetupError(
            f"transformers cannot load the tokenizer of {files.source}: {one_line(error)}"
        ) from error
    if wants_lowercase(files):
        add_lowercasing(backend)
    return tokenizer, backend.to_str()


def text_library(
    files: ModelFiles, task: ClassifyTextConfig | EmbedConfig, tokenizer: Any, model: Any
) -> Library:
    """`model` is None where only an exported graph is at hand."""

    def inputs(text: str) -> Tensors:
        limit = task.text.max_tokens
        return dict(
            tokenizer([task.text.prefix + text], truncation=True, max_length=limit, return_tensors="np")
        )

    if model is not None and isinstance(task, ClassifyTextConfig):
        import transformers

        pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")
        options = {"top_k": None, "truncation": True, "max_length": task.text.max_tokens}
        return Library("transformers", inputs, lambda text: _ranked(pipeline([text], **options)[0]))
    if model is not None and is_installed("sentence_transformers"):
        import sentence_transformers

        encoder = sentence_transformers.SentenceTransformer(str(files.root), device="cpu", **_LOCAL).float()
        return Library("sentence-transformers", inputs, lambda text: encoder.encode([text])[0])
    return Library("transformers", inputs)


def image_library(
    files: ModelFiles, model: Any = None, has_weights: bool = False
) -> Callable[[], Library] | None:
    """None if it is not installed, or if the config was written by hand and so belongs to no library."""
    config = read_config(files, "config.json")
    if "architecture" in config:
        is_its_own = "first_conv" in config.get("pretrained_cfg", config) or model is not None
        load, is_here = _timm_library, is_installed("timm")
    else:
        is_its_own = "model_type" in config
        load, is_here = _transformers_library, is_installed("transformers")
    has_weights = has_weights and is_installed("torch")
    return functools.partial(load, files, model, has_weights) if is_its_own and is_here else None


def load_timm(files: ModelFiles) -> Any:
    import timm

    try:
        return timm.create_model(f"local-dir:{files.root}", pretrained=True, exportable=True).eval()
    except Exception as error:
        raise SetupError(f"timm cannot load {files.source}: {one_line(error)}") from error


def _timm_library(files: ModelFiles, model: Any, has_weights: bool) -> Library:
    import timm
    import torch

    model = load_timm(files) if model is None and has_weights else model
    config = read_config(files, "config.json")
    given = model.pretrained_cfg if model is not None else timm_preprocessing(config)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=given))

    def answer(data: bytes) -> Array:
        with torch.no_grad():
            logits = model(transform(_opened(data))[None])[0]
        return np.sort((logits.softmax(0) if len(logits) > 1 else logits.sigmoid()).numpy())[::-1]

    def inputs(data: bytes) -> Tensors:
        return {"pixel_values": transform(_opened(data))[None].numpy()}

    return Library("timm", inputs, None if model is None else answer)


def _transformers_library(files: ModelFiles, model: Any, has_weights: bool) -> Library:
    import transformers

    # Pillow's pixels, which are haizen's exact ones. torchvision's differ by a level here and there.
    processor = transformers.AutoImageProcessor.from_pretrained(files.root, backend="pil", **_LOCAL)

    def inputs(data: bytes) -> Tensors:
        return {"pixel_values": processor(_opened(data), return_tensors="np")["pixel_values"]}

    if model is None and has_weights:
        model = transformers.AutoModelForImageClassification.from_pretrained(files.root, **_LOCAL).float()
    if model is None:
        return Library("transformers", inputs)
    pipeline = transformers.pipeline("image-classification", model, image_processor=processor, device="cpu")
    return Library(
        "transformers", inputs, lambda data: _ranked(pipeline(_opened(data), top_k=model.config.num_labels))
    )


def _opened(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data)).convert("RGB")


def _ranked(answers: list[dict[str, Any]]) -> Array:
    return np.array([each["score"] for each in answers])

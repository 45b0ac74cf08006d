"""Runs an image model's own library on image files, for comparison. The libraries are imported lazily."""

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Array, Tensors
from haizen.tasks.common.images.image_config import timm_preprocessing
from haizen.tasks.config_files import is_installed, is_timms, read_config
from haizen.tasks.library import Library, scores_differ

_SIZES = ((331, 250), (187, 402))  # One is wide and one tall, and both leave odd margins around a crop.
_LEVELS = 1.5  # Pixels may differ by this many levels of 255.
_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


class Answers:
    """How the libraries answer a task. This gives a classifier's scores, and other tasks subclass it."""

    has_a_head = True  # Whether the model is loaded with its classifier.

    def of_timm(self, output: Any) -> Array:
        """`output` is the model's, for one picture."""
        return np.sort((output.softmax(0) if len(output) > 1 else output.sigmoid()).numpy())[::-1]

    def of_transformers(self, model: Any, processor: Any, picture: Image.Image) -> Array:
        import transformers

        classify = transformers.pipeline(
            "image-classification", model, image_processor=processor, device="cpu"
        )
        return np.array([each["score"] for each in classify(picture, top_k=model.config.num_labels)])

    def differ(self, presented: Any, wanted: Array) -> str | None:
        return scores_differ(presented, wanted)


_SCORES = Answers()


def image_library(
    files: ModelFiles,
    std: Sequence[float],
    model: Any = None,
    has_weights: bool = False,
    answers: Answers = _SCORES,
) -> Callable[[], Library] | None:
    """Returns a function that loads the model's library.

    Returns None if the library is not installed, or if the config was written by hand and so belongs to no
    library.
    """
    config = read_config(files, "config.json")
    if is_timms(config):
        is_its_own = "first_conv" in config.get("pretrained_cfg", config) or model is not None
        load, is_here = _timm_library, is_installed("timm")
    else:
        is_its_own = "model_type" in config
        load, is_here = _transformers_library, is_installed("transformers")
    has_weights = has_weights and is_installed("torch")
    if not (is_its_own and is_here):
        return None
    return functools.partial(load, files, std, model, has_weights, answers)


def load_timm(files: ModelFiles, has_a_head: bool = True) -> Any:
    import timm

    options: dict[str, Any] = {} if has_a_head else {"num_classes": 0}
    try:
        return timm.create_model(
            f"local-dir:{files.root}", pretrained=True, exportable=True, **options
        ).eval()
    except Exception as error:
        raise SetupError(f"timm cannot load {files.source}: {one_line(error)}") from error


def _timm_library(
    files: ModelFiles, std: Sequence[float], model: Any, has_weights: bool, answers: Answers
) -> Library:
    import timm
    import torch

    model = load_timm(files, answers.has_a_head) if model is None and has_weights else model
    config = read_config(files, "config.json")
    given = model.pretrained_cfg if model is not None else timm_preprocessing(config)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=given))

    def answer(data: bytes) -> Array:
        with torch.no_grad():
            return answers.of_timm(model(transform(_opened(data))[None])[0])

    def inputs(data: bytes) -> Tensors:
        return {"pixel_values": transform(_opened(data))[None].numpy()}

    return _library("timm", std, inputs, None if model is None else answer, answers)


def _transformers_library(
    files: ModelFiles, std: Sequence[float], model: Any, has_weights: bool, answers: Answers
) -> Library:
    import transformers

    # The Pillow backend gives haizen's exact pixels. torchvision's sometimes differ by one level.
    processor = transformers.AutoImageProcessor.from_pretrained(files.root, backend="pil", **_LOCAL)

    def inputs(data: bytes) -> Tensors:
        return {"pixel_values": processor(_opened(data), return_tensors="np")["pixel_values"]}

    def answer(data: bytes) -> Array:
        import torch

        with torch.no_grad():
            return answers.of_transformers(model, processor, _opened(data))

    if model is None and has_weights:
        loader = (
            transformers.AutoModelForImageClassification if answers.has_a_head else transformers.AutoModel
        )
        model = loader.from_pretrained(files.root, **_LOCAL).float()
    return _library("transformers", std, inputs, None if model is None else answer, answers)


def _library(
    name: str,
    std: Sequence[float],
    inputs: Callable[[bytes], Tensors],
    answer: Callable[[bytes], Array] | None,
    answers: Answers,
) -> Library:
    random, cases = np.random.default_rng(0), []
    for size in _SIZES:
        noise = Image.fromarray(random.integers(0, 256, (48, 48, 3), np.uint8))
        noise.resize(size).save(stream := io.BytesIO(), "PNG")
        cases.append((stream.getvalue(), True))
    pixels_differ = functools.partial(_pixels_differ, min(std))
    return Library(name, "photo", cases, inputs, pixels_differ, answer, answers.differ)


def _pixels_differ(std: float, ours: Tensors, theirs: Tensors) -> str | None:
    (found,), (wanted,) = ours.values(), theirs.values()
    if found.shape != wanted.shape:
        return f"its pixels are {list(found.shape)}, not {list(wanted.shape)}"
    levels = np.abs(found - wanted).max() * std
    return None if levels <= _LEVELS else f"its pixels differ by up to {levels:.0f} levels of 255"


def _opened(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data)).convert("RGB")

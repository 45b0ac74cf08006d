"""Each task's settings, as stored in a bundle. A new field needs a default that keeps old bundles right."""

from typing import Literal

from msgspec import Struct

Activation = Literal["softmax", "sigmoid", "none"]
Resample = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Pooling = Literal["mean", "cls", "max", "last", "mean_sqrt"]


class ImageSettings(Struct, frozen=True):
    """Resize, crop the centre, then compute (pixel - mean) / std on the scale of 0 to 255."""

    resize: int | tuple[int, int]  # The shorter side, or (height, width).
    crop: tuple[int, int]
    resample: Resample
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    # An odd margin: torchvision rounds its half to even, transformers rounds it down.
    crop_rounding: Literal["even", "down"] = "even"
    fast: bool = True


class TextSettings(Struct, frozen=True):
    max_tokens: int
    pad_id: int = 0
    prefix: str = ""
    lowercase: bool = False


class Classes(Struct, frozen=True):
    labels: tuple[str, ...] = ()
    activation: Activation = "softmax"


class ClassifyImageConfig(Struct, frozen=True, tag="classify-image"):
    image: ImageSettings
    classes: Classes


class ClassifyTextConfig(Struct, frozen=True, tag="classify-text"):
    text: TextSettings
    classes: Classes


class EmbedConfig(Struct, frozen=True, tag="embed"):
    text: TextSettings
    pooling: tuple[Pooling, ...]
    normalize: bool


class TensorsConfig(Struct, frozen=True, tag="tensors"):
    pass


TaskConfig = ClassifyImageConfig | ClassifyTextConfig | EmbedConfig | TensorsConfig

TOKENIZER_FILE = "tokenizer.json"
PIXELS_INPUT = "haizen_pixels"

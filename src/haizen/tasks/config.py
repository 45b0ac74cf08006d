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


class ImageToImageConfig(Struct, frozen=True, tag="image-to-image"):
    pixel_range: tuple[float, float]  # Black and white, both in and out.
    max_pixels: int  # A larger picture is shrunk for the graph, and its answer enlarged.
    planes: bool = True  # [N, 3, H, W], and not [N, H, W, 3].
    multiple: int = 1  # Each side is padded to a multiple of this, and to at least `min_side`.
    min_side: int = 1
    fixed_size: tuple[int, int] | None = None  # Width and height, for a graph that takes no other.
    scale: int = 1  # How many times larger its answer is.


class TensorsConfig(Struct, frozen=True, tag="tensors"):
    pass


TaskConfig = ClassifyImageConfig | ClassifyTextConfig | EmbedConfig | ImageToImageConfig | TensorsConfig

TOKENIZER_FILE = "tokenizer.json"
PIXELS_INPUT = "haizen_pixels"

"""Each task's settings, as stored in a bundle. A new field needs a default that keeps old bundles right."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from haizen.core.columns import Answer
from haizen.core.detection import Background, BoxForm, BoxUnits, Layout, Resize
from haizen.core.settings import AgreeOn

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
    channels: Literal["rgb", "bgr"] = "rgb"  # The graph's order, which `mean` and `std` follow.


class TextSettings(Struct, frozen=True):
    max_tokens: int
    pad_id: int = 0
    prefix: str = ""
    lowercase: bool = False


class Classes(Struct, frozen=True):
    labels: tuple[str, ...] = ()
    activation: Activation = "softmax"  # What is applied to the graph's output.
    # A distribution sums to 1, and scores are final but independent. None if the graph was not examined.
    graph_gives: Literal["logits", "distribution", "scores"] | None = None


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
    dimensions: int | None = None  # The vector is cut to so many, after it is normalised.


class ImageToImageConfig(Struct, frozen=True, tag="image-to-image"):
    pixel_range: tuple[float, float]  # Black and white, both in and out.
    max_pixels: int  # A larger picture is shrunk for the graph, and its answer enlarged.
    planes: bool = True  # [N, 3, H, W], and not [N, H, W, 3].
    multiple: int = 1  # Each side is padded to a multiple of this, and to at least `min_side`.
    min_side: int = 1
    fixed_size: tuple[int, int] | None = None  # Width and height, for a graph that takes no other.
    scale: int = 1  # How many times larger its answer is.


class DetectConfig(Struct, frozen=True, kw_only=True, tag="detect"):
    """`core.detection.Detection`, with nothing left open. A size that does not apply is 0."""

    resize: Resize
    width: int = 0
    height: int = 0
    shorter_side: int = 0
    longer_side: int = 0
    multiple: int = 1
    pad: int = 114
    centred: bool = True
    resample: Resample = "bilinear"
    antialias: bool = True
    fast: bool = True
    channels: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, float, float]  # In the order of `channels`.
    std: tuple[float, float, float]
    planes: bool = True  # [N, 3, H, W], and not [N, H, W, 3].

    layout: Layout
    boxes_output: str = ""
    scores_output: str = ""
    classes_output: str = ""
    box_form: BoxForm
    box_units: BoxUnits
    activation: Activation
    background: Background
    multi_label: bool
    labels: tuple[str, ...] = ()

    threshold: float = 0.5
    candidates: int = 1000
    iou: float
    per_class: bool = True
    max_boxes: int = 30_000


class Coverage(Struct, frozen=True):
    """The odd rows for which a graph was seen to answer as its original does."""

    missing: bool
    unseen: bool  # Categories.
    largest: float  # In size, of any number.
    tolerance: float


class RowsConfig(Struct, frozen=True, tag="rows"):
    answer: Answer
    classes: Classes
    format: str  # Of the original, as `runtime.rows.formats` names it.
    original: str  # Its file, if the bundle has it.
    extra: str  # Of haizen's, which that file needs.
    coverage: Coverage | None  # None if there is no graph.
    float32_columns: tuple[int, ...] = ()  # Those that the original is given as float32.
    # Of a bare XGBoost booster, whose own `predict` depends on it. Older bundles do not say, and have None.
    objective: str | None = None


class TensorsConfig(Struct, frozen=True, tag="tensors"):
    # What a build of lower precision must keep of an output, along its last axis. Others keep their numbers.
    agree_on: dict[str, AgreeOn] = {}


TaskConfig = (
    ClassifyImageConfig
    | ClassifyTextConfig
    | DetectConfig
    | EmbedConfig
    | ImageToImageConfig
    | RowsConfig
    | TensorsConfig
)

TOKENIZER_FILE = "tokenizer.json"
PIXELS_INPUT = "haizen_pixels"


def with_exact_decoding(config: TaskConfig) -> TaskConfig:
    if isinstance(config, DetectConfig):
        return replace(config, fast=False)
    if isinstance(config, ClassifyImageConfig):
        return replace(config, image=replace(config.image, fast=False))
    return config

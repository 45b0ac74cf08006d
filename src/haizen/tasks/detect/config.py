"""A detector's settings, as a bundle stores them."""

from typing import Literal, Self

from msgspec.structs import replace

from haizen.core.detection import Background, BoxForm, BoxUnits, Layout, Resize
from haizen.tasks.common.classes.config import Activation
from haizen.tasks.common.images.config import Resample
from haizen.tasks.config import TaskConfig


class DetectConfig(TaskConfig, frozen=True, kw_only=True, tag="detect"):
    """The fully resolved form of `core.detection.Detection`. A size that does not apply is 0."""

    has_a_fast_decoder = True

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
    planes: bool = True  # True for [N, 3, H, W], and False for [N, H, W, 3].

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

    def with_exact_decoding(self) -> Self:
        return replace(self, fast=False)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.labels

    def label(self, index: int) -> str:
        return self.labels[index] if self.labels else str(index)

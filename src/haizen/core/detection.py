"""A detector's settings, as people write them. docs/models/detection.md describes each key."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

Layout = Literal["ssd", "detr", "yolov5", "yolov8", "rows", "lists"]
Resize = Literal["stretch", "letterbox", "shorter-side"]
BoxForm = Literal["corners", "corners-yx", "centre", "center"]
BoxUnits = Literal["fractions", "pixels"]
Background = Literal["first", "last", "none"]

_Side = Annotated[int, Meta(ge=1, le=8192)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Count = Annotated[int, Meta(ge=1, le=30_000)]
_PerChannel = float | tuple[float, float, float]


class Detection(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a detector's pictures are prepared, and how its outputs are read."""

    resize: Resize | UnsetType = UNSET
    width: _Side | UnsetType = UNSET
    height: _Side | UnsetType = UNSET
    shorter_side: _Side | UnsetType = UNSET
    longer_side: _Side | UnsetType = UNSET
    multiple: Annotated[int, Meta(ge=1, le=256)] | UnsetType = UNSET
    pad: Annotated[int, Meta(ge=0, le=255)] | UnsetType = UNSET
    centred: bool | UnsetType = UNSET
    resample: Literal["nearest", "bilinear", "bicubic", "lanczos"] | UnsetType = UNSET
    antialias: bool | UnsetType = UNSET
    fast: bool | UnsetType = UNSET
    channels: Literal["rgb", "bgr"] | UnsetType = UNSET
    mean: _PerChannel | UnsetType = UNSET
    std: _PerChannel | UnsetType = UNSET

    layout: Layout | UnsetType = UNSET
    boxes_output: str | UnsetType = UNSET
    scores_output: str | UnsetType = UNSET
    classes_output: str | UnsetType = UNSET
    box_form: BoxForm | UnsetType = UNSET
    box_units: BoxUnits | UnsetType = UNSET
    activation: Literal["softmax", "sigmoid", "none"] | UnsetType = UNSET
    background: Background | UnsetType = UNSET
    multi_label: bool | UnsetType = UNSET
    labels: tuple[str, ...] | dict[Annotated[int, Meta(ge=0, le=100_000)], str] | UnsetType = UNSET

    threshold: _Share | UnsetType = UNSET
    candidates: _Count | UnsetType = UNSET
    iou: _Share | UnsetType = UNSET
    per_class: bool | UnsetType = UNSET
    max_boxes: _Count | UnsetType = UNSET

"""How a picture is fitted to a model's input."""

from typing import Literal

from msgspec import Struct

Resample = Literal["nearest", "bilinear", "bicubic", "lanczos"]


class ImageSettings(Struct, frozen=True):
    """Resize, crop the centre, then compute (pixel - mean) / std on the scale of 0 to 255."""

    resize: int | tuple[int, int]  # The shorter side, or (height, width).
    crop: tuple[int, int]
    resample: Resample
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    # How half of an odd margin is rounded: torchvision rounds to even, and transformers rounds down.
    crop_rounding: Literal["even", "down"] = "even"
    fast: bool = True
    channels: Literal["rgb", "bgr"] = "rgb"  # The graph's order, which `mean` and `std` follow.


PIXELS_INPUT = "haizen_pixels"

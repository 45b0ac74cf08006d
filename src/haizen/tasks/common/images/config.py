"""How a picture is fitted to a model's input."""

from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from haizen.tasks.config import TaskConfig

Resample = Literal["nearest", "bilinear", "bicubic", "lanczos"]
# Decoding at the target size changes pixels by 3.5/255 on average, and at twice that size by only 0.24/255.
USUAL_OVERSAMPLING = 2.0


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
    planes: bool = True  # True if the graph takes [N, 3, H, W], and False for [N, H, W, 3].
    # The fast decoder reduces a JPEG's scale only so far that it keeps this many times the resized size.
    oversampling: float = USUAL_OVERSAMPLING

    @property
    def graph_shape(self) -> tuple[int, ...]:
        return (1, 3, *self.crop) if self.planes else (1, *self.crop, 3)

    def described(self) -> str:
        mean, std = (", ".join(f"{value:g}" for value in each) for each in (self.mean, self.std))
        fitting = "cropped" if isinstance(self.resize, int) else "stretched"
        return (
            f"Photos are {fitting} to {self.crop[0]}x{self.crop[1]}, as {self.channels.upper()}, "
            f"less {mean} and over {std}."
        )


class PictureConfig(TaskConfig, frozen=True):
    """The base of the config of a task whose graph takes one fitted picture."""

    has_a_fast_decoder = True

    image: ImageSettings

    def with_exact_decoding(self) -> Self:
        return replace(self, image=replace(self.image, fast=False))

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        return self.image.graph_shape


PIXELS_INPUT = "haizen_pixels"

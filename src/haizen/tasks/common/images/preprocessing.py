"""--preprocess: how photos are prepared for a model whose own files do not say."""

import math
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from haizen.core import strict
from haizen.core.errors import BadInput, SetupError
from haizen.tasks.common.images.config import ImageSettings, Resample
from haizen.tasks.common.settings_file import check_the_channels, settings_of

_PerChannel = float | tuple[float, float, float]
_CROP_PCT = 0.875
CHOICES = "imagenet|0-1|0-255|FILE"


class Preprocessing(Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of a --preprocess file. The graph gets (pixel - mean) / std, on the scale of 0 to 255."""

    mean: _PerChannel  # The values are in the order of `channels`.
    std: _PerChannel
    # By default, photos are cropped only for a square input.
    resize: Literal["crop", "stretch"] | None = None
    crop_pct: Annotated[float, Meta(ge=0.1, le=1)] | None = None
    resample: Resample = "bilinear"
    channels: Literal["rgb", "bgr"] = "rgb"

    def for_size(self, height: int, width: int) -> ImageSettings:
        resize: int | tuple[int, int] = (height, width)
        if height != width and (self.resize == "crop" or self.crop_pct):
            raise SetupError(
                f"--preprocess can crop only to a square, and the graph takes {height}x{width}; "
                "set `resize: stretch`"
            )
        if height == width and self.resize != "stretch":
            resize = int(height / (self.crop_pct or _CROP_PCT))
        mean, std = _for_each_channel(self.mean), _for_each_channel(self.std)
        return ImageSettings(resize, (height, width), self.resample, mean, std, channels=self.channels)


NAMED = {
    "imagenet": Preprocessing((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "0-1": Preprocessing(0, 255),
    "0-255": Preprocessing(0, 1),
}


def read_preprocessing(given: str | None, pixel_range: tuple[float, float] | None) -> Preprocessing | None:
    """From --preprocess, or from --pixel-range, which gives the values of black and white."""
    if given is not None and pixel_range:
        raise SetupError("--preprocess and --pixel-range both say how pixels are scaled; give one")
    if pixel_range:
        black, white = pixel_range
        if black == white:
            raise SetupError("--pixel-range needs two different values")
        return Preprocessing(-black * 255 / (white - black), 255 / (white - black))
    if given is None or given in NAMED:
        return NAMED[given] if given else None
    if given.replace("-", "").isalnum() and not Path(given).exists():
        raise SetupError(f"--preprocess takes {CHOICES}, and there is no file {given[:100]!r}")
    with settings_of("--preprocess", given, "mean: 127.5") as settings:
        preprocessing = strict.convert(settings, Preprocessing)
        if preprocessing.resize == "stretch" and preprocessing.crop_pct:
            raise BadInput("`crop_pct` does not apply to `resize: stretch`").at_key("crop_pct")
        std = _for_each_channel(preprocessing.std)
        if not all(map(math.isfinite, (*_for_each_channel(preprocessing.mean), *std))):
            raise BadInput("`mean` and `std` must be finite numbers")
        if min(std) < 1:
            raise BadInput(
                f"`mean` and `std` are on the scale of 0 to 255, so `std` is 1 or more; it has {min(std):g}"
            ).at_key("std")
        check_the_channels(settings)
        return preprocessing


def _for_each_channel(values: _PerChannel) -> tuple[float, float, float]:
    return values if isinstance(values, tuple) else (float(values),) * 3

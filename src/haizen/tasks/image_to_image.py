"""A picture of any size in, and a picture out."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from haizen.core.errors import ModelError
from haizen.core.predictor import Signature
from haizen.core.tensors import Array, Tensors
from haizen.modalities.image.decode import ImageData, ImageFile
from haizen.modalities.image.encode import encode_picture
from haizen.modalities.values import Picture
from haizen.tasks.config import ImageToImageConfig

_MIN_DECIBELS = 35


class _Framed(dict[str, Array]):
    """Tensors that remember their picture: its own size, its unpadded size in the graph, if a JPEG."""

    frame: tuple[tuple[int, int], tuple[int, int], bool]


class ImageToImage:
    signature = Signature("image", "image", "image")
    padding: Mapping[str, int] | None = None
    agreement = f"a PSNR of {_MIN_DECIBELS} dB or more"

    def __init__(self, config: ImageToImageConfig, graph: Signature) -> None:
        self._config, self._input, self._output = config, graph.inputs[0].name, graph.outputs[0].name
        self._low, high = config.pixel_range
        self._span = high - self._low

    def prepare(self, instance: ImageData, notices: dict[str, str]) -> Tensors:
        file, config = ImageFile(instance), self._config
        picture = file.upright()
        own = picture.size
        shrink = min(1, math.sqrt(config.max_pixels / math.prod(map(self._padded, own))))
        size = config.fixed_size or (max(1, int(own[0] * shrink)), max(1, int(own[1] * shrink)))
        if size != own:
            picture = picture.resize(size, Image.Resampling.LANCZOS)
            notices["resized"] = f"{size[0]}x{size[1]}"
        pixels = np.asarray(picture)
        if not config.fixed_size:
            margins = [(0, self._padded(side) - side) for side in size[::-1]]
            pixels = np.pad(pixels, [*margins, (0, 0)], "symmetric")
        feeds = _Framed(self.feeds_for(pixels))
        feeds.frame = own, size, file.is_jpeg
        return feeds

    def _padded(self, side: int) -> int:
        multiple = self._config.multiple
        return math.ceil(max(side, self._config.min_side) / multiple) * multiple

    def feeds_for(self, pixels: Array) -> Tensors:
        values = (pixels.transpose(2, 0, 1) if self._config.planes else pixels).astype(np.float32, order="C")
        values *= np.float32(self._span / 255)
        values += np.float32(self._low)
        return {self._input: values[None]}

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        numbers, given = _Framed(pixels=outputs[self._output]), feeds[self._input]
        sides = slice(2, 4) if self._config.planes else slice(1, 3)
        expected = tuple(side * self._config.scale for side in given.shape[sides])
        if numbers["pixels"].shape[sides] != expected:
            raise ModelError(f"the model gave {list(numbers['pixels'].shape)} for {list(given.shape)}")
        if isinstance(feeds, _Framed):
            numbers.frame = feeds.frame
        return numbers

    def present(self, numbers: Tensors, parameters: Mapping[str, Any]) -> Picture:
        assert isinstance(numbers, _Framed)
        (own, size, is_jpeg), scale = numbers.frame, self._config.scale
        levels = self._levels(numbers)[: size[1] * scale, : size[0] * scale]
        if not math.isfinite(levels.sum()):
            raise ModelError("the model's picture for this input is not finite")
        pixels = np.rint(levels.clip(0, 255)).astype(np.uint8)
        picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if size != own:
            picture = picture.resize((own[0] * scale, own[1] * scale), Image.Resampling.LANCZOS)
        return encode_picture(picture, parameters, is_jpeg)

    def _levels(self, numbers: Tensors) -> Array:
        """From 0 to 255, as rows of pixels."""
        values = numbers["pixels"][0]
        levels: Array = ((values.transpose(1, 2, 0) if self._config.planes else values) - self._low) * (
            255 / self._span
        )
        return levels

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        error = self._levels(numbers).clip(0, 255) - self._levels(reference).clip(0, 255)
        return bool(np.square(error).mean() <= 255**2 / 10 ** (_MIN_DECIBELS / 10))

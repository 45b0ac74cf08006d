"""A picture of any size in, and a picture out."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from haizen.core.errors import ModelError
from haizen.core.predictor import Signature
from haizen.core.task_schema import ENCODED_FILE, PICTURE_FORMAT, TaskSchema
from haizen.core.tensors import Array, Tensors
from haizen.modalities.image.decode import ImageData, ImageFile
from haizen.modalities.image.encode import encode_picture
from haizen.modalities.values import Picture
from haizen.tasks.base import Prepared, Task
from haizen.tasks.common.features import Features, of_pixels
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.image_to_image.config import ImageToImageConfig

_MIN_DECIBELS = 35


_SCHEMA = TaskSchema(ENCODED_FILE, parameters=(PICTURE_FORMAT,), picture="always")


class _Frame(NamedTuple):
    own: tuple[int, int]
    unpadded: tuple[int, int]  # The picture's size in the graph's input, before padding.
    is_jpeg: bool


class ImageToImage(Task[ImageToImageConfig]):
    config_type = ImageToImageConfig
    signature = Signature("image", "image", "image", schema=_SCHEMA)
    is_slow_to_prepare = True
    agreement = f"a PSNR of {_MIN_DECIBELS} dB or more"

    def __init__(self, config: ImageToImageConfig, graph: Signature, folder: Path) -> None:
        super().__init__(config, graph, folder)
        self._input, self._output = graph.inputs[0].name, graph.outputs[0].name
        self._low, high = config.pixel_range
        self._span = high - self._low

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        from haizen.tasks.image_to_image.compiling import ImageToImageCompiler

        return ImageToImageCompiler()

    def prepare(
        self, instance: ImageData, parameters: Mapping[str, Any], notices: dict[str, str]
    ) -> Prepared:
        file, config = ImageFile(instance), self.config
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
        return Prepared(self._feeds_for(pixels), _Frame(own, size, file.is_jpeg))

    def _padded(self, side: int) -> int:
        multiple = self.config.multiple
        return math.ceil(max(side, self.config.min_side) / multiple) * multiple

    def _feeds_for(self, pixels: Array) -> Tensors:
        values = (pixels.transpose(2, 0, 1) if self.config.planes else pixels).astype(np.float32, order="C")
        values *= np.float32(self._span / 255)
        values += np.float32(self._low)
        return {self._input: values[None]}

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        numbers, given = {"pixels": outputs[self._output]}, feeds[self._input]
        sides = slice(2, 4) if self.config.planes else slice(1, 3)
        expected = tuple(side * self.config.scale for side in given.shape[sides])
        if numbers["pixels"].shape[sides] != expected:
            raise ModelError(f"the model gave {list(numbers['pixels'].shape)} for {list(given.shape)}")
        return numbers

    def present(self, numbers: Tensors, parameters: Mapping[str, Any], frame: _Frame) -> Picture:
        (own, size, is_jpeg), scale = frame, self.config.scale
        levels = self._levels(numbers)[: size[1] * scale, : size[0] * scale]
        if not math.isfinite(levels.sum()):
            raise ModelError("the model's picture for this input is not finite")
        pixels = np.rint(levels.clip(0, 255)).astype(np.uint8)
        picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if size != own:
            picture = picture.resize((own[0] * scale, own[1] * scale), Image.Resampling.LANCZOS)
        return encode_picture(picture, parameters, is_jpeg)

    def _levels(self, numbers: Tensors) -> Array:
        """Returns the output as [H, W, C] pixels on the scale of 0 to 255."""
        values = numbers["pixels"][0]
        levels: Array = ((values.transpose(1, 2, 0) if self.config.planes else values) - self._low) * (
            255 / self._span
        )
        return levels

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        error = self._levels(numbers).clip(0, 255) - self._levels(reference).clip(0, 255)
        return bool(np.square(error).mean() <= 255**2 / 10 ** (_MIN_DECIBELS / 10))

    def input_features(self, feeds: Tensors) -> Features:
        (batch,) = feeds.values()
        return of_pixels(batch[0].transpose(1, 2, 0) if self.config.planes else batch[0])

    def prediction_features(self, numbers: Tensors) -> Features:
        return self.input_features(numbers)

import abc
import functools
import io
from typing import Any

import torch
from PIL import Image, ImageOps
from torchvision import transforms

from haizen.codecs.text import decode_base64
from haizen.core.errors import BadInput
from haizen.tasks.image_decode import ImageFile

from ..handler_utils.timer import timed
from .base_handler import BaseHandler


class ForRgb(transforms.Compose):  # type: ignore[misc]
    """Marks a built-in transform, which is known to take RGB and nothing else."""


IMAGENET = ForRgb(
    [
        transforms.Resize(256),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


class VisionHandler(BaseHandler, abc.ABC):
    image_processing: Any

    def initialize(self, context: Any) -> None:
        super().initialize(context)
        if not context.system_properties.get("limit_max_image_pixels", True):
            Image.MAX_IMAGE_PIXELS = None

    @timed
    def preprocess(self, data: Any) -> Any:
        return torch.stack([self._tensor_of(row) for row in data]).to(self.device)

    def _tensor_of(self, row: Any) -> Any:
        given = row
        if isinstance(row, dict):
            given = next(iter(row.values())) if len(row) == 1 else row.get("data") or row.get("body")
        if isinstance(given, list):
            return torch.tensor(given, dtype=torch.float32)
        if isinstance(given, str):
            given = decode_base64(given)
        if not isinstance(given, bytes | bytearray):
            raise BadInput("expected an image as the body, or in a field named data")
        file = ImageFile(bytes(given))
        if isinstance(self.image_processing, ForRgb):
            return self.image_processing(file.upright())
        # A subclass's own transform may be for a model of grey images, so it first gets the file's own mode.
        stored = ImageOps.exif_transpose(Image.open(io.BytesIO(given)))
        try:
            return self.image_processing(stored)
        except (RuntimeError, ValueError):
            if stored.mode == "RGB":
                raise
        return self.image_processing(file.upright())

    @functools.cached_property
    def ig(self) -> Any:
        from captum.attr import IntegratedGradients

        return IntegratedGradients(self.model)

    def get_insights(self, tensor_data: Any, raw_input: Any, target: Any = 0) -> Any:
        return self.ig.attribute(tensor_data, target=target, n_steps=15).tolist()

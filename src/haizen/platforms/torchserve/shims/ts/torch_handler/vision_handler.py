import abc
import functools
from typing import Any

import torch
from PIL import Image
from torchvision import transforms

from haizen.compiler.autotune.decoder import decoder_check_for
from haizen.core.errors import BadInput
from haizen.modalities.image.decode import ImageFile
from haizen.platforms.torchserve.worker import photos
from haizen.serialization.text import decode_base64

from ..handler_utils.timer import timed
from .base_handler import BaseHandler


class ForRgb(transforms.Compose):  # type: ignore[misc]
    """Marks a built-in transform, which is known to take RGB and nothing else."""


IMAGENET = ForRgb(
    [
        transforms.Resize(photos.IMAGENET.resize),
        transforms.CenterCrop(photos.IMAGENET.crop),
        transforms.ToTensor(),
        transforms.Normalize(photos.IMAGENET.mean, photos.IMAGENET.std),
    ]
)
_IMAGENET_STEPS = list(IMAGENET.transforms)


def _image_in(row: Any) -> Any:
    """Returns a row's image, as a file's bytes or a list of numbers."""
    given = row
    if isinstance(row, dict):
        given = next(iter(row.values())) if len(row) == 1 else row.get("data") or row.get("body")
    if isinstance(given, str):
        return decode_base64(given)
    if not isinstance(given, list | bytes | bytearray):
        raise BadInput("expected an image as the body, or in a field named data")
    return given if isinstance(given, list) else bytes(given)


class VisionHandler(BaseHandler, abc.ABC):
    image_processing: Any

    def initialize(self, context: Any) -> None:
        super().initialize(context)
        if not context.system_properties.get("limit_max_image_pixels", True):
            Image.MAX_IMAGE_PIXELS = None

    @timed
    def preprocess(self, data: Any) -> Any:
        given = list(map(_image_in, data))

        def exact() -> Any:
            return torch.stack([self._tensor_of(each) for each in given]).to(self.device)

        return self._photos.batch(given, exact) if self._may_be_fast(given) else exact()

    def _may_be_fast(self, given: list[Any]) -> bool:
        """Whether the fast decoder may be used. It is checked only for the same classes, which is enough only
        for the built-in steps.
        """
        steps = ("preprocess", "inference", "postprocess", "handle")
        return (
            self.image_processing is IMAGENET
            and IMAGENET.transforms == _IMAGENET_STEPS
            and not self.explain
            and all(isinstance(each, bytes) for each in given)
            and all(getattr(self, step).__module__.startswith(f"{__package__}.") for step in steps)
            and type(self).postprocess is not BaseHandler.postprocess
            and self._photos is not None
            and self._photos.model is self.model
        )

    @functools.cached_property
    def _photos(self) -> Any:
        check = decoder_check_for(self.model) if self.device.type == "cpu" else None
        return check and photos.Photos(check, self.model)

    def inference(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        answer = super().inference(data, *args, **kwargs)
        if vars(self).get("_photos"):
            self._photos.compare(answer)
        return answer

    def _tensor_of(self, given: Any) -> Any:
        if isinstance(given, list):
            return torch.tensor(given, dtype=torch.float32)
        file = ImageFile(given)
        if isinstance(self.image_processing, ForRgb):
            return self.image_processing(file.upright())
        # A subclass's own transform may be for a model of grey images, so it first gets the file's own mode.
        stored = file.in_its_own_mode()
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

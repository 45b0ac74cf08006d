from typing import Any

import torch

from ..handler_utils.timer import timed
from .vision_handler import IMAGENET, VisionHandler


class ImageSegmenter(VisionHandler):
    image_processing = IMAGENET

    @timed
    def postprocess(self, data: Any) -> Any:
        """[class, probability] for each pixel."""
        best = (data["out"] if isinstance(data, dict) else data).softmax(dim=1).max(dim=1)
        return torch.stack([best.indices.float(), best.values], dim=-1).tolist()

from typing import Any

from torchvision import transforms

from ..handler_utils.timer import timed
from ..utils.util import map_class_to_label
from .vision_handler import ForRgb, VisionHandler


class ObjectDetector(VisionHandler):
    threshold = 0.5
    image_processing = ForRgb([transforms.ToTensor()])

    @timed
    def postprocess(self, data: Any) -> Any:
        """For each image, a list of {label: box, "score": score}."""
        images = data[1] if isinstance(data, tuple) else data  # TorchScript detectors return losses first.
        return [self._objects_in(found) for found in images]

    def _objects_in(self, found: Any) -> list[dict[Any, Any]]:
        columns = (found[key].tolist() for key in ("labels", "boxes", "scores"))
        return [
            map_class_to_label([[box]], self.mapping, [[label]])[0] | {"score": score}
            for label, box, score in zip(*columns, strict=True)
            if score >= self.threshold
        ]

from typing import Any

from ..handler_utils.timer import timed
from ..utils.util import map_class_to_label
from .vision_handler import IMAGENET, VisionHandler


class ImageClassifier(VisionHandler):
    topk = 5
    image_processing = IMAGENET

    def set_max_result_classes(self, topk: int) -> None:
        self.topk = topk

    def get_max_result_classes(self) -> int:
        return self.topk

    @timed
    def postprocess(self, data: Any) -> Any:
        best = data.softmax(dim=1).topk(min(self.topk, data.shape[1]), dim=1)
        return map_class_to_label(best.values.tolist(), self.mapping, best.indices.tolist())

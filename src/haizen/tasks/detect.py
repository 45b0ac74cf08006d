"""A picture in; labels, scores and boxes out, or the picture with those drawn."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from haizen.core.predictor import Signature
from haizen.core.tensors import Array, Tensors
from haizen.modalities.image.decode import ImageData, ImageFile
from haizen.modalities.image.encode import encode_picture
from haizen.modalities.values import Picture
from haizen.tasks.config import PIXELS_INPUT, DetectConfig
from haizen.tasks.detect_boxes import Boxes, suppress, twins_of
from haizen.tasks.detect_input import Placement, place
from haizen.tasks.detect_outputs import best_candidates
from haizen.tasks.parameters import is_on, threshold, top_k

_MIN_OVERLAP, _SCORE_TOLERANCE = 0.8, 0.1
_SPARE_CANDIDATES = 100  # So that a box near the cut still finds its twin in another build's.


class _Placed(dict[str, Array]):
    """Tensors that remember their picture."""

    placement: Placement


class Detect:
    """Its numbers are the fields of `Boxes`: the best candidates, before threshold and suppression."""

    signature = Signature("detect", "image", "boxes")
    padding: Mapping[str, int] | None = None
    agreement = (
        f"each box of either has a twin of its label, with an IoU of {_MIN_OVERLAP} or more "
        f"and a score within {_SCORE_TOLERANCE}"
    )

    def __init__(self, config: DetectConfig) -> None:
        self._config = config

    def prepare(self, instance: ImageData, notices: dict[str, str]) -> Tensors:
        pixels, placement = place(instance, self._config)
        feeds = _Placed({PIXELS_INPUT: pixels[None]})
        feeds.placement = placement
        return feeds

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        _, height, width, _ = feeds[PIXELS_INPUT].shape
        count = self._config.candidates * 5 // 4 + _SPARE_CANDIDATES
        numbers = _Placed(best_candidates(outputs, self._config, (width, height), count)._asdict())
        if isinstance(feeds, _Placed):
            numbers.placement = feeds.placement
        return numbers

    def chosen(self, numbers: Tensors, least: float | None = None) -> Boxes:
        """Those that score above the threshold and survive suppression."""
        config, boxes = self._config, Boxes(**numbers)
        above = int(np.count_nonzero(boxes.scores > (config.threshold if least is None else least)))
        return suppress(boxes.at(slice(min(above, config.candidates))), config.iou, config.per_class)

    def present(self, numbers: Tensors, parameters: Mapping[str, Any]) -> list[dict[str, Any]] | Picture:
        assert isinstance(numbers, _Placed)
        config, placement = self._config, numbers.placement
        boxes = self.chosen(numbers, threshold(parameters, config.threshold))
        corners = placement.in_the_picture(boxes.corners).round(2)
        found = [
            {"label": self.label(index), "index": index, "score": score, "box": box}
            for index, score, box in zip(
                boxes.classes.tolist(), boxes.scores.tolist(), corners.tolist(), strict=True
            )
            if box[0] < box[2] and box[1] < box[3]  # Any other lies outside the picture.
        ][: min(top_k(parameters, config.max_boxes), config.max_boxes)]
        if not is_on(parameters, "draw"):
            return found
        from haizen.tasks.detect_drawing import draw_boxes

        file = ImageFile(placement.source)
        draw_boxes(picture := file.upright(), found)
        return encode_picture(picture, parameters, file.is_jpeg)

    def label(self, index: int) -> str:
        return self._config.labels[index] if self._config.labels else str(index)

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        """A twin is sought among all candidates: it may have just missed the threshold, or be suppressed."""
        for one, other in ((numbers, reference), (reference, numbers)):
            twins = twins_of(self.chosen(one).at(slice(self._config.max_boxes)), Boxes(**other))
            if not ((twins.overlap >= _MIN_OVERLAP) & (twins.score_gap <= _SCORE_TOLERANCE)).all():
                return False
        return True

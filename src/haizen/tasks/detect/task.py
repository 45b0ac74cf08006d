"""A picture in; labels, scores and boxes out, or the picture with those drawn."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from haizen.core.predictor import Signature
from haizen.core.task_schema import (
    BOOLEAN,
    COUNT,
    COUNT_OUTPUT,
    NUMBER,
    PICTURE_FORMAT,
    RequestParameter,
    TaskSchema,
    array_of,
    object_of,
)
from haizen.core.tensors import Tensors, TensorSpec
from haizen.modalities.image.decode import ImageData, ImageFile
from haizen.modalities.image.encode import encode_picture
from haizen.modalities.values import Picture
from haizen.tasks.base import Prepared, Task
from haizen.tasks.common.classes.config import RANKED
from haizen.tasks.common.features import Features, of_pixels
from haizen.tasks.common.images.config import PIXELS_INPUT
from haizen.tasks.common.parameters import is_on, threshold, top_k
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.detect.boxes import Boxes, twins_of
from haizen.tasks.detect.comparator import BoxComparator
from haizen.tasks.detect.config import DetectConfig
from haizen.tasks.detect.outputs import best_candidates, chosen_boxes
from haizen.tasks.detect.placement import Placement, place

_MIN_OVERLAP, _SCORE_TOLERANCE = 0.8, 0.1
# With these extra candidates, a box near the cut-off still finds its match in another build's.
_SPARE_CANDIDATES = 100


_RANKED_BOX = RANKED.answer["items"]["properties"] | {
    "box": array_of(NUMBER)
    | {
        "minItems": 4,
        "maxItems": 4,
        "description": "Left, top, right and bottom, in pixels of the upright picture",
    }
}
_SCHEMA = TaskSchema(
    array_of(object_of(**_RANKED_BOX)),
    (*RANKED.outputs, TensorSpec("box", "float32", (None, None, 4)), COUNT_OUTPUT),
    (
        RequestParameter(
            "threshold", "The score that a box must exceed", NUMBER | {"minimum": 0, "maximum": 1}
        ),
        RequestParameter("top_k", "The most boxes to return", COUNT),
        RequestParameter("draw", "Answer the picture with its boxes drawn", BOOLEAN),
        PICTURE_FORMAT,
    ),
    picture="on request",
)


class Detect(Task[DetectConfig]):
    """Object detection.

    `read` gives the fields of `Boxes`: the candidates before threshold and suppression.
    """

    config_type = DetectConfig
    signature = Signature("detect", "image", "boxes", schema=_SCHEMA)
    is_slow_to_prepare = True
    agreement = (
        f"each box of either has a twin of its label, with an IoU of {_MIN_OVERLAP} or more "
        f"and a score within {_SCORE_TOLERANCE}"
    )

    def __init__(self, config: DetectConfig, graph: Signature, folder: Path) -> None:
        super().__init__(config, graph, folder)
        self.comparator = BoxComparator(config)

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        from haizen.tasks.detect.compiling import DetectCompiler

        return DetectCompiler()

    def prepare(
        self, instance: ImageData, parameters: Mapping[str, Any], notices: dict[str, str]
    ) -> Prepared:
        pixels, placement = place(instance, self.config)
        return Prepared({PIXELS_INPUT: pixels[None]}, placement)

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        _, height, width, _ = feeds[PIXELS_INPUT].shape
        count = self.config.candidates * 5 // 4 + _SPARE_CANDIDATES
        return best_candidates(outputs, self.config, (width, height), count)._asdict()

    def present(
        self, numbers: Tensors, parameters: Mapping[str, Any], placement: Placement
    ) -> list[dict[str, Any]] | Picture:
        config = self.config
        boxes = chosen_boxes(numbers, config, threshold(parameters, config.threshold))
        corners = placement.in_the_picture(boxes.corners).round(2)
        found = [
            {"label": config.label(index), "index": index, "score": score, "box": box}
            for index, score, box in zip(
                boxes.classes.tolist(), boxes.scores.tolist(), corners.tolist(), strict=True
            )
            if box[0] < box[2] and box[1] < box[3]  # Any other lies outside the picture.
        ][: min(top_k(parameters, config.max_boxes), config.max_boxes)]
        if not is_on(parameters, "draw"):
            return found
        from haizen.tasks.detect.drawing import draw_boxes

        file = ImageFile(placement.source)
        draw_boxes(picture := file.upright(), found)
        return encode_picture(picture, parameters, file.is_jpeg)

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        """Whether every returned box of each side has a match in the other.

        Matches are sought among all candidates, since one may have just missed the threshold or been
        suppressed.
        """
        for one, other in ((numbers, reference), (reference, numbers)):
            twins = twins_of(chosen_boxes(one, self.config).at(slice(self.config.max_boxes)), Boxes(**other))
            if not ((twins.overlap >= _MIN_OVERLAP) & (twins.score_gap <= _SCORE_TOLERANCE)).all():
                return False
        return True

    def input_features(self, feeds: Tensors) -> Features:
        return of_pixels(feeds[PIXELS_INPUT][0])

    def prediction_features(self, numbers: Tensors) -> Features:
        scores = numbers["scores"]
        return {
            "class": int(numbers["classes"][0]) if len(scores) else -1,
            "score": float(scores[0]) if len(scores) else 0.0,
            "boxes": float(np.count_nonzero(scores > self.config.threshold)),
        }

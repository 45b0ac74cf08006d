"""The size of picture that a network's library has for it."""

import sys
from collections.abc import Iterable
from typing import Any

Size = tuple[int, int]


def library_size(model: Any) -> Size | None:
    """Returns the size of a timm or torchvision network, or None if it is another or has several."""
    library = type(model).__module__.partition(".")[0]
    if library == "timm" and (size := getattr(model, "pretrained_cfg", {}).get("input_size")):
        return size[1], size[2]
    if library != "torchvision":
        return None
    if hasattr(model, "image_size"):
        return model.image_size, model.image_size
    family = vars(sys.modules[type(model).__module__])
    return size_of_weights(each for name in family if name.endswith("_Weights") for each in family[name])


def size_of_weights(weights: Iterable[Any]) -> Size | None:
    """Returns the size to which all of torchvision's pretrained `weights` crop, if they agree."""
    sides = {each.transforms.keywords.get("crop_size") for each in weights}
    return (side, side) if len(sides) == 1 and (side := sides.pop()) else None

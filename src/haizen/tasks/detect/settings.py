"""--detection: read a detector's settings, and fill in what its layout implies."""

import json
from typing import Any, Literal, get_args, get_origin

import msgspec

from haizen.core import strict
from haizen.core.detection import Detection
from haizen.core.errors import BadInput, SetupError
from haizen.serialization.text import preview
from haizen.tasks.common.settings_file import check_the_channels, settings_of
from haizen.tasks.detect.config import DetectConfig

Settings = dict[str, Any]  # The keys of `Detection` that were given.

_COMMON: Settings = {"activation": "none", "background": "none", "multi_label": False, "iou": 1}
_YOLO: Settings = _COMMON | {"box_form": "centre", "box_units": "pixels", "iou": 0.45}
LAYOUTS: dict[str, Settings] = {
    "ssd": _COMMON
    | {
        "box_form": "corners",
        "box_units": "fractions",
        "background": "first",
        "multi_label": True,
        "iou": 0.45,
    },
    "detr": _COMMON
    | {"box_form": "centre", "box_units": "fractions", "activation": "softmax", "background": "last"},
    "yolov5": _YOLO,
    "yolov8": _YOLO,
    "rows": _COMMON | {"box_form": "corners", "box_units": "pixels"},
    "lists": _COMMON,
}
# These keys apply only when another key has one of the listed values. Otherwise they would be ignored, so
# they are refused.
_ONLY_WITH: dict[str, dict[tuple[str, ...], tuple[str, ...]]] = {
    "resize": {
        ("width", "height"): ("stretch", "letterbox"),
        ("shorter_side", "longer_side", "multiple"): ("shorter-side",),
        ("pad",): ("letterbox", "shorter-side"),
        ("centred",): ("letterbox",),
    },
    "layout": {
        ("scores_output",): ("ssd", "detr", "lists"),
        ("classes_output",): ("lists",),
        ("multi_label",): ("ssd", "detr", "yolov5", "yolov8"),
    },
}
_NEEDED = {
    "layout": f"how the outputs hold boxes: {', '.join(LAYOUTS)}",
    "resize": "stretch, letterbox or shorter-side",
    "mean": "what is taken from pixels of 0 to 255",
    "std": "what they are then divided by",
}


def read_detection(given: str | None) -> Settings:
    """`given` is a file's path, or the settings themselves in braces."""
    if given is None:
        return {}
    with settings_of("--detection", given, "layout: ssd") as value:
        _check_choices(value)
        settings = strict.plain(strict.convert(value, Detection))
        strict.convert(settings, Detection)  # A number that is not finite has become null, which is refused.
        check_the_channels(settings)
        return settings


def _check_choices(given: Settings) -> None:
    """Refuses an invalid choice with a message that lists the valid ones, which msgspec's does not."""
    for field in msgspec.structs.fields(Detection):
        choices = [
            word for kind in get_args(field.type) if get_origin(kind) is Literal for word in get_args(kind)
        ]
        if choices and given.get(field.name, choices[0]) not in choices:
            raise BadInput(
                f"`{field.name}` is {preview(given[field.name])}; expected one of: {', '.join(choices)}"
            ).at_key(field.name)


def completed(given: Settings, known: DetectConfig | None, takes_bytes: bool) -> DetectConfig:
    """Applies `given` over what is `known` from the model's files. Sizes and outputs may still be unset."""
    values: Settings = json.loads(msgspec.json.encode(known)) if known else {}
    if "layout" in given and given["layout"] != values.get("layout"):
        for key in ("box_form", "box_units", "boxes_output", "scores_output", "classes_output"):
            values.pop(key, None)
        values |= LAYOUTS[given["layout"]]
    values = ({"mean": 0, "std": 1} if takes_bytes else {}) | values | given
    _check_that_all_is_given(values)
    _check_that_all_applies(given, values)
    for key in ("mean", "std"):
        values[key] = values[key] if isinstance(values[key], list) else [values[key]] * 3
    if min(values["std"]) <= 0:
        raise SetupError("pixels are divided by `std`, so it must be above 0; 1 leaves them as they are")
    if min(values["std"]) < 1:
        raise SetupError(
            f"`mean` and `std` are on the scale of 0 to 255, and `std` has {min(values['std']):g}; "
            "multiply both by 255"
        )
    if takes_bytes and (any(values["mean"]) or set(values["std"]) != {1}):
        raise SetupError("the graph takes uint8 pixels as they are, so leave out `mean` and `std`")
    if isinstance(named := values.get("labels"), dict):
        values["labels"] = [named.get(str(n), str(n)) for n in range(max(map(int, named), default=-1) + 1)]
    values["box_form"] = values["box_form"].replace("center", "centre")
    return msgspec.convert(values, DetectConfig)


def _check_that_all_is_given(values: Settings) -> None:
    needed = dict(_NEEDED)
    if values.get("layout") == "lists":
        needed |= {"box_form": "corners, corners-yx or centre", "box_units": "fractions or pixels"}
    missing = [key for key in needed if key not in values]
    if values.get("resize") == "shorter-side":
        needed |= {"shorter_side": "its pixels", "longer_side": "the most that the other may have"}
        missing += [key for key in ("shorter_side", "longer_side") if not values.get(key)]
    if missing:
        listed = "; ".join(f"`{key}` ({needed[key]})" for key in missing)
        raise SetupError(f"no file of this detector says how it is run, so --detection must give {listed}")


def _check_that_all_applies(given: Settings, values: Settings) -> None:
    for choice, rules in _ONLY_WITH.items():
        for keys, allowed in rules.items():
            for key in keys:
                if key in given and values[choice] not in allowed:
                    raise SetupError(f"`{key}` does not apply to `{choice}: {values[choice]}`")
    if values["layout"] in ("rows", "lists") and (
        values["activation"] == "softmax" or values["background"] == "last"
    ):
        raise SetupError(
            f"`layout: {values['layout']}` has one score for each box, "
            "so neither `activation: softmax` nor `background: last` applies"
        )
    if not values.get("antialias", True) and values.get("resample", "bilinear") != "bilinear":
        raise SetupError("`antialias: false` applies only to `resample: bilinear`")

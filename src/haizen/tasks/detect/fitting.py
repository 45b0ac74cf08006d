"""Fit a detector's settings to its graph, and refuse those that its outputs contradict."""

import numpy as np
from msgspec.structs import replace

from haizen.core import strict
from haizen.core.errors import ModelError, SetupError, one_line
from haizen.core.predictor import Signature
from haizen.core.tensors import Array, Tensors, TensorSpec
from haizen.tasks.common.images.compiling import Normalisation, photos_of_several_sizes
from haizen.tasks.compiling import SavedGraph
from haizen.tasks.detect.config import DetectConfig
from haizen.tasks.detect.outputs import best_candidates, fields_of
from haizen.tasks.detect.placement import place
from haizen.tasks.detect.settings import Settings, completed

_NAMES = {
    "boxes": ("box", "loc"),
    "scores": ("score", "logit", "conf", "prob"),
    "classes": ("class", "label"),
}
_ROLES = {"ssd": ("boxes", "scores"), "detr": ("boxes", "scores"), "lists": ("boxes", "scores", "classes")}


def detect_task(saved: SavedGraph, given: Settings, known: DetectConfig | None) -> tuple[DetectConfig, str]:
    """Returns the config, and a note for the report."""
    graph = saved.signature
    spec = picture_input(graph)
    if spec is None:
        raise SetupError(
            "detect needs one float32 or uint8 input of [N, 3, H, W] or [N, H, W, 3]; "
            f"the graph takes {', '.join(map(str, graph.inputs))}"
        )
    config = _with_sizes(completed(given, known, spec.dtype == "uint8"), spec)
    pixels = place(photos_of_several_sizes()[-1], config)[0][None]
    try:
        outputs = saved.run(normalisation_of(config).applied(pixels, graph))
    except Exception as error:
        size = f"{pixels.shape[2]}x{pixels.shape[1]}"
        raise SetupError(f"the graph fails on a picture of {size}: {one_line(error)}") from error
    try:
        unlabelled = _with_outputs(config, outputs)
        config = _with_labels(unlabelled, outputs)
        _check_activation(config, outputs)
        if "background" not in given and known is None:
            _check_background(unlabelled, outputs)
        _check_boxes(config, outputs, (pixels.shape[2], pixels.shape[1]))
    except ModelError as error:
        raise SetupError(str(error)) from None
    return config, _note(config)


def normalisation_of(config: DetectConfig) -> Normalisation:
    return Normalisation(config.mean, config.std, config.channels, config.planes)


def picture_input(graph: Signature) -> TensorSpec | None:
    spec = graph.inputs[0]
    shape = spec.shape or ()
    fits = len(shape) == 4 and shape[0] in (None, 1) and (3 in (shape[1], shape[3]) or shape[1] is None)
    return spec if fits and len(graph.inputs) == 1 and spec.dtype in ("float32", "uint8") else None


def _with_sizes(config: DetectConfig, spec: TensorSpec) -> DetectConfig:
    shape = spec.shape or ()
    config = replace(config, planes=shape[1] == 3 or shape[3] != 3)
    height, width = shape[2:] if config.planes else shape[1:3]
    if config.resize == "shorter-side":
        if height or width:
            raise SetupError(f"`resize: shorter-side` needs a graph that takes any size; it takes {spec}")
        if config.longer_side < config.shorter_side:
            raise SetupError(f"`longer_side`, {config.longer_side}, is under `shorter_side`")
        return replace(config, width=0, height=0)
    for key, given, fixed in (("width", config.width, width), ("height", config.height, height)):
        if given and fixed and given != fixed:
            raise SetupError(f"`{key}` is {given}, but the graph takes {spec}")
        if not given and not fixed:
            raise SetupError(f"the graph takes {spec}, so --detection must give `width` and `height`")
    return replace(config, width=config.width or width, height=config.height or height)


def _with_outputs(config: DetectConfig, outputs: Tensors) -> DetectConfig:
    """Fills in the outputs that the settings do not name, and refuses if one is ambiguous."""
    names = {role: getattr(config, f"{role}_output") for role in _ROLES.get(config.layout, ("boxes",))}
    for role, name in names.items():
        if name and name not in outputs:
            raise SetupError(
                f"`{role}_output`: there is no {name!r}; {strict.hint(name, outputs, 'outputs')}"
            )
    if len(set(filter(None, names.values()))) < len(list(filter(None, names.values()))):
        raise SetupError("the settings name one output for two things")
    for role in [role for role, name in names.items() if not name]:
        free = [name for name in outputs if name not in names.values()]
        by_name = [name for name in free if any(word in name.lower() for word in _NAMES[role])]
        by_shape = [name for name in free if role == "boxes" and outputs[name].shape[-1:] == (4,)]
        names[role] = next((each[0] for each in (by_name, by_shape, free) if len(each) == 1), "")
        if not names[role]:
            listed = ", ".join(f"{name!r} {list(array.shape)}" for name, array in outputs.items())
            raise SetupError(
                f"no output clearly holds the {role} of `layout: {config.layout}`; check that, "
                f"or set `{role}_output`. The graph gives {listed}"
            )
    return replace(config, **{f"{role}_output": name for role, name in names.items()})


def _with_labels(config: DetectConfig, outputs: Tensors) -> DetectConfig:
    """Checks that there is a label for each class, and adds one for the background if it was left out."""
    boxes, scores, classes = fields_of(outputs, config)
    if config.layout.startswith("yolo") and scores.shape[1] > len(boxes):
        raise SetupError(
            f"`layout: {config.layout}` would read {list(outputs[config.boxes_output].shape)} as "
            f"{len(boxes)} boxes; yolov5 is [1, N, 5 + classes], and yolov8 is [1, 4 + classes, N]"
        )
    if classes is not None or not config.labels:
        return config
    count, labels = scores.shape[1] - (config.layout == "yolov5"), config.labels
    if config.background != "none" and len(labels) == count - 1:
        labels = ("background", *labels) if config.background == "first" else (*labels, "background")
    if len(labels) != count:
        among = ", the background among them" * (config.background != "none")
        raise SetupError(f"`labels` has {len(labels)} names, but the model has {count} classes{among}")
    return replace(config, labels=labels)


def _check_activation(config: DetectConfig, outputs: Tensors) -> None:
    """Refuses an activation for scores that already are probabilities.

    A second activation would flatten the scores, so that they no longer separate objects from the rest.
    """
    scores = fields_of(outputs, config)[1]
    if config.activation == "none" or not scores.size:
        return
    if _are_distributions(scores):
        raise SetupError("the scores already lie in 0 to 1 and sum to 1; set `activation: none`")
    # A synthetic picture holds no object, so its logits would be far below 0.
    if scores.min() >= 0 and scores.max() <= 1:
        raise SetupError("the scores already lie in 0 to 1; set `activation: none`")


def _are_distributions(scores: Array) -> bool:
    sums = scores.sum(axis=-1, dtype=np.float64)
    return bool(scores.ndim == 2 and scores.min() >= 0 and np.allclose(sums, 1, atol=1e-3))


def _check_background(config: DetectConfig, outputs: Tensors) -> None:
    """Refuses to assume a layout's background class without evidence.

    That class is never returned, so a wrong assumption would hide a real class.
    """
    scores = fields_of(outputs, config)[1]
    if config.background == "none" or config.activation == "softmax" or _are_distributions(scores):
        return  # Scores that must sum to 1 need a class for "no object".
    name = config.labels[0 if config.background == "first" else -1] if config.labels else ""
    if (config.labels and len(config.labels) == scores.shape[1] - 1) or "background" in name.lower():
        return
    raise SetupError(
        f"nothing shows whether the {config.background} of the {scores.shape[1]} classes is the background; "
        f"set `background: {config.background}` or `background: none`"
    )


def _check_boxes(config: DetectConfig, outputs: Tensors, size: tuple[int, int]) -> None:
    """Refuses box settings that a test run contradicts, since misread boxes still look like an answer."""
    corners = best_candidates(outputs, config, size, 1000).corners / (size * 2)
    if not len(corners):
        return
    reach = np.abs(corners).max(axis=1)
    if config.box_units == "fractions" and np.median(reach) > 4:
        raise SetupError("the boxes lie far outside the picture if they are fractions; check `box_units`")
    if config.box_units == "pixels" and (reach * min(size)).max() < 2:
        raise SetupError("the boxes all lie in the picture's first pixels; check `box_units`")
    if (corners[:, 2:] < corners[:, :2]).any(axis=1).mean() > 0.3:
        raise SetupError(
            f"read as {config.box_form}, many boxes end before they start; check `box_form`. "
            "Offsets from anchors must be decoded in the graph"
        )


def _note(config: DetectConfig) -> str:
    fitting = {
        "stretch": f"stretched to {config.width}x{config.height}",
        "letterbox": f"letterboxed to {config.width}x{config.height}",
        "shorter-side": f"resized to a shorter side of {config.shorter_side}, within {config.longer_side}",
    }[config.resize]
    mean, std = (
        ", ".join(f"{v:g}" for v in each[: 3 if len(set(each)) > 1 else 1])
        for each in (config.mean, config.std)
    )
    suppression = f", and are suppressed at an IoU above {config.iou:g}" * (config.iou < 1)
    return (
        f"Pictures are {fitting}, as {config.channels.upper()}, less {mean} and over {std}. "
        f"Boxes must score above {config.threshold:g}{suppression}."
    )

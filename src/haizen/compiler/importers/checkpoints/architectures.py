"""Build the network that --architecture names, and load a state_dict into it. Nothing is downloaded."""

import contextlib
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from haizen.compiler.importers.base import Imported
from haizen.compiler.importers.checkpoints import state_dicts
from haizen.compiler.importers.checkpoints.exporting import import_network, is_a_segmenter
from haizen.compiler.importers.checkpoints.formats import Architecture, holds_a_module, is_safetensors
from haizen.compiler.importers.checkpoints.sizes import Size, library_size, size_of_weights
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Shapes

_TRANSFORMING = ("googlenet", "inception_v3")


def import_state_dict(
    path: Path, source: str, named: Architecture, task: str | None, shapes: Sequence[Shapes]
) -> Imported:
    given = next(iter(shapes[0].values())) if shapes else ()
    load = _without_its_head if task == "embed-image" else loaded
    try:
        model = load(path, named, (given[2], given[3]) if len(given) == 4 else None)
    except SetupError as error:
        raise SetupError(f"{source}: {error}") from error
    own = "segment" if is_a_segmenter(model) else "classify-image"
    if task not in (None, "tensors", "embed-image", own):
        raise SetupError(f"{source}: {named} does the task {own}, and not {task}")
    return import_network(model, source, shapes, _usual_size(model, named))


def _without_its_head(path: Path, named: Architecture, size: Size | None) -> Any:
    if named.library != "timm":
        raise SetupError(
            "torchvision has no way to drop a network's head, which embed-image needs; set the head to "
            "torch.nn.Identity(), and save the whole model with torch.save, or export it"
        )
    try:
        model = loaded(path, named, size)
    except SetupError:
        with contextlib.suppress(SetupError):  # The network may have been saved without a head.
            return loaded(path, named, size, has_a_head=False)
        raise
    model.reset_classifier(0)
    return model.eval()


def loaded(path: Path, named: Architecture, size: Size | None = None, has_a_head: bool = True) -> Any:
    usual = 1000 if has_a_head else 0
    model = _built(named, usual, None)
    checkpoint = state_dicts.read_checkpoint(path)
    if not any(state_dicts.state_dicts_in(checkpoint)) and not is_safetensors(path) and holds_a_module(path):
        raise SetupError("it is a whole model, which needs no --architecture")
    own = model.state_dict()
    weights = state_dicts.weights_for(own.keys(), checkpoint, named.key, f"--architecture {named}")
    # A head's first axis counts the classes.
    heads = [name for name in state_dicts.differing_shapes(own, weights) if own[name].shape[:1] == (1000,)]
    classes = len(weights[heads[-1]]) if has_a_head and heads and weights[heads[-1]].ndim else usual
    size = size if size != _usual_size(model, named) and _has_one_size(model) else None
    if classes != usual or size:
        model = _built(named, classes, size)
    state_dicts.load_strictly(model, weights, str(named))
    return model.eval()


def _built(named: Architecture, classes: int, size: Size | None) -> Any:
    transforms = named.library == "torchvision" and named.name in _TRANSFORMING
    if transforms != (named.transform_input is not None):
        raise SetupError(
            f"{named} rescales its input if it began from torchvision's pretrained weights, and a state_dict "
            f"does not say; give --architecture {named},transform_input=true, or false"
            if transforms
            else f"transform_input is only for torchvision's {' and '.join(_TRANSFORMING)}"
        )
    try:
        return (_timms if named.library == "timm" else _torchvisions)(named, classes, size)
    except (ValueError, RuntimeError, TypeError, AssertionError) as error:
        raise SetupError(f"{named.library} cannot build {named.name}: {one_line(error)}") from error


def _timms(named: Architecture, classes: int, size: Size | None) -> Any:
    import timm

    if not timm.is_model(named.name):
        raise _unknown(named, timm.list_models())
    options = {"img_size": size} if size else {}
    return timm.create_model(named.name, pretrained=False, num_classes=classes, **options)


def _torchvisions(named: Architecture, classes: int, size: Size | None) -> Any:
    from torchvision import models

    options: dict[str, Any] = {"image_size": size[0]} if size else {}
    segmenters = models.list_models(models.segmentation)
    if named.name in segmenters:
        options["weights_backbone"] = None  # Its default is a download.
    elif named.name not in (classifiers := models.list_models(models)):
        raise _unknown(named, classifiers + segmenters)
    elif named.name in _TRANSFORMING:
        options |= {"transform_input": named.transform_input, "aux_logits": False, "init_weights": False}
    return models.get_model(named.name, weights=None, num_classes=classes, **options)


def _unknown(named: Architecture, known: list[str]) -> SetupError:
    close = get_close_matches(named.name, known, 3)
    advice = f"; did you mean {' or '.join(close)}?" if close else ""
    return SetupError(f"{named.library} has no classifier or segmenter named {named.name!r}{advice}")


def _has_one_size(model: Any) -> bool:
    """Whether the network's weights depend on the picture's size, as a ViT's positions do."""
    return hasattr(model, "image_size") or bool(getattr(model, "pretrained_cfg", {}).get("fixed_input_size"))


def _usual_size(model: Any, named: Architecture) -> Size | None:
    if named.library == "timm" or _has_one_size(model):
        return library_size(model)
    from torchvision import models

    return size_of_weights(models.get_model_weights(named.name))

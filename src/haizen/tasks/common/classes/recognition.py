"""A classifier's labels and activation, from its config.json."""

import re
from importlib import resources
from typing import Any

from haizen.tasks.common.classes.config import Activation, Classes
from haizen.tasks.config_files import UnknownTask

# timm leaves ImageNet's labels out, and names the data that the weights were last trained on in their tag.
_IMAGENET_TAG = re.compile(r"(.*_)?in1k(_\w+)?")


def transformers_classes(config: dict[str, Any]) -> Classes:
    named = {int(index): str(label) for index, label in (config.get("id2label") or {}).items()}
    count = len(named) or config.get("num_labels", 2)
    if named.keys() - set(range(count)):
        raise UnknownTask("its id2label does not number the classes from 0")
    kinds = (None, "regression", "single_label_classification", "multi_label_classification")
    if config.get("problem_type") not in kinds:
        raise UnknownTask(f"its problem_type, {config['problem_type']}, is not supported")
    activation: Activation = "softmax"
    if config.get("problem_type") == "regression":
        activation = "none"
    elif config.get("problem_type") == "multi_label_classification" or count == 1:
        activation = "sigmoid"
    return Classes(tuple(named.get(index, f"LABEL_{index}") for index in range(count)), activation)


def timm_classes(config: dict[str, Any]) -> Classes:
    settings = config.get("pretrained_cfg", {}) | config
    count = settings.get("num_classes", 1000)
    if (kind := config.get("problem_type")) not in (None, "single_label_classification"):
        raise UnknownTask(f"its problem_type, {kind}, is not supported for a timm model")
    activation: Activation = "sigmoid" if count == 1 else "softmax"
    names = settings.get("label_names") or settings.get("labels")
    if isinstance(names, dict):
        names = [names.get(str(index), str(index)) for index in range(count)]
    if names:
        descriptions = settings.get("label_descriptions") or {}
        return Classes(tuple(str(descriptions.get(str(name), name)) for name in names), activation)
    if count == 1000 and _IMAGENET_TAG.fullmatch(settings.get("tag") or ""):
        return Classes(imagenets_labels())
    return Classes(tuple(map(str, range(count))) if "num_classes" in settings else (), activation)


def imagenets_labels() -> tuple[str, ...]:
    return tuple(resources.files(__package__).joinpath("imagenet1k.txt").read_text("utf-8").splitlines())


class UnknownPreprocessing(UnknownTask):
    """Raised for an image classifier whose classes are known, so that --preprocess can supply the rest."""

    def __init__(self, reason: UnknownTask, classes: Classes) -> None:
        super().__init__(f"{reason}; --preprocess can say how its photos are prepared")
        self.classes = classes

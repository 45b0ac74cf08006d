"""Which of the flags that describe a task go together. They are checked before anything is compiled."""

import json

from haizen.compiler.importers.labels import NO_CLASSES
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.tasks.base import TASKS
from haizen.tasks.common.images.preprocessing import Preprocessing, read_preprocessing
from haizen.tasks.detect.settings import read_detection

NO_FAST_DECODING = "--exact-decoding applies only to an image classifier or a detector, and this is neither"
# Any of these makes a bundle's task be fitted again.
TASK_SETTINGS = ("detection", "pixel_range", "max_megapixels")
EMBEDDING_SETTINGS = ("pooling", "normalize")


def with_the_implied_task(order: CompileOrder) -> CompileOrder:
    """Sets the task that --detection, --pooling or --normalize implies, and inlines the first's file.

    The file is read only once, so that the cache key describes what is really compiled.
    """
    spec = order.spec
    if spec.task is not None:
        TASKS.reference(spec.task)  # This raises if the task is not installed.
    if given := spec.given(EMBEDDING_SETTINGS):
        if spec.task not in (None, "embed", "embed-image"):
            raise SetupError(f"--{next(iter(given))} is a setting of --task embed, not of {spec.task}")
        spec = (order := order.changed(task=spec.task or "embed")).spec
    if spec.detection is None:
        return order
    if spec.labels is not None and "labels" in read_detection(spec.detection_text):
        raise SetupError("--labels and --detection's `labels` both name the classes; give one")
    if spec.task not in (None, "detect"):
        raise SetupError(f"--detection holds the settings of --task detect, not of {spec.task}")
    return order.changed(task="detect", detection=json.dumps(read_detection(spec.detection_text)))


def may_classify_images(spec: ModelSpec) -> bool:
    """Returns whether --task lets labels and --preprocess make an image classifier of the model."""
    return spec.task in (None, "classify-image")


def preprocessing_of(spec: ModelSpec, has_labels: bool) -> Preprocessing | None:
    if spec.task != "image-to-image" and (spec.max_megapixels or (spec.pixel_range and not has_labels)):
        raise SetupError("a pixel range and a largest size are settings of --task image-to-image")
    if spec.task is None or TASKS[spec.task].compiler().takes_preprocess:
        return read_preprocessing(spec.preprocess, spec.pixel_range)
    if spec.preprocess is not None:
        raise SetupError(
            f"--preprocess is for an image classifier, embed-image or segment, and not for --task {spec.task}"
        )
    return None


def refuse_picture_flags(spec: ModelSpec, source: str) -> None:
    """Refuses the flags for image classifiers. Call it only for a model that is known not to be one."""
    if spec.preprocess is not None:
        raise SetupError(f"{source}: --preprocess is for an image classifier, and this is not served as one")
    if spec.labels is not None:
        raise SetupError(f"{source}: {NO_CLASSES}, and this is served as none")
    if spec.exact_decoding:
        raise SetupError(f"{source}: {NO_FAST_DECODING}")

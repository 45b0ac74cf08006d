"""The compiler's hooks for a task whose graph takes one picture, fitted by its `ImageSettings`."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from haizen.core.errors import SetupError, one_line
from haizen.core.model_spec import ModelSpec
from haizen.core.predictor import Signature
from haizen.core.tensors import Array, Shapes, Tensors, TensorSpec
from haizen.tasks.common.images.compiling import Normalisation
from haizen.tasks.common.images.config import PIXELS_INPUT, ImageSettings, PictureConfig
from haizen.tasks.common.images.preprocessing import CHOICES, Preprocessing, read_preprocessing
from haizen.tasks.compiling import SavedGraph, TaskCompiler
from haizen.tasks.config_files import UnknownTask

HAS_ITS_OWN_PREPROCESSING = "its config says how its inputs are prepared, so --preprocess does not apply"
Config = TypeVar("Config", bound=PictureConfig)


class PictureCompiler(TaskCompiler[Config]):
    """Folds the normalisation into the graph, so that pixels stay uint8 until they enter it."""

    family = "image"
    takes_preprocess = True
    usual_batch_sizes: tuple[int, ...] = (1, 2)
    index_inputs = ()

    def check_fits(self, config: Config, graph: Signature) -> None:
        shape, inputs = config.image.graph_shape, ", ".join(map(str, graph.inputs))
        if len(graph.inputs) != 1 or graph.inputs[0].dtype != "float32" or not graph.inputs[0].accepts(shape):
            raise UnknownTask(f"its config describes float32 images of {list(shape)}, but it takes {inputs}")

    def fold_preprocessing(self, config: Config, graph: SavedGraph) -> bool:
        batch = (graph.signature.inputs[0].shape or (None,))[0]
        size = config.image.crop if config.input_shape else ("haizen_height", "haizen_width")
        _normalisation(config.image).fold_into(graph, [batch or "batch", *size, 3])
        return True

    def graph_feeds(self, config: Config, graph: Signature, feeds: Tensors) -> Tensors:
        return _normalisation(config.image).applied(feeds[PIXELS_INPUT], graph)

    def bucket(self, shapes: Shapes, graph: Signature, task_inputs: Sequence[TensorSpec]) -> Shapes:
        (shape,), (pixels,) = super().bucket(shapes, graph, task_inputs).values(), task_inputs
        wanted = (shape[0], *shape[2:], 3) if shape[1] == 3 else shape
        if not pixels.accepts(wanted):
            crop = "x".join(map(str, (pixels.shape or ())[1:3]))
            raise SetupError(
                f"--input-shapes gives {list(shape)}, but the model's config crops images to {crop}"
            )
        return {pixels.name: wanted}

    def probes(
        self, config: Config, buckets: Sequence[Shapes], prepare: Callable[[Any], Tensors]
    ) -> list[Tensors]:
        return [{PIXELS_INPUT: pixels[None]} for pixels in blurred_noise(config.image.crop)]


def blurred_noise(size: tuple[int, int]) -> list[Array]:
    """Returns pictures of that height and width, from coarse to fine."""
    random = np.random.default_rng(0)
    noises = (random.integers(0, 256, (side, side, 3), np.uint8) for side in (4, 8, 16, 32))
    return [np.array(Image.fromarray(noise).resize(size[::-1])) for noise in noises]


def outputs_for_noise(graph: SavedGraph, image: ImageSettings, size: tuple[int, int]) -> Tensors:
    """Runs the model's own graph once, since an export often declares no shapes for its outputs."""
    feeds = _normalisation(image).applied(blurred_noise(size)[1][None], graph.signature)
    try:
        return graph.run(feeds)
    except Exception as error:
        raise UnknownTask(
            f"it does not run on a picture of {size[1]}x{size[0]} ({one_line(error, 120)}); "
            "--input-shapes gives a size that it takes"
        ) from None


class PictureInput(NamedTuple):
    """A bare graph's one input, as the graph and the flags describe it."""

    name: str
    planes: bool
    size: tuple[int, int] | None  # Height and width, if the graph or --input-shapes gives them.
    preprocessing: Preprocessing

    def without_a_size(self) -> UnknownTask:
        example = example_of_input_shapes(self.name, self.planes)
        return UnknownTask(f"nothing says which size it was trained on; give --input-shapes, as in {example}")


def example_of_input_shapes(name: str, planes: bool) -> str:
    """Returns a value of that flag for a message, in a shell's quotes."""
    return f"'{json.dumps({name: [1, 3, 224, 224] if planes else [1, 224, 224, 3]})}'"


def picture_input(graph: SavedGraph, spec: ModelSpec) -> PictureInput:
    """Describes a graph that no file describes. Raises UnknownTask if the flags do not say enough."""
    first, *others = inputs = graph.signature.inputs
    is_fixed = first.shape and all(first.shape[1:])
    shape = first.shape if is_fixed or not graph.asked_shapes else next(iter(graph.asked_shapes[0].values()))
    match None if others or first.dtype != "float32" else shape:
        case [_, 3, height, width]:
            planes = True
        case [_, height, width, 3]:
            planes = False
        case _:
            listed = ", ".join(map(str, inputs))
            raise UnknownTask(f"it takes {listed}, not one float32 picture of [N, 3, H, W] or [N, H, W, 3]")
    if (preprocessing := read_preprocessing(spec.preprocess, spec.pixel_range)) is None:
        raise UnknownTask(f"no file says how its photos are prepared; give --preprocess {CHOICES}")
    size = (height, width) if height and width and not graph.is_shape_guessed else None
    return PictureInput(first.name, planes, size, preprocessing)


def refuse_preprocess(spec: ModelSpec) -> None:
    """Call it for a model whose own files say how its photos are prepared."""
    if spec.preprocess is not None or spec.pixel_range:
        raise SetupError(HAS_ITS_OWN_PREPROCESSING)


def _normalisation(image: ImageSettings) -> Normalisation:
    return Normalisation(image.mean, image.std, image.channels, image.planes)

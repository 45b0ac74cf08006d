"""Compile a graph that turns a picture into another. No file describes one, so --task must."""

from collections.abc import Sequence
from typing import Any

from haizen.core.model_spec import ModelSpec
from haizen.core.tensors import Shapes
from haizen.tasks.common.images.compiling import EXAMPLE_SHAPES, photos_of_several_sizes
from haizen.tasks.compiling import SavedGraph, TaskCompiler
from haizen.tasks.image_to_image.config import ImageToImageConfig
from haizen.tasks.image_to_image.sizes import picture_task


class ImageToImageCompiler(TaskCompiler[ImageToImageConfig]):
    joins_requests = False
    index_inputs = ()

    def example_shapes(self, spec: ModelSpec) -> list[Shapes]:
        return EXAMPLE_SHAPES

    def fitted(
        self, known: ImageToImageConfig | None, graph: SavedGraph, spec: ModelSpec
    ) -> tuple[ImageToImageConfig, list[str]]:
        if known and not spec.task:
            return known, []
        if known:  # A bundle keeps what no flag changes.
            spec = spec.changed(
                pixel_range=spec.pixel_range or known.pixel_range,
                max_megapixels=spec.max_megapixels or known.max_pixels / 1e6,
            )
        config, note = picture_task(graph, spec)
        return config, [note]

    def examples(self, config: ImageToImageConfig, buckets: Sequence[Shapes]) -> Sequence[Any]:
        return photos_of_several_sizes()

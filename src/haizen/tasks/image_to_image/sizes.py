"""Find out which sizes an image-to-image graph takes, by running it."""

import itertools

import numpy as np
from msgspec.structs import replace

from haizen.core.errors import SetupError
from haizen.core.model_spec import ModelSpec
from haizen.core.tensors import Array
from haizen.tasks.compiling import SavedGraph
from haizen.tasks.image_to_image.config import ImageToImageConfig
from haizen.tasks.image_to_image.pixel_range import pixel_range_of

_POWERS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


def picture_task(saved: SavedGraph, options: ModelSpec) -> tuple[ImageToImageConfig, str]:
    """Returns the config, and a note for the report."""
    graph = saved.signature
    low, high = options.pixel_range or (0, 1)  # The sizes are found first, with any range.
    if not low < high or not np.isfinite([low, high]).all():
        raise SetupError(f"the pixel range must be black and then white, as in 0,1; got {low:g},{high:g}")
    spec = graph.inputs[0]
    shape = spec.shape or ()
    if len(graph.inputs) > 1 or spec.dtype != "float32" or len(shape) != 4 or 3 not in (shape[1], shape[3]):
        raise SetupError(
            "image-to-image needs one float32 input of [N, 3, H, W] or [N, H, W, 3]; "
            f"the graph takes {', '.join(map(str, graph.inputs))}"
        )
    config = ImageToImageConfig((low, high), int((options.max_megapixels or 4) * 1e6), planes=shape[1] == 3)
    prober = _Prober(saved, config)
    height, width = shape[2:] if config.planes else shape[1:3]
    if height or width:
        size = width or height or 0, height or width or 0
        config = replace(config, fixed_size=size, scale=prober.needed_scale([size]))
        fitting = f"resized to {size[0]}x{size[1]} and back, since the graph takes no other size"
    else:
        config = prober.with_free_sizes()
        fitting = (
            f"padded to a multiple of {config.multiple}" if config.multiple > 1 else "run at their own size"
        )
    if not options.pixel_range:
        side = max(config.multiple, config.min_side, 128)
        low, high = pixel_range_of(saved.model, config.fixed_size or (side, side), prober.answer)
    origin = "" if options.pixel_range else ", as the graph shows; --pixel-range changes that"
    note = f"Pictures are {fitting}. Black is {low:g} and white is {high:g}{origin}."
    return replace(config, pixel_range=(float(low), float(high))), note


class _Prober:
    def __init__(self, saved: SavedGraph, config: ImageToImageConfig) -> None:
        self._saved, self._config = saved, config

    def _run(self, given: Array) -> Array:
        graph = self._saved.signature
        return self._saved.run({graph.inputs[0].name: given})[graph.outputs[0].name]

    def answer(self, pixels: Array) -> Array:
        """Runs the graph on [H, W, C] pixels and returns the same layout, whichever the graph itself uses."""
        if not self._config.planes:
            return self._run(pixels[None]).squeeze(0)
        return self._run(np.ascontiguousarray(pixels.transpose(2, 0, 1))[None]).squeeze(0).transpose(1, 2, 0)

    def _scale(self, width: int, height: int) -> int | None:
        """Returns the output's scale for an input of this size, or None if no picture comes out."""
        planes = self._config.planes
        try:
            made = self._run(np.zeros((1, 3, height, width) if planes else (1, height, width, 3), np.float32))
        except Exception:
            return None
        if made.ndim != 4 or made.dtype.kind != "f":
            return None
        channels, rows, columns = made.shape[1:] if planes else (made.shape[3], *made.shape[1:3])
        scale = rows // height
        return (
            scale
            if scale and channels in (1, 3) and (rows, columns) == (height * scale, width * scale)
            else None
        )

    def needed_scale(self, sizes: list[tuple[int, int]]) -> int:
        if scale := next(filter(None, itertools.starmap(self._scale, sizes)), None):
            return scale
        raise SetupError(
            "image-to-image needs a graph whose first output is a picture of its input's size, or a multiple"
        )

    def with_free_sizes(self) -> ImageToImageConfig:
        scale = self.needed_scale([(256, 256), (512, 512)])

        def sides(multiple: int) -> list[int]:
            """Consecutive multiples, so that both an odd and an even one are tried."""
            return [multiple * (max(128 // multiple, 1) + step) for step in range(4)]

        def takes(sides: list[int]) -> bool:
            return all(self._scale(*size) == scale for size in zip(sides, sides[::-1], strict=True))

        multiple = next((each for each in _POWERS if takes(sides(each))), None)
        if multiple is None:
            return replace(self._config, scale=scale, fixed_size=(256, 256) if takes([256]) else (512, 512))
        smallest = next(
            each for each in _POWERS if each >= multiple and (takes([each]) or each == _POWERS[-1])
        )
        return replace(self._config, scale=scale, multiple=multiple, min_side=smallest)

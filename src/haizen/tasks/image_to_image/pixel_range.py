"""Find an image-to-image graph's values of black and white, from the graph itself."""

from collections.abc import Callable

import numpy as np
import onnx
from PIL import Image

from haizen.core.errors import SetupError
from haizen.core.tensors import Array
from haizen.tasks.common.value_ranges import Range, range_of

_USUAL_RANGES: tuple[Range, ...] = ((-1, 1), (0, 1), (0, 255))
# Style transfer overshoots on many pixels, so a range is ruled out only if the answer is far from it.
_MARGIN, _MOST_OUTSIDE = 0.1, 0.3
_LEAST_CONTRAST, _MOST_SATURATED = 0.02, 0.9
_SAME_LEVEL = 1 / 255


def pixel_range_of(graph: onnx.ModelProto, size: tuple[int, int], run: Callable[[Array], Array]) -> Range:
    """Infers the values of black and white, or raises SetupError if the graph does not show them.

    `run` maps [H, W, C] pixels to pixels, and `size` is a width and height that it accepts. The candidate is
    the range to which the last layer limits a colour picture, as a tanh does, or else every usual range. A
    test picture must come back as a plausible picture, and as the same one in every range that works.
    """
    noise = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    shares = np.asarray(Image.fromarray(noise).resize(size), np.float32) / 255
    answers = {
        (low, high): (run(shares * (high - low) + low) - low) / (high - low) for low, high in _USUAL_RANGES
    }
    # The range of a mask or a depth map says nothing of the photo that goes in.
    is_in_colour = answers[_USUAL_RANGES[0]].shape[-1] == 3
    limits = range_of(graph, graph.graph.output[0].name)
    # A limit only shows the output's range. If the answer is blank, the input's range must be another.
    possible = [limits] if is_in_colour and limits in _USUAL_RANGES else _USUAL_RANGES
    fitting = [each for each in possible if _is_a_picture(answers[each])]
    agree = all(np.abs(answers[each] - answers[fitting[0]]).max() <= _SAME_LEVEL for each in fitting)
    if agree and len(fitting) >= (1 if is_in_colour else len(_USUAL_RANGES)):
        return fitting[0]
    raise SetupError(
        "the graph does not show which values it takes for black and white; "
        "give them, as in --pixel-range 0,1 or --pixel-range -1,1 or --pixel-range 0,255"
    )


def _is_a_picture(shares: Array) -> bool:
    """Whether values look like a picture on the scale of 0 for black to 1 for white."""
    inside = (shares >= -_MARGIN) & (shares <= 1 + _MARGIN)
    saturated = (shares <= 0) | (shares >= 1)
    return bool(
        inside.mean() >= 1 - _MOST_OUTSIDE
        and saturated.mean() <= _MOST_SATURATED
        and np.ptp(shares) >= _LEAST_CONTRAST
    )

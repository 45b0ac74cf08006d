"""Which heights and widths a convolutional network can take. DL4J stores only what they shrink to."""

import numpy as np

from haizen.compiler.importers.dl4j.parts import Part
from haizen.compiler.importers.dl4j.preprocessors import picture_of
from haizen.core.errors import SetupError
from haizen.core.tensors import Array

_LARGEST = 8192


def fitting_sizes(parts: list[Part], axis: int) -> list[int] | None:
    """Returns the input heights (axis 0) or widths (axis 1) that `parts` accept.

    The result is None if they never flatten the picture, and so accept any size.
    """
    given = sizes = np.arange(1, _LARGEST + 1)
    for part in parts:
        if part.kind == "GlobalPoolingLayer":
            break
        if part.kind.startswith("CnnTo"):
            if not (fits := sizes == picture_of(part)[1 + axis]).any():
                raise SetupError(f"no size of picture leaves the {picture_of(part)} that {part.kind} takes")
            return list(given[fits].tolist())
        sizes = np.where(sizes > 0, _after(part, axis, sizes), 0)
    return None


def roundest(sizes: list[int]) -> int:
    """Returns the size with the most factors of two, such as 28 from 28 to 31, or 224 from 193 to 224."""
    return max(sizes, key=lambda size: size & -size)


def _after(part: Part, axis: int, sizes: Array) -> Array:
    """Returns the layer's output size for each input size, or zero or less where it refuses the size."""
    if part.kind in ("ZeroPaddingLayer", "Cropping2D"):
        key, sign = ("cropping", -1) if part.kind == "Cropping2D" else ("padding", 1)
        return sizes + sign * sum(part.sizes(key, 4, least=0)[2 * axis : 2 * axis + 2])
    if part.kind == "Upsampling2D":
        return sizes * part.sizes("size", 2)[axis]
    if not part.has("kernelSize"):
        return sizes
    stride, mode = part.sizes("stride", 2)[axis], part.get("convolutionMode")
    if mode == "Same":
        return -(-sizes // stride)
    reach = (part.sizes("kernelSize", 2)[axis] - 1) * part.sizes("dilation", 2, 1)[axis] + 1
    room = sizes + 2 * part.sizes("padding", 2, least=0)[axis] - reach
    return np.where((room % stride > 0) & (mode == "Strict"), 0, room // stride + 1)

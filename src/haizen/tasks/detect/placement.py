"""Fit a picture to a detector's input, and take boxes back to that picture."""

import math
from typing import NamedTuple

import numpy as np

from haizen.core.tensors import Array
from haizen.modalities.image.decode import ImageData, ImageFile
from haizen.tasks.common.images.image_fit import resize_image, upright_size
from haizen.tasks.detect.config import DetectConfig

Size = tuple[int, int]  # Width and height.


class Placement(NamedTuple):
    """Where a picture lies in the graph's input."""

    # The image is kept undecoded, since a request may hold many and they are far larger once decoded.
    source: ImageData
    own: Size
    resized: Size
    offset: Size

    def in_the_picture(self, corners: Array) -> Array:
        """Maps corners from the graph's input back to the picture, and clips them to its edges."""
        own = np.array(self.own * 2)
        moved: Array = (corners - np.array(self.offset * 2)) * (own / (self.resized * 2))
        return moved.clip(0, own)


def place(source: ImageData, config: DetectConfig) -> tuple[Array, Placement]:
    """Fits a picture to the graph's input, and returns the uint8 pixels and their placement."""
    own = upright_size(file := ImageFile(source))
    resized, (width, height) = _sizes(own, config)
    pixels = resize_image(file, resized, config.resample, config.fast, config.antialias)
    if resized == (width, height):
        return pixels, Placement(source, own, resized, (0, 0))
    is_centred = config.resize == "letterbox" and config.centred
    left, top = ((width - resized[0]) // 2, (height - resized[1]) // 2) if is_centred else (0, 0)
    canvas = np.full((height, width, 3), config.pad, np.uint8)
    canvas[top : top + resized[1], left : left + resized[0]] = pixels
    return canvas, Placement(source, own, resized, (left, top))


def _sizes(own: Size, config: DetectConfig) -> tuple[Size, Size]:
    """Returns the size of the resized picture, and the size of the graph's input."""
    whole = config.width, config.height
    if config.resize == "stretch":
        return whole, whole
    if config.resize == "letterbox":
        scale = min(config.width / own[0], config.height / own[1])
        return (max(round(own[0] * scale), 1), max(round(own[1] * scale), 1)), whole
    resized, step = _by_shorter_side(own, config.shorter_side, config.longer_side), config.multiple
    return resized, (math.ceil(resized[0] / step) * step, math.ceil(resized[1] / step) * step)


def _by_shorter_side(own: Size, wanted: float, limit: int) -> Size:
    """Returns the resized size, rounded as transformers does, since one pixel changes a DETR's scores."""
    shorter, longer = sorted(own)
    if longer / shorter * wanted > limit:
        wanted = limit * shorter / longer
    if round(wanted) == shorter and longer <= 2 * limit:
        return own
    sides = max(round(wanted), 1), max(int(wanted * longer / shorter), 1)
    return sides if own[0] < own[1] else sides[::-1]

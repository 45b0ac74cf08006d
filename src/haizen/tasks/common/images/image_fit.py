"""Resize and crop an image to a model's input, with the geometry of the model's own library.

The fast path decodes a large JPEG at reduced scale and resamples only what the crop keeps. The exact
path does what the library does, step by step, and is the compiler's reference.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from haizen.core.tensors import Array
from haizen.modalities.image.decode import ImageData, ImageFile
from haizen.tasks.common.images.config import USUAL_OVERSAMPLING, ImageSettings, Resample

try:
    import cykooz_resizer as simd
except ImportError:  # It has no wheels for Arm.
    simd = None

# The exact path would blow a very thin image up to gigabytes before cropping it.
_MAX_EXACT_PIXELS = 20_000_000
_SIMD_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}
_WIDEST_FILTER = 3  # How many target pixels to each side any of those filters reads.


class _Orientation(NamedTuple):
    """To stand upright, a stored image is transposed, then mirrored, then flipped."""

    transposed: bool
    mirrored: bool
    flipped: bool

    def apply(self, pixels: Array) -> Array:
        if not any(self):
            return pixels
        upright = pixels.swapaxes(0, 1) if self.transposed else pixels
        return np.ascontiguousarray(upright[:: -1 if self.flipped else 1, :: -1 if self.mirrored else 1])


_ORIENTATIONS = {
    1: _Orientation(False, False, False),
    2: _Orientation(False, True, False),
    3: _Orientation(False, True, True),
    4: _Orientation(False, False, True),
    5: _Orientation(True, False, False),
    6: _Orientation(True, True, False),
    7: _Orientation(True, True, True),
    8: _Orientation(True, False, True),
}


class _Axis(NamedTuple):
    """Along one axis: `source` pixels are resized to `resized`, and `kept` are kept from `offset`."""

    source: int
    resized: int
    offset: int
    kept: int

    def reversed(self) -> "_Axis":
        return self._replace(offset=self.resized - self.offset - self.kept)

    def span(self, reduction: int, limit: int) -> tuple[float, float]:
        """What the crop keeps, in the coordinates of the decoded image."""
        scale = self.source / self.resized / reduction
        return self.offset * scale, min((self.offset + self.kept) * scale, limit)


def fit_image(data: ImageData, settings: ImageSettings) -> Array:
    """An image file as upright uint8 pixels of shape (height, width, 3)."""
    file = ImageFile(data)
    x, y = _geometry(*upright_size(file), settings)
    return _fit(file, x, y, settings.resample, settings.fast, settings.oversampling)


def least_oversampling(data: ImageData, settings: ImageSettings) -> float:
    """Returns how many times the resized size an image keeps at the smallest scale that does not enlarge it.

    That is infinite for an image that cannot be decoded at a reduced scale.
    """
    file = ImageFile(data)
    room = _room(*_geometry(*upright_size(file), settings))
    return room / _reduction(room) if file.is_jpeg and room >= 2 else math.inf


def _room(x: _Axis, y: _Axis) -> float:
    return min(x.source / x.resized, y.source / y.resized)


def _reduction(most: float) -> int:
    return next((factor for factor in (8, 4, 2) if factor <= most), 1)


def upright_size(file: ImageFile) -> tuple[int, int]:
    return (
        (file.height, file.width) if _ORIENTATIONS[file.orientation].transposed else (file.width, file.height)
    )


def resize_image(
    file: ImageFile, size: tuple[int, int], resample: Resample, fast: bool, antialias: bool
) -> Array:
    """Resizes the whole upright image to (width, height).

    Without `antialias`, it matches OpenCV's bilinear.
    """
    if antialias:
        x, y = (_Axis(side, new, 0, new) for side, new in zip(upright_size(file), size, strict=True))
        return _fit(file, x, y, resample, fast, USUAL_OVERSAMPLING)
    rows = _interpolated(_ORIENTATIONS[file.orientation].apply(file.decode().rgb), size[1], axis=0)
    return _interpolated(rows, size[0], axis=1).astype(np.uint8)


def _interpolated(pixels: Array, size: int, axis: int) -> Array:
    """Resizes one axis, blending only the two nearest pixels for each result. Weights are in 256ths."""
    last = pixels.shape[axis] - 1
    centres = ((np.arange(size) + 0.5) * (last + 1) / size - 0.5).clip(0, last)
    before = centres.astype(np.intp)
    weights = np.rint((centres - before) * 256).astype(np.uint16)
    weights = weights[:, None].repeat(3, axis=1) if axis else weights[:, None, None]
    mixed: Array = pixels.take(before, axis) * (256 - weights)
    mixed += pixels.take(np.minimum(before + 1, last), axis) * weights
    mixed += 128
    mixed >>= 8
    return mixed


def _fit(file: ImageFile, x: _Axis, y: _Axis, resample: Resample, fast: bool, oversampling: float) -> Array:
    orientation = _ORIENTATIONS[file.orientation]
    exact = not fast or resample == "nearest"
    if exact and x.resized * y.resized <= _MAX_EXACT_PIXELS:
        upright = Image.fromarray(orientation.apply(file.decode().rgb))
        resized = upright.resize((x.resized, y.resized), Image.Resampling[resample.upper()])
        return np.asarray(resized.crop((x.offset, y.offset, x.offset + x.kept, y.offset + y.kept)))

    # Rotating the small result is nearly free, so the crop is located in the image as it is stored.
    x, y = x.reversed() if orientation.mirrored else x, y.reversed() if orientation.flipped else y
    if orientation.transposed:
        x, y = y, x
    pixels = file.decode(_reduction(_room(x, y) / oversampling))
    left, right = x.span(pixels.reduction, pixels.rgb.shape[1])
    top, bottom = y.span(pixels.reduction, pixels.rgb.shape[0])
    # PyTorch resizes an upright image's width, rounds, and then resizes its height. So does Pillow, unless it
    # squeezes a tall image. The other order moves one pixel in six by a level, and a ViT's scores by 0.02.
    box, is_width_first = (left, top, right, bottom), not orientation.transposed
    if simd and resample in _SIMD_FILTERS:
        return orientation.apply(
            _simd_resizer(x.kept, y.kept, resample).resize(pixels.rgb, box, is_width_first)
        )
    return orientation.apply(_resize_with_pillow(pixels.rgb, box, (x.kept, y.kept), resample, is_width_first))


def _geometry(width: int, height: int, settings: ImageSettings) -> tuple[_Axis, _Axis]:
    if not isinstance(settings.resize, int):
        resized_height, resized_width = settings.resize
    elif width <= height:
        resized_height, resized_width = int(settings.resize * height / width), settings.resize
    else:
        resized_height, resized_width = settings.resize, int(settings.resize * width / height)
    rounded: Callable[[float], int] = round if settings.crop_rounding == "even" else int
    kept_height, kept_width = settings.crop
    return (
        _Axis(width, resized_width, rounded((resized_width - kept_width) / 2), kept_width),
        _Axis(height, resized_height, rounded((resized_height - kept_height) / 2), kept_height),
    )


Box = tuple[float, float, float, float]


def _resize_with_pillow(
    rgb: Array, box: Box, size: tuple[int, int], resample: Resample, is_width_first: bool
) -> Array:
    image, kernel = Image.fromarray(rgb), Image.Resampling[resample.upper()]
    if not is_width_first:
        left, top, right, bottom = box
        image = image.resize((image.width, size[1]), kernel, (0, top, image.width, bottom))
        box = (left, 0, right, size[1])
    return np.asarray(image.resize(size, kernel, box))


class _SimdResizer(threading.local):
    """Each thread keeps its own resizer, options and target, which are slow to make."""

    def __init__(self, width: int, height: int, resample: Resample) -> None:
        self._resizer = simd.Resizer()
        self._options = simd.ResizeOptions(
            simd.ResizeAlg.convolution(simd.FilterType[_SIMD_FILTERS[resample]])
        )
        self._target = simd.ImageData(width, height, simd.PixelType.U8x3)
        self._shape = (height, width, 3)

    def resize(self, rgb: Array, box: Box, is_width_first: bool) -> Array:
        """The resizer does the height first, so the other order takes two calls."""
        left, top, right, bottom = box
        # The box is shrunk very slightly, since the resizer refuses one that rounding has pushed past the
        # edge.
        width, height = (right - left) * (1 - 1e-12), (bottom - top) * (1 - 1e-12)
        if is_width_first:
            reach = _WIDEST_FILTER * max(height / self._shape[0], 1) + 1
            first = max(int(top - reach), 0)
            rgb, top = rgb[first : int(bottom + reach) + 1], top - first
        source = simd.ImageData(rgb.shape[1], rgb.shape[0], simd.PixelType.U8x3, rgb.tobytes())
        if is_width_first:
            narrow = simd.ImageData(self._shape[1], len(rgb), simd.PixelType.U8x3)
            self._options.crop_box = simd.CropBox(left, 0, width, len(rgb))
            self._resizer.resize(source, narrow, self._options)
            source, left, width = narrow, 0, self._shape[1]
        self._options.crop_box = simd.CropBox(left, top, width, height)
        self._resizer.resize(source, self._target, self._options)
        return np.frombuffer(self._target.get_buffer(), np.uint8).reshape(self._shape)


# The cache is bounded, since a detector's input size may follow each picture's.
_simd_resizer = functools.lru_cache(16)(_SimdResizer)

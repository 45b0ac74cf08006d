"""Image files, as people send them, to 8-bit RGB. A picture that is decoded already passes through."""

import contextlib
import io
import math
import re
import warnings
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from haizen.core.errors import BadInput, HaizenError, TooLarge, UnsupportedMedia, one_line
from haizen.core.settings import MAX_IMAGE_PIXELS
from haizen.core.tensors import Array
from haizen.modalities.image import heic, jpeg
from haizen.serialization.text import preview

# Pillow reads many more formats, but some through outside programs, so only these are allowed.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_ACCEPTED = "JPEG, PNG, GIF, BMP, TIFF, WebP, AVIF or HEIC"
_MAGIC = {
    "JPEG": rb"\xff\xd8",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8",
    "TIFF": rb"II\*\0|MM\0\*",
    "WebP": rb"RIFF....WEBP",
    "AVIF": rb"....ftypavi",
}

# This is an image file's bytes, or upright uint8 RGB pixels of [H, W, 3]. The pixels may be a view of another
# array, so they must never be changed.
ImageData: TypeAlias = "bytes | Array"

warnings.filterwarnings("ignore", module=r"PIL\.")


@dataclass(slots=True)
class Pixels:
    """An image as stored, before its orientation is applied."""

    rgb: Array
    reduction: int  # Each side is 1/reduction of the file's, rounded up.


class ImageFile:
    """An image's size and orientation. The size is checked before any pixel is decoded."""

    def __init__(self, data: ImageData) -> None:
        self.is_jpeg, self._is_cmyk, self.orientation = True, False, 1
        self._given: Array | None = None
        if isinstance(data, np.ndarray):
            self.width, self.height = _size_of_pixels(data)
            self.is_jpeg, self._given = False, data
            return
        self._data = data
        if size := jpeg.plain_size(data):
            self.width, self.height = _checked(size)
            return
        image = self._image
        _checked(image.size)
        self.is_jpeg, self._is_cmyk = image.format in ("JPEG", "MPO"), image.mode == "CMYK"
        if not self.is_jpeg:
            # PNG may keep its EXIF after the pixels, and Pillow turns a TIFF upright as it loads.
            self._load()
        self.width, self.height = image.size
        self.orientation = _orientation(image)

    @property
    def _image(self) -> Image.Image:
        if not hasattr(self, "_opened"):
            self._opened = _open(self._data)
        return self._opened

    def decode(self, reduction: int = 1) -> Pixels:
        """A JPEG can be decoded at 1/2, 1/4 or 1/8 of its size, far faster. Others ignore `reduction`."""
        if self._given is not None:
            return Pixels(self._given, 1)
        if self.is_jpeg:
            width, height = math.ceil(self.width / reduction), math.ceil(self.height / reduction)
            rgb = jpeg.decode(self._data, width, height, self._is_cmyk)
            if rgb is not None:
                return Pixels(rgb, reduction)
            self._load()
        try:
            return Pixels(np.asarray(_to_rgb(self._image)), 1)
        except ValueError as error:
            raise UnsupportedMedia(f"cannot read this {self._image.mode} image: {one_line(error)}") from None

    def in_its_own_mode(self) -> Image.Image:
        """Returns a file's upright image as Pillow reads it, which may be grey, CMYK or transparent."""
        self._load()
        return ImageOps.exif_transpose(self._image)

    def upright(self) -> Image.Image:
        """Decodes the image at full size, and applies its EXIF orientation."""
        image = Image.fromarray(self.decode().rgb)
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        ImageOps.exif_transpose(image, in_place=True)
        return image

    def _load(self) -> None:
        image = self._image
        try:
            image.load()
        except Exception as error:
            name = "HEIC" if image.format == "HEIF" else image.format
            raise BadInput(f"the {name} is truncated or corrupt: {one_line(error)}") from None


def _checked(size: tuple[int, int]) -> tuple[int, int]:
    if size[0] * size[1] > MAX_IMAGE_PIXELS:
        raise TooLarge(
            f"the image declares {size[0]}x{size[1]} pixels; "
            f"the limit is {MAX_IMAGE_PIXELS // 1_000_000} megapixels"
        )
    return size


def _size_of_pixels(pixels: Array) -> tuple[int, int]:
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3:
        raise BadInput(f"a picture must be uint8 [height, width, 3]; got {pixels.dtype} {list(pixels.shape)}")
    if not pixels.size:
        raise BadInput(f"the picture is empty: {pixels.shape[1]}x{pixels.shape[0]} pixels")
    return _checked((pixels.shape[1], pixels.shape[0]))


def _open(data: bytes) -> Image.Image:
    if heic.is_heic(data):
        for size in heic.declared_sizes(data):
            _checked(size)
        return heic.open_heic(data)
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        # Pillow's limit is above ours, and stays in force for users' code in this process.
        for name in _FORMATS:
            with contextlib.suppress(SyntaxError, OSError, KeyError, Image.DecompressionBombError):
                _checked(Image.OPEN[name][0](io.BytesIO(data), "").size)
        raise TooLarge(f"the image declares more than {MAX_IMAGE_PIXELS // 1_000_000} megapixels") from None
    except UnidentifiedImageError:
        raise _unidentified(data) from None
    except Exception as error:
        raise BadInput(f"the image is truncated or corrupt: {one_line(error)}") from None


def _unidentified(data: bytes) -> HaizenError:
    if not data:
        return BadInput("the image is empty")
    for name, magic in _MAGIC.items():
        if re.match(magic, data, re.DOTALL):
            return BadInput(f"the {name} is truncated or corrupt, or of a kind that cannot be read")
    if data[4:12] == b"ftypmif1":
        return UnsupportedMedia(f"this HEIF image is neither HEIC nor readable as AVIF; send {_ACCEPTED}")
    return UnsupportedMedia(f"not an image: expected {_ACCEPTED}, but it starts with {preview(data)}")


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:
        return 1  # Viewers also show a photo with broken EXIF as it is stored.
    return int(orientation) if orientation in range(1, 9) else 1  # type: ignore[arg-type]


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bits(image)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        from PIL import ImageCms

        # CMYK values depend on their colour profile. If that is broken, Pillow's plain conversion is used.
        with contextlib.suppress(ImageCms.PyCMSError):
            profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        # The colour under a transparent pixel is arbitrary, so the image is put on white, as viewers show it.
        layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep greyscale to 8 bits. Pillow's own conversion clips at 255, which makes most of it white."""
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    white = 1 if image.mode == "F" else 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    if image.mode == "I" or not (values.min() >= 0 and values.max() <= white):
        raise ValueError("it does not say which of its values is white")
    grey = (values * np.float32(255 / white) + np.float32(0.5)).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # Zero is white.
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
